"""What the admin service reports about the subscriptions of a topic."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal, Self

Mode = Literal["queue", "stream", "checkpoint"]


class Dispatch(Enum):
    """How a segment deals its messages to the consumers of one subscription."""

    SHARED = auto()
    EXCLUSIVE = auto()
    BY_KEY = auto()


@dataclass(frozen=True, slots=True)
class Reader:
    """A consumer that is attached to one segment."""

    name: str
    # The broker does not count these for an exclusive consumer, and then says 0.
    unacked: int = 0
    has_permits: bool = True
    at_unacked_limit: bool = False


@dataclass(frozen=True, slots=True)
class Cursor:
    """A subscription's place in one segment. The backlog is in entries."""

    backlog: int
    readers: tuple[Reader, ...] = ()
    dispatch: Dispatch | None = None
    moving_buckets: int = 0
    at_unacked_limit: bool = False


@dataclass(frozen=True, slots=True)
class Member:
    """A consumer of the whole topic, with the segments it is assigned or attached to."""

    name: str
    segments: frozenset[int]
    connected: bool = True


@dataclass(frozen=True, slots=True)
class SubscriptionStats:
    name: str
    mode: Mode
    cursors: Mapping[int, Cursor]
    members: tuple[Member, ...] = ()
    # The segments that the controller withholds until it has seen their ancestors drained.
    withheld: frozenset[int] = frozenset()

    @property
    def backlog(self) -> int | None:
        if self.mode == "checkpoint":
            return None
        return sum(cursor.backlog for cursor in self.cursors.values())

    def backlog_of(self, segment_id: int) -> int | None:
        cursor = self.cursors.get(segment_id)
        return None if cursor is None or self.mode == "checkpoint" else cursor.backlog

    def readers_of(self, segment_id: int) -> tuple[Reader, ...]:
        cursor = self.cursors.get(segment_id)
        return cursor.readers if cursor else ()

    def holders_of(self, segment_id: int) -> list[Member]:
        return [member for member in self.members if segment_id in member.segments]


@dataclass(frozen=True, slots=True)
class SegmentStats:
    id: int
    sealed: bool
    parents: tuple[int, ...] = ()
    # False if the controller could not get the segment's figures from any broker.
    served: bool = True


@dataclass(frozen=True, slots=True)
class TopicStats:
    topic: str
    segments: Mapping[int, SegmentStats]
    subscriptions: Mapping[str, SubscriptionStats]

    def with_cursors(self, segment_id: int, cursors: Mapping[str, Cursor]) -> Self:
        """Take one segment's own account of its cursors, by subscription, over the topic's."""

        def revise(subscription: SubscriptionStats) -> SubscriptionStats:
            revised = {n: c for n, c in subscription.cursors.items() if n != segment_id}
            if subscription.name in cursors:
                revised[segment_id] = cursors[subscription.name]
            return replace(subscription, cursors=revised)

        return replace(self, subscriptions={n: revise(s) for n, s in self.subscriptions.items()})
