"""The status of one resource: its life cycle, its fatal error, and the outages of its sessions.

A resource (a client, a watch, a producer or a consumer) has one `Status` and any number of
sessions, which report to it. To the status, a session is in one of three conditions:

    resolved       It is attached, or has stopped, or waits for another client to leave.
    unattached     It is trying to attach, as is normal at first and after a split.
    disconnected   It is trying to attach because something has failed.

An outage lasts from the first session that is disconnected until the last one is resolved. The
application sees one `Disconnected`, a `Reconnecting` for each retry, and one `Reconnected`.

The status is also what a resource's calls wait on: whatever changes the resource calls `wake`, and
each waiting task then tests its own condition.

A consumer of several topics has a further status for each (`topic_status.py`). Those are the
`parts` of its own, whose answers about outages and waits cover them.
"""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import trio

from .._model.errors import ClosedError, DagwatchError
from .._model.events import Disconnected, Event, Failed, Reconnected, Reconnecting
from .._model.log import log
from .reconnect import LASTING_ATTACHMENT_SECONDS, Retry
from .settings import EventHandler

# A busy resource always has shorter waits, so `waiting_for` names none of those.
EXPLAIN_AFTER_SECONDS = 1.0


class State(enum.IntEnum):
    """Where a resource is in its life. It only ever moves forward, and may skip steps."""

    OPENING = enum.auto()
    OPEN = enum.auto()
    CLOSING = enum.auto()  # it takes no new work, and waits for the outcome of what it has
    CLOSED = enum.auto()  # by its owner, or by a fatal error


# For the calls that are made for every message: looking a member up on its enum is slow.
OPEN = State.OPEN


class EventDroppedError(Exception):
    """Raised in place of `on_event` by a face whose queue of events is full."""


class Wait(NamedTuple):
    """Something that holds a resource up. The oldest one gives its `stalled_for`."""

    since: float  # by the client's clock
    topic: str | None = None  # None if it concerns all of the resource's topics
    what: str | None = None  # a sentence for `waiting_for`, if nothing else supplies one


@dataclass(slots=True)
class OwnCounts:
    """What a status has counted for itself, without its `parts`."""

    reconnects: int = 0
    dropped_events: int = 0


class TrackedSession(Protocol):
    """What a status reads from a `Session`, which explains each of these."""

    last_wait: tuple[float, float] | None

    @property
    def about(self) -> str: ...

    @property
    def backpressure(self) -> str | None: ...

    @property
    def is_catching_up(self) -> bool: ...


_NO_SESSIONS = frozenset[TrackedSession]()  # shared, since an empty one takes 216 bytes


