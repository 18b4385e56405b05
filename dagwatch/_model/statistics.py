"""The snapshots that `statistics()` returns. Their counts run from the object's opening."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any

from .errors import DagwatchError


@dataclass(frozen=True, slots=True)
class Statistics:
    """The state of a client, watch, producer or consumer at one moment.

    Attributes:
        connected: Whether it is open and has no outage.
        reconnects: How many outages have ended.
        error: The error that has stopped it for good, if any.
        waiting_for: A sentence that says what holds it up, or None. The wording is not stable.
        dropped_events: How many events a slow `on_event` has missed, on `aio` or `blocking`. A
            client counts those of all its objects. `Failed`, `Gap` and `Corrupt` are never dropped.
        stalled_for: The age in seconds of the oldest thing that waits, or 0: an outage, a send
            without an outcome, a message that is handed out and not acknowledged, or buffered
            messages that nobody asks for. A pause does not count. A client has the highest of all
            its objects, where one that has failed counts until it is closed. With `error`, this is
            the health check.
    """

    connected: bool
    reconnects: int
    error: DagwatchError | None
    waiting_for: str | None
    dropped_events: int = field(default=0, kw_only=True)
    stalled_for: float = field(default=0.0, kw_only=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class ProducerStatistics(Statistics):
    """The state of a producer at one moment. It has the fields of `Statistics` too.

    Attributes:
        sent: How many messages the broker has confirmed.
        failed: How many sends have ended in an error.
        pending_bytes: The memory of the messages that have no outcome yet, overhead included.
        possible_duplicates: An upper bound on the messages that a resend has stored twice.
        deduplicated: How many messages were not sent, since their segments had their `sequence_id`
            or a higher one. They do not count in `sent`.
    """

    sent: int
    failed: int
    pending_bytes: int
    possible_duplicates: int
    deduplicated: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class ConsumerStatistics(Statistics):
    """The state of a consumer at one moment. It has the fields of `Statistics` too.

    Attributes:
        received: How many messages were handed to the application.
        bytes_received: The size of their values.
        buffered_bytes: The memory of what is fetched and not yet handed out, and of the nacked
            messages that wait with their contents.
        unacked: How many messages are handed out and not acknowledged.
        gaps: In how many places messages are lost, or may be.
        corrupt_entries: How many entries could not be read.
        last_publish_time: When the message that was last handed out was published, if any was.
        bytes_read: The size of all entries fetched, as they came and so perhaps compressed.
        read_sizes: How many entries were fetched, by the least power of two that holds their size.
        reads_cut_short: How many reads ended at a bad entry, repeats included.
        storage_errors: How often a broker refused a segment because its storage failed.
        probe_attempts: For a `BeforeNewest` start, the attempts that it took to find the newest
            message, in the segment that took the most.
        probe_seconds: How long that search took.
        probe_fell_back: Whether it found no message, so that reading began at the earliest.
        handled: How often a handler of `process` has returned.
        handler_failures: How often one has raised or timed out. `RetryLater` is no failure.
        handlers_running: How many are running now.
        dead_letters: How many dead letters are stored.
        evictions: How often `max_poll_interval` has made it give up what it held.
    """

    received: int
    bytes_received: int
    buffered_bytes: int
    unacked: int
    gaps: int
    corrupt_entries: int
    last_publish_time: datetime | None
    bytes_read: int
    read_sizes: Mapping[int, int] = field(hash=False)
    reads_cut_short: int
    storage_errors: int
    probe_attempts: int = 0
    probe_seconds: float = 0.0
    probe_fell_back: bool = False
    handled: int = 0
    handler_failures: int = 0
    handlers_running: int = 0
    dead_letters: int = 0
    evictions: int = 0


# A dataclass with slots pickles its fields by position, so a new field would shift stored ones.
# These go by name instead. Release 0.1.0 stored a list, which lacks the fields that came later.
_LATER_FIELDS = {
    "dropped_events",
    "stalled_for",
    "handled",
    "handler_failures",
    "handlers_running",
    "dead_letters",
    "evictions",
    "deduplicated",
}


def _get_state(statistics: Statistics) -> dict[str, Any]:
    return {each.name: getattr(statistics, each.name) for each in fields(statistics)}


def _set_state(statistics: Statistics, state: dict[str, Any] | list[Any]) -> None:
    if isinstance(state, list):
        names = [each.name for each in fields(statistics) if each.name not in _LATER_FIELDS]
        state = dict(zip(names, state, strict=True))
    type(statistics).__init__(statistics, **state)


def _pickle_by_name(*kinds: Any) -> None:
    for kind in kinds:
        kind.__getstate__, kind.__setstate__ = _get_state, _set_state


_pickle_by_name(Statistics, ProducerStatistics, ConsumerStatistics)
