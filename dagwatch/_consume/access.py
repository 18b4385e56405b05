"""All that `aio` and `blocking` may use of a consumer, beyond its public calls.

Each method says on which thread it may be called. The rules are in `dagwatch/_threads`.
"""

from collections.abc import Iterable

from .._model.message import Message
from .._session.status import OPEN
from .._transactions.transaction import Transaction
from .ackable_delivery import AckableDelivery
from .consumer import Consumer
from .subscription import AckRuns, Subscriber
from .subscription_consumers import QueueConsumer, StreamConsumer
from .transactional.consumer_transactions import AckCall


class ConsumerAccess:
    """The inbox of any consumer, and the ways to have it filled."""

    def __init__(self, consumer: Consumer) -> None:
        self.inbox = consumer._inbox
        self._consumer = consumer

    def stop_handing_out(self) -> None:
        """On any thread: the part of `stop` that takes effect at once."""
        self._consumer._stop_handing_out()

    def fill(self, count: int, max_bytes: int) -> None:
        """On the I/O thread: decode fetched entries, or raise why there will be no more."""
        self._consumer._fill(1)
        if self.inbox.is_open:
            self.inbox.fill(count, max_bytes)

    async def wait_for_messages(self, count: int, max_wait: float) -> None:
        """On the I/O thread: wait for one message, and then up to `max_wait` for `count`."""
        await self._consumer._wait_for_messages(count, max_wait)


class SubscriptionAccess:
    """The acks of a queue or stream consumer: checked on any thread, applied on the I/O thread."""

    def __init__(self, consumer: Subscriber) -> None:
        self._consumer, self._status = consumer, consumer._status
        # On any thread: `queue_ack` for a message that `process` has taken from the inbox.
        self.queue_unchecked_ack = consumer._queued_acks.append

    # Any thread may call these. An exception at any line, such as a KeyboardInterrupt, leaves no
    # wrong state: the checks only cache what has passed, and an ack is queued by one `append`.

    def check(self, message: Message) -> None:
        """Raise unless this consumer has handed the message out, and still takes acks."""
        self._consumer._delivery_of(message)

    def check_all(self, messages: Iterable[Message]) -> AckRuns | None:
        """Check a list of messages, and return their acks for `apply_acks`.

        It returns None for anything but a list of valid messages. The caller then acks them one
        by one, which raises at the one that is at fault.
        """
        return self._consumer._runs_of(messages)

    def queue_ack(self, message: Message) -> None:
        """Check an ack and keep it for `apply_queued_acks`. A commit or a close applies it too."""
        consumer = self._consumer
        if (
            type(message) is not Message
            or type(delivery := message._info) is not AckableDelivery
            or delivery.source is not consumer._last_source
            or self._status.state is not OPEN
        ):
            consumer._delivery_of(message)
        consumer._queued_acks.append(message)

    def check_ack_through(self, message: Message) -> None:
        assert isinstance(self._consumer, StreamConsumer)
        self._consumer._check_ack_through(message)

    def queue_in_transaction(
        self, transaction: Transaction, messages: list[Message], *, is_through: bool
    ) -> AckCall | None:
        """Check and queue acks in a transaction.

        Returns None if they are sure to be applied before its commit. Otherwise the caller must
        pass the result to `conclude`, and wait for that.
        """
        transactions = self._consumer._transactions
        call = transactions.check(transaction, messages, is_through)
        self._consumer._queued_acks.append(call)
        return None if transactions.will_apply(call) else call

    def note_nack(self, message: Message) -> None:
        """Keep `process` from acknowledging the message, before the nack itself has crossed."""
        if (processing := self._consumer._processing) is not None:
            processing.note_nack(message)

    # These are for the I/O thread alone.

    def apply_queued_acks(self) -> None:
        self._consumer._apply_queued_acks()

    def conclude(self, call: AckCall) -> None:
        """Apply queued acks in a transaction, and raise if it has not taken them."""
        self._consumer._apply_queued_acks()
        if call.error is not None:
            raise call.error

    def apply_acks(self, runs: AckRuns) -> None:
        self._consumer._apply_acks(runs)

    def ack_through(self, message: Message) -> None:
        """Apply an ack that has passed `check_ack_through`. After a close it does nothing."""
        assert isinstance(self._consumer, StreamConsumer)
        self._consumer._ack_through(message)

    def nack(self, message: Message, delay: float) -> None:
        """Nack a message that has passed `check`. After a close it does nothing."""
        assert isinstance(self._consumer, QueueConsumer)
        if not self._status.is_closed:
            self._consumer._nack(message, delay)

    def has_nothing_to_commit(self) -> bool:
        """Whether no ack is queued, unsent or waiting for its receipt."""
        return self._consumer._are_acks_confirmed() and not self._consumer._queued_acks
