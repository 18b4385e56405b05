"""The Java client's checkpoint. It has no room for the topic, or for a segment being finished."""

import struct

from google.protobuf.message import DecodeError

from .._model.errors import CheckpointError
from .._protocol.schema import MessageIdData
from .._topic.readers import EARLIEST, message_id
from .position import ReadPosition
from .state import SegmentState, State

_POSITIONS, _EARLIEST, _LATEST = b"\x00", b"\x01", b"\x02"
_COUNT = struct.Struct(">I")
_SEGMENT_HEAD = struct.Struct(">qI")


def encode(state: State) -> bytes:
    if not state.segments:
        return _LATEST if state.is_latest else _EARLIEST
    parts = [_POSITIONS, _COUNT.pack(len(state.segments))]
    for number, segment in sorted(state.segments.items()):
        entry_id, last_index = segment.position[:2]
        last = message_id(entry_id)
        if entry_id[1] >= 0:  # without it, Java would deliver that whole batch again
            last.batch_index = last_index
        serialized = last.SerializeToString()
        parts += _SEGMENT_HEAD.pack(number, len(serialized)), serialized
    return b"".join(parts)


def decode(data: bytes) -> State:
    if data in (_EARLIEST, _LATEST):
        return State(None, {}, highest_id=-1, is_latest=data == _LATEST)
    if not data.startswith(_POSITIONS):
        advice = "; for one of dagwatch, use from_bytes" if data.startswith(b"DWCP") else ""
        raise CheckpointError(f"the checkpoint is damaged, or is not the Java client's{advice}")
    try:
        segments = _segments(data)
    except (struct.error, DecodeError, ValueError):
        raise CheckpointError(
            "the checkpoint is damaged: it does not hold exactly the positions that it claims"
        ) from None
    return State(None, segments, max(segments, default=-1))


def _segments(data: bytes) -> dict[int, SegmentState]:
    segments = {}
    end = 1 + _COUNT.size
    for _ in range(_COUNT.unpack_from(data, 1)[0]):
        number, size = _SEGMENT_HEAD.unpack_from(data, end)
        start = end + _SEGMENT_HEAD.size
        end = start + size
        last = MessageIdData.FromString(data[start:end])
        entry_id = last.ledgerId, last.entryId
        if not last.IsInitialized() or number < 0 or min(*entry_id, last.batch_index) < -1:
            raise ValueError
        position = (
            ReadPosition(entry_id)
            if entry_id == EARLIEST
            else ReadPosition(entry_id, last.batch_index)
        )
        segments[number] = SegmentState(position)
    if end != len(data):
        raise ValueError
    return segments
