"""A thread that runs trio, and one ordered mailbox through which other threads reach it.

Waiting for an answer from another thread costs over 100 µs. Leaving a note costs under 1, since
only the first note of a burst wakes the thread.
"""

import atexit
import math
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple

import trio

from .._model.errors import ClosedError
from .._model.log import log
from .future import Future

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_running: set["Portal"] = set()
# A child process must never finalise what its parent's threads were using.
_inherited: list["Portal"] = []


class Portal:
    def __init__(self) -> None:
        self.is_inherited = False
        self.ended: Future[None] = Future()
        self.on_exit: Callable[[], None] = self.end
        self._mailbox: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._is_armed = False
        # The threads that are blocked in a close, perhaps in a signal handler that has interrupted
        # another of our calls. That call cannot go on meanwhile, so the close must not wait for it.
        self.closing_threads: set[int] = set()
        self._nursery: trio.Nursery | None = None
        started: Future[trio.lowlevel.TrioToken] = Future()
        # A daemon, so that a forgotten client cannot keep the interpreter from exiting.
        self._thread = threading.Thread(
            target=self._run, args=(started,), name="dagwatch-io", daemon=True
        )
        self._thread.start()
        started.wait()
        self._token = started.result()

    def refuse_if_inherited(self) -> None:
        if self.is_inherited:
            raise _fork_error()

    def call_soon(self, function: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        """Have a plain function called, after all that was asked for before."""
        if self.is_inherited:
            raise _fork_error()
        self._mailbox.append((function, arguments))
        if not self._is_armed:
            self._wake()

    def call(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call a plain function and wait for it. Once the thread has ended, it runs right here."""

        def answer() -> None:
            try:
                value = function(*arguments)
            except Exception as error:
                call.finish(error=error)
            else:
                call.finish(value)

        if threading.current_thread() is self._thread:  # as from a logging handler
            return function(*arguments)
        call: Future[T] = Future()
        self._send(answer)
        call.wait()
        return call.result()

    def start(self, work: Callable[[], Awaitable[T]], timeout: float = math.inf) -> Future[T]:
        """Its error is TimeoutError after `timeout`, and ClosedError if it is cut short."""
        call: Future[T] = Future()
        self.launch(call, work, timeout)
        return call

    def launch(
        self, call: Future[T], work: Callable[[], Awaitable[T]], timeout: float = math.inf
    ) -> None:
        """As `start`, for a caller who must be able to cancel it wherever Ctrl-C comes."""

        def spawn() -> None:
            if self._nursery is None:
                _cut_short(call)
            else:
                call.scope = trio.move_on_after(timeout)
                self._nursery.start_soon(_perform, work, call, call.scope)

        if threading.current_thread() is self._thread:
            raise RuntimeError("dagwatch's own thread, which calls logging handlers, cannot wait")
        self._send(spawn)

    def cancel(self, call: Future[Any]) -> None:
        def interrupt() -> None:
            if call.is_done:
                return
            if call.scope is None:
                _cut_short(call)
            else:
                call.scope.cancel()

        if not (call.is_done or self.is_inherited):
            self._send(interrupt)

    def abandon(self, call: Future[Any]) -> None:
        """Cancel it, and block until that has taken effect."""
        if not self.is_inherited and threading.current_thread() is not self._thread:
            self.cancel(call)
            call.wait()

    def end(self) -> None:
        self._send(lambda: self._nursery and self._nursery.cancel_scope.cancel())

    def join(self) -> None:
        self._thread.join()

    def _send(self, function: Callable[[], object]) -> None:
        self.refuse_if_inherited()
        self._mailbox.append((function, ()))
        self._wake()  # armed or not, since Ctrl-C may have come between arming and waking

    def _wake(self) -> None:
        self._is_armed = True
        try:
            self._token.run_sync_soon(self._drain)
        except trio.RunFinishedError:
            self._drain()
        except BaseException:  # Ctrl-C, after which the next note must wake it
            self._is_armed = False
            raise

    def _drain(self) -> None:
        self._is_armed = False
        # Only what is here now, or a busy caller could keep the connections from their turn.
        for _ in range(len(self._mailbox)):
            try:
                function, arguments = self._mailbox.popleft()
            except IndexError:  # after the end, several callers may drain at once
                return
            try:
                function(*arguments)
            except Exception:
                log.exception("a bug in dagwatch has dropped a call; please report it")

    def _run(self, started: Future[trio.lowlevel.TrioToken]) -> None:
        _running.add(self)
        try:
            trio.run(self._serve, started)
        except BaseException as error:
            if started.is_done:
                raise
            started.finish(error=error)
        finally:
            _running.discard(self)
            self.ended.finish()

    async def _serve(self, started: Future[trio.lowlevel.TrioToken]) -> None:
        async with trio.open_nursery() as self._nursery:
            started.finish(trio.lowlevel.current_trio_token())
            try:
                await trio.sleep_forever()
            finally:
                self._nursery = None


async def _perform(
    work: Callable[[], Awaitable[T]], call: Future[T], scope: trio.CancelScope
) -> None:
    try:
        with scope:
            call.finish(await work())
    except Exception as error:
        call.finish(error=error)
    finally:
        if not call.is_done and trio.current_time() >= scope.deadline:
            call.timed_out = True
            call.finish(error=TimeoutError())
        elif not call.is_done:
            _cut_short(call)


def _cut_short(call: Future[Any]) -> None:
    call.was_cut_short = True
    call.finish(error=ClosedError("the client or admin that this belongs to is closed"))


def _fork_error() -> ClosedError:
    return ClosedError("this was opened before the process forked; open a new client in the child")


def _after_fork_in_child() -> None:
    for portal in _running:
        portal.is_inherited = True
    _inherited.extend(_running)
    _running.clear()


def _close_at_exit() -> None:
    portals = list(_running)
    for portal in portals:
        portal.on_exit()
    for portal in portals:
        portal.join()


atexit.register(_close_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
