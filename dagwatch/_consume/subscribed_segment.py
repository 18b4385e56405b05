"""A queue or stream consumer on one segment: attaching, entries, and their acks.

When it is held and how it is handed over is in its base class, in `releasable_segment.py`.

Whenever an attachment ends, the broker delivers all that is unacknowledged again. So what the
application does not have yet is withdrawn from the buffer and the inbox. What it has can still be
acknowledged, through the next attachment. The states of messages and acks are in `acks.py`, and
what concerns chunks is in `pending_chunks.py`.
"""

from itertools import compress
from typing import TYPE_CHECKING, Protocol

import trio

from .._model.errors import DagwatchError
from .._model.layout import Segment
from .._model.message import Message, make_messages
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.codes import InitialPosition, SubType
from .._protocol.entries import Contents, UnreadableEntryError
from .._protocol.frame_runs import MessageRun
from .._protocol.refusals import (
    is_held_by_another,
    is_subscription_missing,
    takes_no_more_consumers,
)
from .._session.reconnect import GracePeriod, Verdict
from .._topic.readers import EntryId, has_backlog, lacks_a_beginning, message_id
from .ack_sender import AckSender
from .ackable_delivery import AckableDelivery, delivery_of
from .acks import ACKED, DELIVERED, IN_TRANSACTION, EntryAcks
from .bound_messages import BoundMessages
from .dispatch_workarounds import EarlyEntries
from .handed_out import keys_to_keep
from .inbox import Decoded
from .joined_entry import CrowdedOutError, JoinedEntry
from .options import SubscriptionOptions
from .overflow import Overflow
from .pending_chunks import PendingChunks
from .received_entry import ReceivedEntry
from .redeliveries import Redeliveries
from .releasable_segment import Phase, Progress, ReleasableSegment
from .repeats import Repeats
from .seek_guard import SeekGuard
from .segment_consumer import ConsumerContext
from .segment_runs import SegmentRuns
from .stand_in import StandIn
from .subscribing import OUTWAIT_PEEK_SECONDS
from .subscription_type import EXCLUSIVE, SHARED
from .throttle_check import ThrottleCheck
from .transactional.hidden_messages import HiddenMessages
from .transactional.refused_batches import RefusedBatches
from .transactional.segment_transactions import SegmentTransactions

if TYPE_CHECKING:
    from .transactional.consumer_transactions import ConsumerTransactions

# The other consumer may be this one's dead connection, which a broker's default keepalive finds
# within this time. One that stays longer may stay for ever, and no commit must wait for that.
_STANDBY_AFTER_SECONDS = 60.0

_NO_CURSOR = (
    "is passed over, since the subscription has no cursor there and the policy "
    "autoSubscriptionCreation allows no new one"
)


class SegmentOwner(Protocol):
    """The topic's consumer, as its subscribed segments see it."""

    @property
    def options(self) -> SubscriptionOptions: ...

    @property
    def transactions(self) -> "ConsumerTransactions": ...

    def on_segment_changed(self, segment: "SubscribedSegment", /) -> None:
        """Its phase, its progress or its attachment may have changed."""

    def on_segment_attached(self, segment: "SubscribedSegment", /) -> None:
        """It has subscribed, and is about to fetch."""

    def on_segment_closed_by_broker(self, segment: "SubscribedSegment", /) -> None:
        """The broker has closed it, and it will attach again by itself."""

    def on_ack_queued(self) -> None:
        """It has an ack that the next commit must wait for."""

    def note_lost_acks(self, segment: "SubscribedSegment", why: str, /) -> None:
        """Some of its acks were given up, which the next commit must report."""


class NackedEntry(Protocol):
    """The nacked messages of one entry while they wait, as their segment sees them."""

    def note_acks(self) -> None:
        """Other messages of the entry have been acknowledged."""

    def forget(self) -> None:
        """Take the messages back, since the broker delivers them again by itself."""


