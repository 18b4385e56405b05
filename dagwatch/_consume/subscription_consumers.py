"""The public queue and stream consumers. Each is a `Subscriber` with an assignment of its own."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import trio

from .._model.arguments import require_seconds_or_zero
from .._model.generics import ValueT_co
from .._model.message import Message
from .._transactions.transaction import Transaction
from .ackable_delivery import is_in_transaction
from .assignment import QueueAssignment
from .nacks import Nacks
from .stream_assignment import StreamAssignment
from .subscribed_segment import SubscribedSegment
from .subscription import Subscriber
from .topic_consumer import TopicConsumer

NACK_DELAY_SECONDS = 1.0


class QueueConsumer(Subscriber[ValueT_co]):
    """Shares a subscription's messages with its other consumers, at least once and in no order.

    Get one from `Client.open_queue_consumer`. Acknowledge each message when its work is done, or
    let `process` do that. What is unacknowledged when a connection or the consumer ends is
    delivered again. Leaving the block waits for the receipts of the acks, and raises CommitError
    if some are not confirmed.

    Example:
        async with client.open_queue_consumer("jobs", "workers") as consumer:
            async for message in consumer:
                if await try_to_run(message.value):
                    consumer.ack(message)
                else:
                    consumer.nack(message, delay=10)
    """

    _mode = "queue"

    @trio.lowlevel.enable_ki_protection
    def nack(self, message: Message[Any], *, delay: float = NACK_DELAY_SECONDS) -> None:
        """Have a message delivered again, with a higher `redelivery_count`.

        A broker redelivers only whole batches. So while others of its batch are still in use, the
        message comes again to this consumer; otherwise it may go to any. It does nothing to a
        message that is in a transaction.

        Args:
            message: One that this consumer has handed out.
            delay: How many seconds to wait first. The consumer keeps this time, not the broker,
                so a reconnect or a close cuts it short.

        Raises:
            ValueError: If the message came from another consumer, or the delay is negative.
            ClosedError: If the consumer is closed, unless a fatal error has closed it.
        """
        self._delivery_of(message)
        self._nack(message, require_seconds_or_zero("delay", delay))

    def _nack(self, message: Message, delay: float) -> None:
        if is_in_transaction(message):
            return
        self._give_back(message, delay)
        if self._processing is not None:
            self._processing.note_nack(message)

    def _give_back(self, message: Message, delay: float) -> None:
        self._shared.handed_out.note_nack(message)
        self._nacks.add(message, delay)

    @cached_property
    def _nacks(self) -> Nacks:
        return Nacks(self._pool.timers, self._batch_index_acks)

    def _nack_for_process(self) -> Callable[[Message], None]:
        return partial(self._give_back, delay=NACK_DELAY_SECONDS)

    def _new_assignment(self, topic: TopicConsumer[SubscribedSegment]) -> QueueAssignment:
        return QueueAssignment(topic)


class StreamConsumer(Subscriber[ValueT_co]):
    """Shares a subscription's keys with its other members, at least once and each key in order.

    Get one from `Client.open_stream_consumer`. The order holds across splits and merges, and a key
    is with one connected member at a time. To keep those promises, a message that is not
    acknowledged holds back its segment's children, and the hand-over of its keys to another
    member. There is no `nack`; `process` retries a message in its place. Leaving the block waits
    for the receipts of the acks, and raises CommitError if some are not confirmed.

    Example:
        async with client.open_stream_consumer("orders", "billing") as consumer:
            async for message in consumer:
                await charge(message.key, message.value)
                consumer.ack(message)
    """

    _mode = "stream"

    @trio.lowlevel.enable_ki_protection
    def ack_through(self, message: Message[Any], *, transaction: Transaction | None = None) -> None:
        """Acknowledge a message, and all that this consumer has handed out before it.

        That covers every segment and topic, and nothing that the application has not received.
        It leaves out what is in a transaction. The broker is told in the background; use `commit`
        to know that it has the acks.

        Args:
            message: One that this consumer has handed out.
            transaction: As for `ack`. An abort is cheaper after `ack_all`, which lets the messages
                come again from memory.

        Raises:
            RuntimeError: While `process` runs, since it would cover unfinished messages.
            ValueError, DagwatchError: As `ack` does.

        Example:
            while batch := await consumer.receive_batch():
                await store(batch)
                consumer.ack_through(batch[-1])
        """
        self._check_ack_through(message)
        if transaction is None:
            self._ack_through(message)
        else:
            self._ack_in(transaction, [message], is_through=True)

    def _check_ack_through(self, message: Message) -> None:
        """Raise as `ack_through` does. Any thread may call it."""
        self._delivery_of(message)
        if self._processing is not None:
            raise RuntimeError(
                "ack_through() would acknowledge messages whose handlers have not finished; "
                "while process() runs, let it do the acks"
            )

    def _ack_through(self, message: Message) -> None:
        """The rest of `ack_through`. More messages may have been handed out since the check."""
        if not self._status.is_closed:
            self._shared.handed_out.acknowledge_through(message)

    def _new_assignment(self, topic: TopicConsumer[SubscribedSegment]) -> StreamAssignment:
        return StreamAssignment(topic, self._options)
