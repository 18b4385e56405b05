"""The JSON in which the admin service describes a scalable topic and gives a topic's statistics.

The keys and shapes are those of Pulsar 5.0.1. As there, `msgBacklog` counts entries, not messages.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from .._model.cluster import Topic
from .._model.controller import Group
from .._model.cursor import Cursor
from .._model.dispatchers import Consumer
from .._model.entries import Entry
from .._model.lineage import Segment
from .._model.log import Log
from .._model.policies import SUBSCRIPTION_TYPES
from .deployment import Deployment

# The simulator measures no rates.
_RATES_OUT = {"msgRateOut": 0.0, "byteRateOut": 0.0}
_RATES_BACK = {"msgRateRedeliver": 0.0, "messageAckRate": 0.0}


def topic_document(topic: Topic) -> dict[str, Any]:
    """A topic's metadata: its layout and its properties."""
    lineage = topic.lineage
    return {
        "epoch": lineage.epoch,
        "nextSegmentId": lineage.next_id,
        "segments": {str(n): _segment_metadata(segment) for n, segment in lineage.segments.items()},
        "properties": topic.properties,
    }


def _segment_metadata(segment: Segment) -> dict[str, Any]:
    document = {
        "segmentId": segment.id,
        "hashRange": {"start": segment.start, "end": segment.end},
        "state": _state_name(segment),
        "parentIds": segment.parents,
        "childIds": segment.children,
        "createdAtEpoch": segment.created_epoch,
        "sealedAtEpoch": segment.sealed_epoch if segment.sealed else -1,
        "createdAtMs": segment.created_ms,
        "sealedAtMs": segment.sealed_ms if segment.sealed else -1,
        "entryBucketSplits": segment.bucket_splits,
    }
    return document | ({"legacyTopicName": segment.legacy_name} if segment.legacy_name else {})


def _state_name(segment: Segment) -> str:
    return "SEALED" if segment.sealed else "ACTIVE"


def stats_document(deployment: Deployment, topic: Topic) -> dict[str, Any]:
    """A topic's statistics: its controller, its segments and its subscriptions."""
    logs = deployment.cluster.logs_of(topic.lineage.path)
    for log in logs.values():
        _load(deployment, log)
    names = {name for log in logs.values() for name in _listed(log)}.union(
        topic.registered, topic.groups
    )
    segments = {
        str(n): _segment_stats(deployment, topic.lineage.segments[n], log)
        for n, log in logs.items()
    }
    return {
        "controllerBroker": _web_address(deployment, topic.controller),
        "layout": {"epoch": topic.lineage.epoch, "segments": segments},
        "subscriptions": {name: _subscription(topic, name, logs) for name in sorted(names)},
    }


def segment_stats_document(deployment: Deployment, log: Log) -> dict[str, Any]:
    """One segment's statistics, with the consumers of each subscription."""
    _load(deployment, log)
    return {
        "ownerBroker": _web_address(deployment, log.owner),
        "terminated": log.sealed,
        "storageSize": _size(log.ledgers.entries),
        # Pulsar takes this over its last minute, so there it is 0 at first.
        "averageMsgSize": log.bytes_in / log.messages_in if log.messages_in else 0.0,
        **_RATES_OUT,
        "subscriptions": {
            name: _cursor(cursor, _attached_to_segment) for name, cursor in _listed(log).items()
        },
    }


def classic_stats_document(
    deployment: Deployment, logs: Sequence[Log], partitioned: bool
) -> dict[str, Any]:
    """A classic topic's statistics. Those of a partitioned one hold each partition's."""
    partitions = {log.name: _partition(deployment, log) for log in logs}
    if not partitioned:
        return partitions[logs[0].name]
    backlogs: Counter[str] = Counter()
    for about in partitions.values():
        backlogs.update({name: s["msgBacklog"] for name, s in about["subscriptions"].items()})
    return {
        "subscriptions": {name: {"msgBacklog": backlog} for name, backlog in backlogs.items()},
        "metadata": {"partitions": len(logs), "deleted": False},
        "partitions": partitions,
    }


def _partition(deployment: Deployment, log: Log) -> dict[str, Any]:
    _load(deployment, log)
    subscriptions = {
        name: _cursor(cursor, _attached_to_partition)
        | {"isDurable": cursor.durable}
        | ({"activeConsumerName": active.name} if (active := cursor.active_consumer) else {})
        for name, cursor in _listed(log).items()
    }
    return {
        "ownerBroker": _web_address(deployment, log.owner),
        "storageSize": _size(log.ledgers.entries),
        "msgInCounter": log.messages_in,
        "bytesInCounter": log.bytes_in,
        "subscriptions": subscriptions,
    }


def _load(deployment: Deployment, log: Log) -> None:
    """Give a log an owner if it has none, since Pulsar loads a segment to report on it."""
    if log.owner is None:
        log.owner = deployment.cluster.choose_broker()


def _listed(log: Log) -> dict[str, Cursor]:
    """The cursors that statistics show: durable ones, and readers while they are attached."""
    return {name: each for name, each in log.cursors.items() if each.durable or each.consumers}


def _size(entries: Sequence[Entry]) -> int:
    return sum(len(entry.content.data) for entry in entries)


