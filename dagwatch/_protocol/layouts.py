"""Turns a broker's description of a topic's DAG into a checked `Layout`.

A watch gets the description as protobuf, and the admin service gives it as JSON. The JSON is first
converted to the protobuf form, so that both ways give equal layouts.

The broker sends no name for a segment. It is derived here, as
`segment://tenant/namespace/topic/START-END-ID` with the range in hexadecimal. A partition of a
classic topic has its `persistent://` name in `legacy_topic_name` instead.
"""

from typing import Any

from .._model.errors import ProtocolError
from .._model.layout import Layout, Segment, build_layout
from .._model.names import TopicName
from .codes import SegmentState
from .schema import Dag, SegmentInfo


def decode_layout(topic: TopicName, dag: Dag) -> Layout:
    """Return the layout in a watch's update, or raise ProtocolError if it is invalid."""
    listed = {info.segment_id for info in dag.segments}
    return build_layout(str(topic), dag.epoch, (_segment(topic, s, listed) for s in dag.segments))


def decode_rest_layout(topic: TopicName, document: Any) -> Layout:
    """Return the layout in the admin service's JSON.

    A document of another shape raises TypeError, ValueError, LookupError or AttributeError.
    """
    segments = [
        SegmentInfo(
            segment_id=about["segmentId"],
            hash_start=about["hashRange"]["start"],
            hash_end=about["hashRange"]["end"],
            state=SegmentState[about["state"]],
            parent_ids=about.get("parentIds"),
            child_ids=about.get("childIds"),
            created_at_ms=about["createdAtMs"],
            legacy_topic_name=about.get("legacyTopicName"),
            entry_bucket_splits=about.get("entryBucketSplits"),
        )
        for about in document["segments"].values()
    ]
    return decode_layout(topic, Dag(epoch=document["epoch"], segments=segments))


def _segment(topic: TopicName, info: SegmentInfo, listed: set[int]) -> Segment:
    number, start, end = info.segment_id, info.hash_start, info.hash_end
    if info.state not in (SegmentState.ACTIVE, SegmentState.SEALED):
        raise ProtocolError(f"segment {number} of {topic} has the unknown state {info.state}")
    partition = info.legacy_topic_name
    if info.HasField("legacy_topic_name") and not partition.startswith(topic.classic):
        raise ProtocolError(f"segment {number} of {topic} names the other topic {partition!r}")
    return Segment(
        id=number,
        start=start,
        end=end,
        sealed=info.state == SegmentState.SEALED,
        # The broker's order depends on the request that made the change, so these are sorted.
        # Segments that have been pruned are left out.
        parents=tuple(sorted(listed.intersection(info.parent_ids))),
        children=tuple(sorted(listed.intersection(info.child_ids))),
        _name=partition or f"segment://{topic.path}/{start:04x}-{end:04x}-{number}",
        _bucket_splits=tuple(info.entry_bucket_splits),
        _created_ms=None if partition else info.created_at_ms,
    )
