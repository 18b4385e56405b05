"""The admin service's statistics of a topic's subscriptions, as values.

    TopicStats
      SegmentStats          one for each segment
      SubscriptionStats     one for each subscription
        ConsumerStats       one for each consumer of the whole topic
        Cursor              one for each segment in which the subscription has a position
          AttachedConsumer  one for each consumer that is attached there

They come from two kinds of JSON document. The topic's has everything, but sums some figures over
all segments, so the cursors that `decode_topic_stats` gives are estimates. For the segments that
`segments_to_ask` names, `decode_cursors` reads the exact ones from the segment's own document.

A document of another shape raises TypeError, ValueError, LookupError or AttributeError.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Literal, Self

from .._model.names import TopicName

Mode = Literal["queue", "stream", "checkpoint"]


class SubscriptionType(Enum):
    """How a segment shares its messages among the consumers of one subscription."""

    SHARED = auto()
    EXCLUSIVE = auto()
    KEY_SHARED = auto()


@dataclass(frozen=True, slots=True)
class AttachedConsumer:
    """A consumer as one segment sees it."""

    name: str
    # The broker does not count unacknowledged messages for an exclusive consumer, and says 0.
    unacked: int = 0
    has_permits: bool = True
    at_unacked_limit: bool = False


@dataclass(frozen=True, slots=True)
class Cursor:
    """A subscription's state in one segment. The backlog counts entries."""

    backlog: int
    attached: tuple[AttachedConsumer, ...] = ()
    type: SubscriptionType | None = None
    # How many buckets wait for acknowledgements before they can go to another consumer.
    draining_buckets: int = 0
    at_unacked_limit: bool = False


@dataclass(frozen=True, slots=True)
class ConsumerStats:
    """A consumer of the whole topic, with the segments that it is assigned or attached to."""

    name: str
    segments: frozenset[int]
    connected: bool = True


@dataclass(frozen=True, slots=True)
class SubscriptionStats:
    """One subscription of a topic, with its cursors by segment id.

    The mode "checkpoint" is another client's checkpoint group, whose backlog is not known.
    """

    name: str
    mode: Mode
    cursors: Mapping[int, Cursor]
    consumers: tuple[ConsumerStats, ...] = ()
    # The segments that the controller assigns to nobody until it has seen their ancestors drained.
    blocked: frozenset[int] = frozenset()

    @property
    def backlog(self) -> int | None:
        if self.mode == "checkpoint":
            return None
        return sum(cursor.backlog for cursor in self.cursors.values())

    def backlog_of(self, segment_id: int) -> int | None:
        """Return the backlog in one segment, or None if the broker does not know it."""
        cursor = self.cursors.get(segment_id)
        return None if cursor is None or self.mode == "checkpoint" else cursor.backlog

    def attached_to(self, segment_id: int) -> tuple[AttachedConsumer, ...]:
        cursor = self.cursors.get(segment_id)
        return cursor.attached if cursor else ()

    def consumers_of(self, segment_id: int) -> list[ConsumerStats]:
        """Return the consumers that are assigned the segment or attached to it."""
        return [consumer for consumer in self.consumers if segment_id in consumer.segments]


@dataclass(frozen=True, slots=True)
class SegmentStats:
    """A segment's state, and those of its parents that still exist."""

    id: int
    sealed: bool
    parents: tuple[int, ...] = ()
    # False if the controller could not get the segment's figures from any broker.
    served: bool = True


@dataclass(frozen=True, slots=True)
class TopicStats:
    """A topic's segments by id, and its subscriptions by name."""

    topic: str
    segments: Mapping[int, SegmentStats]
    subscriptions: Mapping[str, SubscriptionStats]

    def with_cursors(self, segment_id: int, cursors: Mapping[str, Cursor]) -> Self:
        """Return a copy in which one segment's cursors are these, given by subscription name."""

        def revise(subscription: SubscriptionStats) -> SubscriptionStats:
            revised = {n: c for n, c in subscription.cursors.items() if n != segment_id}
            if subscription.name in cursors:
                revised[segment_id] = cursors[subscription.name]
            return replace(subscription, cursors=revised)

        return replace(self, subscriptions={n: revise(s) for n, s in self.subscriptions.items()})


# From the admin service's JSON.

_SUBSCRIPTION_TYPES = {
    "Shared": SubscriptionType.SHARED,
    "Exclusive": SubscriptionType.EXCLUSIVE,
    "Key_Shared": SubscriptionType.KEY_SHARED,
}


