"""A feed whose position the broker keeps, so that each message needs an acknowledgement."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress, groupby
from operator import attrgetter
from typing import cast

import trio

from .._model.errors import BrokerError, DagwatchError
from .._model.layout import Segment
from .._model.log import log
from .._model.message import Message, make_messages
from .._net.connection import Connection
from .._net.timers import Timer
from .._protocol import schema
from .._protocol.codes import AckType
from .._protocol.entries import Contents
from .._topic.readers import EntryId
from .acks import ACKED, DELIVERED, AckRequest, AckTracker, EntryAcks
from .inbox import Delivery
from .received_entry import ReceivedEntry
from .segment_consumer import ConsumerContext, SegmentConsumer

_ACK_INTERVAL_SECONDS = 0.1


@dataclass(slots=True, eq=False)
class AckableDelivery(Delivery):
    supplier: "AckingSegment"
    record: EntryAcks
    attachment: int

    @property
    def is_current(self) -> bool:
        """If not, the broker delivers the entry again by itself, here or elsewhere."""
        return self.attachment == self.supplier.attachment


def delivery_of(message: Message) -> AckableDelivery:
    return cast(AckableDelivery, message._info)


def by_delivery(messages: Iterable[Message]) -> Iterator[tuple[AckableDelivery, list[int]]]:
    """Each run of messages from one entry, as their indexes."""
    for delivery, run in groupby(messages, attrgetter("_info")):
        yield delivery, [message._index for message in run]


class AckingSegment(SegmentConsumer):
    def __init__(self, context: ConsumerContext, segment: Segment, *, ordered: bool) -> None:
        super().__init__(context, segment, ordered=ordered)
        self.acks = AckTracker()
        self.attachment = 0
        self.last_arrival: EntryId | None = None  # in this attachment
        self._ack_timer = Timer()
        # Looked up on arrival, since a record may be forgotten before its entry is cut.
        self._repeats: dict[ReceivedEntry, EntryAcks] = {}

    @property
    def is_awaited(self) -> bool:
        """Whether something waits for these acks, which are then sent at once."""
        return self.is_sealed

    @abstractmethod
    def _on_acks_confirmed(self) -> None: ...

    @abstractmethod
    def _on_acks_given_up(self) -> None: ...

    @trio.lowlevel.enable_ki_protection
    def acknowledge(self, record: EntryAcks, index: int) -> None:
        if state := record.states[index]:
            record.states[index] = ACKED
            acks = self.acks
            if state >= DELIVERED:
                acks.out -= 1
            if record not in acks.unsent:
                self._queue_ack(record)

    @trio.lowlevel.enable_ki_protection
    def acknowledge_all(self, record: EntryAcks, indexes: list[int]) -> None:
        states, first, count = record.states, indexes[0], len(indexes)
        is_a_run = indexes == list(range(first, first + count))
        if not is_a_run or states.count(DELIVERED, first, first + count) < count:
            for index in indexes:
                self.acknowledge(record, index)
            return
        states[first : first + count] = bytes([ACKED]) * count
        self.acks.out -= count
        if record not in self.acks.unsent:
            self._queue_ack(record)

    def take_back(self, message: Message) -> None:
        """The message was cut and will not be handled, so it must come again."""
        self.acks.take_back(delivery_of(message).record, message._index)

    def send_acks(self) -> None:
        self._ack_timer.cancel()
        if self.connection is None or not self.is_attached:
            return
        for group in self.acks.take_unsent():
            command = schema.Ack(
                consumer_id=self.consumer_id,
                ack_type=AckType.INDIVIDUAL,
                message_id=[record.ack_id() for record in group.records],
            )
            confirmed = partial(self._on_ack_receipt, group)
            failed = partial(self._on_ack_failure, group)
            self.request(self.connection, command, schema.AckResponse, confirmed, failed)

    def redeliver(self, records: list[EntryAcks]) -> None:
        """Have the broker deliver the unacknowledged rest of these entries again, to anyone."""
        self.send_acks()
        if records and self.connection is not None and self.is_attached:
            entries = [record.message_id() for record in records]
            self.connection.send(
                schema.Redeliver(consumer_id=self.consumer_id, message_ids=entries)
            )

    def forget_deliveries(self) -> None:
        self.acks.forget_deliveries()
        self._repeats.clear()

    def detach(self, connection: Connection) -> None:
        super().detach(connection)
        self.acks.expect_no_receipts()

    def _queue_ack(self, record: EntryAcks) -> None:
        self.acks.queue(record)
        if not self._ack_timer.pending:
            delay = 0 if self.is_awaited else _ACK_INTERVAL_SECONDS
            self._ack_timer = self.pool.timers.call_later(delay, self.send_acks)

    def _on_ack_receipt(self, group: AckRequest, _: schema.AckResponse) -> None:
        self.acks.confirm(group)
        self.served()
        self.status.wake()
        self._on_acks_confirmed()

    def _on_ack_failure(self, group: AckRequest, error: DagwatchError) -> None:
        if isinstance(error, BrokerError) and self.acks.refuse(group):
            log.warning("acks are given up, so their messages may come again: %s", error)
            self._on_acks_given_up()
        self.refused(error)

    def _on_arrival(self, arrival: ReceivedEntry) -> None:
        self.last_arrival = arrival.entry_id
        if record := self.acks.known(arrival.entry_id):
            self._repeats[arrival] = record
        super()._on_arrival(arrival)

    def _discard(self) -> None:
        self._stop_fetching()
        self._withdraw()

    def _withdraw(self) -> None:
        """Drop all that the application does not have yet, since the broker will send it again."""
        self.attachment += 1
        self.last_arrival = None
        self._repeats.clear()
        self.prefetch.clear()
        self.context.inbox.withdraw(self, self.take_back)

    def _stop_fetching(self) -> None:
        self._repeats.clear()
        super()._stop_fetching()

    def _make_messages(self, arrival: ReceivedEntry, contents: Contents) -> list[Message]:
        keys, values, extras = contents
        entry_id = arrival.entry_id
        earlier = self._repeats.pop(arrival, None)
        record = self.acks.known(entry_id) or earlier
        is_repeat = record is not None
        if record is None or len(record.states) != len(keys):
            record = EntryAcks(entry_id, len(keys))
        self.acks.lend(record, arrival.open_bits)
        states = record.states
        # Or the broker, having forgotten those acks, would wait for them for ever.
        if ACKED in states and (is_repeat or not record.is_out):
            self._queue_ack(record)
        delivery = AckableDelivery(
            self.status.topic or "",
            self.segment.id,
            *entry_id,
            arrival.metadata.publish_time,
            arrival.command.redelivery_count,
            extras,
            self,
            record,
            self.attachment,
        )
        messages = make_messages(values, keys, delivery)
        return list(compress(messages, states)) if ACKED in states else messages

    def _skip(self, arrival: ReceivedEntry) -> None:
        self._queue_ack(EntryAcks(arrival.entry_id, 0))
