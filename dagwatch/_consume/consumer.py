"""Receiving, which is the same for every kind of consumer.

A consumer owns one inbox, one memory budget and its `TopicConsumer`s. Their segment consumers
fetch entries ahead, within the budget, and announce them to the inbox. An entry is decoded only
when the application asks for a message and none is ready:

    receive -> Consumer._fill -> Inbox.fill -> a segment consumer decodes its next entry
            -> Inbox.pop

A message is handed out in one step, with no `await` after it, so a cancelled receive loses none.
"""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Generic, Self

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._model.arguments import require_int, require_seconds_or_zero
from .._model.errors import ClosedError, DagwatchError, EndOfStream
from .._model.generics import AnyValueT_co
from .._model.message import Message
from .._model.statistics import ConsumerStatistics
from .._model.times import time_from_ms
from .._session.lifecycle import YIELD_INTERVAL_SECONDS, Resource
from .._session.pool import ConnectionPool
from .._session.status import Wait
from .flow import Budget
from .handed_out import HandedOut
from .health import Health
from .inbox import Inbox
from .options import ConsumerOptions
from .topic_consumer import SharedParts, TopicConsumer
from .topic_counts import Totals


def require_batch(max_messages: object, max_wait: object) -> None:
    """Check the arguments of `receive_batch`."""
    require_int("max_messages", max_messages, 1)
    require_seconds_or_zero("max_wait", max_wait)


