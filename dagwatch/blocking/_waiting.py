"""How plain threads wait for the I/O thread, and open and close what lives there."""

import math
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, TypeVar

import trio

from .._model.arguments import require_seconds_or_zero
from .._threads.future import Future
from .._threads.handle import CoreT, Face, FaceT, Handle, MakeFace
from .._threads.portal import Portal

T = TypeVar("T")

# The I/O thread normally ends a task at its timeout. A caller gives it this long to say so.
GRACE_SECONDS = 1.0
# An aborted close takes under a second, unless the I/O thread does not answer at all.
ABORT_SECONDS = 1 + GRACE_SECONDS


class CallTimeout:
    """A call's `timeout`, over all its waits. `what` begins the text of its TimeoutError."""

    def __init__(self, timeout: float | None, what: str) -> None:
        self._timeout = math.inf if timeout is None else require_seconds_or_zero("timeout", timeout)
        self._deadline, self._what = time.monotonic() + self._timeout, what

    @property
    def left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def error(self) -> TimeoutError:
        return TimeoutError(f"{self._what} within {self._timeout:g} s")


def wait_for(portal: Portal, future: Future[T], deadline: CallTimeout) -> T:
    """The result of a task that was started with `deadline.left` as its timeout.

    The task times itself out, so that its outcome and the timeout cannot cross. Only if the I/O
    thread does not answer does the caller give up by itself.
    """
    try:
        if not future.wait(deadline.left + GRACE_SECONDS) or future.timed_out:
            raise deadline.error()
    except BaseException:
        portal.abandon(future)
        raise
    return future.result()


def await_done(future: Future[Any], deadline: CallTimeout) -> None:
    """Wait for a future that has no timeout of its own, and leave it alone if time runs out."""
    if not future.wait(deadline.left):
        raise deadline.error()


async def unless_idle(is_idle: Callable[[], bool], work: Callable[[], Awaitable[None]]) -> None:
    """Run work that beats any timeout, even 0, if it has nothing to wait for."""
    with trio.CancelScope(shield=is_idle()):
        await work()


class Closable(Face[CoreT]):
    """An open object of `blocking`: a context manager that also has `close`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave(error, None)

    def close(self, *, timeout: float | None = None) -> None:
        """Finish what is under way, within the client's `close_timeout`, and close.

        It may be repeated, and called from any thread or a signal handler.

        Args:
            timeout: After this many seconds it gives up on what is unconfirmed, as on Ctrl-C.

        Raises:
            SendError: A message was not stored, and no other call has said so.
            CommitError: Acks were not confirmed.
            DagwatchError: The fatal error that has stopped it, if no call has raised that.
            TimeoutError: `timeout` has passed. The object is closed all the same.
        """
        self._leave(None, timeout)

    def _leave(self, body_error: BaseException | None, timeout: float | None) -> None:
        deadline, handle = CallTimeout(timeout, "it did not close cleanly"), self._handle
        if self._portal.is_inherited:
            return
        if self._portal.is_current:  # in a finalizer, which cannot wait for its own thread
            handle.leave(body_error)
            return
        try:
            handle.leave(body_error)
            await_done(handle.closed, deadline)
        except BaseException:
            _abort(handle)
            raise
        finally:
            self._after_close(handle.time_for_callbacks(deadline.left))
        handle.finish(deadline.left)

    def _after_close(self, timeout: float) -> None:
        """Wait, at most so long, for what the face itself has started."""

    def _run(self, work: Callable[[], Awaitable[T]], timeout: float | None, what: str) -> T:
        deadline = CallTimeout(timeout, what)
        future: Future[T] = Future()
        try:
            self._portal.launch(future, work, deadline.left)
            return wait_for(self._portal, future, deadline)
        except BaseException as error:
            if error is not future.error:
                self._portal.abandon(future)
            raise


def open_face(
    opener: Callable[[], AbstractAsyncContextManager[CoreT]],
    make_face: MakeFace[CoreT, FaceT],
    timeout: float | None,
    portal: Portal | None = None,
) -> FaceT:
    """Open an object of the core on the I/O thread, or leave nothing open."""
    deadline, handle = CallTimeout(timeout, "it did not open"), Handle(opener, portal)
    try:
        handle.open()
        await_done(handle.opened, deadline)
        return make_face(handle)
    except BaseException:
        _abort(handle)
        raise


def _abort(handle: Handle[Any]) -> None:
    handle.abort()
    if handle.portal.has_started and not handle.portal.is_inherited:
        handle.closed.wait(ABORT_SECONDS)
    handle.finish()