def decode_topic_stats(topic: TopicName, document: Any) -> TopicStats:
    """Read the topic's document."""
    listed = {int(n): about for n, about in document["layout"]["segments"].items()}
    segments = {
        n: SegmentStats(
            n,
            sealed=about["state"] == "SEALED",
            parents=tuple(sorted(listed.keys() & about.get("parentIds", ()))),
            served=about.get("ownerBroker") is not None,
        )
        for n, about in sorted(listed.items())
    }
    subscriptions = {
        name: _subscription(name, about, segments)
        for name, about in sorted(document.get("subscriptions", {}).items())
    }
    return TopicStats(str(topic), segments, subscriptions)


def segments_to_ask(stats: TopicStats, subscription: SubscriptionStats) -> set[int]:
    """Return the segments for which the topic's document is not enough.

    That document sums a consumer's permits over all segments, does not tell attached from assigned,
    and gives a blocked sealed segment a backlog of 0 when it has no cursor at all.
    """
    return {
        n
        for n, cursor in subscription.cursors.items()
        if cursor.attached
        or (n in subscription.blocked and stats.segments[n].sealed and not cursor.backlog)
    }


def decode_cursors(segment_id: int, document: Any) -> dict[str, Cursor]:
    """Read one segment's own document, and return its cursors by subscription name."""
    return {
        name: Cursor(
            _count(about["msgBacklog"]),
            attached=tuple(
                _attached_consumer(segment_id, consumer) for consumer in _consumers(about)
            ),
            type=_SUBSCRIPTION_TYPES.get(about.get("type")),
            draining_buckets=_count(about.get("drainingBuckets", 0)),
            at_unacked_limit=bool(about.get("blockedSubscriptionOnUnackedMsgs")),
        )
        for name, about in document["subscriptions"].items()
    }


def _subscription(name: str, about: Any, segments: dict[int, SegmentStats]) -> SubscriptionStats:
    consumers = tuple(
        ConsumerStats(
            _name(c), frozenset(segments.keys() & c.get("segmentIds", ())), bool(c["connected"])
        )
        for c in _consumers(about)
    )
    by_segment = {
        int(n): figures for n, figures in about.get("segments", {}).items() if int(n) in segments
    }
    blocked = frozenset(n for n, figures in by_segment.items() if figures.get("blocked"))
    # A blocked segment is listed, with zeros, even if it has no cursor or no broker.
    unknown = {*(about.get("uncoveredSegmentIds") or ())}
    unknown |= {n for n in blocked if not segments[n].served}
    cursors = {n: _estimate_cursor(n, about) for n in by_segment if n not in unknown}
    return SubscriptionStats(name, _mode(about), cursors, consumers, blocked)


def _mode(about: Any) -> Mode:
    if about.get("type") != "STREAM":
        return "queue"
    # A checkpoint group is labelled as a stream. It differs only in needing no cursors.
    return "checkpoint" if about.get("uncoveredSegmentIds") is None else "stream"


def _estimate_cursor(segment_id: int, subscription: Any) -> Cursor:
    """Make a cursor from the topic's document. Its consumers and their type are estimates."""
    figures = subscription["segments"][str(segment_id)]
    backlog, count = _count(figures["msgBacklog"]), _count(figures.get("consumerCount", 0))
    if not count:
        return Cursor(backlog)
    unacked = _count(figures.get("unackedMessages", 0))
    attached = [
        _attached_consumer(segment_id, consumer)
        for consumer in _consumers(subscription)
        if consumer["connected"] and segment_id in consumer.get("segmentIds", ())
    ]
    if _mode(subscription) == "queue":
        kind = SubscriptionType.SHARED
    elif count == 1 and not unacked:
        kind = SubscriptionType.EXCLUSIVE
    else:
        kind = SubscriptionType.KEY_SHARED
    return Cursor(
        backlog,
        tuple(replace(each, unacked=min(each.unacked, unacked)) for each in attached),
        kind,
        draining_buckets=_count(figures.get("drainingBuckets", 0)),
    )


def _attached_consumer(segment_id: int, about: Any) -> AttachedConsumer:
    name = _name(about)
    return AttachedConsumer(
        name.removesuffix(f"-seg-{segment_id}") or name,
        unacked=_count(about["unackedMessages"]),
        has_permits=_count(about["availablePermits"]) > 0,
        at_unacked_limit=bool(about.get("blockedConsumerOnUnackedMsgs")),
    )


def _consumers(about: Any) -> list[Any]:
    return sorted(about.get("consumers", ()), key=_name)


def _name(consumer: Any) -> str:
    return str(consumer.get("consumerName") or "(unnamed)")


def _count(value: object) -> int:
    if not isinstance(value, int):
        raise TypeError(f"a count is a {type(value).__name__}")
    return max(value, 0)  # the broker's balances can fall below zero
