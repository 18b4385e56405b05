"""The checkpoint consumer as a member of a group. `group_reader.py` has the model."""

import inspect
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import trio

from .._consume.consumer import Consumer, require_batch
from .._consume.membership import LEAVE_TIMEOUT_SECONDS
from .._consume.options import SubscriptionOptions
from .._consume.poll_watchdog import PollWatchdog, Stall
from .._consume.topic_consumer import TopicState
from .._model.errors import ClosedError, DagwatchError, EndOfStream
from .._model.events import Evicted
from .._model.generics import ValueT_co
from .._model.log import log
from .._model.message import Message
from .._model.names import TopicName
from .._model.statistics import ConsumerStatistics
from .._session.pool import ConnectionPool
from .checkpoint import Checkpoint
from .consumer import CheckpointConsumer
from .group_reader import GroupReader
from .store import CheckpointStore, StoreCalls, finish_call, make_call, make_plain_calls
from .store_access import StoreAccess


def store_access(consumer: Consumer[Any]) -> StoreAccess | None:
    """For a face: the way to a consumer's store, or None if it is in no group."""
    return consumer._access if isinstance(consumer, GroupConsumer) else None


class GroupConsumer(CheckpointConsumer[ValueT_co]):
    """A checkpoint consumer that shares its topic with a group, and calls the group's store.

    It has receives of its own, so that those of the other consumers pay nothing for the store.
    """

    def __init__(
        self,
        pool: ConnectionPool,
        topic: TopicName,
        options: SubscriptionOptions,
        store: CheckpointStore,
        *,
        create: bool,
        start_ms: int,
    ) -> None:
        # All that its direct base sets up is for reading a whole topic alone.
        Consumer.__init__(self, pool, str(topic), options)
        self._group = GroupReader(self._shared, topic, options, create=create)
        self._session, self._start_ms = self._group.watch, start_ms
        self._access = StoreAccess(self._group, store, self._needs_the_caller)
        self._store_lock = trio.Lock()
        self._poll_watchdog: PollWatchdog | None = None

    @property
    def _topics(self) -> tuple[GroupReader]:
        return (self._group,)

    def checkpoint(self) -> Checkpoint:
        raise RuntimeError("a member of a group has no checkpoint of the whole topic; use save()")

    @trio.lowlevel.enable_ki_protection
    async def save(self) -> None:
        await self._call_store(self._access.begin_save())

    def statistics(self) -> ConsumerStatistics:
        statistics = self._consumer_statistics()
        statistics["evictions"] = self._group.counts.evictions
        return ConsumerStatistics(**statistics)

    # Receiving.

    @trio.lowlevel.enable_ki_protection
    async def __anext__(self) -> Message[ValueT_co]:
        try:
            return await self.receive()
        except (EndOfStream, ClosedError):
            raise StopAsyncIteration from None

    @trio.lowlevel.enable_ki_protection
    async def receive(self) -> Message[ValueT_co]:
        if time.perf_counter() < self._next_yield:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await self._yield()
        while True:
            if self._needs_the_caller():
                await self._call_store(self._access.begin_receive())
            if (message := super().receive_nowait()) is not None:
                return message
            await self._wait_for_messages(1, 0)

    @trio.lowlevel.enable_ki_protection
    def receive_nowait(self) -> Message[ValueT_co] | None:
        access = self._access
        if self._needs_the_caller() and not (access.is_async or self._store_lock.locked()):
            access.is_async = not make_plain_calls(access.begin_receive().next)
        return super().receive_nowait()

    @trio.lowlevel.enable_ki_protection
    async def receive_batch(
        self, max_messages: int = 500, *, max_wait: float = 0
    ) -> list[Message[ValueT_co]]:
        require_batch(max_messages, max_wait)
        await self._yield()
        batch: list[Message[ValueT_co]] = []
        with suppress(EndOfStream):
            while not batch:
                if self._needs_the_caller():
                    await self._call_store(self._access.begin_receive())
                await self._wait_for_messages(max_messages, max_wait)
                batch = self._inbox.take(max_messages)
        return batch

    def _needs_the_caller(self) -> bool:
        return self._group.is_due and not self._is_stopping

    async def _call_store(self, calls: StoreCalls) -> None:
        async with self._store_lock:
            result = None
            while (call := calls.next(result)) is not None:
                if inspect.isawaitable(result := make_call(call)):
                    result = await finish_call(result)

    # Eviction by `max_poll_interval`, whose model is in `poll_watchdog.py`.

    def _find_stalls(self) -> Iterator[Stall]:
        inbox, group = self._inbox, self._group
        if group.state is not TopicState.ACTIVE:
            return
        yield from group.stalled_hand_overs()
        if inbox.is_open and not self._batches_waiting:
            if inbox:
                yield Stall("messages have waited, with no receive,", inbox.taken)
            if group.awaits_the_store:
                yield Stall("the store's calls have waited for a receive", group.store_calls)

    def _evict(self, reason: str) -> None:
        log.warning(
            "%s gives up its segments: %s; raise max_poll_interval if that is expected",
            self._status.name,
            reason,
        )
        self._group.counts.evictions += 1
        self._health.note_eviction(reason)
        self._group.evict()
        self._status.emit(Evicted, reason=reason)

    def _on_demand(self) -> None:
        self._group.note_demand()

    # Opening and closing.

    def _is_exhausted(self) -> bool:
        return False

    async def _open(self) -> None:
        await Consumer._open(self)
        self._group.watch.start()
        await self._wait_for_sessions()
        if (interval := self._group.options.max_poll_interval) is not None:
            timers = self._pool.timers
            self._poll_watchdog = PollWatchdog(timers, interval, self._find_stalls, self._evict)
            self._poll_watchdog.start()
        self._group.begin(self._start_ms)
        await self._wait_for_sessions()

    async def _flush(self) -> None:
        self._status.forget_outage()
        self._group.drop_segments()
        with trio.move_on_after(LEAVE_TIMEOUT_SECONDS):
            await self._group.controller.leave()

    def _release(self, cause: DagwatchError) -> None:
        if self._poll_watchdog:
            self._poll_watchdog.stop()
        Consumer._release(self, cause)
