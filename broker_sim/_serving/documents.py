"""The JSON in which the admin service describes a topic."""

from typing import Any

from .._model.cluster import Topic
from .._model.lineage import Segment
from .._model.log import Log
from .site import Site


def topic_document(topic: Topic) -> dict[str, Any]:
    lineage = topic.lineage
    return {
        "epoch": lineage.epoch,
        "nextSegmentId": lineage.next_id,
        "segments": {str(n): _segment(segment) for n, segment in lineage.segments.items()},
        "properties": topic.properties,
    }


def stats_document(site: Site, topic: Topic) -> dict[str, Any]:
    logs = site.cluster.logs_of(topic.lineage.path)
    names = {n for log in logs.values() for n, cursor in log.cursors.items() if cursor.durable}
    segments = {
        str(n): {
            "name": segment.name,
            "state": _state(segment),
            "terminated": logs[n].sealed,
            "entryBuckets": segment.buckets,
            "ownerBroker": _web_address(site, logs[n].owner),
        }
        for n, segment in topic.lineage.segments.items()
        if n in logs
    }
    return {
        "controllerBroker": _web_address(site, topic.controller),
        "layout": {"epoch": topic.lineage.epoch, "segments": segments},
        "subscriptions": {name: _subscription(topic, name, logs) for name in sorted(names)},
    }


def _segment(segment: Segment) -> dict[str, Any]:
    document = {
        "segmentId": segment.id,
        "hashRange": {"start": segment.start, "end": segment.end},
        "state": _state(segment),
        "parentIds": segment.parents,
        "childIds": segment.children,
        "createdAtEpoch": segment.created_epoch,
        "sealedAtEpoch": segment.sealed_epoch if segment.sealed else -1,
        "createdAtMs": segment.created_ms,
        "sealedAtMs": segment.sealed_ms if segment.sealed else -1,
        "entryBucketSplits": segment.bucket_splits,
    }
    return document | ({"legacyTopicName": segment.legacy_name} if segment.legacy_name else {})


def _subscription(topic: Topic, name: str, logs: dict[int, Log]) -> dict[str, Any]:
    cursors = {n: log.cursors[name] for n, log in logs.items() if name in log.cursors}
    return {
        "type": topic.registered.get(name, "QUEUE"),
        "msgBacklog": sum(cursor.backlog for cursor in cursors.values()),
        "segments": {
            str(n): {"msgBacklog": cursor.backlog, "consumerCount": len(cursor.consumers)}
            for n, cursor in cursors.items()
        },
    }


def _state(segment: Segment) -> str:
    return "SEALED" if segment.sealed else "ACTIVE"


def _web_address(site: Site, broker: int | None) -> str | None:
    return None if broker is None else site.urls[broker]["http"].removeprefix("http://")
