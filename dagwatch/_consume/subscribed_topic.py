"""A topic whose position the broker keeps, in a subscription. Queues and streams both use it.

`reconcile` is the one place where segments are taken and released. It tells each
`SubscribedSegment` how the assignment wants it subscribed, or that it is not wanted, and the
segment then gets there by itself: it attaches, or hands over once its acks are confirmed. Each
step of a segment is passed on to the assignment, which may ask for another `reconcile`.
"""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeAlias

from .._model.layout import Layout
from .._model.names import TopicName
from .._session.status import Status
from .._topic.segment import SegmentJobs
from .assignment import Assignment
from .batch_index_acks import DROPPED, BatchIndexAcks
from .options import SubscriptionOptions
from .subscribed_segment import SubscribedSegment
from .subscribing import Mode, Registrar, Registration, skip_history_if_new
from .topic_consumer import SharedParts, TopicConsumer, TopicState
from .topic_counts import TopicCounts

if TYPE_CHECKING:
    from .commits import Commits
    from .transactional.consumer_transactions import ConsumerTransactions

EVICTED = "it was evicted by max_poll_interval, and rejoins at the next receive"

NewAssignment: TypeAlias = Callable[
    [TopicConsumer[SubscribedSegment]], Assignment[SubscribedSegment]
]


