"""How plain threads wait for the portal's thread, and open and close what lives there."""

import math
import threading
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


class Deadline:
    """A call's `timeout`, over all its waits."""

    def __init__(self, timeout: float | None, what: str) -> None:
        self._timeout = math.inf if timeout is None else require_seconds_or_zero("timeout", timeout)
        self._deadline, self._what = time.monotonic() + self._timeout, what

    @property
    def left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def error(self) -> TimeoutError:
        return TimeoutError(f"{self._what} within {self._timeout:g} s")


def wait_for(portal: Portal, call: Future[T], deadline: Deadline) -> T:
    """The call has its own deadline, so that its outcome and a timeout never cross."""
    try:
        call.wait()
    except BaseException:
        portal.cancel(call)
        raise
    if call.timed_out:
        raise deadline.error()
    return call.result()


class Closable(Face[CoreT]):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave(error, None)

    def close(self, *, timeout: float | None = None) -> None:
        """Finish what is under way, within `close_timeout`, and close. It may be repeated.

        After a shorter `timeout` it hurries, as on Ctrl-C, and raises TimeoutError.
        """
        self._leave(None, timeout)

    def _leave(self, body_error: BaseException | None, timeout: float | None) -> None:
        deadline, handle = Deadline(timeout, "it did not close cleanly"), self._handle
        if self._portal.is_inherited:
            return
        try:
            self._portal.closing_threads.add(threading.get_ident())
            handle.leave(body_error)
            await_done(handle.closed, deadline)
        except BaseException:
            handle.hurry()
            handle.closed.wait()
            raise
        finally:
            self._portal.closing_threads.discard(threading.get_ident())
            self._after_close()
        handle.finish()

    def _after_close(self) -> None:
        """End what the face itself has started."""

    def _run(self, work: Callable[[], Awaitable[T]], timeout: float | None, what: str) -> T:
        deadline = Deadline(timeout, what)
        return wait_for(self._portal, self._portal.start(work, deadline.left), deadline)


async def unless_idle(is_idle: Callable[[], bool], work: Callable[[], Awaitable[None]]) -> None:
    """Work that has nothing to wait for beats any timeout, even 0."""
    with trio.CancelScope(shield=is_idle()):
        await work()


def open_face(
    opening: AbstractAsyncContextManager[CoreT],
    make_face: MakeFace[CoreT, FaceT],
    timeout: float | None,
    portal: Portal | None = None,
) -> FaceT:
    deadline = Deadline(timeout, "it did not open")
    handle = Handle(opening, portal)
    try:
        await_done(handle.opened, deadline)
        return make_face(handle)
    except BaseException:
        handle.hurry()
        handle.closed.wait()
        handle.finish()
        raise


def await_done(call: Future[Any], deadline: Deadline) -> None:
    if not call.wait(deadline.left):
        raise deadline.error()