# This is compared for every entry, and looking up an enum's member is slow.
_UNFINISHED = Progress.UNFINISHED


class SubscribedSegment(ReleasableSegment):
    """A segment consumer whose position the broker keeps, so that each message needs an ack."""

    def __init__(
        self, context: ConsumerContext, segment: Segment, owner: SegmentOwner, *, ordered: bool
    ) -> None:
        super().__init__(context, segment, ordered=ordered)
        self.attached_as: SubType | None = None  # it differs from that type under a `StandIn`
        self.was_drained = False  # at any time, even if it has been rewound since
        self.is_standby = False  # another consumer of a Failover subscription is the active one
        self.obstacle: DagwatchError | None = None  # the refusal, while another consumer has it
        # It rises whenever the broker starts again from the first unacknowledged entry.
        self.delivery_generation = 0
        self.last_received: EntryId | None = None  # in this generation
        self.last_overflow_at: EntryId | None = None  # the first entry that it dropped
        self.nacked: dict[EntryAcks, NackedEntry] = {}
        self.redeliveries = Redeliveries()
        self.chunks = PendingChunks(self)
        self.bound = BoundMessages(self)
        self.throttle_check = ThrottleCheck(self)
        self.stand_in = StandIn(self, self.hand_over)
        self.seek_guard = SeekGuard(self, self._on_acks_lost)
        self.transactions = SegmentTransactions(self)
        self.hidden = HiddenMessages(self, owner.transactions)
        self.refused_batches = RefusedBatches(self, owner.transactions)
        self.default_reader_prefix = owner.options.subscription
        if not ordered:
            self.reader_type = SHARED.sub_type
        self._owner = owner
        self._ack_sender = AckSender(
            self,
            self.acks,
            is_urgent=self._are_acks_urgent,
            on_confirmed=self._on_acks_confirmed,
            on_given_up=self._on_acks_given_up,
        )
        self._repeats = Repeats()
        self._runs = SegmentRuns(self, self._repeats)
        self._early_entries = EarlyEntries(self.pool.timers, self._ask_for_rewind)
        self._has_cursor = False  # the subscription is known to exist on this segment
        self._held_by_another = GracePeriod()
        self._generation_after_eviction = 0
        self._keeps_messages = False  # the attachment that is ending is followed by one at once

    @property
    def is_delivering(self) -> bool:
        return self.phase is Phase.HOLDING and not self.is_standby

    @property
    def has_entries(self) -> bool:
        if self.overflow is not None and self.overflow.holds_messages:
            return False
        return bool(self.prefetch) and not (
            self.seek_guard.holds_messages or self.hidden.holds_messages
        )

    @property
    def awaits_entries(self) -> bool:
        return super().awaits_entries and not (self.is_finished or self.is_standby or self.overflow)

    @property
    def awaits_the_broker(self) -> bool:
        return super().awaits_the_broker and not self.acks.unsettled_entries

    # Holding the segment, and handing it over.

    def release_now(self) -> None:
        """Release it without waiting for the application, whose acks are still sent."""
        self._discard()
        self.transactions.invalidate("it was evicted by max_poll_interval")
        self._type_before_eviction = self.subscription_type or self._type_before_eviction
        self._generation_after_eviction = self.delivery_generation
        unacked = self.acks.take_back_all()
        if (
            self.subscription_type == SHARED
        ):  # a close alone would not raise their redelivery counts
            self.redeliver(unacked)
        if self.phase is Phase.HOLDING:
            self.phase = Phase.RELEASING
        self.want(None)

    def drop(self) -> None:
        super().drop()
        self.refused_batches.give_up()

    def _close(self) -> None:
        self.obstacle = self.held_at = None
        self.is_standby = False
        super()._close()
        self.transactions.invalidate("its segment was closed")
        self.transactions.forget_committed()
        self.hidden.reason = None
        self.chunks.clear()
        self.seek_guard.holds_messages = False
        self.seek_guard.release_acks()

    def _awaits_a_transaction(self) -> bool:
        return bool(self.transactions.awaited)

    def _must_stay_closed(self) -> bool:
        return self.transactions.must_stay_closed

    def _on_changed(self) -> None:
        self._owner.on_segment_changed(self)

    def _on_acks_lost(self, why: str) -> None:
        self._owner.note_lost_acks(self, why)

    def _on_end(self) -> None:
        self.progress, self.was_drained = Progress.DRAINED, True
        self._update_budget()
        self.seek_guard.release_acks()
        self.step()

    # Attaching.

    async def _subscribe(self, connection: Connection) -> None:
        assert self.subscription_type is not None
        # The start counts only if the cursor is new. Latest, the broker's default, would skip what
        # a child received before we learnt of it. But on a segment that was drained, a cursor that
        # has expired must not bring everything again.
        start = InitialPosition.EARLIEST
        if self.was_drained or (
            self.is_sealed and not self._has_cursor and await lacks_a_beginning(self, connection)
        ):
            start = InitialPosition.LATEST
        wanted, options = self.subscription_type, self._owner.options
        chosen = EXCLUSIVE if self.stand_in.is_needed and wanted.buckets else wanted
        self.attached_as, self.prefetch.is_shared = chosen.sub_type, chosen.is_shared
        self.is_standby = chosen.sub_type == SubType.FAILOVER  # until the broker says otherwise
        self._early_entries.forget()
        await self.subscribe(connection, chosen.subscribe(self, self.consumer_id, options, start))
        self._has_cursor, self.obstacle = True, None
        self._held_by_another.reset()
        if chosen != wanted:
            self.stand_in.start_checks(connection, wanted.subscribe(self, 0, options, start))
        if self.refused_batches:
            await self.refused_batches.bring_again(connection)
        # Pulsar 5.0.1 tells of a drained segment's end only once after loading it, so we ask.
        is_final = self.was_drained or not self.may_grow
        is_drained = is_final and not await has_backlog(self, connection, self.consumer_id)
        self.attached()
        self.seek_guard.note_attachment()
        # Acks go before permits, or their messages would be delivered again.
        self.send_acks()
        if self.transactions.may_fetch() and not self.is_releasing:
            self._owner.on_segment_attached(self)
            self.hidden.note_attachment()
            self.throttle_check.start()
            self._fetch()
        if is_drained:
            self._on_end()
        self._on_changed()

    def subscribe_again(self, *, keep_messages: bool) -> None:
        """Void the permits by a new attachment.

        With `keep_messages`, the messages that are decoded stay valid, unless that attachment
        fails. The caller must then pass over those entries when they come again.
        """
        self._keeps_messages = keep_messages
        self._subscribe_again()

    def detach(self, connection: Connection) -> None:
        self._note_closing()
        self._early_entries.forget()
        self.throttle_check.stop()
        self.chunks.stop_looking()
        self.bound.clear()
        self.stand_in.stop_checks()
        keeps_messages = self._keeps_messages
        super().detach(connection)
        self.acks.requeue_in_flight()
        if not keeps_messages:
            self.transactions.invalidate("its consumer there was closed or cut off")

    def link_failed(self, cause: DagwatchError) -> None:
        self.transactions.note_lost_connection()
        super().link_failed(cause)

    def classify(self, error: DagwatchError) -> Verdict:
        is_to_share = self.subscription_type and self.subscription_type.buckets
        if is_to_share and self.stand_in.takes_over_after(error):
            return Verdict.WAIT if self.obstacle else Verdict.RETRY_QUIETLY
        # Another consumer holds the segment, or a policy allows it no more consumers.
        taken = takes_no_more_consumers(error)
        if taken and self.is_releasing:
            # It only came back to deliver acks, and the next owner has been quicker.
            self._close()
            if self._wanted is None:
                self._abandon_acks()
            self._step_soon()
            return Verdict.FINISHED
        if taken and self._ordered:
            if self.obstacle is None or not is_held_by_another(error):
                self._held_by_another.reset()
            if self._held_by_another.has_lasted(_STANDBY_AFTER_SECONDS):
                self._abandon_acks()
            self.obstacle = error
            self._has_cursor |= is_held_by_another(error)
            self._step_soon()
            return Verdict.WAIT
        if is_held_by_another(error) and not self._held_by_another.has_lasted(OUTWAIT_PEEK_SECONDS):
            return Verdict.RETRY_QUIETLY
        if is_subscription_missing(error) and self.is_sealed:
            # No cursor may be made here, and the admin service makes none on a sealed segment.
            if not self.was_drained:
                losses = self.context.losses
                losses.report_gap(losses.describe_gap(self.segment.id, _NO_CURSOR, certain=False))
            self.stop()
            self._on_end()
            return Verdict.FINISHED
        return super().classify(error)

    def _on_broker_close(self) -> None:
        if not self.prefetch.is_shared:
            self.seek_guard.note_close()
        self.transactions.forget_committed()
        self._owner.on_segment_closed_by_broker(self)
        super()._on_broker_close()
        self.transactions.note_broker_close()

    def _on_active_change(self, is_active: bool) -> None:
        # It has stopped fetching at an entry, which another member may get past or has got past.
        if self.held_at is not None or self.chunks.must_read_again:
            self.restart("the active consumer has changed")
            return
        # The broker has gone back to the first unacknowledged entry, for whoever is active now.
        self.is_standby = not is_active
        if is_active:
            self._early_entries.note_activation()
        else:
            self._early_entries.forget()
        self._withdraw()
        self.send_acks()
        self.grant_permits()
        self._on_changed()

    def _ask_for_rewind(self) -> None:
        if self.connection is not None and self.is_attached:
            self.connection.send(schema.Redeliver(consumer_id=self.consumer_id))

    # Entries and messages.

    def _on_entry(self, entry: ReceivedEntry) -> None:
        entry_id = entry.entry_id
        may_be_early = self.is_standby or self._early_entries.first is not None
        if may_be_early and self._early_entries.includes(entry_id, is_standby=self.is_standby):
            self.prefetch.charge(entry.permits)
            self.grant_permits()
            return
        # An entry follows the end after a seek, or if a broker crashed and forgot its last acks.
        if self.progress is not _UNFINISHED:
            self.progress = _UNFINISHED
            self._update_budget()
            self._step_soon()
        if self.hidden.entries_to_watch and not self.hidden.admits(entry):
            return
        if self.overflow is not None and not self.overflow.admits(entry):
            return
        if not self.prefetch.has_room_for(entry.size) and not self.bound.must_keep(entry):
            Overflow.begin(self, entry)
            return
        if self.last_received is None:
            self.seek_guard.note_first_entry(entry_id, is_shared=self.prefetch.is_shared)
        self.throttle_check.note_entry()
        self.last_received = entry_id
        if entry_acks := self.acks.find(entry_id):
            self._repeats[entry] = entry_acks
        elif entry.unacked_bits is not None or self._repeats.of_undecoded:
            self._repeats.note_unknown(entry)
        super()._on_entry(entry)
        if entry.is_chunk or self.bound.awaited:
            self.bound.note_entry(entry)

    def _on_entries(self, frames: MessageRun) -> None:
        # They stay together only if none of the cases in `_on_entry` can apply to any of them.
        is_watching = (
            self.is_standby
            or self._early_entries.first is not None
            or self.progress is not _UNFINISHED
            or self.hidden.must_see_each(frames.entry_ids)
            or self.overflow is not None
            or self.last_received is None
            or self.bound.awaited
        )
        if is_watching or not self._runs.admit(frames):
            super()._on_entries(frames)

    def decode_next_run(self) -> Decoded | None:
        self._ack_sender.hurry_if_many()
        return self._runs.decode_next()

    def _assemble(self, chunk: ReceivedEntry) -> ReceivedEntry | None:
        earlier, joined = self._repeats.pop(chunk, None), self.chunks.add(chunk)
        if earlier is not None and joined is not None:
            self._repeats[joined] = earlier
        return joined

    def _on_corrupt(self, entry: ReceivedEntry, error: UnreadableEntryError) -> None:
        self._repeats.forget(entry)
        if isinstance(entry, JoinedEntry) and isinstance(error, CrowdedOutError):
            if self._ordered:
                self._stop_fetching()
            self.chunks.read_again(entry)
        else:
            super()._on_corrupt(entry, error)

    def _make_messages(self, entry: ReceivedEntry, contents: Contents) -> list[Message]:
        keys, payloads, extras = contents
        earlier = self._repeats.pop(entry, None)
        redelivery = self.redeliveries.get(entry.entry_id) if self.redeliveries else None
        if redelivery is not None:
            earlier = earlier or redelivery.entry_acks
        elif self.transactions.remembered:
            earlier = earlier or self.transactions.remembered.get(entry.entry_id)
        entry_acks = self.acks.find(entry.entry_id) or earlier
        is_repeat = entry_acks is not None
        if entry_acks is None or len(entry_acks.states) != len(keys):
            entry_acks = EntryAcks(entry.entry_id, len(keys))
        if self._repeats.of_undecoded:
            self._repeats.note_decoded(entry_acks)
        if entry.other_chunks:
            entry_acks.add_chunks(entry.other_chunks)
        if self.acks.deliver(entry_acks, entry.unacked_bits):
            self.context.handed_out.has_lost_copies = True
        states = entry_acks.states
        # Messages that are ACKED are not handed out again. The broker may have forgotten those
        # acks, and would then wait for them for ever, so they are sent once more.
        if ACKED in states and (is_repeat or not entry_acks.has_outstanding):
            self._queue_ack(entry_acks)
        delivery = AckableDelivery(self, entry, entry_acks)
        messages = make_messages(payloads, keys, extras, delivery)
        if ACKED in states or is_repeat:
            messages = list(compress(messages, entry_acks.to_hand_out()))
        self.context.handed_out.note_delivery(delivery, keys_to_keep(keys, extras))
        if is_repeat or entry_acks.left_out:
            self.context.handed_out.note_missing(delivery, is_repeat=is_repeat)
        if redelivery is not None:
            messages, unwanted = redelivery.correct(messages)
            for message in unwanted:
                self.take_back(message)
        return messages

    def _skip(self, entry: ReceivedEntry) -> None:
        self.acknowledge_entries(entry.entry_id, *entry.other_chunks)

    def take_back(self, message: Message) -> None:
        """Stop waiting for the ack of a decoded message that will not be handled."""
        delivery = delivery_of(message)
        self.context.handed_out.note_take_back(message)
        if delivery.generation >= self._generation_after_eviction:  # which took back all others
            self.acks.take_back(delivery.entry_acks, message._index)
        if self.is_releasing:
            self._step_soon()

    def redeliver(self, entries: list[EntryAcks]) -> None:
        """Have the broker deliver the unacknowledged rest of these entries again, to anyone."""
        self.send_acks()
        self.redeliver_entries([n for each in entries for n in (*each.other_chunks, each.entry_id)])

    def redeliver_entries(self, entry_ids: list[EntryId]) -> None:
        if entry_ids and self.connection is not None and self.is_attached:
            ids = list(map(message_id, entry_ids))
            self.connection.send(schema.Redeliver(consumer_id=self.consumer_id, message_ids=ids))

    def forget_deliveries(self) -> None:
        """Void the acks of all deliveries so far, since a seek brings their messages again."""
        self.acks.forget_deliveries()
        self.transactions.forget_committed()
        self._repeats.clear()
        self.redeliveries.clear()

    def note_seek(self) -> None:
        """Start afresh, since a seek has come between two attachments that kept the messages."""
        if not self.acks.all_confirmed:
            self._on_acks_lost("an operator has rewound the subscription")
        self._withdraw()
        self.forget_deliveries()
        self.subscribe_again(keep_messages=False)  # for the entries that have been passed over

    def discard(self) -> None:
        """Stop fetching, and drop all that the application does not have."""
        self._discard()

    def _discard(self) -> None:
        if self._keeps_messages:
            self._keeps_messages = False
            self._repeats.clear()
            super()._stop_fetching()
        else:
            self._stop_fetching()
            self._withdraw()

    def _withdraw(self) -> None:
        """Drop all that the application does not have yet, since the broker will send it again."""
        self.delivery_generation += 1
        self.last_received = None
        self._repeats.clear()
        self.prefetch.clear()
        self.chunks.clear()
        self.redeliveries.forget_messages()
        if self.overflow is not None:
            self.overflow.end()
        for nacked in list(self.nacked.values()):
            nacked.forget()
        self.context.inbox.withdraw(self, self.take_back)

    def _stop_fetching(self) -> None:
        self._repeats.clear()
        self.chunks.clear()
        if self.overflow is not None:
            self.overflow.end()
        super()._stop_fetching()

    # Acks.

    @trio.lowlevel.enable_ki_protection
    def acknowledge(self, entry_acks: EntryAcks, index: int) -> None:
        """Mark one message as ACKED, and have that sent. A second ack does nothing.

        Nor does the ack of a message that is in a transaction, which alone decides on it.
        """
        if ACKED < (state := entry_acks.states[index]) < IN_TRANSACTION:
            entry_acks.states[index] = ACKED
            acks = self.acks
            if state >= DELIVERED:
                acks.outstanding -= 1
            if acks.unsent and self._ack_sender.is_due:  # they go with those, in the same round
                acks.unsent[entry_acks] = None
            elif entry_acks not in acks.unsent:
                self._queue_ack(entry_acks)

    @trio.lowlevel.enable_ki_protection
    def acknowledge_all(self, entry_acks: EntryAcks, indexes: list[int]) -> None:
        """As `acknowledge` for each index, but in one step for neighbours that are DELIVERED."""
        states, first, count = entry_acks.states, indexes[0], len(indexes)
        is_a_run = indexes == list(range(first, first + count))
        if not is_a_run or states.count(DELIVERED, first, first + count) < count:
            for index in indexes:
                self.acknowledge(entry_acks, index)
            return
        states[first : first + count] = bytes([ACKED]) * count
        self.acks.outstanding -= count
        if entry_acks not in self.acks.unsent:
            self._queue_ack(entry_acks)

    def acknowledge_entries(self, entry_id: EntryId, *others: EntryId) -> None:
        """Acknowledge, in one command, entries of which the application gets no message."""
        entry_acks = EntryAcks(entry_id, 0)
        entry_acks.add_chunks(others)
        self._queue_ack(entry_acks)

    def send_acks(self) -> None:
        if self.redeliveries:
            self.redeliveries.forget_acked(self.acks.unsent)
        if self.nacked:
            for entry_acks in self.acks.unsent:
                if nacked := self.nacked.get(entry_acks):
                    nacked.note_acks()
        # A hand-over does not wait for the seek guard, which needs an entry to decide.
        if self.is_releasing or not self.seek_guard.holds_acks:
            self._ack_sender.send_now()

    def _are_acks_urgent(self) -> bool:
        return self.is_awaited or (self.overflow is not None and self.overflow.holds_messages)

    def _queue_ack(self, entry_acks: EntryAcks) -> None:
        self._owner.on_ack_queued()
        self._ack_sender.send_soon(entry_acks)
        if self.subscription_type is None and self._wanted is None:
            self._deliver_late_acks()

    def _on_acks_confirmed(self) -> None:
        if self.is_releasing:
            self.step()
        elif self.overflow is not None:
            self.overflow.note_acks()

    def _on_acks_given_up(self) -> None:
        self._on_acks_lost("the broker keeps refusing them")
        self._step_soon()
