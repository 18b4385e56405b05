"""The members of one subscription, as the topic's controller keeps them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from dagwatch._protocol import schema
from dagwatch._protocol.codes import MemberType

from .assignment import assign, next_to_read
from .consumer import Client
from .lineage import Lineage, Segment
from .timer import Timer
from .world import World

_MAX_POLL_SECONDS = 15 * 60


@dataclass(eq=False)
class Member:
    eviction: Timer
    id: int = -1
    client: Client | None = None


class Group:
    def __init__(
        self, lineage: Lineage, is_drained: Callable[[Segment], bool], world: World
    ) -> None:
        self.members: dict[str, Member] = {}
        self._lineage, self._is_drained, self._world = lineage, is_drained, world
        # Unlike the members, these live in the controller's memory only.
        self._kinds: set[int] = set()
        self._drained: set[int] = set()
        self._poll = Timer(world)
        self._epoch = lineage.epoch

    @property
    def _is_gated(self) -> bool:
        """A checkpoint group is dealt every segment at once, parents and children alike."""
        return MemberType.STREAM in self._kinds

    @property
    def keeps_checkpoints(self) -> bool:
        return MemberType.CHECKPOINT in self._kinds

    def blocked_segments(self) -> set[int]:
        """Those that wait for an ancestor to be drained."""
        return set(self._lineage.segments) - self._drained - {each.id for each in self._eligible()}

    def assignments(self) -> dict[str, schema.Assignment]:
        shares = assign(self._eligible(), self.members, may_share=not self.keeps_checkpoints)
        return {
            name: schema.Assignment(layout_epoch=self._lineage.epoch, segments=share)
            for name, share in shares.items()
        }

    def join(self, command: schema.ScalableTopicSubscribe, client: Client) -> schema.Assignment:
        """Under a name in use, this takes the member over and disturbs nobody."""
        name, kind = command.consumer_name, command.consumer_type
        disturbs = name not in self.members or (kind == MemberType.STREAM and not self._is_gated)
        self._kinds.add(kind)
        member = self.members.setdefault(name, Member(Timer(self._world)))
        member.eviction.cancel()
        member.client = None  # it gets this assignment in the reply, and not as a push
        if disturbs:
            self._rebalance()
        member.id, member.client = command.consumer_id, client
        return self.assignments()[name]

    def leave(self, name: str, consumer_id: int) -> None:
        if name in self.members and self.members[name].id == consumer_id:
            self._remove(name)

    def disconnect(self, name: str) -> None:
        """By name alone, so the end of an old connection silences the member's newer one."""
        member = self.members.get(name)
        if member and member.client:
            self._start_grace(name)

    def follow_layout(self) -> None:
        if self._epoch != self._lineage.epoch:
            self._rebalance()

    def lose_controller(self) -> None:
        self._kinds.clear()
        self._drained.clear()
        self._poll.cancel()
        for member in self.members.values():
            member.client = None
            member.eviction.cancel()

    def regain_controller(self) -> None:
        for name in self.members:
            self._start_grace(name)

    def _eligible(self) -> list[Segment]:
        if self._is_gated:
            return next_to_read(self._lineage, self._drained)
        return list(self._lineage.segments.values())

    def _start_grace(self, name: str) -> None:
        self.members[name].client = None
        self.members[name].eviction.start(self._world.grace_period, partial(self._remove, name))

    def _remove(self, name: str) -> None:
        self.members.pop(name).eviction.cancel()
        self._push()

    def _rebalance(self) -> None:
        """Push to all members, and poll for drained segments at the shortest interval again."""
        self._epoch = self._lineage.epoch
        self._push()
        self._poll_after(self._world.drain_poll)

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
        if self._is_gated:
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
