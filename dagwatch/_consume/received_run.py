"""Small entries that came in a row, held and decoded together as though they were one batch.

A service that awaits each send writes entries of one message. Taken one by one, each of those costs
a consumer twenty times as much as a message of a full batch. So while a subscription's segment has
nothing to watch for, it keeps a `MessageRun` as one item of its buffer, and decodes it in one turn:

    MessageRun -> ReceivedRun.of -> Prefetch -> ReceivedRun.deliver -> Inbox.ready

Each entry then has its own delivery and its own acks, just as if it had come alone. Whoever needs a
single entry before that has the run taken apart. A property test holds the two ways equal.
"""

from operator import attrgetter
from typing import TYPE_CHECKING, Self

from .._model.entry_info import ValueDecoder
from .._model.message import make_messages
from .._model.message_id import id_form
from .._protocol.entry_runs import RunMetadata, decode_run, open_run
from .._protocol.message_runs import MessageRun
from .ackable_delivery import AckableDelivery
from .acks import DELIVERED, EntryAcks
from .handed_out import keys_to_keep
from .inbox import DELIVERY_BYTES, MESSAGE_BYTES, Decoded
from .received_entry import ENTRY_OVERHEAD_BYTES, ReceivedEntry

if TYPE_CHECKING:
    from .subscribed_segment import SubscribedSegment


class ReceivedRun:
    """Entries whose checksums and metadata have been read, and whose messages have not.

    `permits` and `size` are as for a `ReceivedEntry`, summed up.
    """

    def __init__(self, frames: MessageRun, metadata: RunMetadata) -> None:
        self.entry_ids, self._entries, self._metadata = frames.entry_ids, frames.entries, metadata
        self.counts = [count or 1 for count in metadata.batch_counts]
        self.permits = sum(self.counts)
        sizes = list(map(len, frames.entries))
        self.size = sum(sizes) + len(sizes) * ENTRY_OVERHEAD_BYTES
        self.first_size = sizes[0] + ENTRY_OVERHEAD_BYTES
        self.largest_size = max(sizes) + ENTRY_OVERHEAD_BYTES

    @classmethod
    def of(cls, frames: MessageRun) -> Self | None:
        """None if its entries must be taken one by one, or are written with several schemas."""
        metadata = open_run(frames.entries)
        if metadata is None or len(set(metadata.schema_versions)) > 1:
            return None
        return cls(frames, metadata) if len(set(frames.entry_ids)) == len(frames.entries) else None

    @property
    def schema_version(self) -> bytes:
        return self._metadata.schema_versions[0]

    @property
    def decoded_size(self) -> int:
        """About the most memory that its messages can take, apart from their properties."""
        return self.size + self.permits * MESSAGE_BYTES + (self._metadata.expanded_bytes or 0)

    def take_apart(self) -> list[ReceivedEntry]:
        return list(map(ReceivedEntry, self.entry_ids, self._entries))

    def deliver(self, source: "SubscribedSegment", decoder: ValueDecoder | None) -> Decoded | None:
        """Make the messages of entries that are all new, and count them as outstanding.

        If one of the entries is unreadable, it returns None and has changed nothing.
        """
        if (decoded := decode_run(self._entries, metadata := self._metadata)) is None:
            return None
        (keys, values, extras), sequence_ids = decoded
        topic, segment, version = source.status.topic or "", source.segment, self.schema_version
        batch_form, single_form = id_form(segment, is_batch=True), id_form(segment, is_batch=False)
        generation, shared_bytes = source.delivery_generation, DELIVERY_BYTES + len(version)
        deliveries, memory = [], 0
        for entry_id, count, batch_count, publish_ms, name, cluster, ids in zip(
            self.entry_ids,
            self.counts,
            metadata.batch_counts,
            metadata.publish_times,
            metadata.producer_names,
            metadata.replicated_from,
            sequence_ids,
            strict=True,
        ):
            # This is `AckableDelivery.__init__`, for fields that are in no `ReceivedEntry`.
            delivery = object.__new__(AckableDelivery)
            delivery.source, delivery.topic, delivery.segment_id = source, topic, segment.id
            delivery.ledger, delivery.entry = entry_id
            delivery.publish_ms, delivery.sequence_ids = publish_ms, ids
            delivery.producer_name, delivery.replicated_from = name, cluster
            delivery.id_form = batch_form if batch_count else single_form
            delivery.schema_version, delivery.decoder = version, decoder
            delivery.redelivery_count, delivery.entry_fields = 0, None
            each = MESSAGE_BYTES + (shared_bytes + len(name) + len(cluster)) // count
            delivery.bytes_per_message, delivery.generation = each, generation
            delivery.entry_acks = EntryAcks(entry_id, count, DELIVERED)
            deliveries.append(delivery)
            memory += each * count
        messages = make_messages(values, keys, extras, deliveries[0])
        at = 0
        for delivery, count in zip(deliveries, self.counts, strict=True):
            if count == 1:
                message = messages[at]
                message._info, message._index = delivery, 0
            else:
                for index in range(count):
                    message = messages[at + index]
                    message._info, message._index = delivery, index
            at += count
        source.acks.deliver_new([each.entry_acks for each in deliveries], self.permits)
        source.context.handed_out.note_deliveries(
            deliveries, self.counts, keys_to_keep(keys, extras)
        )
        value_bytes = sum(map(len, filter(None, values)))
        memory += value_bytes + sum(map(attrgetter("size"), extras.values()))
        return Decoded(messages, value_bytes, memory)
