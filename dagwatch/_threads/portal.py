"""The I/O thread of one client or admin, and the calls by which other threads use it."""

import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple

import trio

from .._model.errors import ClosedError, CommitError, SendError
from .._model.log import log, relay_records_to
from . import fork_and_exit, host
from .callbacks import LogThread
from .future import Future
from .mailbox import Mailbox

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class BeforeSleep(trio.abc.Instrument):
    """Functions that the I/O thread has put off until it has run all its tasks that are ready.

    It is for waking other threads. Woken any sooner, they would only wait for the GIL.
    """

    def __init__(self) -> None:
        self.calls: dict[Callable[[], object], None] = {}

    def before_io_wait(self, timeout: float) -> None:
        while self.calls:
            self.calls.popitem()[0]()


class Portal:
    """Runs functions and tasks on the I/O thread. Any thread may call any of its methods.

    Calls may be made before `start_thread`, and wait in the mailbox. Once the thread has ended,
    plain functions run on their caller's thread, and tasks fail with ClosedError.
    """

    def __init__(self) -> None:
        self.is_inherited = False  # by a forked child, in which the thread does not exist
        self.ended: Future[None] = Future()
        self.begin_exit: Callable[[], None] = self.end
        self._mailbox, self.before_sleep = Mailbox(), BeforeSleep()
        self._has_served = False
        self._nursery: trio.Nursery | None = None
        self._failure: Exception | None = None  # why trio could not run
        self._thread, self.logs = host.IoThread(self._run), LogThread()

    @property
    def has_started(self) -> bool:
        return self._thread.has_started

    @property
    def is_current(self) -> bool:
        """Whether the caller is the I/O thread, where a finalizer of the application can land."""
        return self._thread.is_current

    def start_thread(self) -> None:
        fork_and_exit.register(self)
        # It stays registered until its last record is handled, so that an exit waits for that.
        self.logs.ended.when_done(lambda: fork_and_exit.unregister(self))
        self._thread.start()
        self.logs.start()

    def refuse_if_inherited(self) -> None:
        if self.is_inherited:
            raise _fork_error()

    def refuse_on_its_thread(self) -> None:
        """For a call that is about to wait. The garbage collector may run a finalizer anywhere."""
        if self._thread.is_current:
            raise RuntimeError("dagwatch's own thread cannot wait for dagwatch")

    def call_soon(self, function: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        """Have a plain function called, after all that was asked for before."""
        if self.is_inherited:
            raise _fork_error()
        self._mailbox.put(function, arguments)

    def call(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call a plain function, and block until it has returned."""
        if self._thread.is_current:
            return function(*arguments)
        future = self.ask(function, *arguments)
        future.wait()
        return future.result()

    def ask(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> Future[T]:
        """As `call`, for a caller who waits in its own way."""

        def answer() -> None:
            try:
                value = function(*arguments)
            except Exception as error:
                future.finish(error=error)
            else:
                future.finish(value)

        future: Future[T] = Future()
        self.call_soon(answer)
        return future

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

        self.refuse_on_its_thread()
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

    def join(self, timeout: float) -> None:
        """Once it has `ended`, wait for its thread, and up to `timeout` for the last log records.

        A portal whose start has failed or was interrupted is forgotten.
        """
        if self.ended.is_done:
            self._thread.join()
            self.logs.join(timeout)
        if not self.logs.has_started:
            fork_and_exit.unregister(self)

    def finish_exit(self) -> None:
        if self.has_started:
            self.ended.wait()
            self.logs.join_at_exit()

    def _run(self) -> None:
        relay_records_to(self.logs.defer)
        try:
            self._mailbox.open()
            self._thread.run_trio(self._serve)
        except Exception as error:
            if self._has_served:
                raise
            self._failure = error
        finally:
            self._mailbox.close()
            self.logs.end()
            self.ended.finish()

    async def _serve(self) -> None:
        async with trio.open_nursery() as self._nursery:
            self._has_served = True
            trio.lowlevel.add_instrument(self.before_sleep)
            # As a system task it outlasts the nursery, whose cancelled tasks may be slow to end.
            trio.lowlevel.spawn_system_task(self._mailbox.serve)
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
