"""How asyncio tasks wait for the portal's thread, and open and close what lives there."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, TypeVar

from .._faces.call import Call
from .._faces.holding import CoreT, Face, FaceT, Holding, MakeFace
from .._faces.portal import Portal
from .._model.errors import CommitError, SendError

log = logging.getLogger("dagwatch")

T = TypeVar("T")


def done(call: Call[Any]) -> Awaitable[None]:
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


async def wait_for(portal: Portal, call: Call[T]) -> T:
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


class Closing(Face[CoreT]):
    async def aclose(self) -> None:
        """Finish what is under way, within `close_timeout`, and close. It may be repeated."""
        await _leave(self._holding, None)

    async def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        return await wait_for(self._portal, self._portal.start(work))


@asynccontextmanager
async def opened(
    opening: AbstractAsyncContextManager[CoreT],
    make_face: MakeFace[CoreT, FaceT],
    portal: Portal | None = None,
) -> AsyncIterator[FaceT]:
    holding = Holding(opening, portal)
    try:
        await done(holding.opened)
        yield make_face(holding)
    except BaseException as error:
        await _leave(holding, error)
        raise
    await _leave(holding, None)


async def _leave(holding: Holding[Any], body_error: BaseException | None) -> None:
    if holding.portal.is_inherited:
        return
    if isinstance(body_error, GeneratorExit):  # it is being collected, and cannot wait
        holding.leave(body_error)
        return
    try:
        await asyncio.sleep(0)  # for the sends that were called earlier, and have given way
        holding.leave(body_error)
        await done(holding.closed)
    except asyncio.CancelledError:
        holding.hurry()
        await done(holding.closed)
        raise
    holding.finish()
