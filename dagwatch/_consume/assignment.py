"""Which of a topic's segments a consumer reads now.

A split or a merge seals its segments and starts children, which take over their keys. So a key's
messages lie along a path of the DAG, and to read them in order is to finish each parent before
its children. Take this topic, in which nothing has been read yet:

    0 (sealed) --+--> 1 (active)
                 +--> 2 (active)

    QueueAssignment        0, 1 and 2 at once, since a queue promises no order
    LineageAssignment      0, and when that is finished, 1 and 2
    ControllerAssignment   whatever the topic's controller gives this member of a group: 0 for
                           one member, and when that is drained, 1 and 2 among all of them

`StreamAssignment`, in `stream_assignment.py`, adds to the controller's choice.

An assignment only decides. Its `TopicConsumer` calls `select` whenever it reconciles, and starts
and stops the segment consumers to match. An assignment that changes its mind between layouts asks
the topic to reconcile. The lineage's and the controller's know nothing of acks or checkpoints, so
they do not depend on who keeps the position.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Generic, TypeAlias

from .._model.layout import Layout, Segment, descendants, readable
from .._net.timers import Timer
from .._protocol import schema
from .._protocol.codes import MemberType
from .membership import Membership, MemberState
from .options import SubscriptionOptions
from .poll_watchdog import Stall
from .seek_guard import SEEK_SECONDS, SLOW_SEEK_SECONDS
from .subscribed_segment import SubscribedSegment
from .subscription_type import (
    CLASSIC_TYPES,
    EXCLUSIVE,
    SHARED,
    SubscriptionType,
    subscription_type_for,
)
from .topic_consumer import SegmentT, TopicConsumer, TopicState

# The segments to read, by id, each with the way to subscribe to it.
Selection: TypeAlias = dict[int, SubscriptionType]

_REVISIT_SECONDS = 300


class Assignment(ABC, Generic[SegmentT]):
    """Chooses the segments that one `TopicConsumer` reads. Only `select` must be supplied."""

    def __init__(self, topic: TopicConsumer[SegmentT]) -> None:
        self._topic, self._segment_consumers = topic, topic.segment_consumers

    @abstractmethod
    def select(self, layout: Layout) -> Selection:
        """The segments that should be read now."""

    def explain(self) -> str | None:
        """Why a segment is not being read, for `waiting_for`."""
        return None

    def is_responsible_for(self, segment_id: int) -> bool:
        """Whether it is this consumer's gap to report if that segment is pruned unfinished."""
        return True

    def hand_overs(self) -> Iterator[tuple[SegmentT, Stall]]:
        """The segments on which others may be waiting for the application's acks."""
        return iter(())

    # What the topic tells it.

    def note_layout(self, layout: Layout) -> None:
        """A new layout has come, and the consumers of pruned segments have been removed."""

    def note_gap(self, segment_id: int) -> None:
        """A segment that it is responsible for was pruned unfinished."""

    def note_attachment(self, segment_consumer: SegmentT) -> None:
        """A segment consumer has subscribed, and has fetched nothing yet."""

    def note_change(self, segment_consumer: SegmentT) -> None:
        """A segment consumer may have started, finished, been refused or let go."""

    def note_close_by_broker(self) -> None:
        """A broker has closed a segment consumer, which will attach again by itself."""

    # Leaving.

    @property
    def is_member(self) -> bool:
        """Whether it has joined a group, and so keeps its share from others until it leaves."""
        return False

    def leave_until_needed(self) -> None:
        """Leave the group, as after an eviction. The next `select` joins it again."""

    async def leave(self) -> None:
        """Stop, once there is the chance to tell the group. The caller limits the wait."""
        self.stop()

    def stop(self) -> None:
        """End its timers and sessions at once. It may be repeated."""


class QueueAssignment(Assignment[SubscribedSegment]):
    """Every unfinished segment, sealed ones too, side by side and shared with other consumers.

    A finished segment can get a backlog again: from an operator's seek, or from a broker that
    crashes and forgets its last acks. Nobody is told, so finished segments are revisited, which
    means that they are subscribed to until they prove drained again. That happens every five
    minutes, and shortly after anything that may have been a seek.
    """

    def __init__(self, topic: TopicConsumer[SubscribedSegment]) -> None:
        super().__init__(topic)
        self._attached_before: set[int] = set()
        self._revisiting: set[int] = set()
        self._held_no_segment = False
        self._timer = Timer()

    def select(self, layout: Layout) -> Selection:
        # A sealed segment is kept until its very end, even if nothing comes from it for now,
        # because the messages of a consumer that leaves are redelivered there.
        unfinished = {n for n, each in self._segment_consumers.items() if not each.is_finished}
        return dict.fromkeys(unfinished | self._revisiting, SHARED)

    def note_attachment(self, subscribed: SubscribedSegment) -> None:
        segment_id = subscribed.segment.id
        # A seek closes the consumers of all segments, or may have come while none was attached.
        may_follow_a_seek = segment_id in self._attached_before or self._held_no_segment
        if may_follow_a_seek and segment_id not in self._revisiting:
            self._held_no_segment = False
            self._revisit_after(SEEK_SECONDS, SLOW_SEEK_SECONDS)
        self._attached_before.add(segment_id)

    def note_change(self, subscribed: SubscribedSegment) -> None:
        if subscribed.is_drained:
            self._revisiting.discard(subscribed.segment.id)
            subscribed.drop()
            if not any(each.is_attached for each in reversed(self._segment_consumers.values())):
                self._held_no_segment = True
            if not (self._timer.pending or self._topic.state is TopicState.STOPPED):
                self._revisit_after(_REVISIT_SECONDS)

    def stop(self) -> None:
        self._timer.cancel()

    def _revisit_after(self, delay: float, *later: float) -> None:
        """Revisit after `delay`, and then again after each of the `later` delays in turn."""

        def revisit() -> None:
            segment_consumers = self._segment_consumers
            self._attached_before &= segment_consumers.keys()
            self._revisiting = {n for n, each in segment_consumers.items() if each.is_finished}
            if later:
                self._revisit_after(*later)
            self._topic.reconcile()

        self._timer.cancel()
        self._timer = self._topic.watch.pool.timers.call_later(delay, revisit)


