"""The producer, for asyncio."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from .._model.errors import ClosedError
from .._model.message import MessageId
from .._model.statistics import ProducerStatistics
from .._produce import producer
from .._session.lifecycle import YIELD_INTERVAL_SECONDS
from .._threads.handle import Handle
from .._threads.producer import ProducerBridge, Waiter
from .._threads.staging import Posted
from ._waiting import Closable, wait_for


class Receipt(Posted):
    """The outcome of an `enqueue`. Waiting for it is optional."""

    __slots__ = ()

    async def wait(self) -> MessageId | None:
        """Return or raise as `Producer.send` would have. It may be repeated, after a close too."""
        if not self._is_stored:
            with suppress(ClosedError):  # a close gives every message its outcome
                await wait_for(self._portal, self._portal.start(self._await_outcome))
        return self._outcome()


class Producer(Closable[producer.Producer]):
    """As `dagwatch.Producer`."""

    def __init__(self, handle: Handle[producer.Producer]) -> None:
        super().__init__(handle)
        self._outbox = ProducerBridge(self._portal, self._core, Receipt)
        self._next_yield = 0.0
        self._giving_way = 0

    async def send(
        self,
        value: bytes | None,
        *,
        key: str | None = None,
        properties: Mapping[str, str] | None = None,
        event_time: datetime | None = None,
        deliver_at: datetime | None = None,
    ) -> MessageId | None:
        """Return once the message is stored. A send that is cancelled may still be stored."""
        if self._giving_way:
            await self._give_way()
        posted = self._outbox.post(value, key, properties, event_time, deliver_at)
        if isinstance(posted, Waiter):
            await self._wait_in_line(posted)
            posted = posted.posted
        return await posted.wait()

    async def enqueue(
        self,
        value: bytes | None,
        *,
        key: str | None = None,
        properties: Mapping[str, str] | None = None,
        event_time: datetime | None = None,
        deliver_at: datetime | None = None,
    ) -> Receipt:
        """Like `send`, but wait only for room in the buffer. If cancelled, it queued nothing."""
        if self._giving_way or time.perf_counter() >= self._next_yield:
            await self._give_way()
        posted = self._outbox.post(value, key, properties, event_time, deliver_at)
        if isinstance(posted, Waiter):
            await self._wait_in_line(posted)
            posted = posted.posted
        return posted

    async def enqueue_many(
        self, values: Iterable[bytes | None], *, keys: Iterable[str | None] | None = None
    ) -> None:
        """Queue many messages, which is the cheapest way. `flush` reports their failures."""
        if self._giving_way or time.perf_counter() >= self._next_yield:
            await self._give_way()
        await self._wait_in_line(self._outbox.post_many(values, keys))

    async def flush(self) -> None:
        """Wait for every earlier send, and raise the first failure that nothing else has."""
        if self._giving_way:
            await self._give_way()
        if self._outbox.line:
            await self._wait_in_line(self._outbox.post_many([], None))
        await self._run(self._core.flush)

    def statistics(self) -> ProducerStatistics:
        return self._portal.call(self._core.statistics)

    async def _wait_in_line(self, posting: Waiter[Any]) -> None:
        with posting:
            while call := posting.next_wait():
                await wait_for(self._portal, call)

    async def _give_way(self) -> None:
        """Let other tasks run. Calls that they make meanwhile do so too, and keep their order.

        It comes before queueing, since asyncio cannot shield it from a cancellation.
        """
        self._giving_way += 1
        try:
            await asyncio.sleep(0)
        finally:
            self._giving_way -= 1
        self._next_yield = time.perf_counter() + YIELD_INTERVAL_SECONDS