def _segment_stats(deployment: Deployment, segment: Segment, log: Log) -> dict[str, Any]:
    left_out_if_empty = {
        "parentIds": segment.parents,
        "childIds": segment.children,
        "sealedAt": segment.sealed_ms and _instant(segment.sealed_ms),
    }
    return {
        "name": segment.name,
        "state": _state_name(segment),
        "createdAt": _instant(segment.created_ms),
        "terminated": log.sealed,
        "entryBuckets": segment.buckets,
        "ownerBroker": _web_address(deployment, log.owner),
    } | {key: value for key, value in left_out_if_empty.items() if value}


def _subscription(topic: Topic, name: str, logs: dict[int, Log]) -> dict[str, Any]:
    group = topic.groups.get(name)
    kind = topic.registered.get(name, "STREAM" if group else "QUEUE")
    cursors = {n: listed[name] for n, log in logs.items() if name in (listed := _listed(log))}
    # Pulsar shows blocked segments only for a subscription labelled STREAM, although members wait
    # for them under any label.
    blocked = group.blocked_segments() if group and kind == "STREAM" else set()
    segments = {
        str(n): _subscription_on_segment(cursors.get(n), n in blocked)
        for n in logs
        if n in cursors or n in blocked
    }
    document = {
        "type": kind,
        **{
            key: sum(about[key] for about in segments.values())
            for key in ("msgBacklog", "backlogSize", "unackedMessages")
        },
        **_RATES_OUT,
        **_RATES_BACK,
        "segments": segments,
        "consumers": _consumers(group, cursors),
    }
    if not (group and group.keeps_checkpoints):
        active = (n for n in logs if not topic.lineage.segments[n].sealed)
        document["uncoveredSegmentIds"] = [n for n in active if n not in cursors]
    return document


def _subscription_on_segment(cursor: Cursor | None, blocked: bool) -> dict[str, Any]:
    consumer_count = len(cursor.consumers) if cursor else 0
    return _counters(cursor) | {"blocked": blocked, "consumerCount": consumer_count}


def _counters(cursor: Cursor | None) -> dict[str, Any]:
    acks = cursor.acks if cursor else None
    return {
        "msgBacklog": acks.backlog_entries if acks else 0,
        "backlogSize": _size(acks.entries[acks.first_unacked :]) if acks else 0,
        "unackedMessages": sum(each.unacknowledged for each in cursor.consumers) if cursor else 0,
        **_RATES_OUT,
        "drainingBuckets": cursor.draining_buckets if cursor else 0,
    }


def _cursor(cursor: Cursor, describe: Callable[[Consumer], dict[str, Any]]) -> dict[str, Any]:
    return {
        "type": "None" if cursor.last_type is None else SUBSCRIPTION_TYPES[cursor.last_type],
        **_counters(cursor),
        **_RATES_BACK,
        "blockedSubscriptionOnUnackedMsgs": cursor.is_blocked,
        "consumers": [describe(consumer) for consumer in cursor.consumers],
    }


def _attached(consumer: Consumer) -> dict[str, Any]:
    return {
        "consumerName": consumer.name,
        **_RATES_OUT,
        **_RATES_BACK,
        "availablePermits": consumer.permits,
        "unackedMessages": consumer.unacknowledged,
        "blockedConsumerOnUnackedMsgs": consumer.blocked,
        "address": consumer.client.address,
        "connectedSince": _instant(consumer.attached_ms),
        "clientVersion": consumer.client.version,
    }


def _attached_to_segment(consumer: Consumer) -> dict[str, Any]:
    last_ack = {"lastAckedTime": _instant(consumer.last_ack_ms)} if consumer.last_ack_ms else {}
    return _attached(consumer) | last_ack


def _attached_to_partition(consumer: Consumer) -> dict[str, Any]:
    """Here a consumer that has acknowledged nothing is said to have done so in 1970."""
    return _attached(consumer) | {"lastAckedTime": _instant(consumer.last_ack_ms)}


def _consumers(group: Group | None, cursors: dict[int, Cursor]) -> list[dict[str, Any]]:
    """List a subscription's members and its consumers on segments, merged by name.

    A consumer named `x-seg-3` on segment 3 counts as `x`.
    """
    segment_ids: dict[str, list[int]] = {}
    attached: dict[str, list[Consumer]] = {}
    for name, assignment in (group.assignments() if group else {}).items():
        segment_ids[name] = [segment.segment_id for segment in assignment.segments]
    for n, cursor in cursors.items():
        for consumer in cursor.consumers:
            name = consumer.name.removesuffix(f"-seg-{n}") or consumer.name
            segment_ids.setdefault(name, []).append(n)
            attached.setdefault(name, []).append(consumer)
    present = {name for name, member in group.members.items() if member.client} if group else set()
    return [
        _consumer(name, name in present, ids, attached.get(name, ()))
        for name, ids in segment_ids.items()
    ]


def _consumer(
    name: str, has_session: bool, segment_ids: list[int], attached: Sequence[Consumer]
) -> dict[str, Any]:
    return {
        "consumerName": name,
        "connected": has_session or bool(attached),
        "segmentIds": list(dict.fromkeys(segment_ids)),
        **_RATES_OUT,
        "unackedMessages": sum(consumer.unacknowledged for consumer in attached),
        "availablePermits": sum(consumer.permits for consumer in attached),
    }


def _instant(epoch_ms: int) -> str:
    moment = datetime.fromtimestamp(epoch_ms / 1000, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _web_address(deployment: Deployment, broker: int | None) -> str | None:
    return None if broker is None else deployment.internal_urls[broker]["http"].partition("://")[2]
