"""The queue and stream consumers, and the base of all three, for asyncio."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from .._consume import subscription_consumers
from .._consume.consumer import Consumer, require_batch
from .._consume.process.options import ProcessOptions
from .._consume.subscription import Subscriber
from .._consume.subscription_consumers import NACK_DELAY_SECONDS
from .._model.errors import ClosedError, EndOfStream
from .._model.generics import ValueT_co
from .._model.message import Message
from .._model.statistics import ConsumerStatistics
from .._session.lifecycle import YIELD_INTERVAL_SECONDS
from .._session.reconnect import Backoff
from .._threads.consumer import ConsumerBridge, SubscriptionBridge
from .._threads.handle import Handle
from ._process import AsyncioWorkers
from ._transaction import Transaction
from ._waiting import Closable, wait_for

ConsumerT = TypeVar("ConsumerT", bound=Consumer, covariant=True)
SubscriberT = TypeVar("SubscriberT", bound=Subscriber, covariant=True)


class BaseConsumer(Closable[ConsumerT], Generic[ConsumerT, ValueT_co]):
    """The calls that all three consumers have."""

    def __init__(self, handle: Handle[ConsumerT]) -> None:
        super().__init__(handle)
        self._bridge = ConsumerBridge(self._portal, self._core)
        self._inbox = self._bridge.inbox
        self._next_yield = 0.0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message[ValueT_co]:
        if (
            time.perf_counter() < self._next_yield
            and not self._portal.is_inherited
            and (message := self._inbox.pop())
        ):
            return message
        self._portal.refuse_if_inherited()
        try:
            return await self.receive()
        except (EndOfStream, ClosedError):
            raise StopAsyncIteration from None

    async def receive(self) -> Message[ValueT_co]:
        """Wait for the next message. If this is cancelled or times out, no message is lost.

        Transient faults are retried in the background, so it never raises them.

        Raises:
            EndOfStream: The consumer was stopped, or has reached the end that was asked for.
            GapError, CorruptError: As `on_gap` and `on_corrupt` ask. The next call goes on.
            ClosedError: The consumer is closed. After a fatal error, that is raised instead.
        """
        if time.perf_counter() >= self._next_yield:
            await self._yield()
        while (message := self._bridge.pop()) is None:
            await self._before_waiting()
            await wait_for(self._portal, self._bridge.fill_when_possible(1, 0))
        return message

    async def receive_batch(
        self, max_messages: int = 500, *, max_wait: float = 0
    ) -> list[Message[ValueT_co]]:
        """Wait for one message, and then up to `max_wait` seconds for `max_messages` in all.

        If this is cancelled, no message is lost. It raises as `receive` does, except at the end.

        Returns:
            At least one message, or [] at the end of the stream.
        """
        require_batch(max_messages, max_wait)
        if time.perf_counter() >= self._next_yield:
            await self._yield()
        batch = self._bridge.take_if_full(max_messages)
        with suppress(EndOfStream):
            while not batch:
                await self._before_waiting()
                filled = self._bridge.fill_when_possible(max_messages, max_wait)
                await wait_for(self._portal, filled)
                batch = self._inbox.take(max_messages)
        return batch

    def receive_nowait(self) -> Message[ValueT_co] | None:
        """Return the next message, or None if none is buffered or the consumer is paused.

        It raises as `receive` does.
        """
        return self._bridge.receive_nowait()

    def pause(self) -> None:
        """Hand out nothing until `resume`. The consumer keeps its segments, and acks go on."""
        self._portal.call(self._core.pause)

    def resume(self) -> None:
        """Hand out messages again after `pause`. It does not undo `stop`."""
        self._portal.call(self._core.resume)

    def stop(self) -> None:
        """Hand out no more messages, for good. It is safe in any thread or signal handler.

        Iteration ends, `receive` raises EndOfStream, and `process` returns once its running
        handlers have finished. The consumer stays open, so it still takes acks and checkpoints.
        """
        self._bridge.stop()

    def statistics(self) -> ConsumerStatistics:
        """Return a snapshot of the counters, and of what the consumer is waiting for."""
        return self._portal.call(self._core.statistics)

    async def _before_waiting(self) -> None:
        """Do the work that is the caller's, for which a wait may also have ended."""

    async def _yield(self) -> None:
        await asyncio.sleep(0)
        self._next_yield = time.perf_counter() + YIELD_INTERVAL_SECONDS


