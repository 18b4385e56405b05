"""What the queue and the stream consumer share: feeds that are acknowledged, and given up."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar, Literal

from .._model.layout import Layout
from .._topic.dag_watch import DagWatch
from .acking_segment import delivery_of
from .acks import DELIVERED
from .batch_index_acks import DROPPED, BatchIndexAcks
from .options import SubscriptionOptions
from .poll_watchdog import Stall
from .subscribed_segment import SubscribedSegment
from .subscription_type import SubscriptionType
from .topic_consumer import TopicConsumer


class SubscriptionEngine(TopicConsumer[SubscribedSegment]):
    mode: ClassVar[Literal["queue", "stream"]]
    usual_claim: ClassVar[SubscriptionType]

    def __init__(self, watch: DagWatch, options: SubscriptionOptions) -> None:
        super().__init__(watch, options)
        self.options = options
        self.batch_index_acks = BatchIndexAcks()
        self.is_evicted = self.is_leaving = False
        # How often acks were given up, and the latest reason.
        self.lost_acks, self.why_acks_were_lost = 0, ""

    def first_claim(self, layout: Layout) -> SubscriptionType:
        """How it subscribes to create a cursor."""
        return self.usual_claim

    @property
    def acks_confirmed(self) -> bool:
        return all(feed.acks.all_confirmed for feed in self.feeds.values())

    @property
    def awaits_a_backed_up_link(self) -> bool:
        """Whether every ack that is not confirmed is on a connection that is still catching up."""
        return all(feed.acks.all_confirmed or feed.is_catching_up for feed in self.feeds.values())

    @property
    def unacked(self) -> int:
        ready = self.inbox.ready.copy()
        in_inbox = sum(delivery_of(m).record.states[m._index] == DELIVERED for m in ready)
        return max(sum(feed.acks.out for feed in self.feeds.values()) - in_inbox, 0)

    @property
    def waiting_for(self) -> str | None:
        if self.is_evicted:
            return "it was evicted by max_poll_interval, and rejoins at the next receive"
        return super().waiting_for

    def send_acks(self) -> Callable[[], bool]:
        """Returns a test of whether those made so far have had their outcome."""
        rounds = [(f, f.acks.end_round()) for f in self.feeds.values() if not f.acks.all_confirmed]
        for feed, _ in rounds:
            feed.send_acks()
        return lambda: all(feed.acks.has_confirmed(ended) for feed, ended in rounds)

    async def check_partial_acks(self) -> None:
        """Count confirmed acks of part of a batch as lost, if this broker drops those."""
        setting = self.batch_index_acks
        partial = [
            (f, entry_id) for f in self.feeds.values() if (entry_id := f.acks.partial_entry_id)
        ]
        for feed, entry_id in partial:
            setting.find_out(feed, entry_id)
        if partial:
            await self._status.wait_until(lambda: not setting.is_probing)
            for feed, _ in partial:
                feed.acks.forget_partial()
            if setting.are_dropped:
                self.note_lost_acks(partial[0][0], DROPPED)

    def hand_overs(self) -> Iterator[tuple[SubscribedSegment, Stall]]:
        """Where others may wait for the application's acks."""
        return iter(())

    def evict(self) -> None:
        self.is_evicted = True
        for feed in list(self.feeds.values()):
            feed.recall()

    def rejoin(self) -> None:
        self.is_evicted = False
        self._reconcile()

    async def leave(self) -> None:
        """The part of a clean close that waits, once the acks are confirmed."""
        self.stop()

    def stop(self) -> None:
        self.is_leaving = True
        self.batch_index_acks.stop()
        for feed in list(self.feeds.values()):
            feed.drop()
            self.feed_changed(feed)

    def note_lost_acks(self, feed: SubscribedSegment, why: str) -> None:
        # Nothing comes again from a segment that is gone.
        if feed.segment.id in self.feeds:
            self.lost_acks += 1
            self.why_acks_were_lost = why
        self._status.wake()

    def feed_attached(self, feed: SubscribedSegment) -> None:
        """It has subscribed, and has fetched nothing yet."""

    def feed_closed_by_broker(self, feed: SubscribedSegment) -> None:
        """It will attach again by itself."""

    @abstractmethod
    def feed_changed(self, feed: SubscribedSegment) -> None: ...

    @abstractmethod
    def _claims(self) -> dict[int, SubscriptionType]:
        """What this consumer should hold now."""

    def _misses(self, feed: SubscribedSegment) -> bool:
        """Whether it is news that this segment was pruned."""
        return not feed.is_finished

    def _adopt(self, layout: Layout) -> None:
        for segment in layout.segments.values():
            if segment.id not in self.feeds:
                ordered = self.mode == "stream"
                self.feeds[segment.id] = SubscribedSegment(
                    self._context, segment, self, ordered=ordered
                )
            elif segment.sealed:
                self.feeds[segment.id].send_acks()
                self.feeds[segment.id].last_entry.note_seal()
        self._reconcile()

    def _reconcile(self) -> None:
        claims = {} if self.is_evicted else self._claims()
        for segment_id, feed in list(self.feeds.items()):
            if not self.is_leaving:  # a feed that fails to start ends them all
                feed.want(claims.get(segment_id))

    def _on_pruned(self, segment_id: int) -> None:
        feed = self.feeds.pop(segment_id)
        is_missed = self._misses(feed)
        feed.drop()
        self.feed_changed(feed)
        if is_missed:
            self._report_pruned(segment_id)

    def _explain_stall(self) -> str | None:
        for feed in self.feeds.values():
            if reason := feed.withheld.reason:
                return reason
        layout = self._layout
        if layout and layout.classic and all(feed.is_finished for feed in self.feeds.values()):
            return "the topic is terminated, and all of it is acknowledged"
        return None