class LineageAssignment(Assignment[SegmentT]):
    """The whole topic for one consumer: each segment once all its ancestors are done.

    `is_done` says whether a segment consumer has passed all that it will ever have to the inbox.
    """

    def __init__(self, topic: TopicConsumer[SegmentT], is_done: Callable[[SegmentT], bool]) -> None:
        super().__init__(topic)
        self._is_done = is_done

    def select(self, layout: Layout) -> Selection:
        unfinished = {
            segment_id: each.segment
            for segment_id, each in self._segment_consumers.items()
            if not self._is_done(each)
        }
        # A pruned segment may still have fetched entries to deliver. The layout no longer links
        # it to its children, so those that must wait for it are found by their hash ranges.
        pruned = [segment_id for segment_id in unfinished if segment_id not in layout.segments]
        blocked = {
            segment.id
            for segment_id in pruned
            for segment in layout.segments.values()
            if _took_keys_from(segment, unfinished[segment_id])
        }
        blocked |= descendants(layout, blocked)
        current = readable(layout, layout.segments.keys() - unfinished.keys())
        return dict.fromkeys([*pruned, *sorted(current - blocked)], EXCLUSIVE)


def _took_keys_from(segment: Segment, older: Segment) -> bool:
    # A classic topic's partition may hold any key, and takes over none.
    shares_keys = older._is_partition or (segment.start <= older.end and older.start <= segment.end)
    return shares_keys and segment.id > older.id and not segment._is_partition


class ControllerAssignment(Assignment[SegmentT]):
    """The segments that the topic's controller assigns to this member of a group.

    For a stream, the controller assigns a segment only when its ancestors are drained. For a
    checkpoint group it assigns them all. It is joined at the first `select`. `on_change` is called
    when it has assigned something else, and must reconcile.
    """

    def __init__(
        self,
        topic: TopicConsumer[SegmentT],
        options: SubscriptionOptions,
        on_change: Callable[[], None],
        kind: MemberType = MemberType.STREAM,
    ) -> None:
        super().__init__(topic)
        self.assigned: Selection = {}
        self.epoch = 0  # of the layout for which the controller made that choice
        self._membership = Membership(topic.watch, options, kind, self._on_assignment)
        self._classic_type = CLASSIC_TYPES[options.classic_mode]
        self._on_change = on_change

    def select(self, layout: Layout) -> Selection:
        if layout.classic:
            # There is no controller, so each member asks for all, and the brokers choose.
            self.assigned = dict.fromkeys(layout.segments, self._classic_type)
        elif self._membership.state is MemberState.OUTSIDE:
            self._membership.join()
        return self.assigned

    def explain(self) -> str | None:
        if not self.assigned:
            return "no segment is assigned to this member, since the others are enough for all"
        if missing := self.assigned.keys() - self._segment_consumers.keys():
            return f"segment {min(missing)} is assigned, and waits for a layout that lists it"
        return None

    @property
    def is_member(self) -> bool:
        return self._membership.state is MemberState.MEMBER

    def leave_until_needed(self) -> None:
        self.assigned = {}
        self._membership.leave(then=self._topic.reconcile_soon)

    async def leave(self) -> None:
        status = self._topic.watch.status
        # The segments must be closed first, or their next owners would find them taken.
        await status.wait_until(lambda: not status.unanswered_closes)
        await status.wait_until(lambda: self._membership.connection or not self.is_member)
        self.stop()

    def stop(self) -> None:
        if self.is_member:
            self._membership.leave()

    def _on_assignment(self, assignment: schema.Assignment | None) -> None:
        segments = assignment.segments if assignment else []
        assigned = {segment.segment_id: subscription_type_for(segment) for segment in segments}
        if assignment is not None:
            self.epoch = assignment.layout_epoch
        if assigned != self.assigned:
            newest = max(assigned, default=0)
            self._topic.watch.expect(
                f"segment {newest} is assigned, and no layout lists it",
                lambda layout: max(layout.segments) >= newest,
            )
            self.assigned = assigned
            self._on_change()
