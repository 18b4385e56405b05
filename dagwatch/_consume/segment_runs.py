"""Takes a segment's small entries together, from the frames of one read to their messages.

A service that awaits each send writes entries of one message. Taken one by one, each of those costs
a consumer twenty times as much as a message of a full batch. So while a subscription's segment has
nothing to watch for, it keeps such a run as one item of its buffer, and decodes it in one turn:

    MessageRun -> admit -> a ReceivedRun in the Prefetch -> decode_next -> Inbox.ready

Each entry then has its own delivery and its own acks, just as if it had come alone. Whoever needs a
single entry before that has the run taken apart. A property test holds the two ways equal.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from .._model.entry_info import IdsByIndex, ValueDecoder
from .._model.message import Message, make_messages
from .._model.message_id import id_form
from .._protocol.frame_runs import MessageRun
from .._topic.readers import EntryId
from .ackable_delivery import AckableDelivery
from .acks import DELIVERED, EntryAcks
from .handed_out import keys_to_keep
from .inbox import DELIVERY_BYTES, MESSAGE_BYTES, Decoded
from .received_run import ReceivedRun, runs_of
from .repeats import Repeats

if TYPE_CHECKING:
    from .subscribed_segment import SubscribedSegment


class SegmentRuns:
    """Where either of its calls declines, nothing has changed, and the entries go one by one."""

    def __init__(self, consumer: "SubscribedSegment", repeats: Repeats) -> None:
        self._consumer, self._repeats = consumer, repeats
        self._id_forms = [id_form(consumer.segment, is_batch=each) for each in (True, False)]

    def admit(self, frames: MessageRun) -> bool:
        """Buffer entries that have just come, if all are new and intact, and there is room."""
        consumer, prefetch = self._consumer, self._consumer.prefetch
        most_bytes = prefetch.budget.limit_for_a_run
        if not most_bytes or self._knows_any(frames.entry_ids):
            return False
        runs = runs_of(frames, most_bytes)
        if not (runs and prefetch.has_room_for_all(sum(run.size for run in runs))):
            return False
        consumer.hidden.note_run(frames.entry_ids)
        consumer.throttle_check.note_entry()
        consumer.last_received = frames.entry_ids[-1]
        for run in runs:
            prefetch.add_run(run)
        consumer.context.inbox.announce(consumer)
        consumer.grant_permits()
        return True

    def decode_next(self) -> Decoded | None:
        """Make the messages of the run that is first in the buffer, and count them outstanding."""
        consumer, run = self._consumer, self._consumer.prefetch.first_run
        if run is None or self._knows_any(run.entry_ids):
            return None
        decoder = consumer.find_decoder(run.schema_version, max(run.entry_ids))
        if consumer.awaits_schema or (decoded := run.decode()) is None:
            return None
        (keys, values, extras), sequence_ids = decoded
        # Only now does it show what properties take. One entry may exceed the budget, and no run.
        extras_bytes = sum(map(attrgetter("size"), extras.values()))
        if extras_bytes > consumer.prefetch.budget.limit_for_extras_of_a_run:
            return None
        deliveries, memory = self._make_deliveries(run, sequence_ids, decoder)
        messages = make_messages(values, keys, extras, deliveries[0])
        _share_out(messages, deliveries, run.counts)
        consumer.prefetch.pop_run(run)
        consumer.acks.deliver_new([each.entry_acks for each in deliveries], run.permits)
        handed_out = consumer.context.handed_out
        handed_out.note_deliveries(deliveries, run.counts, keys_to_keep(keys, extras))
        value_bytes = sum(map(len, filter(None, values)))
        return Decoded(messages, value_bytes, memory + value_bytes + extras_bytes)

    def _knows_any(self, entry_ids: list[EntryId]) -> bool:
        """Whether any of these entries may have come before."""
        consumer = self._consumer
        known: tuple[Mapping[EntryId, object], ...]
        known = self._repeats.of_undecoded, consumer.redeliveries, consumer.transactions.remembered
        for each in known:
            if each and not each.keys().isdisjoint(entry_ids):
                return True
        return consumer.acks.finds_any(entry_ids)

    def _make_deliveries(
        self,
        run: ReceivedRun,
        sequence_ids: Sequence[IdsByIndex | int],
        decoder: ValueDecoder | None,
    ) -> tuple[list[AckableDelivery], int]:
        """A delivery for each entry, and the memory of their messages without the values.

        This does the work of `AckableDelivery.__init__`, which needs a `ReceivedEntry`.
        """
        source, metadata, version = self._consumer, run.metadata, run.schema_version
        topic, segment = source.status.topic or "", source.segment
        batch_form, single_form = self._id_forms
        generation, shared_bytes = source.delivery_generation, DELIVERY_BYTES + len(version)
        deliveries, memory = [], 0
        for entry_id, count, batch_count, publish_ms, name, cluster, ids in zip(
            run.entry_ids,
            run.counts,
            metadata.batch_counts,
            metadata.publish_times,
            metadata.producer_names,
            metadata.replicated_from,
            sequence_ids,
            strict=True,
        ):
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
        return deliveries, memory


def _share_out(
    messages: list[Message], deliveries: list[AckableDelivery], counts: list[int]
) -> None:
    """Give each message the delivery of its own entry, and its index there."""
    rest = iter(messages)
    for delivery, count in zip(deliveries, counts, strict=True):
        index = 0
        for message in rest:
            message._info, message._index = delivery, index
            if (index := index + 1) == count:
                break
