"""The I/O thread of one client or admin, and the ordered mailbox through which others reach it.

Waiting for an answer from another thread costs over 100 µs. Leaving a call in the mailbox costs
under 1, since only the first of a run wakes the thread.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple

import trio

from .._model.errors import ClosedError, CommitError, SendError
from .._model.log import log, relay
from . import fork_and_exit, host
from .callbacks import LogThread
from .future import Future, Wakeup

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# How long a close waits for the last log records. It may be a handler itself that closes.
_LAST_RECORDS_SECONDS = 2.0


class Portal:
    """Runs functions and tasks on the I/O thread. Any thread may call any of its methods.

    Calls may be made before `start_thread`, and wait in the mailbox. Once the thread has ended,
    plain functions run on their caller's thread, and tasks fail with ClosedError.
    """

    def __init__(self) -> None:
        self.is_inherited = False  # by a forked child, in which the thread does not exist
        self.ended: Future[None] = Future()
        self.begin_exit: Callable[[], None] = self.end
        self._mailbox: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._wakeup = Wakeup(self._schedule, self._drain)
        self._started: Future[None] = Future()
        self._token: trio.lowlevel.TrioToken | None = None
        self._nursery: trio.Nursery | None = None
        self._failure: Exception | None = None  # why trio could not run
        self._thread, self._logs = host.IoThread(self._run), LogThread()

    @property
    def has_started(self) -> bool:
        return self._thread.has_started

    def start_thread(self) -> None:
        fork_and_exit.register(self)
        self._thread.start()
        self._logs.start()

    def refuse_if_inherited(self) -> None:
        if self.is_inherited:
            raise _fork_error()

    def call_soon(self, function: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        """Have a plain function called, after all that was asked for before."""
        if self.is_inherited:
            raise _fork_error()
        self._mailbox.append((function, arguments))
        if not self._wakeup.pending:
            self._wakeup.request()

    def call(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call a plain function, and block until it has returned."""

        def answer() -> None:
            try:
                value = function(*arguments)
            except Exception as error:
                future.finish(error=error)
            else:
                future.finish(value)

        if self._thread.is_current:
            return function(*arguments)
        future: Future[T] = Future()
        self.call_soon(answer)
        future.wait()
        return future.result()

    def start(self, work: Callable[[], Awaitable[T]], timeout: float = math.inf) -> Future[T]:
        """Start a task. Its error is TimeoutError after `timeout`, and ClosedError if cancelled."""
        future: Future[T] = Future()
        self.launch(future, work, timeout)
        return future

    def launch(
        self, future: Future[T], work: Callable[[], Awaitable[T]], timeout: float = math.inf
    ) -> None:
        """As `start`, for a caller who must be able to cancel the task wherever Ctrl-C comes."""

        def spawn() -> None:
            if self._failure is not None:
                future.finish(error=self._failure)
            elif self._nursery is None:
                _finish_cancelled(future)
            else:
                future.scope = trio.move_on_after(timeout)
                self._nursery.start_soon(_perform, work, future, future.scope)

        # The garbage collector may run an application's finalizer on any thread, this one too.
        if self._thread.is_current:
            raise RuntimeError("dagwatch's own thread cannot wait for dagwatch")
        self.call_soon(spawn)

    def cancel(self, future: Future[Any]) -> None:
        """Cancel a task, without waiting. Its future may never have been launched."""

        def interrupt() -> None:
            if future.is_done:
                return
            if future.scope is None:
                _finish_cancelled(future)
            else:
                future.scope.cancel()

        if not (future.is_done or self.is_inherited):
            self.call_soon(interrupt)

    def abandon(self, future: Future[Any]) -> None:
        """Cancel a task whose outcome nobody will read, and log a failure that would be lost."""

        def log_if_raised_only_once() -> None:
            if isinstance(future.error, SendError | CommitError):
                log.warning("as a call was cancelled: %s", future.error)

        self.cancel(future)
        if not future.is_abandoned:
            future.is_abandoned = True
            future.when_done(log_if_raised_only_once)

    def end(self) -> None:
        """Cancel every task, and let the thread end."""
        self.call_soon(lambda: self._nursery and self._nursery.cancel_scope.cancel())

    def join(self) -> None:
        """Once it has `ended`, wait for its threads to be gone. If it never started, forget it."""
        if self.ended.is_done:
            self._thread.join()
            self._logs.join(_LAST_RECORDS_SECONDS)
        elif not self.has_started:
            fork_and_exit.unregister(self)

    def finish_exit(self) -> None:
        if self.has_started:
            self.ended.wait()
        self.join()

    def _schedule(self, drain: Callable[[], None]) -> None:
        if not self._started.is_done:
            self._started.when_done(lambda: self._schedule(drain))
        elif self._token is None:  # trio could not run
            drain()
        else:
            try:
                self._token.run_sync_soon(drain)
            except trio.RunFinishedError:
                drain()

    def _drain(self) -> None:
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

    def _run(self) -> None:
        relay.set(self._logs.emit_soon)
        try:
            self._thread.run_trio(self._serve)
        except Exception as error:
            if self._token is not None:
                raise
            self._failure = error
        finally:
            fork_and_exit.unregister(self)
            self._started.finish()
            self._logs.end()
            self.ended.finish()

    async def _serve(self) -> None:
        async with trio.open_nursery() as self._nursery:
            self._token = trio.lowlevel.current_trio_token()
            self._started.finish()
            try:
                await trio.sleep_forever()
            finally:
                self._nursery = None


async def _perform(
    work: Callable[[], Awaitable[T]], future: Future[T], scope: trio.CancelScope
) -> None:
    try:
        with scope:
            future.finish(await work())
    except Exception as error:
        future.finish(error=error)
    finally:
        if not future.is_done and trio.current_time() >= scope.deadline:
            future.timed_out = True
            future.finish(error=TimeoutError())
        elif not future.is_done:
            _finish_cancelled(future)


def _finish_cancelled(future: Future[Any]) -> None:
    future.was_cancelled = True
    future.finish(error=ClosedError("the client or admin that this belongs to is closed"))


def _fork_error() -> ClosedError:
    return ClosedError("this was opened before the process forked; open a new client in the child")
