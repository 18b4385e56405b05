"""How asyncio tasks wait for the portal's thread, and open and close what lives there."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, TypeVar

from .._model.errors import CommitError, SendError
from .._model.log import log
from .._threads.future import Future
from .._threads.handle import CoreT, Face, FaceT, Handle, MakeFace
from .._threads.portal import Portal

T = TypeVar("T")


def done(call: Future[Any]) -> Awaitable[None]:
    """Cancelling this leaves the call alone."""

    def wake() -> None:
        if not future.done():
            future.set_result(None)

    def cross() -> None:
        with suppress(RuntimeError):  # the loop is closed
            future.get_loop().call_soon_threadsafe(wake)

    future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    call.when_done(cross)
    return future


async def wait_for(portal: Portal, call: Future[T]) -> T:
    try:
        await done(call)
    except asyncio.CancelledError:
        portal.cancel(call)
        call.when_done(lambda: _log_if_news(call.error))
        raise
    return call.result()


def _log_if_news(error: BaseException | None) -> None:
    # These are raised only once, and the cancellation has taken this one's place.
    if isinstance(error, SendError | CommitError):
        log.warning("as a call was cancelled: %s", error)


class Closable(Face[CoreT]):
    async def aclose(self) -> None:
        """Finish what is under way, within `close_timeout`, and close. It may be repeated."""
        await _leave(self._handle, None)

    async def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        return await wait_for(self._portal, self._portal.start(work))


@asynccontextmanager
async def opened(
    opening: AbstractAsyncContextManager[CoreT],
    make_face: MakeFace[CoreT, FaceT],
    portal: Portal | None = None,
) -> AsyncIterator[FaceT]:
    handle = Handle(opening, portal)
    try:
        await done(handle.opened)
        yield make_face(handle)
    except BaseException as error:
        await _leave(handle, error)
        raise
    await _leave(handle, None)


async def _leave(handle: Handle[Any], body_error: BaseException | None) -> None:
    if handle.portal.is_inherited:
        return
    if isinstance(body_error, GeneratorExit):  # it is being collected, and cannot wait
        handle.leave(body_error)
        return
    try:
        await asyncio.sleep(0)  # for the sends that were called earlier, and have given way
        handle.leave(body_error)
        await done(handle.closed)
    except asyncio.CancelledError:
        handle.hurry()
        await done(handle.closed)
        raise
    handle.finish()
