"""Keeps the application's callbacks off the I/O thread: logging, `on_event` and token functions."""

import inspect
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio

from .._model.events import Corrupt, Event, Failed, Gap, SendFailed
from .._model.log import DeferredRecord, log, relay_records_of
from .._session.status import EventDroppedError
from .future import Channel, Future, Wakeup
from .host import can_other_threads_run

# How long a close waits for the last log records. It may be a handler itself that closes.
LAST_RECORDS_SECONDS = 2.0
_EXIT_SECONDS = 30.0
_MAX_LOG_RECORDS = 10_000
_MAX_WHOLE_LOG_RECORDS = 64  # those behind them are kept as text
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
        self.ended: Future[None] = Future()

    @property
    def has_started(self) -> bool:
        return self._thread.ident is not None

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
        if is_elsewhere and can_other_threads_run() and self.ended.wait(timeout):
            self._thread.join()

    def _run(self) -> None:
        try:
            for function in iter(self._calls.get, None):
                function()
        finally:
            self.ended.finish()


class LogThread(CallbackThread):
    """Runs the logging handlers for the records of one I/O thread."""

    def __init__(self) -> None:
        super().__init__("dagwatch-log")
        self._records: deque[DeferredRecord] = deque()
        self._dropped = self._reported = self._handled = 0  # each has one writer

    def defer(self, record: DeferredRecord) -> None:
        # Errors are rare, and tell of losses, so there is room for them behind a flood of others.
        is_error = record.level >= logging.ERROR
        if len(self._records) >= _MAX_LOG_RECORDS * (2 if is_error else 1):
            self._dropped += 1
            return
        if len(self._records) >= _MAX_WHOLE_LOG_RECORDS:
            record.shrink()
        self._records.append(record)
        self.call_soon(self._emit_next)

    def join_at_exit(self) -> None:
        """Wait while the handlers make progress, and then print the errors that they have left."""
        give_up_at, handled = time.monotonic() + _EXIT_SECONDS, -1
        while self._handled > handled and time.monotonic() < give_up_at:
            handled = self._handled
            self.join(LAST_RECORDS_SECONDS)
        if left := self._records.copy():
            print(f"dagwatch: a logging handler has left {len(left)} records", file=sys.stderr)
            for record in left:
                if record.level >= logging.ERROR:
                    record.shrink()
                    print(f"dagwatch: {record.text}", file=sys.stderr)

    def _emit_next(self) -> None:
        # A handler or filter that raises must not cost all later records.
        with suppress(Exception):
            self._records[0].emit()
        self._records.popleft()
        self._handled += 1
        if not self._records and (count := self._dropped - self._reported):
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
