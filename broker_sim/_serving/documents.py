"""The JSON in which the admin service describes a topic."""

from typing import Any

from .._model.cluster import Topic
from .._model.lineage import Segment


def topic_document(topic: Topic) -> dict[str, Any]:
    lineage = topic.lineage
    return {
        "epoch": lineage.epoch,
        "nextSegmentId": lineage.next_id,
        "segments": {str(n): _segment(segment) for n, segment in lineage.segments.items()},
        "properties": topic.properties,
    }


def _segment(segment: Segment) -> dict[str, Any]:
    document = {
        "segmentId": segment.id,
        "hashRange": {"start": segment.start, "end": segment.end},
        "state": state_name(segment),
        "parentIds": segment.parents,
        "childIds": segment.children,
        "createdAtEpoch": segment.created_epoch,
        "sealedAtEpoch": segment.sealed_epoch if segment.sealed else -1,
        "createdAtMs": segment.created_ms,
        "sealedAtMs": segment.sealed_ms if segment.sealed else -1,
        "entryBucketSplits": segment.bucket_splits,
    }
    return document | ({"legacyTopicName": segment.legacy_name} if segment.legacy_name else {})


def state_name(segment: Segment) -> str:
    return "SEALED" if segment.sealed else "ACTIVE"
