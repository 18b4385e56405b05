"""What a topic's controller does for one subscription: it assigns segments to the members.

One broker is the controller of a scalable topic. The consumers that join a subscription there are
the *members* of its *group*, and are known by name:

    join --> connected -- its connection ends --> in its grace period -- it passes --> evicted
               |   ^                                      |
             leave +------------ joins again -------------+

A member keeps its segments through the grace period. An assignment is never stored. It is computed
from the members' names and the eligible segments, and pushed when either changes:

1. For a stream, a segment is eligible if it is not drained and all its ancestors are, which keeps
   each key in order. For a checkpoint group every segment is.
2. The eligible segments, in the order of their ranges, go round robin to the sorted names.
3. If a stream has more members than segments, they share segments, up to one member a bucket.

The controller learns that a segment is drained only by polling, at intervals that double while it
finds nothing. It keeps that knowledge in memory alone, so a new controller starts from the oldest
segments again. The members' names outlive it, and each gets a new grace period.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from dagwatch._protocol import schema
from dagwatch._protocol.codes import MemberType

from .dispatchers import Client
from .environment import Environment, Timer
from .lineage import RING, Lineage, Segment

_MAX_POLL_SECONDS = 15 * 60


@dataclass(eq=False)
class Member:
    """A consumer in a group. Its `client` is None while it is disconnected."""

    eviction: Timer
    id: int = -1
    client: Client | None = None


class Group:
    """The members of one subscription, and what the controller knows to be drained."""

    def __init__(
        self, lineage: Lineage, is_drained: Callable[[Segment], bool], env: Environment
    ) -> None:
        self.members: dict[str, Member] = {}
        self._lineage, self._is_drained, self._env = lineage, is_drained, env
        # Unlike the members, these live in the controller's memory only.
        self._kinds: set[int] = set()
        self._drained: set[int] = set()
        self._poll = Timer(env)
        self._epoch = lineage.epoch

    @property
    def _waits_for_parents(self) -> bool:
        """Whether children wait until their parents are drained, as they do for a stream."""
        return MemberType.STREAM in self._kinds

    @property
    def keeps_checkpoints(self) -> bool:
        return MemberType.CHECKPOINT in self._kinds

    def blocked_segments(self) -> set[int]:
        """The ids of the segments that wait for an ancestor to be drained."""
        return set(self._lineage.segments) - self._drained - {each.id for each in self._eligible()}

    def assignments(self) -> dict[str, schema.Assignment]:
        shares = _assign(self._eligible(), self.members, may_share=not self.keeps_checkpoints)
        return {
            name: schema.Assignment(layout_epoch=self._lineage.epoch, segments=share)
            for name, share in shares.items()
        }

    def join(self, command: schema.ScalableTopicSubscribe, client: Client) -> schema.Assignment:
        """Add a member and return its assignment.

        A join under a name in use takes that member over. The others are then not pushed to, unless
        this is the first join of a stream member that the controller has seen.
        """
        name, kind = command.consumer_name, command.consumer_type
        needs_rebalance = name not in self.members or (
            kind == MemberType.STREAM and not self._waits_for_parents
        )
        self._kinds.add(kind)
        member = self.members.setdefault(name, Member(Timer(self._env)))
        member.eviction.cancel()
        # It gets this assignment in the reply, so the rebalance must not push it too.
        member.client = None
        if needs_rebalance:
            self._rebalance()
        member.id, member.client = command.consumer_id, client
        return self.assignments()[name]

    def leave(self, name: str, consumer_id: int) -> None:
        if name in self.members and self.members[name].id == consumer_id:
            self._remove(name)

    def disconnect(self, name: str) -> None:
        """Start a member's grace period, because a connection that it joined on has ended.

        Pulsar goes by the name alone, so the end of an old connection also stops the pushes to a
        member that has since joined on a new one.
        """
        member = self.members.get(name)
        if member and member.client:
            self._start_grace(name)

    def follow_layout(self) -> None:
        if self._epoch != self._lineage.epoch:
            self._rebalance()

    def lose_controller(self) -> None:
        """Forget what only the controller's memory held, and stop its timers."""
        self._kinds.clear()
        self._drained.clear()
        self._poll.cancel()
        for member in self.members.values():
            member.client = None
            member.eviction.cancel()

    def regain_controller(self) -> None:
        """Give each member a grace period in which to join at the new controller."""
        for name in self.members:
            self._start_grace(name)

    def _eligible(self) -> list[Segment]:
        if self._waits_for_parents:
            return _next_to_read(self._lineage, self._drained)
        return list(self._lineage.segments.values())

    def _start_grace(self, name: str) -> None:
        self.members[name].client = None
        self.members[name].eviction.start(self._env.grace_period, partial(self._remove, name))

    def _remove(self, name: str) -> None:
        self.members.pop(name).eviction.cancel()
        self._push()

    def _rebalance(self) -> None:
        """Push to all members, and poll for drained segments at the shortest interval again."""
        self._epoch = self._lineage.epoch
        self._push()
        self._poll_after(self._env.drain_poll)

    def _push(self) -> None:
        for name, assignment in self.assignments().items():
            member = self.members[name]
            if member.client:
                member.client.send(
                    schema.ScalableTopicAssignmentUpdate(
                        consumer_id=member.id, assignment=assignment
                    )
                )

    def _poll_after(self, delay: float) -> None:
        if self._waits_for_parents:
            self._poll.start(delay, partial(self._look_for_drained, delay))

    def _look_for_drained(self, waited: float) -> None:
        segments = self._lineage.segments.values()
        draining = [each for each in segments if each.sealed and each.id not in self._drained]
        if not (self.members and draining):
            return
        if drained := [each.id for each in draining if self._is_drained(each)]:
            self._drained.update(drained)
            self._rebalance()
        else:
            self._poll_after(min(2 * waited, max(waited, _MAX_POLL_SECONDS)))


