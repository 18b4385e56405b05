"""Sending a segment's plain acks. What is kept of them is in `acks.py`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from .._model.errors import BrokerError, DagwatchError
from .._model.log import log
from .._net.timers import Timer
from .._protocol import schema
from .._protocol.codes import AckType, SubType
from .._topic.readers import EntryId, message_id
from .acks import ACKED, MAX_IDS_PER_COMMAND, AckRequest, AckTracker, EntryAcks

if TYPE_CHECKING:
    from .subscribed_segment import SubscribedSegment

_ACK_INTERVAL_SECONDS = 0.1


class AckSender:
    """Sends a tracker's acks through a segment's consumer, and tells the tracker their outcome.

    Args:
        is_urgent: Whether something waits for the acks, which then go without the usual delay.
        on_confirmed: Called after each receipt.
        on_given_up: Called when acks are dropped because the broker keeps refusing them.
    """

    def __init__(
        self,
        consumer: "SubscribedSegment",
        tracker: AckTracker,
        *,
        is_urgent: Callable[[], bool],
        on_confirmed: Callable[[], None],
        on_given_up: Callable[[], None],
    ) -> None:
        self._consumer, self._tracker = consumer, tracker
        self._is_urgent = is_urgent
        self._on_confirmed, self._on_given_up = on_confirmed, on_given_up
        self._timer = self._hurried = Timer()

    @property
    def is_due(self) -> bool:
        """Whether a timer is about to send the unsent acks."""
        return self._timer.callback is not None

    def send_soon(self, entry_acks: EntryAcks) -> None:
        """Queue an entry's acks, so that they share a command with others that follow shortly."""
        self._tracker.queue(entry_acks)
        consumer = self._consumer
        consumer.context.handed_out.progress += 1
        if not self._timer.pending:
            if self._tracker.has_evicted:  # `Health` may be asleep, since nothing awaited this ack
                consumer.status.wake()
            delay = 0 if self._is_urgent() else _ACK_INTERVAL_SECONDS
            # The timer goes through the consumer, which may be holding its acks back.
            self._timer = consumer.pool.timers.call_later(delay, consumer.send_acks)

    def hurry_if_many(self) -> None:
        """Do not wait out the interval with a full command, whose entries only take memory."""
        if (
            len(self._tracker.unsent) >= MAX_IDS_PER_COMMAND
            and self._timer is not self._hurried
            and self.is_due
        ):
            self._timer.cancel()
            self._timer = self._hurried = self._consumer.pool.timers.call_later(
                0, self._consumer.send_acks
            )

    def send_now(self) -> None:
        """Send all unsent acks. Without an attachment they stay queued for the next one."""
        self._timer.cancel()
        consumer = self._consumer
        if consumer.connection is None or not consumer.is_attached:
            return
        for request in self._tracker.take_unsent():
            command = schema.Ack(consumer_id=consumer.consumer_id, ack_type=AckType.INDIVIDUAL)
            request.add_ids_to(command)
            confirmed = partial(self._on_receipt, request, self._to_give_back(request))
            failed = partial(self._on_failure, request)
            consumer.request(consumer.connection, command, schema.AckResponse, confirmed, failed)

    def _to_give_back(self, request: AckRequest) -> list[EntryId]:
        """The entries that these acks finish, although each names only a part of its batch.

        On Key_Shared, Pulsar 5.0.1 goes on counting such an entry as this consumer's, and never
        moves its keys to another. A request to redeliver it ends that, and brings nothing again.
        """
        if self._consumer.attached_as != SubType.KEY_SHARED:
            return []
        begun = (each for each in request.entries if each.left_out)
        return [each.entry_id for each in begun if each.states.count(ACKED) == len(each.states)]

    def _on_receipt(
        self, request: AckRequest, finished: list[EntryId], _: schema.AckResponse
    ) -> None:
        if finished and (connection := self._consumer.connection) is not None:
            ids, consumer_id = list(map(message_id, finished)), self._consumer.consumer_id
            connection.send(schema.Redeliver(consumer_id=consumer_id, message_ids=ids))
        self._tracker.confirm(request)
        self._consumer.served()
        self._consumer.status.wake()
        self._on_confirmed()

    def _on_failure(self, request: AckRequest, error: DagwatchError) -> None:
        if isinstance(error, BrokerError) and self._tracker.refuse(request):
            log.warning("acks are given up, so their messages may come again: %s", error)
            self._on_given_up()
        self._consumer.refused(error)
