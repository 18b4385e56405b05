"""Which segments a member of a stream subscription reads.

It reads the union of three sets:

- The segments that the controller assigns to it (`ControllerAssignment`).
- Their successors. After a split or a merge the controller only polls for drained parents, which
  leaves the children idle for seconds. A member that has seen the parents end knows sooner, so it
  subscribes to the children before they are assigned.
- Parents that an operator has rewound, which the controller never assigns again (`Rewinds`).

The last two are safe without the controller, because they are subscribed to as Exclusive and a
broker lets only one member in. A member that is refused a successor leaves it to the others until
its assignment changes. For a member that was assigned segment 0:

    0 (ended) --+--> 1 (sealed) ---> 3       1 and 2 are ready successors, and are read
                +--> 2                       3 is a waiting successor, until 1 has ended too
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from .._model.errors import DagwatchError
from .._model.events import Assigned, Revoked
from .._model.layout import Layout, ancestors, descendants, readable
from .._protocol.refusals import is_held_by_another, is_of_another_type
from .ackable_delivery import delivery_of
from .acks import EntryAcks
from .assignment import Assignment, ControllerAssignment, Selection
from .blockers import Blocker
from .options import SubscriptionOptions
from .poll_watchdog import Stall
from .rewinds import Rewinds
from .subscribed_segment import SubscribedSegment
from .subscription_type import EXCLUSIVE
from .topic_consumer import TopicConsumer, TopicState


class Successors(NamedTuple):
    """The descendants of a member's assigned segments."""

    # Those that have not ended, and all of whose ancestors have.
    ready: set[int]
    # Those that come next, each with the parents that can be read now and that it waits for.
    waiting: dict[int, list[int]]


def find_successors(layout: Layout, assigned: Collection[int], ended: set[int]) -> Successors:
    """`ended` are the segments whose end this member has seen."""
    # The controller assigns a segment only when its ancestors are drained.
    current = readable(layout, ended | ancestors(layout, assigned))
    successors = descendants(layout, assigned)
    waiting = {
        child: parents
        for child in sorted(successors - current)
        if (parents := [parent for parent in layout.segments[child].parents if parent in current])
    }
    return Successors(successors & current, waiting)


