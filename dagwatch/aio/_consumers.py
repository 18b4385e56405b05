"""The three consumers, for asyncio."""

import asyncio
import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from .._checkpoint import consumer as checkpoints
from .._consume import subscription_consumers as subscribers
from .._consume.consumer import require_batch
from .._consume.process import Handler
from .._model.errors import ClosedError, EndOfStream
from .._model.message import Message
from .._session.lifecycle import YIELD_INTERVAL_SECONDS
from .._threads.consumer import (
    Acking,
    Checkpointing,
    ConsumerT,
    Nacking,
    Receiving,
    SubscriberT,
    Turn,
    bridged_process,
)
from ._waiting import Closable, done, wait_for


class _Consumer(Receiving[ConsumerT], Closable[ConsumerT]):
    _next_yield = 0.0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        if time.perf_counter() < self._next_yield and (message := self._pop()):
            return message
        self._portal.refuse_if_inherited()
        try:
            return await self.receive()
        except (EndOfStream, ClosedError):
            raise StopAsyncIteration from None

    async def receive(self) -> Message:
        """Wait for the next message. If this is cancelled or times out, no message is lost."""
        if time.perf_counter() >= self._next_yield:
            await self._yield()
        while (message := self._pop()) is None:
            await wait_for(self._portal, self._supply(1, 0))
        return message

    async def receive_batch(self, max_messages: int = 500, *, max_wait: float = 0) -> list[Message]:
        """Wait for one message, and then up to `max_wait` seconds for more. At the end, []."""
        require_batch(max_messages, max_wait)
        if time.perf_counter() >= self._next_yield:
            await self._yield()
        batch = self._take_if_full(max_messages)
        with suppress(EndOfStream):
            while not batch:
                await wait_for(self._portal, self._supply(max_messages, max_wait))
                batch = self._inbox.take(max_messages)
        return batch

    async def _yield(self) -> None:
        await asyncio.sleep(0)
        self._next_yield = time.perf_counter() + YIELD_INTERVAL_SECONDS


class _Subscriber(_Consumer[SubscriberT], Acking[SubscriberT]):
    async def commit(self) -> None:
        """Wait until the broker has confirmed every earlier ack, or raise CommitError."""
        await self._run(self._core.commit)

    async def process(self, handler: Handler, *, concurrency: int = 1, attempts: int = 1) -> None:
        """As `dagwatch.StreamConsumer.process`. Each handler is a task on this loop."""
        loop, turns = asyncio.get_running_loop(), asyncio.Queue[Turn | BaseException | None]()
        running: set[asyncio.Task[None]] = set()

        def offer(news: Turn | None) -> None:
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(turns.put_nowait, news)

        work = bridged_process(self._portal, self._core, handler, concurrency, attempts, offer)
        call = self._portal.start(work)
        call.when_done(lambda: offer(None))
        try:
            while (turn := await turns.get()) is not None:
                if isinstance(turn, BaseException):
                    raise turn
                running.add(task := loop.create_task(_handle(handler, turn, turns.put_nowait)))
                task.add_done_callback(running.discard)
            if running:  # a close does not wait for them
                await asyncio.wait(running)
        except BaseException:
            # The handlers first, since their messages may go to another consumer afterwards.
            try:
                for task in running:
                    task.cancel()
                if running:
                    await asyncio.wait(running)
            finally:
                self._portal.cancel(call)
            await done(call)
            raise
        if not call.was_cut_short:  # a close ends it quietly, even one that takes the portal along
            call.result()


async def _handle(handler: Handler, turn: Turn, interrupt: Callable[[BaseException], None]) -> None:
    try:
        if inspect.isawaitable(outcome := handler(turn.message)):
            await outcome
    except Exception as error:
        turn.report(error)
    except BaseException as error:
        interrupt(error)
    else:
        turn.report(None)


class QueueConsumer(_Subscriber[subscribers.QueueConsumer], Nacking):
    """As `dagwatch.QueueConsumer`."""


class StreamConsumer(_Subscriber[subscribers.StreamConsumer]):
    """As `dagwatch.StreamConsumer`."""


class CheckpointConsumer(_Consumer[checkpoints.CheckpointConsumer], Checkpointing):
    """As `dagwatch.CheckpointConsumer`."""
