"""How asyncio tasks wait for the portal's thread, and open and close what lives there."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar

from .._faces.holding import CoreT, Face, FaceT, Holding, MakeFace
from .._faces.portal import Call, Portal
from .._model.errors import CommitError, SendError

log = logging.getLogger("dagwatch")

T = TypeVar("T")


async def wait_for(portal: Portal, call: Call[T]) -> T:
    try:
        await asyncio.wrap_future(call.done)
    except asyncio.CancelledError:
        portal.cancel(call)
        call.done.add_done_callback(lambda _: _log_if_news(call.error))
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
        await asyncio.wrap_future(holding.opened.done)
        yield make_face(holding)
    except BaseException as error:
        await _leave(holding, error)
        raise
    await _leave(holding, None)


async def _leave(holding: Holding[Any], body_error: BaseException | None) -> None:
    if holding.portal.is_inherited:
        return
    holding.leave(body_error)
    if isinstance(body_error, GeneratorExit):  # it is being collected, and cannot wait
        return
    try:
        await asyncio.wrap_future(holding.closed.done)
    except asyncio.CancelledError:
        holding.hurry()
        await asyncio.wrap_future(holding.closed.done)
        raise
    holding.finish()
