"""What `on_event` is told."""

from dataclasses import dataclass

from .errors import DagwatchError, SendError


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """The base class.

    `source` is "client", "watch", "namespace_watch", "producer" or "consumer". `topic` is the full
    topic name; for a namespace watch it is the namespace, and for the client None.
    """

    topic: str | None
    source: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Disconnected(Event):
    """An outage began."""

    cause: DagwatchError


@dataclass(frozen=True, slots=True, kw_only=True)
class Reconnecting(Event):
    """Attempt number `attempt`, counted from 1, starts in `delay` seconds."""

    attempt: int
    delay: float
    cause: DagwatchError


@dataclass(frozen=True, slots=True, kw_only=True)
class Reconnected(Event):
    """The outage is over."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Failed(Event):
    """The object has stopped for good, and its calls raise `error`."""

    error: DagwatchError


@dataclass(frozen=True, slots=True, kw_only=True)
class SendFailed(Event):
    """A message was not confirmed."""

    error: SendError


@dataclass(frozen=True, slots=True, kw_only=True)
class Assigned(Event):
    """A stream consumer has begun to read a segment, alone or with other members."""

    segment_id: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Revoked(Event):
    """A stream consumer hands out no more of a segment, and lets go once the rest is acked."""

    segment_id: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Evicted(Event):
    """`max_poll_interval` has expired, and the consumer gives up what it holds."""

    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Gap(Event):
    """Messages of a segment were deleted unread, or may have been if `certain` is false."""

    segment_id: int
    certain: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Corrupt(Event):
    """A stored entry cannot be read. `on_corrupt` says whether it is held or skipped."""

    segment_id: int
    position: str
    reason: str
