"""The admin service's statistics of a topic's subscriptions, as values.

    TopicStats
      SegmentStats          one for each segment
      SubscriptionStats     one for each subscription
        ConsumerStats       one for each consumer of the whole topic
        Cursor              one for each segment in which the subscription has a position
          AttachedConsumer  one for each consumer that is attached there

A scalable topic's come from two kinds of JSON document. The topic's sums some figures over all
segments, so the cursors that `decode_topic_stats` gives are estimates. For the segments that
`segments_to_ask` names, `decode_cursors` reads the exact ones from the segment's own document.

A classic topic's one document is exact. Its partitions are the segments here.

A document of another shape raises TypeError, ValueError, LookupError or AttributeError.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Any, Literal, Self

from .._model.names import PARTITION_SUFFIX, TopicName

Mode = Literal["queue", "stream", "checkpoint", "unknown"]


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
    # An estimate has none of these. The host is the one that the broker sees, so perhaps a proxy.
    host: str | None = None
    client_version: str | None = None
    connected_since: datetime | None = None
    last_ack: datetime | None = None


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

    The mode "checkpoint" is another client's checkpoint group, whose backlog is not known. A
    classic topic's subscription has the mode of its latest consumers, which is "unknown" if it has
    had none since the topic was loaded.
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
    classic: bool = False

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
    "Failover": SubscriptionType.EXCLUSIVE,  # once the consumers that stand by are left out
    "Key_Shared": SubscriptionType.KEY_SHARED,
}


def decode_topic_stats(topic: TopicName, document: Any) -> TopicStats:
    """Read a scalable topic's document."""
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
    return {name: _cursor(segment_id, about) for name, about in document["subscriptions"].items()}


def decode_classic_stats(topic: TopicName, document: Any) -> TopicStats:
    """Read a classic topic's document, which for a partitioned one must hold each partition's."""
    partitions = partitions_in(document)
    count = require_count(document["metadata"]["partitions"]) if "partitions" in document else 1
    segments = {n: SegmentStats(n, sealed=False, served=n in partitions) for n in range(count)}
    by_name: dict[str, dict[int, Any]] = {}
    for n in segments.keys() & partitions:
        for name, about in partitions[n]["subscriptions"].items():
            by_name.setdefault(name, {})[n] = about
    subscriptions = {name: _classic_subscription(name, by_name[name]) for name in sorted(by_name)}
    return TopicStats(topic.classic, segments, subscriptions, classic=True)


def partitions_in(document: Any) -> dict[int, Any]:
    """Return each partition's part of a classic topic's document. An unpartitioned one is 0."""
    if "partitions" not in document:
        return {0: document}
    # While no partition is stored, the broker lists the topic itself there.
    return {
        int(name.rpartition("-")[2]): about
        for name, about in document["partitions"].items()
        if PARTITION_SUFFIX.search(name)
    }


def _cursor(segment_id: int, about: Any) -> Cursor:
    consumers = _consumers(about)
    if about.get("type") == "Failover":
        active = about.get("activeConsumerName")
        consumers = [each for each in consumers if each.get("consumerName") == active]
    return Cursor(
        require_count(about["msgBacklog"]),
        attached=tuple(_with_connection(_attached_consumer(segment_id, c), c) for c in consumers),
        type=_SUBSCRIPTION_TYPES.get(about.get("type")),
        draining_buckets=require_count(about.get("drainingBuckets", 0)),
        at_unacked_limit=bool(about.get("blockedSubscriptionOnUnackedMsgs")),
    )


def _classic_subscription(name: str, by_partition: dict[int, Any]) -> SubscriptionStats:
    cursors = {n: _cursor(n, about) for n, about in sorted(by_partition.items())}
    held: dict[str, set[int]] = {
        _attached_consumer(n, consumer).name: set()
        for n, about in by_partition.items()
        for consumer in _consumers(about)
    }
    for n, cursor in cursors.items():
        for consumer in cursor.attached:
            held[consumer.name].add(n)
    consumers = tuple(ConsumerStats(each, frozenset(held[each])) for each in sorted(held))
    types = {cursor.type for cursor in cursors.values()} - {None}
    mode: Mode = "queue" if SubscriptionType.SHARED in types else "stream" if types else "unknown"
    return SubscriptionStats(name, mode, cursors, consumers)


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
    backlog, count = (
        require_count(figures["msgBacklog"]),
        require_count(figures.get("consumerCount", 0)),
    )
    if not count:
        return Cursor(backlog)
    unacked = require_count(figures.get("unackedMessages", 0))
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
        draining_buckets=require_count(figures.get("drainingBuckets", 0)),
    )


def _attached_consumer(segment_id: int, about: Any) -> AttachedConsumer:
    name = _name(about)
    return AttachedConsumer(
        name.removesuffix(f"-seg-{segment_id}") or name,
        unacked=require_count(about["unackedMessages"]),
        has_permits=require_count(about["availablePermits"]) > 0,
        at_unacked_limit=bool(about.get("blockedConsumerOnUnackedMsgs")),
    )


def _with_connection(consumer: AttachedConsumer, about: Any) -> AttachedConsumer:
    # Java prints an address as name/10.0.0.7:52958, mostly without the name.
    host = (about.get("address") or "").rpartition("/")[2].rpartition(":")[0].strip("[]")
    return replace(
        consumer,
        host=host or None,
        client_version=str(about.get("clientVersion") or "") or None,
        connected_since=_time(about.get("connectedSince")),
        last_ack=_time(about.get("lastAckedTime")),
    )


def _time(text: str | None) -> datetime | None:
    """Read a time. For "never", a segment gives none and a classic topic gives the year 1970."""
    if text is None:
        return None
    moment = datetime.fromisoformat(text)
    return datetime.fromtimestamp(moment.timestamp(), UTC) if moment.year > 1970 else None


def _consumers(about: Any) -> list[Any]:
    return sorted(about.get("consumers", ()), key=_name)


def _name(consumer: Any) -> str:
    return str(consumer.get("consumerName") or "(unnamed)")


def require_count(value: object) -> int:
    if not isinstance(value, int):
        raise TypeError(f"a count is a {type(value).__name__}")
    if value >= 2**63:
        raise ValueError("a count is larger than Java's long")
    return max(value, 0)  # the broker's balances can fall below zero
