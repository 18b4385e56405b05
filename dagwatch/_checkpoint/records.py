"""A record: what a checkpoint group stores of one segment, and its form as bytes.

The stored format is laid down in docs/checkpoint-groups.md. It has a checkpoint's envelope under a
magic of its own, so that neither is taken for the other:

    "DWGR" | version, 2 bytes | a JSON body | CRC-32C of all before, 4 bytes

Members of different releases share one store, so every version must stay readable.
"""

from typing import Any, NamedTuple

from .._model.errors import CheckpointError
from .formats import (
    CHECKPOINT_MAGIC,
    RECORD_MAGIC,
    require_id,
    seal,
    segment_from_json,
    segment_to_json,
    unsealed,
)
from .position import SegmentState

_VERSION = 1


class Origin(NamedTuple):
    """Where a group began. A segment without a record inherits it from its parents.

    So a member that opens later, with a later `start`, skips nothing that is due to the group.
    """

    start_ms: int  # 0 for "earliest"
    segment_ids: tuple[int, ...]  # of the layout at that time, in rising order

    def precedes(self, segment_id: int) -> bool:
        """Whether that segment appeared later, so that all of its messages are due."""
        return segment_id > self.segment_ids[-1]

    def includes(self, segment_id: int) -> bool:
        """Whether the group is to read that segment, since it had not been pruned by then."""
        return self.precedes(segment_id) or segment_id in self.segment_ids


class Record(NamedTuple):
    """How far a group has read one segment."""

    group: str
    topic: str
    segment_id: int
    state: SegmentState
    origin: Origin


def encode_record(record: Record) -> bytes:
    body = {
        "group": record.group,
        "topic": record.topic,
        "segment": segment_to_json(record.segment_id, record.state),
        "origin": {"start_ms": record.origin.start_ms, "segments": record.origin.segment_ids},
    }
    return seal(RECORD_MAGIC, _VERSION, body)


def decode_record(data: object, group: str, topic: str, segment_id: int) -> Record:
    """Decode what a store has loaded for that segment of that group.

    Raises CheckpointError, which says whether it is damaged, too new, or of something else.
    """
    what = f"the record that the store has for segment {segment_id} of {topic}"
    if not isinstance(data, bytes | bytearray | memoryview):
        raise CheckpointError(
            f"{what} is {type(data).__name__}; load must return the very bytes that were saved, "
            "or None, so store them as binary data"
        )
    data = bytes(data)
    if data.startswith(CHECKPOINT_MAGIC):
        raise CheckpointError(
            f"{what} is a Checkpoint, which is only for a consumer without group="
        )
    with unsealed(data, RECORD_MAGIC, _VERSION, what) as body:
        record = _record_from_json(body)
    if record.group != group:
        raise CheckpointError(
            f"{what} is of the group {record.group!r}, not {group!r}; each needs a store of its own"
        )
    if record.topic != topic:
        raise CheckpointError(f"{what} is of {record.topic}; each topic needs a store of its own")
    if record.segment_id != segment_id:
        raise CheckpointError(
            f"{what} is of segment {record.segment_id}; the store must keep each under its own id"
        )
    return record


def _record_from_json(body: Any) -> Record:
    group, topic, segment, origin = body["group"], body["topic"], body["segment"], body["origin"]
    segment_ids = tuple(sorted(require_id(each, least=0) for each in origin["segments"]))
    if not (isinstance(group, str) and isinstance(topic, str) and segment_ids):
        raise ValueError("it lacks its group, its topic or its first segments")
    return Record(
        group,
        topic,
        require_id(segment["id"], least=0),
        segment_from_json(segment),
        Origin(require_id(origin["start_ms"], least=0), segment_ids),
    )
