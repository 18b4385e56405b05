"""The checkpoint consumer, alone and in a group, for asyncio."""

import asyncio
import inspect
from contextlib import suppress
from typing import Any

from .._checkpoint import consumer as checkpoints
from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.group_consumer import store_access
from .._checkpoint.store import StoreCalls, make_plain_calls, not_in_a_group
from .._model.errors import ClosedError
from .._model.generics import ValueT_co
from .._model.message import Message
from .._threads.handle import Handle
from ._consumers import BaseConsumer


class CheckpointConsumer(BaseConsumer[checkpoints.CheckpointConsumer[Any], ValueT_co]):
    """Reads a topic, each key in order, from positions that the application keeps.

    Get one from `Client.open_checkpoint_consumer`. In a group it reads its share of the segments.
    """

    def checkpoint(self) -> Checkpoint:
        """Return the position after every message returned so far, so take it after processing.

        Raises:
            RuntimeError: It is in a group, whose positions `save` stores.
        """
        return self._portal.call(self._core.checkpoint)

    async def save(self) -> None:
        """Give the group's store the positions after every message returned so far.

        It calls `store.save` once, in this task, unless nothing has changed. If you roll that back
        afterwards, close the consumer. An exception of the store comes out as itself.

        Raises:
            RuntimeError: It is in no group.
            ClosedError: The consumer is closed. After a fatal error, that is raised instead.
        """
        raise not_in_a_group()


class GroupConsumer(CheckpointConsumer[ValueT_co]):
    """A member of a group, whose receives also make the calls to the store that are due."""

    def __init__(self, handle: Handle[checkpoints.CheckpointConsumer[Any]]) -> None:
        super().__init__(handle)
        store = store_access(self._core)
        assert store is not None
        self._store, self._lock = store, asyncio.Lock()

    async def __anext__(self) -> Message[ValueT_co]:
        with suppress(ClosedError):  # which ends the iteration, below
            await self._before_waiting()
        return await super().__anext__()

    async def receive(self) -> Message[ValueT_co]:
        await self._before_waiting()
        return await super().receive()

    async def receive_batch(
        self, max_messages: int = 500, *, max_wait: float = 0
    ) -> list[Message[ValueT_co]]:
        await self._before_waiting()
        return await super().receive_batch(max_messages, max_wait=max_wait)

    def receive_nowait(self) -> Message[ValueT_co] | None:
        if self._store.is_due() and not (self._store.is_async or self._lock.locked()):
            calls = self._portal.call(self._store.begin_receive)
            if not make_plain_calls(lambda result: self._portal.call(calls.next, result)):
                self._store.is_async = True
        return super().receive_nowait()

    async def save(self) -> None:
        await self._call_store(self._portal.call(self._store.begin_save))

    async def _before_waiting(self) -> None:
        if self._store.is_due():
            await self._call_store(self._portal.call(self._store.begin_receive))

    async def _call_store(self, calls: StoreCalls) -> None:
        # `portal.call` does not give way, so no cancellation can part a call from its result.
        async with self._lock:
            result = None
            while (call := self._portal.call(calls.next, result)) is not None:
                result = call()
                if inspect.isawaitable(result):
                    result = await result
