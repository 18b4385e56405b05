"""A subscription's hold on one segment, and the hand-over that ends it.

    idle -> holding a claim -> releasing -> closing -> idle

The broker's only fence is that it refuses a claim that conflicts with one in place. So a feed that
releases first stops handing out, then waits for the acks of all that the application has, and for
their receipts, and only then closes. A release that has begun always runs to its end.
"""

from functools import partial
from typing import Protocol

from .._model.errors import DagwatchError
from .._model.layout import Segment
from .._model.log import log
from .._model.message import Message
from .._net.connection import Connection
from .._net.timers import Timer
from .._protocol import schema
from .._protocol.codes import InitialPosition, SubType
from .._protocol.refusals import (
    is_held_by_another,
    is_subscription_missing,
    policy_of,
    takes_no_more_consumers,
)
from .._session.session import Verdict
from .._topic.readers import has_backlog, lacks_a_beginning
from .acking_segment import AckingSegment
from .acks import EntryAcks
from .early_entries import EarlyEntries
from .options import SubscriptionOptions
from .received_entry import ReceivedEntry
from .seek_guard import SeekGuard
from .segment_consumer import ConsumerContext
from .subscription_type import EXCLUSIVE, SHARED, SubscriptionType
from .withheld import Withheld

_NO_CURSOR = (
    "is passed over, since the subscription has no cursor there and the policy "
    "autoSubscriptionCreation allows no new one"
)


class Holder(Protocol):
    """The engine, as its feeds see it."""

    @property
    def options(self) -> SubscriptionOptions: ...

    def feed_changed(self, feed: "SubscribedSegment") -> None: ...

    def feed_attached(self, feed: "SubscribedSegment") -> None: ...

    def feed_closed_by_broker(self, feed: "SubscribedSegment") -> None: ...

    def note_lost_acks(self, feed: "SubscribedSegment", why: str) -> None: ...


