"""Runs the core's `process` with a handler that lives on the caller's side."""

from collections.abc import Awaitable, Callable

import trio

from .._consume.subscriber import Subscriber, require_processing
from .._model.message import Message
from .portal import Portal


class Turn:
    """One run of the handler. One that is never reported leaves its message to be taken again."""

    def __init__(self, portal: Portal, message: Message) -> None:
        self.message = message
        self._portal, self._done = portal, trio.Event()
        self._error: Exception | None = None
        self._is_awaited = True

    def report(self, error: Exception | None) -> None:
        self._error = error
        self._portal.soon(lambda: self._is_awaited and self._done.set())

    async def wait(self) -> None:
        try:
            await self._done.wait()
        except trio.Cancelled:
            self._is_awaited = False
            if not self._done.is_set():
                raise
        if self._error is not None:
            raise self._error


def bridged_process(
    portal: Portal,
    consumer: Subscriber,
    handler: object,
    concurrency: int,
    attempts: int,
    offer: Callable[[Turn], object],
) -> Callable[[], Awaitable[None]]:
    """`offer` is called on the portal's thread, and must pass the turn on."""

    async def bridge(message: Message) -> None:
        offer(turn := Turn(portal, message))
        await turn.wait()

    require_processing(handler, concurrency, attempts)
    consumer._check_open()
    return lambda: consumer.process(bridge, concurrency=concurrency, attempts=attempts)
