"""Keeps the application's callbacks off the I/O thread: logging, `on_event` and token functions."""

import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio

from .._model.events import Corrupt, Event, Failed, Gap, SendFailed
from .._model.log import log, relay_records_of
from .._session.status import EventDroppedError
from .future import Channel, Future, Wakeup
from .host import can_other_threads_run

_MAX_LOG_RECORDS = 10_000
_MAX_EVENT_BYTES = 32 * 1024 * 1024
_EVENT_OVERHEAD_BYTES = 1024
# Failed sends can come in floods. They leave this much to the rarer events, such as `Reconnected`.
_RESERVED_EVENT_BYTES = 1024 * 1024
# Each of these tells of a loss, and only once.
_NEVER_DROPPED = (Failed, Gap, Corrupt)

relay_records_of("trio-websocket")


class CallbackThread:
    """Calls functions in order, on a thread where a slow one delays only those behind it."""

    def __init__(self, name: str) -> None:
        self._calls: Channel[Callable[[], object] | None] = Channel()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._ended: Future[None] = Future()

    def start(self) -> None:
        self._thread.start()

    def call_soon(self, function: Callable[[], object]) -> None:
        self._calls.put(function)

    def end(self) -> None:
        """Let the thread end after the calls so far."""
        self._calls.put(None)

    def join(self, timeout: float) -> None:
        """After `end`. A callback may wait for this very caller, so there is a timeout."""
        is_elsewhere = self._thread.ident not in (None, threading.get_ident())
        if is_elsewhere and can_other_threads_run() and self._ended.wait(timeout):
            self._thread.join()

    def _run(self) -> None:
        try:
            for function in iter(self._calls.get, None):
                function()
        finally:
            self._ended.finish()


class LogThread(CallbackThread):
    """Runs the logging handlers for the records of one I/O thread."""

    def __init__(self) -> None:
        super().__init__("dagwatch-log")
        self._dropped = self._reported = 0  # each has one writer

    def emit_soon(self, emit: Callable[[], None]) -> None:
        if len(self._calls) < _MAX_LOG_RECORDS:
            self.call_soon(lambda: self._emit(emit))
        else:
            self._dropped += 1

    def _emit(self, emit: Callable[[], None]) -> None:
        # A handler or filter that raises must not cost all later records.
        with suppress(Exception):
            emit()
        if not len(self._calls) and (count := self._dropped - self._reported):
            self._reported += count
            with suppress(Exception):
                log.warning("%d log records were dropped, since a handler was too slow", count)


class EventQueue:
    """Stands in for `on_event` on the I/O thread, and has `schedule` call the true one.

    An outage can fail sends faster than `on_event` takes them, so what does not fit is dropped.
    """

    def __init__(
        self,
        on_event: Callable[[Event], object],
        schedule: Callable[[Callable[[], None]], object],
    ) -> None:
        self._on_event = on_event
        self._events: deque[Event] = deque()
        self._added_bytes = self._taken_bytes = 0  # each has one writer
        self._wakeup = Wakeup(schedule, self._deliver)
        self._has_warned = False

    def __call__(self, event: Event) -> None:
        limit = _MAX_EVENT_BYTES - (_RESERVED_EVENT_BYTES if isinstance(event, SendFailed) else 0)
        if self._added_bytes - self._taken_bytes >= limit and not isinstance(event, _NEVER_DROPPED):
            if not self._has_warned:
                self._has_warned = True
                log.warning("on_event is too slow, so events are dropped; see dropped_events")
            raise EventDroppedError
        self._added_bytes += _size_of(event)
        self._events.append(event)
        if not self._wakeup.pending:
            self._wakeup.request()

    def _deliver(self) -> None:
        # Only those that are here now, so that an asyncio loop gets to its other work.
        for _ in range(len(self._events)):
            self._deliver_next()

    def _deliver_next(self) -> None:
        event = self._events.popleft()
        self._taken_bytes += _size_of(event)
        try:
            self._on_event(event)
        except Exception:
            log.exception("on_event raised on %s", type(event).__name__)


class EventThread(CallbackThread):
    """Calls `on_event` for blocking code, which has no loop to call back on."""

    def __init__(self, on_event: Callable[[Event], object]) -> None:
        super().__init__("dagwatch-events")
        self.queue = EventQueue(on_event, self.call_soon)


def as_plain_function(token: Any) -> Any:
    """The `token` option of `blocking`, with any awaiting done in the thread that calls it.

    The core calls a plain function in a worker thread, but would await an async one itself.
    """

    async def wait_for(answer: Awaitable[object]) -> object:
        return await answer

    def call() -> object:
        answer = token()
        return trio.run(wait_for, answer) if inspect.isawaitable(answer) else answer

    return call if callable(token) else token


def _size_of(event: Event) -> int:
    if not isinstance(event, SendFailed):
        return _EVENT_OVERHEAD_BYTES
    return _EVENT_OVERHEAD_BYTES + len(event.error.value or b"") + len(event.error.key or "")
