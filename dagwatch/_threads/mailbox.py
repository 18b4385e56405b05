"""The ordered queue of calls into an I/O thread.

Waiting for an answer from another thread costs over 100 µs. Leaving a call here costs under 1,
since only the first of a run wakes the thread, by a byte on a socket.

trio's `run_sync_soon` would do that too, but it holds a lock meanwhile. A signal handler that came
just then and closed the client would wait for an I/O thread that needs the same lock to end.
"""

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import trio

from .._model.log import log
from . import host
from .future import Wakeup


class Mailbox:
    """Any thread may `put`. Calls run in `serve`, and after `close` on the thread that puts."""

    def __init__(self) -> None:
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._wakeup = Wakeup(self._wake, self._run_calls)
        self._wakeups: deque[Callable[[], None]] = deque()
        self._sockets: _WakeupSockets | None = None
        self._is_closed = False

    def put(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self._calls.append((function, arguments))
        if not self._wakeup.pending:
            self._wakeup.request()

    def open(self) -> None:
        """On the I/O thread, before `serve`. Raises OSError if there are no sockets to be had."""
        self._sockets = _WakeupSockets()

    async def serve(self) -> None:
        assert self._sockets is not None
        while True:
            self._run_wakeups()
            await trio.lowlevel.wait_readable(self._sockets.reader)
            try:
                self._sockets.reader.recv(4096)
            except BlockingIOError:
                continue

    def close(self) -> None:
        """On the I/O thread, once trio has ended."""
        self._sockets, self._is_closed = None, True
        self._run_wakeups()

    def _wake(self, wakeup: Callable[[], None]) -> None:
        self._wakeups.append(wakeup)
        if (sockets := self._sockets) is not None:
            with suppress(BlockingIOError):  # it is full of bytes that will wake the thread
                sockets.writer.send(b"!")
        elif self._is_closed:
            self._run_wakeups()

    def _run_wakeups(self) -> None:
        with suppress(IndexError):  # after the close, several threads may do this at once
            for _ in range(len(self._wakeups)):
                self._wakeups.popleft()()

    def _run_calls(self) -> None:
        # Only what is here now, or a busy caller could keep the connections from their turn.
        for _ in range(len(self._calls)):
            function, arguments = self._calls.popleft()
            try:
                function(*arguments)
            except Exception:
                log.exception("a bug in dagwatch has dropped a call; please report it")


class _WakeupSockets:
    """A pair of sockets that is closed with the last reference, and so never under a sender."""

    def __init__(self) -> None:
        self.reader, self.writer = host.socketpair()
        for end in (self.reader, self.writer):
            end.setblocking(False)
            # Not at exit, where the clients that are still open need them to close.
            weakref.finalize(self, end.close).atexit = False
