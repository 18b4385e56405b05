"""The state of one public object, summed over its sessions, as events and statistics."""

from collections.abc import Callable
from typing import Any, Protocol

import trio

from .._model.errors import DagwatchError
from .._model.events import Disconnected, Event, Failed, Reconnected, Reconnecting
from .._model.log import log
from .._net.settings import EventHandler
from .reconnect import Retry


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
        "is_open",
        "opening",
        "reconnects",
        "sending",
        "source",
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
        self.opening = True  # a caller waits for the open, and is to hear of any failure at once
        self.is_open = False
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

    def excuse(self, part: Part) -> None:
        """Its trouble is its own, and must not keep the object from opening."""
        if not self.is_open:
            self._excused |= {part}
            self.wake()

    def unattached(self, part: Part, cause: DagwatchError | None = None) -> None:
        self._unattached[part] = cause

    def cut_off(self, part: Part, cause: DagwatchError) -> None:
        self._unattached[part] = cause
        if self.opening:
            return
        if not self.is_open:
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
            if not self.opening:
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