def _next_to_read(lineage: Lineage, drained: Container[int]) -> list[Segment]:
    """The segments that are not drained, and all of whose ancestors are."""
    cleared: set[int] = set()
    eligible = []
    for segment in lineage.segments.values():  # parents come before their children
        if cleared.issuperset(segment.parents):
            if segment.id in drained:
                cleared.add(segment.id)
            else:
                eligible.append(segment)
    return eligible


def _assign(
    segments: Iterable[Segment], members: Iterable[str], *, may_share: bool
) -> dict[str, list[schema.AssignedSegment]]:
    """Divide the segments among the members. A member that is left over gets an empty list."""
    ordered = sorted(segments, key=lambda segment: (segment.start, segment.end, segment.id))
    names = sorted(members)
    shares: dict[str, list[schema.AssignedSegment]] = {name: [] for name in names}
    if may_share and len(names) > len(ordered):
        unassigned = iter(names)
        for segment, count in zip(ordered, _members_per_segment(ordered, len(names)), strict=True):
            for _ in range(count):
                shares[next(unassigned)].append(_describe(segment, shared=count > 1))
    elif names:
        for turn, segment in enumerate(ordered):
            shares[names[turn % len(names)]].append(_describe(segment, shared=False))
    return shares


def _members_per_segment(segments: Sequence[Segment], members: int) -> list[int]:
    """How many members each segment gets: one more in turn, while it has a bucket to spare."""
    candidates = sorted(
        (nth, index)
        for index, segment in enumerate(segments)
        for nth in range(min(segment.buckets, members))
    )
    counts = [0] * len(segments)
    for _, index in candidates[:members]:
        counts[index] += 1
    return counts


def _describe(segment: Segment, *, shared: bool) -> schema.AssignedSegment:
    assigned = schema.AssignedSegment(
        segment_id=segment.id,
        hash_start=segment.start,
        hash_end=segment.end,
        segment_topic=segment.name,
    )
    # Each member that shares is told all the buckets. The segment's dispatcher divides them.
    if shared:
        splits = segment.bucket_splits
        for start, after in zip([0, *splits], [*splits, RING], strict=True):
            assigned.bucket_ranges.add(start=start, end=after - 1)
    return assigned
