"""A stream consumer reads the segments that its controller assigns, parents before children."""

from collections.abc import Iterator

import trio

from .._model.errors import DagwatchError
from .._model.events import Assigned, Revoked
from .._model.layout import Layout
from .._net.timers import Timer
from .._protocol import schema
from .._protocol.refusals import is_held_by_another, is_of_another_type
from .._topic.dag_watch import DagWatch
from .acking_segment import delivery_of
from .acks import EntryAcks
from .membership import Membership
from .options import SubscriptionOptions
from .poll_watchdog import Stall
from .rewinds import Rewinds
from .subscribed_segment import SubscribedSegment
from .subscription_engine import SubscriptionEngine
from .subscription_type import CLASSIC_CLAIMS, EXCLUSIVE, SubscriptionType, claim_for
from .successors import Successors, find_successors

# A leave only spares the others the grace period, so a close waits no longer for its chance.
_LEAVE_PATIENCE_SECONDS = 0.5


class StreamEngine(SubscriptionEngine):
    mode = "stream"
    usual_claim = EXCLUSIVE

    def __init__(self, watch: DagWatch, options: SubscriptionOptions) -> None:
        super().__init__(watch, options)
        self._membership = Membership(watch, options, self._on_assignment)
        self._rewinds = Rewinds(watch, options, self.feeds, self._reconcile_soon)
        self._assigned: dict[int, SubscriptionType] = {}
        self._assigned_at_epoch = 0
        self._successors = Successors(set(), {})
        self._ended: set[int] = set()
        self._left_to_others: set[int] = set()
        self._entrusted: set[int] = set()  # if one of these is pruned before its end, it is a gap
        self._announced: set[int] = set()
        self._timer = Timer()

    @property
    def _is_classic(self) -> bool:
        return self._layout is not None and self._layout.classic

    def first_claim(self, layout: Layout) -> SubscriptionType:
        return CLASSIC_CLAIMS[self.options.classic_mode] if layout.classic else EXCLUSIVE

    def hand_overs(self) -> Iterator[tuple[SubscribedSegment, Stall]]:
        for number, feed in self.feeds.items():
            if feed.claim is None or not feed.acks.out or feed.is_finished:
                continue
            # While more of a parent is in the inbox, it is receiving that is due.
            if feed.is_awaited and not self.inbox.has_some_of(feed):
                what = f"the hand-over of segment {number} has had no ack"
                yield feed, Stall(what, feed.acks.returned)
            # The broker moves a bucket only once all of it is acked, and says nothing meanwhile.
            elif feed.claim.is_shared:
                oldest = feed.acks.oldest_out()
                if oldest not in self._buffered():
                    what = f"a message of the shared segment {number} has had no ack"
                    yield feed, Stall(what, oldest)

    def evict(self) -> None:
        super().evict()
        self._reconcile()

    async def leave(self) -> None:
        super().stop()
        self._rewinds.stop()
        membership, status = self._membership, self._status
        with trio.move_on_after(_LEAVE_PATIENCE_SECONDS):
            # Segments first, or their next owners would find them taken.
            await status.wait_until(lambda: not status.unanswered_closes)
            await status.wait_until(lambda: membership.connection or not membership.is_member)
        self.stop()

    def stop(self) -> None:
        super().stop()
        self._rewinds.stop()
        if self._membership.is_member:
            self._membership.leave()

    def feed_attached(self, feed: SubscribedSegment) -> None:
        self._rewinds.note_attachment(feed)

    def feed_closed_by_broker(self, feed: SubscribedSegment) -> None:
        self._rewinds.note_close()

    def feed_changed(self, feed: SubscribedSegment) -> None:
        number = feed.segment.id
        if not self.is_leaving:
            self._rewinds.review()
        is_early = number in self._successors.ready and number not in self._assigned
        if feed.obstacle and is_early and number not in self._left_to_others:
            self._left_to_others.add(number)
            self._reconcile_soon()
        if feed.is_finished != (number in self._ended):
            self._ended ^= {number}
            self._reconcile_soon()
        if feed.is_delivering and feed.is_attached and number not in self._announced:
            self._announced.add(number)
            self._status.emit(Assigned, segment_id=number)
        elif not feed.is_delivering and number in self._announced:
            self._announced.remove(number)
            self._status.emit(Revoked, segment_id=number)
        if self.is_evicted and self._is_ready_to_leave():
            self._reconcile_soon()

    def _adopt(self, layout: Layout) -> None:
        self._ended &= layout.segments.keys()
        super()._adopt(layout)

    def _on_pruned(self, segment_id: int) -> None:
        if self._misses(self.feeds[segment_id]):  # its children have waited for it, unread too
            feeds = self.feeds.items()
            self._entrusted |= {n for n, feed in feeds if segment_id in feed.segment.parents}
        super()._on_pruned(segment_id)

    def _buffered(self) -> list[tuple[EntryAcks, int]]:
        return [
            (delivery_of(message).record, message._index) for message in self.inbox.ready.copy()
        ]

    def _on_assignment(self, assignment: schema.Assignment | None) -> None:
        segments = assignment.segments if assignment else []
        assigned = {segment.segment_id: claim_for(segment) for segment in segments}
        if assignment is not None:
            self._assigned_at_epoch = assignment.layout_epoch
        if assigned != self._assigned:
            newest = max(assigned, default=0)
            self._watch.expect(
                f"segment {newest} is assigned, and no layout lists it",
                lambda layout: max(layout.segments) >= newest,
            )
            self._assigned = assigned
            self._left_to_others.clear()
            self._reconcile()

    def _reconcile_soon(self) -> None:
        if not self._timer.pending:
            self._timer = self._watch.pool.timers.call_later(0, self._reconcile)

    def _reconcile(self) -> None:
        if self.is_leaving or self._layout is None:
            return
        membership = self._membership
        if self.is_evicted:
            if self._is_ready_to_leave():
                self._assigned = {}
                membership.leave(then=self._reconcile_soon)
        elif self._layout.classic:
            # There is no controller, so each member asks for all, and the brokers choose.
            self._assigned = dict.fromkeys(self._layout.segments, self.first_claim(self._layout))
        elif not (membership.is_member or membership.is_leaving):
            membership.join()
        super()._reconcile()

    def _is_ready_to_leave(self) -> bool:
        return self._membership.is_member and all(feed.is_idle for feed in self.feeds.values())

    def _claims(self) -> dict[int, SubscriptionType]:
        assert self._layout is not None
        self._successors = find_successors(self._layout, self._assigned, self._ended)
        unassigned = (self._successors.ready - self._left_to_others) | self._rewinds.rewound
        claims = dict.fromkeys(unassigned, EXCLUSIVE) | self._assigned
        # An assignment that is ahead of the layout may lack a segment because that was pruned.
        if self._assigned_at_epoch <= self._layout.epoch:
            self._entrusted.clear()
        self._entrusted |= claims.keys()
        return claims

    def _misses(self, feed: SubscribedSegment) -> bool:
        return feed.segment.id in self._entrusted and not feed.is_finished

    def _explain_stall(self) -> str | None:
        for number, feed in self.feeds.items():
            if feed.is_releasing:
                acks = f"{feed.acks.out:,} acks" if feed.acks.out else "the receipts of its acks"
                return f"the hand-over of segment {number} waits for {acks}"
            if feed.obstacle and number not in self._rewinds.rewound:
                return self._explain_obstacle(number, feed.obstacle)
        if reason := self._rewinds.explain():
            return reason
        for number, earlier in self._successors.waiting.items():
            if parents := [self.feeds[n] for n in earlier if n in self.feeds]:
                parent = min(parents, key=lambda feed: feed.claim is None)
                return f"segment {number} waits for its parent {_describe(parent)}"
        if not self._assigned:
            return "no segment is assigned to this member, since the others are enough for all"
        if missing := self._assigned.keys() - self.feeds.keys() - self._ended:
            return f"segment {min(missing)} is assigned, and waits for a layout that lists it"
        if all(feed.is_standby for feed in self.feeds.values()):
            return (
                "it is the active consumer of no partition, and stands by; "
                'classic_mode="key_shared" would spread the keys among all members'
            )
        has_ended = all(feed.is_finished or feed.is_idle for feed in self.feeds.values())
        if has_ended and not self._is_classic:
            return "its segments have ended, and it waits for the controller to assign others"
        return super()._explain_stall()

    def _explain_obstacle(self, number: int, refusal: DagwatchError) -> str:
        if not is_held_by_another(refusal):
            return f"segment {number} waits for a broker: {refusal}"
        reason = f"segment {number} waits for another consumer to release it"
        if not self.feeds[number].segment._is_partition:
            return reason
        if not self._is_classic:
            return f"{reason}; if that is a classic client from before the migration, close it"
        if is_of_another_type(refusal):
            return f"{reason}, or for a classic_mode= that matches that one's type: {refusal}"
        return f'{reason}; to share the topic, use classic_mode="failover" or "key_shared"'


def _describe(parent: SubscribedSegment) -> str:
    if count := parent.acks.out + parent.prefetch.messages:
        state = f"{count:,} unacknowledged"
    else:
        state = "being read" if parent.claim == EXCLUSIVE else "with another member"
    return f"{parent.segment.id} ({state})"