class SubscribedSegment(AckingSegment):
    def __init__(
        self, context: ConsumerContext, segment: Segment, holder: Holder, *, ordered: bool
    ) -> None:
        super().__init__(context, segment, ordered=ordered)
        self.holder = holder
        self.claim: SubscriptionType | None = None
        self.is_releasing = self.is_finished = False
        self.is_drained = False  # as `is_finished`, but seen in this very attachment
        self.was_drained = False  # at any time
        self.is_standby = False  # another consumer of a Failover subscription is the active one
        self._early_entries = EarlyEntries(self.pool.timers, self._ask_to_go_back)
        self.withheld = Withheld(self)
        self.seek_guard = SeekGuard(self, partial(holder.note_lost_acks, self))
        self.reader_stem = holder.options.subscription
        if not ordered:
            self.reader_type = SHARED.sub_type
        self.obstacle: DagwatchError | None = None  # the refusal, while another consumer has it
        self._wanted: SubscriptionType | None = None
        self._has_cursor = self._may_not_share = False
        self._unanswered_closes = 0
        self._step_timer = Timer()

    @property
    def is_idle(self) -> bool:
        return self.claim is None and not self._unanswered_closes

    @property
    def is_delivering(self) -> bool:
        return self.claim is not None and not (self.is_releasing or self.is_standby)

    @property
    def has_entries(self) -> bool:
        return bool(self.prefetch) and not self.seek_guard.holds_messages

    @property
    def awaits_entries(self) -> bool:
        return super().awaits_entries and not (self.is_finished or self.is_standby)

    @property
    def awaits_the_broker(self) -> bool:
        return super().awaits_the_broker and not self.acks.entries

    @property
    def is_awaited(self) -> bool:
        return self.is_releasing or self.is_sealed

    def want(self, claim: SubscriptionType | None) -> None:
        self._wanted = claim
        self._step()

    def send_acks(self) -> None:
        if self.is_releasing or not self.seek_guard.holds_acks:
            super().send_acks()

    def recall(self) -> None:
        """Release without waiting for the application."""
        self._discard()
        recalled = self.acks.recall_all()
        if self.claim == SHARED:  # a close alone would not raise their redelivery counts
            self.redeliver(recalled)
        self.is_releasing = self.claim is not None
        self.want(None)

    def drop(self) -> None:
        """Let go at once."""
        self._wanted = None
        self._let_go()
        self._abandon_acks()

    def take_back(self, message: Message) -> None:
        super().take_back(message)
        if self.is_releasing:
            self._step_soon()

    def detach(self, connection: Connection) -> None:
        self._unanswered_closes += 1
        self.is_drained = False
        self._early_entries.forget()
        self.withheld.stop()
        super().detach(connection)

    def classify(self, error: DagwatchError) -> Verdict:
        # Another consumer holds the segment, or a policy allows it no more consumers.
        taken = takes_no_more_consumers(error)
        if taken and self.is_releasing:
            # It only came back to deliver acks, and the next owner has been quicker.
            self._let_go()
            self._step_soon()
            return Verdict.FINISHED
        if taken and self._ordered:
            self.obstacle = error
            self._has_cursor |= is_held_by_another(error)
            self._step_soon()
            return Verdict.WAIT
        if is_subscription_missing(error) and self.is_sealed:
            # No cursor may be made here, and the admin service makes none on a sealed segment.
            if not self.was_drained:
                losses = self.context.losses
                losses.report_gap(losses.describe_gap(self.segment.id, _NO_CURSOR, certain=False))
            self.stop()
            self._on_end()
            return Verdict.FINISHED
        is_type_refused = policy_of(error) is not None and not error.retryable
        if is_type_refused and self.claim and self.claim.buckets and not self._may_not_share:
            log.warning("members cannot share %s, so one of them reads it: %s", self.about, error)
            self._may_not_share = True
            return Verdict.RETRY_QUIETLY
        return super().classify(error)

    async def _subscribe(self, connection: Connection) -> None:
        assert self.claim is not None
        # Latest, the broker's default, would skip what a child received before we learnt of it.
        start = InitialPosition.EARLIEST
        if self.was_drained or (  # and then a cursor that has expired must bring nothing again
            self.is_sealed and not self._has_cursor and await lacks_a_beginning(self, connection)
        ):
            start = InitialPosition.LATEST
        claim = EXCLUSIVE if self._may_not_share and self.claim.buckets else self.claim
        self.is_standby = claim.sub_type == SubType.FAILOVER
        self._early_entries.forget()
        command = claim.subscribe(self, self.consumer_id, self.holder.options, start)
        await self.subscribe(connection, command)
        self._has_cursor, self.obstacle = True, None
        # Pulsar 5.0.1 tells of a drained segment's end only once after loading it.
        is_closed = self.was_drained or not self.may_grow
        is_drained = is_closed and not await has_backlog(self, connection, self.consumer_id)
        self.attached()
        self.seek_guard.note_attachment()
        # Acks go before permits, or their messages would be delivered again.
        self.send_acks()
        if not self.is_releasing:
            self.holder.feed_attached(self)
            self.withheld.start()
            self._fetch()
        if is_drained:
            self._on_end()
        self.holder.feed_changed(self)

    def _step(self) -> None:
        if self.claim is not None and self.claim != self._wanted and not self.is_releasing:
            self.is_releasing = True
            self._discard()
        if self.is_releasing:
            self.send_acks()
            if self.is_finished or (not self.acks.out and self.acks.all_confirmed):
                self._let_go()
        if self.claim is None and self._wanted is None:
            self._abandon_acks()
        self.holder.feed_changed(self)
        if self.is_idle and self._wanted is not None:
            self.claim = self._wanted
            self.prefetch.is_shared = self.claim.is_shared
            self.start()
            self._set_finished(self.is_finished)

    def _set_finished(self, is_finished: bool) -> None:
        self.is_finished = self.prefetch.expects_nothing = is_finished
        if is_finished or self.claim is None:
            self.context.budget.readers.discard(self)
        else:
            self.context.budget.readers.add(self)

    def _step_soon(self) -> None:
        if not self._step_timer.pending:
            self._step_timer = self.pool.timers.call_later(0, self._step)

    def _let_go(self) -> None:
        self.claim = self.obstacle = self.held_at = None
        self.is_releasing = self.is_drained = self.is_standby = False
        self.stop()
        self.seek_guard.holds_messages = False
        self.seek_guard.release_acks()

    def _abandon_acks(self) -> None:
        if not (self.acks.all_confirmed or self.is_finished):
            self.holder.note_lost_acks(self, "it no longer holds their segment")
        self.acks.abandon()

    def _queue_ack(self, record: EntryAcks) -> None:
        super()._queue_ack(record)
        if self.claim is None and self._wanted is None:
            self._abandon_acks()

    def _on_acks_confirmed(self) -> None:
        if self.is_releasing:
            self._step()

    def _on_acks_given_up(self) -> None:
        self.holder.note_lost_acks(self, "the broker keeps refusing them")
        self._step_soon()

    def _on_closed(self) -> None:
        self._unanswered_closes -= 1
        if self.claim is None:
            self._step_soon()

    def _on_broker_close(self) -> None:
        if not self.prefetch.is_shared:
            self.seek_guard.note_close()
        self.holder.feed_closed_by_broker(self)
        super()._on_broker_close()

    def _on_active_change(self, is_active: bool) -> None:
        if self.held_at is not None:  # another member may get past that entry, or has done so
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
        self._grant_permits()
        self.holder.feed_changed(self)

    def _ask_to_go_back(self) -> None:
        if self.connection is not None and self.is_attached:
            self.connection.send(schema.Redeliver(consumer_id=self.consumer_id))

    def _on_arrival(self, arrival: ReceivedEntry) -> None:
        may_be_early = self.is_standby or self._early_entries.first is not None
        if may_be_early and self._early_entries.includes(
            arrival.entry_id, is_standby=self.is_standby
        ):
            self.prefetch.charge(arrival.permits)
            self._grant_permits()
            return
        if self.is_finished:  # after a seek, or a crash in which the broker forgot its last acks
            self.is_drained = False
            self._set_finished(False)
            self._step_soon()
        if self.last_arrival is None:
            self.seek_guard.note_first_entry(arrival.entry_id, is_shared=self.prefetch.is_shared)
        self.withheld.note_arrival()
        super()._on_arrival(arrival)

    def _on_end(self) -> None:
        self.is_drained = self.was_drained = True
        self._set_finished(True)
        self.seek_guard.release_acks()
        self._step()