class SubscribedTopic(TopicConsumer[SubscribedSegment]):
    """One topic of a queue or stream consumer: its segments, their acks and its registration."""

    def __init__(
        self,
        shared: SharedParts,
        name: TopicName,
        options: SubscriptionOptions,
        *,
        create: bool,
        status: Status,
        counts: TopicCounts,
        registrar: Registrar,
        new_assignment: NewAssignment,
        commits: "Commits",
        transactions: "ConsumerTransactions",
    ) -> None:
        super().__init__(shared, name, create=create, status=status, counts=counts)
        self.options, self.transactions = options, transactions
        self.skips_history = options.start == "latest"  # if the subscription is new
        self.is_deleted = False  # known only in a namespace, where the consumer outlives that
        self.registration = Registration(self.watch, registrar)
        self.assignment = new_assignment(self)
        self._mode: Mode = registrar.mode
        self._commits = commits

    # Opening and closing.

    async def open(self, wait_for_sessions: Callable[[], Awaitable[None]]) -> None:
        """Set the subscription up and begin to read. The watch must have been started.

        `wait_for_sessions` waits for those of this topic, and raises if the topic has stopped.
        """
        await wait_for_sessions()
        watch, prepared = self.watch, None
        assert watch.layout is not None
        # A topic that is created again meanwhile has lost the subscription.
        while prepared is None or watch.layout.changes_since(prepared).replaced:
            if self.skips_history and prepared is None:
                jobs = SegmentJobs(watch, wait_for_sessions)
                await skip_history_if_new(jobs, watch.layout, self.options, self._mode)
            # This comes second, because registering creates missing cursors at the earliest.
            prepared = watch.layout
            await self.registration.open(prepared)
            await wait_for_sessions()
        self.layout = watch.layout
        self.registration.follow(self.layout)
        self._adopt(self.layout)
        await wait_for_sessions()

    def _stop_reading(self) -> None:
        self.drop_segments()
        self.assignment.stop()
        self.registration.stop()

    def drop_segments(self) -> None:
        """Close the segments for good. A clean close does this before it leaves the group."""
        self.state = TopicState.STOPPED
        for subscribed in list(self.segment_consumers.values()):
            subscribed.drop()
            self.assignment.note_change(subscribed)

    # Taking and releasing segments.

    def reconcile(self) -> None:
        if self.state is TopicState.STOPPED or self.layout is None:
            return
        if self._is_ready_to_leave_the_group():
            self.assignment.leave_until_needed()
        wanted = self.assignment.select(self.layout) if self.state is TopicState.ACTIVE else {}
        for segment_id, subscribed in list(self.segment_consumers.items()):
            # A segment that fails for good as it starts stops the whole consumer, in this loop.
            if self.state in (TopicState.ACTIVE, TopicState.EVICTED):
                subscribed.want(wanted.get(segment_id))

    def evict(self) -> None:
        """Release every segment without waiting for the application, and then leave the group."""
        if self.state is TopicState.STOPPED:
            return
        self.state = TopicState.EVICTED
        for subscribed in list(self.segment_consumers.values()):
            subscribed.release_now()
        self.reconcile()

    def rejoin(self) -> None:
        """End an eviction."""
        if self.state is TopicState.EVICTED:
            self.state = TopicState.ACTIVE
            self.reconcile()

    def _is_ready_to_leave_the_group(self) -> bool:
        # The segments are closed first, or their next owners would find them taken.
        return (
            self.state is TopicState.EVICTED
            and self.assignment.is_member
            and all(each.is_idle for each in self.segment_consumers.values())
        )

    def _follow(self, layout: Layout) -> None:
        super()._follow(layout)
        self.registration.follow(layout)

    def _adopt(self, layout: Layout) -> None:
        self.assignment.note_layout(layout)
        for segment in layout.segments.values():
            if segment.id not in self.segment_consumers:
                self.segment_consumers[segment.id] = SubscribedSegment(
                    self._context, segment, self, ordered=self._mode == "stream"
                )
            elif segment.sealed:
                self.segment_consumers[segment.id].note_seal()
        self.reconcile()

    def _on_pruned(self, segment_id: int) -> None:
        subscribed = self.segment_consumers.pop(segment_id)
        is_gap = not subscribed.is_finished and self.assignment.is_responsible_for(segment_id)
        if is_gap:
            self.assignment.note_gap(segment_id)
        subscribed.drop()
        self.on_segment_changed(subscribed)
        if is_gap:
            self._report_pruned(segment_id)

    # What its segment consumers call.

    def on_segment_attached(self, subscribed: SubscribedSegment) -> None:
        self.assignment.note_attachment(subscribed)

    def on_segment_closed_by_broker(self, subscribed: SubscribedSegment) -> None:
        self.assignment.note_close_by_broker()

    def on_segment_changed(self, subscribed: SubscribedSegment) -> None:
        self.assignment.note_change(subscribed)
        if self._is_ready_to_leave_the_group():
            self.reconcile_soon()

    def on_ack_queued(self) -> None:
        if not self.status.is_closed:
            self._commits.note_ack(self)

    def note_lost_acks(self, subscribed: SubscribedSegment, why: str) -> None:
        # The acks of a pruned segment or a deleted topic are no loss, since nothing can come again.
        if subscribed.segment.id in self.segment_consumers and not self.is_deleted:
            self._commits.note_lost_acks(self._name_in(why))
        self.status.wake()

    # Acks.

    @property
    def unacked(self) -> int:
        """How many decoded messages are not acknowledged, including those still in the inbox."""
        return sum(each.acks.outstanding for each in self.segment_consumers.values())

    @property
    def acks_confirmed(self) -> bool:
        return all(each.acks.all_confirmed for each in self.segment_consumers.values())

    @property
    def has_acks_to_commit(self) -> bool:
        """Whether an ack is unconfirmed, or is of part of a batch and so may have been dropped."""
        return any(
            not each.acks.all_confirmed or each.acks.partial_entry_id
            for each in self.segment_consumers.values()
        )

    @property
    def receipts_are_queued(self) -> bool:
        """Whether every unconfirmed ack is on a connection that is busy with earlier messages."""
        return all(
            each.acks.all_confirmed or each.is_catching_up
            for each in self.segment_consumers.values()
        )

    def send_acks(self) -> Callable[[], bool]:
        """Send the acks made so far. Returns a test of whether those are confirmed or given up."""
        rounds = [
            (each, each.acks.end_round())
            for each in self.segment_consumers.values()
            if not each.acks.all_confirmed
        ]
        for subscribed, _ in rounds:
            subscribed.send_acks()
        return lambda: all(each.acks.has_confirmed(ended) for each, ended in rounds)

    async def check_partial_acks(self, setting: BatchIndexAcks) -> None:
        """Count confirmed acks of part of a batch as lost, if this broker drops those."""
        partial = [
            (each, entry_id)
            for each in self.segment_consumers.values()
            if (entry_id := each.acks.partial_entry_id)
        ]
        for subscribed, entry_id in partial:
            setting.find_out(subscribed, entry_id)
        if partial:
            await self._consumer_status.wait_until(lambda: not setting.is_probing)
            for subscribed, _ in partial:
                subscribed.acks.forget_partial()
            if setting.are_dropped:
                self.note_lost_acks(partial[0][0], DROPPED)

    # Explaining a stall.

    @property
    def waiting_for(self) -> str | None:
        if self.state is TopicState.EVICTED:
            return EVICTED
        if self.status.is_closed or not self.status.has_opened:
            return None
        reason = super().waiting_for
        return reason and self._name_in(reason)

    def _name_in(self, sentence: str) -> str:
        """Make a sentence say which topic it is about, if the consumer has several."""
        is_plain = self.status is self._consumer_status or self.name in sentence
        return sentence if is_plain else f"in {self.name}, {sentence}"

    def _explain_stall(self) -> str | None:
        if reason := self.assignment.explain():
            return reason
        segment_consumers = self.segment_consumers.values()
        for subscribed in segment_consumers:
            if reason := subscribed.transactions.explain() or subscribed.hidden.reason:
                return reason
            if reason := subscribed.throttle_check.reason or subscribed.chunks.explain():
                return reason
        is_classic = self.layout is not None and self.layout.classic
        if is_classic and all(each.is_finished for each in segment_consumers):
            return "the topic is terminated, and all of it is acknowledged"
        return None
