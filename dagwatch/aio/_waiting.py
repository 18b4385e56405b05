"""How asyncio tasks wait for the I/O thread, and open and close what lives there."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from itertools import groupby
from operator import methodcaller
from typing import Any, TypeVar

from .._threads.callbacks import LAST_RECORDS_SECONDS
from .._threads.future import Future
from .._threads.handle import CoreT, Face, FaceT, Handle, MakeFace
from .._threads.portal import Portal

T = TypeVar("T")


def call_soon_on(loop: asyncio.AbstractEventLoop, function: Callable[[], object]) -> None:
    """From any thread. Once the loop is closed, nobody is left to be told."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(function)


def done(future: Future[Any]) -> Awaitable[None]:
    """Wait for a future, and leave it alone if this is cancelled."""

    def wake() -> None:
        if not waiter.done():
            waiter.set_result(None)

    waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    future.when_done(lambda: call_soon_on(waiter.get_loop(), wake))
    return waiter


def wake_all(waiters: list[asyncio.Future[None]]) -> None:
    """From any thread, with one crossing for those of the same loop."""

    def wake(some: list[asyncio.Future[None]]) -> None:
        for waiter in some:
            if not waiter.done():
                waiter.set_result(None)

    for loop, some in groupby(waiters, methodcaller("get_loop")):
        call_soon_on(loop, partial(wake, list(some)))


async def wait_for(portal: Portal, future: Future[T]) -> T:
    """The result of a task on the I/O thread, which is cancelled if this is."""
    try:
        await done(future)
    except asyncio.CancelledError:
        portal.abandon(future)
        raise
    return future.result()


class Closable(Face[CoreT]):
    """An open object of `aio`, which may also be closed before its block ends."""

    async def aclose(self) -> None:
        """Finish what is under way, within the client's `close_timeout`, and close.

        It may be repeated. If it is cancelled, it gives up on what is unconfirmed within a second.

        Raises:
            SendError: A message was not stored, and no other call has said so.
            CommitError: Acks were not confirmed.
            DagwatchError: The fatal error that has stopped it, if no call has raised that.
            DagwatchError: The fatal error that stopped the object, if no call has raised it.
        """
        await _leave(self._handle, None)

    async def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        return await wait_for(self._portal, self._portal.start(work))


@asynccontextmanager
async def opened(
    opening: AbstractAsyncContextManager[CoreT],
    make_face: MakeFace[CoreT, FaceT],
    portal: Portal | None = None,
) -> AsyncIterator[FaceT]:
    """Mirror a block of the core, which is entered and left on the I/O thread."""
    handle = Handle(lambda: opening, portal)
    try:
        handle.open()
        await done(handle.opened)
        yield make_face(handle)
    except BaseException as error:
        await _leave(handle, error)
        raise
    await _leave(handle, None)


async def _leave(handle: Handle[Any], body_error: BaseException | None) -> None:
    if handle.portal.is_inherited:
        return
    if not handle.portal.has_started:  # the process could start no thread
        handle.abort()
    elif isinstance(body_error, GeneratorExit):  # it is being collected, and cannot wait
        handle.leave(body_error)
        return
    else:
        await _close(handle, body_error)
    handle.finish(timeout=0)


async def _close(handle: Handle[Any], body_error: BaseException | None) -> None:
    try:
        await asyncio.sleep(0)  # for the sends that were called earlier, and have given way
        handle.leave(body_error)
        await _closed(handle)
    except asyncio.CancelledError:
        handle.abort()
        await _closed(handle)
        handle.finish(timeout=0)
        raise


async def _closed(handle: Handle[Any]) -> None:
    await done(handle.closed)
    if (last_records := handle.last_records) is not None:
        with suppress(TimeoutError):
            async with asyncio.timeout(handle.time_for_callbacks(LAST_RECORDS_SECONDS)):
                await done(last_records)
