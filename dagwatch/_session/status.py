"""The state of one public object, summed over its sessions, as events and statistics."""

import enum
from collections.abc import Callable
from typing import Any, Protocol

import trio

from .._model.errors import ClosedError, DagwatchError
from .._model.events import Disconnected, Event, Failed, Reconnected, Reconnecting
from .._model.log import log
from .reconnect import Retry
from .settings import EventHandler


class State(enum.IntEnum):
    """Where a public object is in its life. It only ever moves forward, and may skip steps."""

    OPENING = enum.auto()
    OPEN = enum.auto()
    CLOSING = enum.auto()  # it takes no new work, and waits for the outcome of what it has
    CLOSED = enum.auto()  # by its owner, or by a fatal error


# For the calls that are made for every message: looking a member up on its enum is slow.
OPEN = State.OPEN


class Part(Protocol):
    """A session, as its object's health sees it."""

    @property
    def about(self) -> str: ...

    @property
    def hindrance(self) -> str | None: ...

    @property
    def is_catching_up(self) -> bool: ...


class Status:
    """An outage lasts from the first session that is cut off until the last one is back."""

    __slots__ = (
        "_attempt",
        "_cut_off",
        "_excused",
        "_last_retry",
        "_on_event",
        "_on_failure",
        "_unattached",
        "_waiters",
        "error",
        "error_was_raised",
        "fails_fast",
        "has_opened",
        "reconnects",
        "sending",
        "source",
        "state",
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
        self.fails_fast = True  # a caller waits for the open, and is to hear of any failure at once
        self.state = State.OPENING
        self.has_opened = False
        self.error_was_raised = False
        self.error: DagwatchError | None = None
        self.reconnects = 0
        self.unanswered_closes = 0
        # The sessions that lately waited for receipts, each with a test of whether it still does.
        self.sending: dict[Part, Callable[[], bool]] = {}
        self._on_event, self._on_failure = on_event, on_failure
        self._unattached: dict[Part, DagwatchError | None] = {}
        self._cut_off: set[Part] = set()
        self._excused: frozenset[Part] = frozenset()
        self._attempt = 0
        self._last_retry: Retry | None = None
        self._waiters = trio.lowlevel.ParkingLot()

    @property
    def name(self) -> str:
        kind = self.source.replace("_", " ")
        return f"the {kind} of {self.topic}" if self.topic else f"the {kind}"

    @property
    def has_listener(self) -> bool:
        return self._on_event is not None

    @property
    def in_outage(self) -> bool:
        return bool(self._cut_off)

    @property
    def waiting_for(self) -> str | None:
        for part, cause in self._unattached.items():
            unattached = f"{part.about} waits for a broker" + (f": {cause}" if cause else "")
            return part.hindrance or unattached
        for part, is_waiting in list(self.sending.items()):
            if (hindrance := part.hindrance) and is_waiting():
                return hindrance
        return None

    @property
    def is_catching_up(self) -> bool:
        """Whether a session's attempt to attach is merely queued behind other bytes."""
        return any(part.is_catching_up for part in self._unattached)

    @property
    def obstacles(self) -> list[DagwatchError]:
        return list(filter(None, self._unattached.values()))

    @property
    def is_ready(self) -> bool:
        """Whether an object that is opening need wait no longer."""
        return all(part in self._excused for part in self._unattached)

    @property
    def is_closing(self) -> bool:
        """Whether a close has begun. It may have ended too."""
        return self.state >= State.CLOSING

    @property
    def is_closed(self) -> bool:
        return self.state is State.CLOSED

    def advance(self, state: State) -> None:
        self.has_opened |= state is State.OPEN
        self.state = max(self.state, state)

    def check_open(self) -> None:
        """Raise the fatal error, or ClosedError once a close has begun. Any thread may call it."""
        if self.error is not None:
            self.error_was_raised = True
            raise self.error.with_traceback(None)
        if self.is_closing:
            raise self.closed_error()

    def closed_error(self) -> ClosedError:
        return ClosedError(f"{self.name} is closed; use it inside its `async with` block")

    def excuse(self, part: Part) -> None:
        """Its trouble is its own, and must not keep the object from opening."""
        if not self.has_opened:
            self._excused |= {part}
            self.wake()

    def unattached(self, part: Part, cause: DagwatchError | None = None) -> None:
        self._unattached[part] = cause

    def cut_off(self, part: Part, cause: DagwatchError) -> None:
        self._unattached[part] = cause
        if self.fails_fast:
            return
        if not self.has_opened:
            self.wake()
        begins = not self._cut_off
        self._cut_off.add(part)
        if begins:
            self._attempt = 0
            self.emit(Disconnected, cause=cause)

    def retrying(self, part: Part, retry: Retry) -> None:
        if part in self._cut_off and retry is not self._last_retry:  # once for a shared dial
            self._last_retry = retry
            self._attempt += 1
            self.emit(Reconnecting, attempt=self._attempt, delay=retry.delay, cause=retry.cause)

    def settled(self, part: Part) -> None:
        """The session is attached, or no longer needed."""
        self._unattached.pop(part, None)
        if part in self._cut_off:
            self._cut_off.remove(part)
            if not self._cut_off:
                self.reconnects += 1
                log.info("%s is reconnected", self.name)
                self.emit(Reconnected)
        self.wake()

    def forget_outage(self) -> None:
        """Sessions that end now do not count as having come back."""
        self._cut_off.clear()

    def fail(self, error: DagwatchError) -> None:
        if self.error is None:
            self.error = error
            self._on_failure(error)
            if not self.fails_fast:
                log.error("%s has failed: %s", self.name, error)
                self.emit(Failed, error=error)

    def emit(self, kind: type[Event], **facts: Any) -> None:
        if self._on_event is None:
            return
        event = kind(topic=self.topic, source=self.source, **facts)
        try:
            self._on_event(event)
        except Exception:
            log.exception("on_event raised on %s", kind.__name__)

    def wake(self) -> None:
        if self._waiters:  # it is called for every entry, and unparking nobody is not free
            self._waiters.unpark_all()

    async def wait_for_change(self) -> None:
        await self._waiters.park()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._waiters.park()
