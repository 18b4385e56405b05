"""Small entries that came in a row, held and decoded together as though they were one batch.

A service that awaits each send writes entries of one message. Taken one by one, each of those costs
a consumer twenty times as much as a message of a full batch. So while a subscription's segment has
nothing to watch for, it keeps a `MessageRun` as one item of its buffer, and decodes it in one turn:

    MessageRun -> runs_of -> Prefetch -> ReceivedRun.deliver -> Inbox.ready

Each entry then has its own delivery and its own acks, just as if it had come alone. Whoever needs a
single entry before that has the run taken apart. A property test holds the two ways equal.
"""

import math
from operator import attrgetter
from typing import TYPE_CHECKING

from .._model.entry_info import ValueDecoder
from .._model.message import make_messages
from .._model.message_id import id_form
from .._protocol.entry_runs import RunMetadata, decode_run, open_run
from .._protocol.frame_runs import MessageRun
from .._topic.readers import EntryId
from .ackable_delivery import AckableDelivery
from .acks import DELIVERED, EntryAcks
from .handed_out import keys_to_keep
from .inbox import DELIVERY_BYTES, MESSAGE_BYTES, Decoded
from .received_entry import ENTRY_OVERHEAD_BYTES, ReceivedEntry

if TYPE_CHECKING:
    from .subscribed_segment import SubscribedSegment

_MOST_MESSAGES = 200  # making many more at once would start a garbage collection each time


def runs_of(frames: MessageRun, most_bytes: int) -> "list[ReceivedRun]":
    """All the entries, as runs that are small enough to decode at once, or else none of them."""
    _, entry_ids, entries = frames
    metadata = open_run(entries)
    if metadata is None or len(set(metadata.schema_versions)) > 1:
        return []
    if len(set(entry_ids)) < len(entry_ids):  # copies of one entry must share their acks
        return []
    return ReceivedRun(entry_ids, entries, metadata).divide(most_bytes)


class ReceivedRun:
    """Entries whose checksums and metadata have been read, and whose messages have not.

    `permits` and `size` are as for a `ReceivedEntry`, summed up.
    """

    def __init__(
        self, entry_ids: list[EntryId], entries: list[bytes], metadata: RunMetadata
    ) -> None:
        self.entry_ids, self._entries, self._metadata = entry_ids, entries, metadata
        self.counts = [count or 1 for count in metadata.batch_counts]
        self.permits = sum(self.counts)
        sizes = list(map(len, entries))
        self.size = sum(sizes) + len(sizes) * ENTRY_OVERHEAD_BYTES
        self.first_size = sizes[0] + ENTRY_OVERHEAD_BYTES
        self.largest_size = max(sizes) + ENTRY_OVERHEAD_BYTES

    @property
    def schema_version(self) -> bytes:
        return self._metadata.schema_versions[0]

    def divide(self, most_bytes: int) -> "list[ReceivedRun]":
        """Runs that each take about that much memory once decoded, or none if one entry is more."""
        count, expanded = len(self.counts), sum(filter(None, self._metadata.expanded_sizes))
        memory = self.size + self.permits * MESSAGE_BYTES + expanded
        parts = math.ceil(max(memory / most_bytes, self.permits / _MOST_MESSAGES))
        if parts == 1 or count == 1:
            return [self] if memory <= most_bytes else []
        runs, step = [], math.ceil(count / parts)
        for part in (slice(start, start + step) for start in range(0, count, step)):
            metadata = RunMetadata._make(column[part] for column in self._metadata)
            run = ReceivedRun(self.entry_ids[part], self._entries[part], metadata)
            if not (divided := run.divide(most_bytes)):
                return []
            runs += divided
        return runs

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