class Status:
    """Sums up a resource's sessions, for its events, its statistics and the tasks that wait on it.

    `source` and `topic` go into each event. `on_failure` stops the resource after a fatal error.
    """

    __slots__ = (
        "_attempt",
        "_disconnected",
        "_last_retry",
        "_not_awaited",
        "_on_event",
        "_on_failure",
        "_unattached",
        "_unattached_since",
        "_waiters",
        "dropped_events",
        "error",
        "error_was_raised",
        "fails_fast",
        "has_opened",
        "own_counts",
        "parts",
        "reconnects",
        "sending",
        "source",
        "state",
        "subject",
        "topic",
        "unanswered_closes",
    )

    def __init__(
        self,
        source: str,
        topic: str | None,
        on_event: EventHandler | None,
        on_failure: Callable[[DagwatchError], None],
    ) -> None:
        self.source, self.topic = source, topic
        self.subject = topic  # words for what the resource works on
        self.parts: dict[Status, None] = {}
        # True while a caller waits for a fail-fast open. It then gets any failure, and no event.
        self.fails_fast = True
        self.state = State.OPENING
        self.has_opened = False  # whether `state` has ever been OPEN
        self.error_was_raised = False
        self.error: DagwatchError | None = None  # the fatal one
        self.reconnects = self.dropped_events = 0  # with those of all parts that it has ever had
        self.own_counts = OwnCounts()
        self.unanswered_closes = 0  # closing commands that its sessions have sent
        # The sessions that lately waited for receipts, each with a test of whether it still does.
        self.sending: dict[TrackedSession, Callable[[], bool]] = {}
        self._on_event, self._on_failure = on_event, on_failure
        # The sessions that are trying to attach, each with its last error.
        self._unattached: dict[TrackedSession, DagwatchError | None] = {}
        self._unattached_since: dict[TrackedSession, float] = {}
        self._disconnected: set[TrackedSession] = set()
        self._not_awaited = _NO_SESSIONS
        self._attempt = 0  # counted within the current outage
        self._last_retry: Retry | None = None
        self._waiters = trio.lowlevel.ParkingLot()

    @property
    def name(self) -> str:
        """Words for the resource in a message, such as "the producer of topic://..."."""
        kind = self.source.replace("_", " ")
        return f"the {kind} of {self.subject}" if self.subject else f"the {kind}"

    @property
    def whole(self) -> "Status":
        """The status of the resource, which is this one unless it is a part."""
        return self

    @property
    def has_on_event(self) -> bool:
        """Whether there is an `on_event`, without which an event need not be prepared."""
        return self._on_event is not None

    @property
    def in_outage(self) -> bool:
        return bool(self._disconnected) or any(part.in_outage for part in self.parts)

    @property
    def is_connected(self) -> bool:
        return self.has_opened and not (self.is_closed or self.in_outage)

    @property
    def waiting_for(self) -> str | None:
        """A sentence on what holds up one of the sessions, or None if nothing does."""
        for session, cause in self._unattached.items():
            unattached = f"{session.about} waits for a broker" + (f": {cause}" if cause else "")
            return session.backpressure or unattached
        for session, is_waiting in list(self.sending.items()):
            if (backpressure := session.backpressure) and is_waiting():
                return backpressure
        return next(filter(None, (part.waiting_for for part in self.parts)), None)

    def waits(self) -> Iterator[Wait]:
        """A wait for each session that is trying to attach."""
        for since in self._unattached_since.values():
            yield Wait(since, self.topic)
        for part in self.parts:
            yield from part.waits()

    @property
    def is_catching_up(self) -> bool:
        """Whether a session's attempt to attach is merely queued behind other bytes."""
        return any(session.is_catching_up for session in self._unattached)

    @property
    def is_ready(self) -> bool:
        """Whether every session that an open waits for is resolved."""
        return all(session in self._not_awaited for session in self._unattached)

    @property
    def is_closing(self) -> bool:
        """Whether a close has begun. It may have ended too."""
        return self.state >= State.CLOSING

    @property
    def is_closed(self) -> bool:
        return self.state is State.CLOSED

    def advance(self, state: State) -> None:
        """Move on to a later state. A request for an earlier one leaves the state as it is."""
        self.has_opened |= state is State.OPEN
        self.state = max(self.state, state)
        if self.is_closing:  # each part opens by itself, but all close together
            for part in self.parts:
                part.advance(self.state)

    def check_open(self) -> None:
        """Raise the fatal error, or ClosedError once a close has begun. Any thread may call it."""
        if self.error is not None:
            self.error_was_raised = True
            raise self.error.with_traceback(None)
        if self.is_closing:
            raise self.closed_error()

    def closed_error(self) -> ClosedError:
        return ClosedError(f"{self.name} is closed; use it inside its `async with` block")

    def open_without(self, session: TrackedSession) -> None:
        """Let the resource open although this session cannot attach, since the others can work."""
        if not self.has_opened:
            self._not_awaited |= {session}
            self.wake()

    def note_unattached(self, session: TrackedSession, cause: DagwatchError | None = None) -> None:
        """The session is trying to attach, and that is no outage."""
        self._unattached[session] = cause
        if session not in self._unattached_since:
            now = trio.current_time()
            # An attachment that did not last has ended no wait, or one that fails again and again
            # would never grow old.
            (began, ended), session.last_wait = session.last_wait or (now, now), None
            has_lasted = now - ended >= LASTING_ATTACHMENT_SECONDS
            self._unattached_since[session] = now if has_lasted else began

    def note_disconnected(self, session: TrackedSession, cause: DagwatchError) -> None:
        """The session has failed and will try again. That begins an outage, or joins one."""
        self.note_unattached(session, cause)
        if self.fails_fast:
            return
        if not self.has_opened:
            self.wake()
        outage_begins = not self._disconnected
        self._disconnected.add(session)
        if outage_begins:
            self._attempt = 0
            self.emit(Disconnected, cause=cause)

    def note_retry(self, session: TrackedSession, retry: Retry) -> None:
        """The session's next attempt has been scheduled."""
        # Sessions that share a link are told of the same Retry, which makes one event.
        if session in self._disconnected and retry is not self._last_retry:
            self._last_retry = retry
            self._attempt += 1
            self.emit(Reconnecting, attempt=self._attempt, delay=retry.delay, cause=retry.cause)

    def note_resolved(self, session: TrackedSession) -> None:
        """Nothing need wait for the session any more. If it was the last, the outage is over."""
        since = self._unattached_since.pop(session, None)
        if self._unattached.pop(session, None) is not None and since is not None:
            session.last_wait = since, trio.current_time()
        if session in self._disconnected:
            self._disconnected.remove(session)
            if not self._disconnected:
                self.own_counts.reconnects += 1
                self.whole.reconnects += 1
                log.info("%s is reconnected", self.name)
                self.emit(Reconnected)
        self.wake()

    def forget_outage(self) -> None:
        """End an outage without a `Reconnected`, because its sessions are about to be stopped."""
        self._disconnected.clear()
        for part in self.parts:
            part.forget_outage()

    def count_closes(self, change: int) -> None:
        """A session has sent a closing command (1), or has its outcome (-1)."""
        self.unanswered_closes += change

    def fail(self, error: DagwatchError, *, topic: str | None = None) -> None:
        """Stop the resource for good. Only the first error counts. `topic` says whose it is."""
        if self.error is None:
            self.error = error
            self._on_failure(error)
            if not self.fails_fast:
                log.error("%s has failed: %s", self.name, error)
                self.emit(Failed, topic=topic or self.topic, error=error)

    def emit(self, kind: type[Event], **facts: Any) -> None:
        """Tell `on_event`. If that raises, the exception is logged and goes no further."""
        if self._on_event is None:
            return
        event = kind(topic=facts.pop("topic", self.topic), source=self.source, **facts)
        try:
            self._on_event(event)
        except EventDroppedError:
            self.own_counts.dropped_events += 1
            self.whole.dropped_events += 1
        except Exception:
            log.exception("on_event raised on %s", kind.__name__)

    def wake(self) -> None:
        """Let every waiting task test its condition again."""
        if self._waiters:  # it is called for every entry, and unparking nobody is not free
            self._waiters.unpark_all()

    async def wait_for_change(self) -> None:
        await self._waiters.park()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._waiters.park()
