"""Receiving, which is the same for every kind of consumer."""

import time
from contextlib import suppress
from typing import Any, Self

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._model.arguments import require_int, require_seconds_or_zero
from .._model.errors import ClosedError, DagwatchError, EndOfStream
from .._model.layout import Layout
from .._model.message import Message, time_from_ms
from .._model.names import TopicName
from .._model.statistics import ConsumerStatistics
from .._session.lifecycle import YIELD_INTERVAL_SECONDS, Resource
from .._session.pool import ConnectionPool
from .._topic.dag_watch import DagWatch
from .segment_consumer import SegmentConsumer
from .topic_consumer import TopicConsumer


def require_batch(max_messages: object, max_wait: object) -> None:
    require_int("max_messages", max_messages, 1)
    require_seconds_or_zero("max_wait", max_wait)


class Consumer(Resource):
    """While messages are buffered, its calls let other tasks run once a millisecond only."""

    _session: DagWatch
    _engine: TopicConsumer[SegmentConsumer]

    def __init__(self, pool: ConnectionPool, topic: TopicName, *, create: bool) -> None:
        super().__init__(pool, "consumer", str(topic))
        self._session = DagWatch(pool, self._status, topic, create=create, on_layout=self._follow)
        self._token = trio.lowlevel.current_trio_token()
        self._paused = self._stopping = False
        self._gathering = 0
        self._next_yield = 0.0

    def __aiter__(self) -> Self:
        return self

    @trio.lowlevel.enable_ki_protection
    async def __anext__(self) -> Message:
        # What `receive` does for all but the first message of an entry, in fewer calls.
        inbox = self._engine.inbox
        if inbox.ready and inbox.is_open and time.perf_counter() < self._next_yield:
            await checkpoint_if_cancelled()
            message = inbox.last_taken = inbox.ready.popleft()
            return message
        try:
            return await self.receive()
        except (EndOfStream, ClosedError):
            raise StopAsyncIteration from None

    @trio.lowlevel.enable_ki_protection
    async def receive(self) -> Message:
        """Wait for the next message. If this is cancelled, no message is lost.

        Raises EndOfStream after `stop`.
        """
        if time.perf_counter() < self._next_yield:
            await checkpoint_if_cancelled()
        else:
            await self._yield()
        while (message := self.receive_nowait()) is None:
            await self._status.wait_for_change()
            self._next_yield = time.perf_counter() + YIELD_INTERVAL_SECONDS
        return message

    @trio.lowlevel.enable_ki_protection
    def receive_nowait(self) -> Message | None:
        """The next message, or None if none is buffered."""
        inbox = self._engine.inbox
        if not (inbox.ready and inbox.is_open):
            self._fill(1)
        return inbox.pop()

    @trio.lowlevel.enable_ki_protection
    async def receive_batch(self, max_messages: int = 500, *, max_wait: float = 0) -> list[Message]:
        """Wait for one message, and then up to `max_wait` seconds for more. At the end, [].

        It returns sooner with `max_buffer_bytes` of them. If it is cancelled, no message is lost.
        """
        require_batch(max_messages, max_wait)
        await self._yield()
        batch: list[Message] = []
        with suppress(EndOfStream):
            while not batch:
                await self._await_supply(max_messages, max_wait)
                batch = self._engine.inbox.take(max_messages)
        return batch

    def pause(self) -> None:
        """Hand out nothing until `resume`. The consumer keeps its segments, and acks go on."""
        self._paused = True
        self._reconsider()

    def resume(self) -> None:
        self._paused = False
        self._reconsider()

    def stop(self) -> None:
        """End iteration, and let `process` finish. It is safe in any thread or signal handler."""
        self._stopping, self._engine.inbox.is_open = True, False
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._reconsider)

    def statistics(self) -> ConsumerStatistics:
        return ConsumerStatistics(**self._consumer_statistics())

    def _consumer_statistics(self) -> dict[str, Any]:
        engine, last = self._engine, self._engine.inbox.last_taken
        basics = self._basic_statistics()
        if not (basics["waiting_for"] or self._status.is_closed):
            basics["waiting_for"] = "it is paused" if self._paused else engine.waiting_for
        return basics | {
            "received": engine.inbox.taken,
            "bytes_received": engine.inbox.taken_bytes,
            "buffered_bytes": engine.buffered_bytes,
            "unacked": engine.unacked,
            "gaps": engine.losses.gaps,
            "corrupt_entries": engine.losses.corrupt_entries,
            "bytes_read": engine.reads.bytes,
            "read_sizes": dict(sorted(engine.reads.sizes.items())),
            "reads_cut_short": engine.reads.cut_short,
            "storage_errors": engine.reads.storage_errors,
            "last_publish_time": last and time_from_ms(last._info.publish_ms),
        }

    async def _yield(self) -> None:
        await trio.lowlevel.checkpoint()
        self._next_yield = time.perf_counter() + YIELD_INTERVAL_SECONDS

    def _fill(self, count: int) -> bool:
        """Get messages ready, and take nothing. Returns whether waiting could bring more."""
        self._status.check_open()
        if self._stopping:
            raise EndOfStream(f"{self._status.name} was stopped")
        if self._paused:
            return True
        self._on_demand()
        engine = self._engine
        could_grow = engine.inbox.fill(count)
        if could_grow and engine.is_exhausted:
            if not engine.inbox.ready:
                engine.conclude()
            return False
        return could_grow

    async def _await_supply(self, count: int, max_wait: float) -> None:
        """Until there is something to take, and then up to `max_wait` for `count` messages."""
        inbox = self._engine.inbox
        while True:
            could_grow = self._fill(count)
            if (inbox.ready or inbox.errors) and not self._paused:
                break
            await self._status.wait_for_change()
        if could_grow and max_wait:
            await self._gather(count, max_wait)

    def _on_demand(self) -> None:
        """The application asks for a message."""

    async def _gather(self, count: int, seconds: float) -> None:
        # The messages stay in the inbox, where a cancellation or a hand-over finds them.
        self._gathering += 1
        try:
            with trio.move_on_after(seconds):
                while self._fill(count):
                    await self._status.wait_for_change()
            await trio.lowlevel.checkpoint_if_cancelled()
        finally:
            self._gathering -= 1
        self._fill(count)

    def _reconsider(self) -> None:
        self._engine.inbox.is_open = not (self._paused or self._stopping or self._status.is_closing)
        self._status.wake()

    def _follow(self, layout: Layout) -> None:
        self._engine.follow(layout)

    def _begin_close(self) -> None:
        super()._begin_close()
        self._reconsider()

    def _release(self, cause: DagwatchError) -> None:
        self._reconsider()
        self._engine.stop()