class _Subscriber(BaseConsumer[SubscriberT, ValueT_co]):
    """The calls of the two consumers whose position the broker keeps."""

    def __init__(self, handle: Handle[SubscriberT]) -> None:
        super().__init__(handle)
        self._subscription = SubscriptionBridge(self._portal, self._core)
        self._acks, self._ack_wakeup = self._subscription.access, self._subscription.ack_wakeup

    def ack(self, message: Message[Any], *, transaction: Transaction | None = None) -> None:
        """Mark this message alone as done. The broker is told in the background; see `commit`.

        With a `transaction`, the ack counts only if that commits, and after an abort the message
        comes again. Meanwhile a plain ack or a nack of the message does nothing.

        Raises:
            ValueError: The message came from another consumer, or is a pickled or deep copy; or the
                transaction is another client's, or the message is from a classic topic.
            ClosedError: The consumer is closed, unless a fatal error has closed it; or the
                transaction is over.
            TransactionAbortedError: The transaction is aborted.
        """
        if transaction is not None:
            self._subscription.ack_in(transaction, [message])
            return
        # This is `SubscriptionBridge.ack` in place, since one call more costs 5% of a message.
        self._acks.queue_ack(message)
        if not self._ack_wakeup.pending or self._portal.is_inherited:
            self._ack_wakeup.request()

    def ack_all(
        self, messages: Iterable[Message[Any]], *, transaction: Transaction | None = None
    ) -> None:
        """As `ack` for each message, but cheaper for a list such as `receive_batch` returns."""
        if transaction is None:
            self._subscription.ack_all(messages)
        else:
            self._subscription.ack_in(transaction, list(messages))

    async def commit(self) -> None:
        """Send every ack made so far, and wait until the broker has confirmed them.

        Raises:
            CommitError: Some were lost, or not confirmed within `request_timeout`, so their
                messages may come again.
            ClosedError: The consumer is closed. After a fatal error, that is raised instead.
        """
        await self._run(self._core.commit)

    async def process(
        self,
        handler: Callable[[Message[ValueT_co]], object],
        *,
        concurrency: int = 1,
        attempts: int | None = 1,
        backoff: Backoff | None = None,
        handler_timeout: float | None = None,
    ) -> None:
        """Run `await handler(message)` for each message and ack it, until `stop` or a close.

        A handler that raises is run again after a backoff, while other keys go on. After its last
        attempt the message goes to the consumer's `dead_letter`. Without one, a queue consumer
        nacks it; on a stream, the running handlers finish and the exception comes out here. A
        handler may raise `Reject` to give up at once, or `RetryLater` to wait at no cost.

        Args:
            handler: An async or plain function. Each call runs in a task on this loop, with its own
                copy of the context variables.
            concurrency: How many run at once; on a stream, one at a time for each key.
            attempts: How often a message is tried in all. None tries for ever.
            backoff: The delays between attempts. The default is the client's.
            handler_timeout: The seconds after which an async handler is cancelled, and its attempt
                has failed with TimeoutError. A plain one is only reported, and its outcome counts.
        """
        options = ProcessOptions(handler, concurrency, attempts, backoff, handler_timeout)
        await AsyncioWorkers(self._subscription.prepare_process(options, self._bridge)).run()


class QueueConsumer(_Subscriber[subscription_consumers.QueueConsumer[Any], ValueT_co]):
    """Shares a subscription's messages with its other consumers, at least once and in no order.

    Get one from `Client.open_queue_consumer`. Iterate over it and `ack`, or call `process`.
    """

    def nack(self, message: Message[Any], *, delay: float = NACK_DELAY_SECONDS) -> None:
        """Have the message delivered again after `delay` seconds, with a higher `redelivery_count`.

        It raises as `ack` does.
        """
        self._subscription.nack(message, delay)


class StreamConsumer(_Subscriber[subscription_consumers.StreamConsumer[Any], ValueT_co]):
    """Shares a subscription's keys with its other members, at least once and each key in order.

    Get one from `Client.open_stream_consumer`. Iterate over it and `ack`, or call `process`. A
    message that is not acknowledged holds back its segment's children, and the hand-over of its
    keys to another member.
    """

    def ack_through(self, message: Message[Any], *, transaction: Transaction | None = None) -> None:
        """Acknowledge a message, and all that this consumer has handed out before it.

        It leaves out what is in a transaction. It raises as `ack` does, and RuntimeError while
        `process` runs.
        """
        self._subscription.ack_through(message, transaction)
