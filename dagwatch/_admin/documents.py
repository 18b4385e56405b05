"""From the admin service's statistics, in JSON, to TopicStats.

A document of another shape raises TypeError, ValueError, LookupError or AttributeError.
"""

from dataclasses import replace
from typing import Any

from .._model.names import TopicName
from .stats import (
    Cursor,
    Dispatch,
    Member,
    Mode,
    Reader,
    SegmentStats,
    SubscriptionStats,
    TopicStats,
)

_DISPATCH = {
    "Shared": Dispatch.SHARED,
    "Exclusive": Dispatch.EXCLUSIVE,
    "Key_Shared": Dispatch.BY_KEY,
}


def decode_topic_stats(topic: TopicName, document: Any) -> TopicStats:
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


def segments_in_doubt(stats: TopicStats, subscription: SubscriptionStats) -> set[int]:
    """Those for which the topic's document is not enough, and the segment's own is needed.

    It sums a consumer's permits over all segments, does not tell attached from assigned, and
    gives a withheld sealed segment a backlog of 0 when that has no cursor at all.
    """
    return {
        n
        for n, cursor in subscription.cursors.items()
        if cursor.readers
        or (n in subscription.withheld and stats.segments[n].sealed and not cursor.backlog)
    }


def decode_cursors(segment_id: int, document: Any) -> dict[str, Cursor]:
    """From one segment's own document, by subscription."""
    return {
        name: Cursor(
            _count(about["msgBacklog"]),
            readers=tuple(_reader(segment_id, consumer) for consumer in _consumers(about)),
            dispatch=_DISPATCH.get(about.get("type")),
            moving_buckets=_count(about.get("drainingBuckets", 0)),
            at_unacked_limit=bool(about.get("blockedSubscriptionOnUnackedMsgs")),
        )
        for name, about in document["subscriptions"].items()
    }


def _subscription(name: str, about: Any, segments: dict[int, SegmentStats]) -> SubscriptionStats:
    members = tuple(
        Member(_name(c), frozenset(segments.keys() & c.get("segmentIds", ())), bool(c["connected"]))
        for c in _consumers(about)
    )
    shares = {int(n): share for n, share in about.get("segments", {}).items() if int(n) in segments}
    withheld = frozenset(n for n, share in shares.items() if share.get("blocked"))
    # A withheld segment is listed, with zeros, even if it has no cursor or no broker.
    unknown = {*(about.get("uncoveredSegmentIds") or ())}
    unknown |= {n for n in withheld if not segments[n].served}
    cursors = {n: _estimate_cursor(n, about) for n in shares if n not in unknown}
    return SubscriptionStats(name, _mode(about), cursors, members, withheld)


def _mode(about: Any) -> Mode:
    if about.get("type") != "STREAM":
        return "queue"
    # A checkpoint group is labelled as a stream. It differs only in needing no cursors.
    return "checkpoint" if about.get("uncoveredSegmentIds") is None else "stream"


def _estimate_cursor(segment_id: int, subscription: Any) -> Cursor:
    """The readers and their dispatch are estimates, until the segment's own document is read."""
    share = subscription["segments"][str(segment_id)]
    backlog, attached = _count(share["msgBacklog"]), _count(share.get("consumerCount", 0))
    if not attached:
        return Cursor(backlog)
    unacked = _count(share.get("unackedMessages", 0))
    readers = [
        _reader(segment_id, consumer)
        for consumer in _consumers(subscription)
        if consumer["connected"] and segment_id in consumer.get("segmentIds", ())
    ]
    if _mode(subscription) == "queue":
        dispatch = Dispatch.SHARED
    else:
        dispatch = Dispatch.EXCLUSIVE if attached == 1 and not unacked else Dispatch.BY_KEY
    return Cursor(
        backlog,
        tuple(replace(reader, unacked=min(reader.unacked, unacked)) for reader in readers),
        dispatch,
        moving_buckets=_count(share.get("drainingBuckets", 0)),
    )


def _reader(segment_id: int, about: Any) -> Reader:
    name = _name(about)
    return Reader(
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