class StreamAssignment(Assignment[SubscribedSegment]):
    """The controller's assignment, with successors and rewound parents added.

    It also emits `Assigned` and `Revoked`, when a segment really starts and stops delivering.
    """

    def __init__(
        self, topic: TopicConsumer[SubscribedSegment], options: SubscriptionOptions
    ) -> None:
        super().__init__(topic)
        self._controller = ControllerAssignment(topic, options, self._on_reassignment)
        self._rewinds = Rewinds(topic.watch, options, topic.segment_consumers, topic.reconcile_soon)
        self._successors = Successors(set(), {})
        self._ended: set[int] = set()  # this member has seen their end
        self._left_to_others: set[int] = set()  # successors that it was refused
        self._responsible_for: set[int] = set()
        self._announced: set[int] = set()  # by an `Assigned`, with no `Revoked` since

    def select(self, layout: Layout) -> Selection:
        assigned = self._controller.select(layout)
        self._successors = find_successors(layout, assigned, self._ended)
        unassigned = (self._successors.ready - self._left_to_others) | self._rewinds.rewound
        selection = dict.fromkeys(unassigned, EXCLUSIVE) | assigned
        # An assignment that is ahead of the layout may lack a segment because that was pruned, so
        # the member stays responsible for its earlier segments until the layout has caught up.
        if self._controller.epoch <= layout.epoch:
            self._responsible_for.clear()
        self._responsible_for |= selection.keys()
        self._topic.watch.status.wake()  # for `Health`, since there may be new blockers
        return selection

    def is_responsible_for(self, segment_id: int) -> bool:
        return segment_id in self._responsible_for

    def hand_overs(self) -> Iterator[tuple[SubscribedSegment, Stall]]:
        for segment_id, subscribed in self._segment_consumers.items():
            if (
                subscribed.subscription_type is None
                or not subscribed.acks.outstanding
                or subscribed.is_finished
            ):
                continue
            # While more of a parent is in the inbox, the application owes a receive, not an ack.
            if subscribed.is_awaited and not self._topic.inbox.has_some_of(subscribed):
                what = f"the hand-over of segment {segment_id} has had no ack"
                yield subscribed, Stall(what, subscribed.acks.resolved)
            # The broker moves a bucket only once all of it is acked, and says nothing meanwhile.
            elif subscribed.subscription_type.is_shared:
                oldest = subscribed.acks.oldest_outstanding()
                if oldest not in self._messages_in_the_inbox():
                    what = f"a message of the shared segment {segment_id} has had no ack"
                    yield subscribed, Stall(what, oldest)

    def _messages_in_the_inbox(self) -> list[tuple[EntryAcks, int]]:
        ready = self._topic.inbox.waiting()
        return [(delivery_of(message).entry_acks, message._index) for message in ready]

    def _on_reassignment(self) -> None:
        self._left_to_others.clear()
        self._topic.reconcile()

    # What the topic tells it.

    def note_layout(self, layout: Layout) -> None:
        self._ended &= layout.segments.keys()

    def note_gap(self, segment_id: int) -> None:
        # Its children have waited for it, so they are unread too, and may be pruned with it.
        self._responsible_for |= {
            child
            for child, subscribed in self._segment_consumers.items()
            if segment_id in subscribed.segment.parents
        }

    def note_attachment(self, subscribed: SubscribedSegment) -> None:
        self._rewinds.note_attachment(subscribed)

    def note_close_by_broker(self) -> None:
        self._rewinds.note_close()

    def note_change(self, subscribed: SubscribedSegment) -> None:
        segment_id = subscribed.segment.id
        if self._topic.state is not TopicState.STOPPED:
            self._rewinds.review()
        is_early = (
            segment_id in self._successors.ready and segment_id not in self._controller.assigned
        )
        if subscribed.obstacle and is_early and segment_id not in self._left_to_others:
            self._left_to_others.add(segment_id)
            self._topic.reconcile_soon()
        # This goes both ways, since a rewind makes a finished segment unfinished again.
        if subscribed.is_finished != (segment_id in self._ended):
            self._ended ^= {segment_id}
            self._topic.reconcile_soon()
        self._announce(subscribed)

    def _announce(self, subscribed: SubscribedSegment) -> None:
        segment_id, status = subscribed.segment.id, self._topic.watch.status
        is_announced = segment_id in self._announced
        if subscribed.is_delivering and subscribed.is_attached and not is_announced:
            self._announced.add(segment_id)
            status.emit(Assigned, segment_id=segment_id)
        elif not subscribed.is_delivering and is_announced:
            self._announced.remove(segment_id)
            status.emit(Revoked, segment_id=segment_id)

    # Leaving.

    @property
    def is_member(self) -> bool:
        return self._controller.is_member

    def leave_until_needed(self) -> None:
        self._controller.leave_until_needed()

    async def leave(self) -> None:
        self._rewinds.stop()
        await self._controller.leave()

    def stop(self) -> None:
        self._rewinds.stop()
        self._controller.stop()

    # Explaining a stall.

    @property
    def _is_classic(self) -> bool:
        return self._topic.layout is not None and self._topic.layout.classic

    def blockers(self) -> Iterator[Blocker]:
        """What holds up segments that are this member's to read or to hand over.

        A successor that waits for another member's parent is none of those. That parent may be
        advancing well, which only the other member can tell.
        """
        assigned, segment_consumers = self._controller.assigned, self._segment_consumers
        for segment_id in assigned.keys() - segment_consumers.keys():
            what = f"segment {segment_id} is assigned, and waits for a layout that lists it"
            yield Blocker(("unlisted", segment_id), None, what, needs_demand=True)
        for segment_id, subscribed in segment_consumers.items():
            if subscribed.is_idle:
                continue
            if subscribed.is_releasing:
                # Any ack is progress, since this segment's may come late in a large batch.
                progress: object = subscribed.context.handed_out.progress, subscribed.acks.receipts
                yield Blocker(("hand-over", segment_id), progress, _describe_hand_over(subscribed))
            elif refusal := subscribed.obstacle:
                if segment_id in assigned and not self._stands_by(subscribed, refusal):
                    what = self._explain_refusal(segment_id, refusal)
                    yield Blocker(("refused", segment_id), None, what, needs_demand=True)
            elif subscribed.seek_guard.holds_messages and subscribed.prefetch:
                if not self._reads_a_parent():
                    what = f"segment {segment_id} waits for a check of its parents"
                    what = self._rewinds.explain() or what
                    yield Blocker(("rewind", segment_id), None, what, needs_demand=True)
            elif self._awaits_the_end(subscribed):
                what = f"segment {segment_id} is sealed, and waits for its last entries or its end"
                what = "; ".join(filter(None, [what, subscribed.throttle_check.certain_reason]))
                progress = subscribed.last_received, subscribed.acks.receipts
                yield Blocker(("end", segment_id), progress, what, needs_demand=True)

    def _stands_by(self, subscribed: SubscribedSegment, refusal: DagwatchError) -> bool:
        """Whether it is meant that one member reads the segment, and the others are refused."""
        is_for_one = self._is_classic or subscribed.stand_in.is_needed
        return is_for_one and is_held_by_another(refusal) and not is_of_another_type(refusal)

    def _reads_a_parent(self) -> bool:
        return any(
            each.is_attached and each.is_sealed and each.subscription_type == EXCLUSIVE
            for each in self._segment_consumers.values()
            if not (each.is_finished or each.seek_guard.holds_messages)
        )

    def _awaits_the_end(self, subscribed: SubscribedSegment) -> bool:
        # The end of a shared segment waits for the other members' acks too.
        is_alone = not subscribed.prefetch.is_shared
        return is_alone and subscribed.is_sealed and subscribed.awaits_the_broker

    def explain(self) -> str | None:
        return (
            self._explain_hand_over()
            or self._rewinds.explain()
            or self._explain_waiting_successor()
            or self._controller.explain()
            or self._explain_idleness()
        )

    def _explain_hand_over(self) -> str | None:
        for segment_id, subscribed in self._segment_consumers.items():
            if subscribed.is_releasing:
                return _describe_hand_over(subscribed)
            if subscribed.obstacle and segment_id not in self._rewinds.rewound:
                return self._explain_refusal(segment_id, subscribed.obstacle)
        return None

    def _explain_refusal(self, segment_id: int, refusal: DagwatchError) -> str:
        if not is_held_by_another(refusal):
            return f"segment {segment_id} waits for a broker: {refusal}"
        reason = f"segment {segment_id} waits for another consumer to release it"
        if not self._segment_consumers[segment_id].segment._is_partition:
            return reason
        if not self._is_classic:
            return f"{reason}; if that is a classic client from before the migration, close it"
        if is_of_another_type(refusal):
            return f"{reason}, or for a classic_mode= that matches that one's type: {refusal}"
        return f'{reason}; to share the topic, use classic_mode="failover" or "key_shared"'

    def _explain_waiting_successor(self) -> str | None:
        segment_consumers = self._segment_consumers
        for child, parent_ids in self._successors.waiting.items():
            if parents := [segment_consumers[n] for n in parent_ids if n in segment_consumers]:
                # It can say more about a parent that it holds itself, so that one is named.
                parent = min(parents, key=lambda subscribed: subscribed.subscription_type is None)
                return f"segment {child} waits for its parent {_describe(parent)}"
        return None

    def _explain_idleness(self) -> str | None:
        segment_consumers = self._segment_consumers.values()
        if all(each.is_standby for each in segment_consumers):
            return (
                "it is the active consumer of no partition, and stands by; "
                'classic_mode="key_shared" would spread the keys among all members'
            )
        has_ended = all(each.is_finished or each.is_idle for each in segment_consumers)
        if has_ended and not self._is_classic:
            return "its segments have ended, and it waits for the controller to assign others"
        return None


def _describe_hand_over(subscribed: SubscribedSegment) -> str:
    count = subscribed.acks.outstanding
    acks = f"{count:,} acks" if count else "the receipts of its acks"
    return f"the hand-over of segment {subscribed.segment.id} waits for {acks}"


def _describe(parent: SubscribedSegment) -> str:
    if count := parent.acks.outstanding + parent.prefetch.messages:
        state = f"{count:,} unacknowledged"
    elif message := next(iter(parent.chunks.assembly), None):
        state = f"which has only {message}"
    else:
        state = "being read" if parent.subscription_type == EXCLUSIVE else "with another member"
    return f"{parent.segment.id} ({state})"