class Consumer(Resource, Generic[AnyValueT_co]):
    """The base of the three public consumers: receiving, pausing, stopping and statistics.

    Yielding to trio's scheduler costs more than handing out a message. So while messages are
    buffered, a receive always checks for cancellation, but yields only once a millisecond.
    """

    def __init__(self, pool: ConnectionPool, topic: str | None, options: ConsumerOptions) -> None:
        super().__init__(pool, "consumer", topic)
        self._inbox = Inbox(options.max_buffer_bytes, self._status.wake)
        budget = Budget(options)
        self._shared = SharedParts(
            pool,
            self._status,
            options,
            self._inbox,
            budget,
            HandedOut(self._inbox),
        )
        self._health = Health(self)
        self._totals = Totals()
        self._token = trio.lowlevel.current_trio_token()
        # These are two flags and not one state, because another thread may set the second at any
        # moment, and a `resume` must not overwrite that.
        self._is_paused = self._is_stopping = False
        self._batches_waiting = 0  # calls of `receive_batch` that are within their `max_wait`
        self._next_yield = 0.0

    def __aiter__(self) -> Self:
        """Iterate as `receive` does, until a `stop`, a close or the end that was asked for."""
        return self

    @trio.lowlevel.enable_ki_protection
    async def __anext__(self) -> Message[AnyValueT_co]:
        # This is `receive` in fewer calls, for the usual case that a message is decoded already.
        inbox = self._inbox
        if inbox.ready and inbox.is_open and time.perf_counter() < self._next_yield:
            await checkpoint_if_cancelled()
            message = inbox.last_taken = inbox.ready.popleft()
            return message
        try:
            return await self.receive()
        except (EndOfStream, ClosedError):
            raise StopAsyncIteration from None

    @trio.lowlevel.enable_ki_protection
    async def receive(self) -> Message[AnyValueT_co]:
        """Wait for the next message, and return it. If this is cancelled, no message is lost.

        Transient faults are retried in the background, so it never raises them.

        Raises:
            EndOfStream: After `stop`, or at the end that `stop_at_end` asked for.
            GapError: With `on_gap="raise"`, once for each gap. The next call goes on.
            CorruptError: With `on_corrupt="raise"`, once for each unreadable entry; and before
                the end, if `stop_at_end` has met a held entry. The next call goes on.
            ClosedError: If the consumer is closed.
            DagwatchError: The fatal error, such as TopicNotFoundError, that has closed it.

        Example:
            with trio.move_on_after(5):
                message = await consumer.receive()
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
    def receive_nowait(self) -> Message[AnyValueT_co] | None:
        """Return the next message, or None if none is buffered or the consumer is paused.

        Raises:
            DagwatchError: As `receive` does, EndOfStream included.
        """
        inbox = self._inbox
        if not (inbox.ready and inbox.is_open):
            self._fill(1)
            return inbox.pop()
        message = inbox.last_taken = inbox.ready.popleft()  # as `pop` would, without the call
        return message

    @trio.lowlevel.enable_ki_protection
    async def receive_batch(
        self, max_messages: int = 500, *, max_wait: float = 0
    ) -> list[Message[AnyValueT_co]]:
        """Wait for a message, and return it with those that follow. Cancelling it loses none.

        Args:
            max_messages: The most to return.
            max_wait: How many seconds to wait for more, once there is one message. The wait ends
                sooner when there are `max_messages`, or `max_buffer_bytes` of them.

        Returns:
            The messages, in the order that `receive` would give. The list is empty only after
            `stop`, or at the end that `stop_at_end` asked for.

        Raises:
            DagwatchError: As `receive` does, but never EndOfStream. A GapError or a CorruptError
                comes from the call after the one that returns the messages before it.

        Example:
            while batch := await consumer.receive_batch(100, max_wait=0.5):
                await store(batch)
        """
        require_batch(max_messages, max_wait)
        await self._yield()
        batch: list[Message[AnyValueT_co]] = []
        with suppress(EndOfStream):
            while not batch:
                await self._wait_for_messages(max_messages, max_wait)
                batch = self._inbox.take(max_messages)
        return batch

    def pause(self) -> None:
        """Hand out no message until `resume`, so that receives and `process` wait.

        The consumer keeps its segments, still fetches up to `max_buffer_bytes`, and sends acks.
        """
        self._is_paused = True
        self._update_inbox()

    def resume(self) -> None:
        """Hand out messages again after `pause`. It does not undo `stop`."""
        self._is_paused = False
        self._update_inbox()

    def stop(self) -> None:
        """Hand out no more messages, for good. It is safe in any thread or signal handler.

        Iteration ends, `receive` raises EndOfStream, and `process` returns once its running
        handlers have finished. The consumer stays open, so it still takes acks and checkpoints.

        Example:
            signal.signal(signal.SIGTERM, lambda *_: consumer.stop())
        """
        self._stop_handing_out()
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._update_inbox)

    def statistics(self) -> ConsumerStatistics:
        """Return a snapshot of the consumer's state and counters. It never raises.

        Its `waiting_for` explains any stall in a sentence, and its `error` is the fatal error.
        """
        return ConsumerStatistics(**self._consumer_statistics())

    def _stop_handing_out(self) -> None:
        self._is_stopping, self._inbox.is_open = True, False

    def _consumer_statistics(self) -> dict[str, Any]:
        inbox, last = self._inbox, self._inbox.last_taken
        basics = self._basic_statistics()
        if not (basics["waiting_for"] or self._status.is_closed):
            basics["waiting_for"] = self._health.explain()
        basics |= self._totals.with_those_of([topic.counts for topic in self._topics])
        return basics | {
            "received": inbox.taken,
            "bytes_received": inbox.taken_bytes,
            "buffered_bytes": inbox.ready_bytes + self._shared.budget.buffered,
            "unacked": self._count_unacked(),
            "last_publish_time": last and time_from_ms(last._info.publish_ms),
        }

    def _statistics_by_topic(self) -> dict[str, ConsumerStatistics]:
        """The statistics of each topic apart, for the metrics."""
        return {self._status.topic or "": self.statistics()}

    def _waits(self) -> Iterator[Wait]:
        yield from super()._waits()
        yield from self._health.waits()

    # What a subclass supplies.

    @property
    @abstractmethod
    def _topics(self) -> Sequence[TopicConsumer[Any]]:
        """The topics that it has now. The result never changes."""

    def _is_exhausted(self) -> bool:
        """Whether it was to stop at an end, and no more messages will arrive."""
        return False

    def _count_unacked(self) -> int:
        return 0

    def _on_demand(self) -> None:
        """The application asks for a message."""

    def _needs_the_caller(self) -> bool:
        """Whether a receive must do something on the caller's side, and so must not wait."""
        return False

    # Getting messages ready.

    async def _yield(self) -> None:
        await trio.lowlevel.checkpoint()
        self._next_yield = time.perf_counter() + YIELD_INTERVAL_SECONDS

    def _fill(self, count: int) -> bool:
        """Decode fetched entries until `count` messages are ready, and hand out none.

        Returns whether waiting could bring more. Raises if the consumer is closed or has ended.
        """
        self._status.check_open()
        if self._is_stopping:
            raise EndOfStream(f"{self._status.name} was stopped")
        if self._is_paused:
            return True
        self._on_demand()
        if not self._inbox.fill(count):
            return False
        if not self._is_exhausted():
            return True
        if not self._inbox.ready:
            self._reach_the_end()
        return False

    def _reach_the_end(self) -> None:
        """Raise EndOfStream, unless a topic has an error that the application must get first."""
        for topic in self._topics:
            if error := topic.take_final_error():
                self._inbox.report(error)
                return
        raise EndOfStream(f"{self._status.name} has reached the end that it was to stop at")

    async def _wait_for_messages(self, count: int, max_wait: float) -> None:
        """Wait until there is something to take, and then up to `max_wait` for `count` messages."""
        inbox = self._inbox
        while True:
            could_grow = self._fill(count)
            if (inbox.ready or inbox.errors) and not self._is_paused:
                break
            if self._needs_the_caller():
                return
            await self._status.wait_for_change()
        if could_grow and max_wait:
            await self._wait_for_a_full_batch(count, max_wait)

    async def _wait_for_a_full_batch(self, count: int, seconds: float) -> None:
        # The messages stay in the inbox meanwhile, so that a cancellation loses none of them and
        # a hand-over can still take them back.
        self._batches_waiting += 1
        try:
            with trio.move_on_after(seconds):
                while self._fill(count):
                    await self._status.wait_for_change()
            await trio.lowlevel.checkpoint_if_cancelled()
        finally:
            self._batches_waiting -= 1
        self._fill(count)

    def _update_inbox(self) -> None:
        """Open or shut the inbox to match the consumer's state, and wake the receives."""
        self._inbox.is_open = not (self._is_paused or self._is_stopping or self._status.is_closing)
        self._status.wake()

    # Opening and closing.

    async def _open(self) -> None:
        """A subclass goes on to open its topics."""
        self._health.start()

    def _begin_close(self) -> None:
        super()._begin_close()
        self._update_inbox()

    def _release(self, cause: DagwatchError) -> None:
        self._update_inbox()
        self._health.stop()
        for topic in self._topics:
            topic.stop()
            topic.status.wake()
