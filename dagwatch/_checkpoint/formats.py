"""The two forms that a checkpoint takes as bytes: dagwatch's own, and the Java client's.

Our own, the stored format, is laid down in docs/checkpoints.md. All numbers are big-endian:

    "DWCP" | version, 2 bytes | a JSON body | CRC-32C of all before, 4 bytes

Users keep these for years. Every version must stay readable, and must keep the magic, the version
and the checksum where they are, so that an older release can tell a newer checkpoint from a damaged
one. Version 2 adds a segment's `incomplete` messages, and is written only if there are any. A
group's record (`records.py`) has the same envelope, and one of the same segments in its body.

The Java client's is the single byte 1 for "earliest" or 2 for "latest", or else:

    0 | count, 4 bytes | for each segment: its id, 8 bytes | size, 4 bytes | a MessageIdData

It has no room for the topic, or for a segment being finished.
"""

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import google_crc32c
from google.protobuf.message import DecodeError

from .._model.errors import CheckpointError
from .._protocol.schema import MessageIdData
from .._topic.readers import EARLIEST, EntryId, message_id
from .position import WHOLE, CheckpointState, Incomplete, ReadPosition, SegmentState

# The stored format.

CHECKPOINT_MAGIC, RECORD_MAGIC = b"DWCP", b"DWGR"
_VERSION = 2
_HEAD = struct.Struct(">4sH")
_CHECKSUM = struct.Struct(">I")
_LARGEST_ID = 2**63 - 1


def encode_stored(state: CheckpointState, java: bytes | None = None) -> bytes:
    """`java` is the Java client's bytes that the state came from, if they are to be kept."""
    segments = [segment_to_json(*each) for each in sorted(state.segments.items())]
    body = {
        "topic": state.topic,
        "highest_id": state.highest_id,
        "latest": state.is_latest,
        "segments": segments,
    }
    if java is not None:  # a release that does not know this field loses no position by that
        body["java"] = java.hex()
    version = 2 if any("incomplete" in each for each in segments) else 1
    return seal(CHECKPOINT_MAGIC, version, body)


def seal(magic: bytes, version: int, body: object) -> bytes:
    """Put a body into the envelope that a checkpoint shares with a group's record."""
    data = _HEAD.pack(magic, version) + json.dumps(body, separators=(",", ":")).encode()
    return data + _CHECKSUM.pack(google_crc32c.value(data))


@contextmanager
def unsealed(data: bytes, magic: bytes, newest_version: int, what: str) -> Iterator[Any]:
    """Yield the body of an envelope. An error in reading its fields also counts as damage."""
    if not data:
        raise CheckpointError(f"{what} is damaged: it is empty")
    if not magic.startswith(data[: len(magic)]):
        raise CheckpointError(f"{what} is damaged, or is not dagwatch's")
    covered, checksum = data[: -_CHECKSUM.size], data[-_CHECKSUM.size :]
    if len(covered) < _HEAD.size or checksum != _CHECKSUM.pack(google_crc32c.value(covered)):
        raise CheckpointError(
            f"{what} is damaged: its checksum does not match; it must be stored whole, "
            "and as binary data"
        )
    version = _HEAD.unpack_from(covered)[1]
    if version > newest_version:
        raise CheckpointError(
            f"{what} is of the newer version {version}, and this dagwatch reads up to "
            f"version {newest_version}; upgrade dagwatch"
        )
    try:
        yield json.loads(covered[_HEAD.size :])
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise CheckpointError(f"{what} is damaged: {error!r}") from None


def segment_to_json(number: int, segment: SegmentState) -> dict[str, Any]:
    position = segment.position
    fields: dict[str, Any] = {
        "id": number,
        "created_ms": segment.created_ms,
        "finished": segment.finished,
        "entry": position.entry_id,
        "last_index": position.last_index,
        "broker_index": position.broker_index,
        "next_entry": position.next_entry_id,
    }
    if position.incomplete:
        fields["incomplete"] = [
            {"first_chunk": first_chunk, "publish_ms": publish_ms}
            for first_chunk, publish_ms in position.incomplete
        ]
    return fields


def decode_stored(data: bytes) -> tuple[CheckpointState, bytes | None]:
    """Return the two arguments of `encode_stored`.

    Raises CheckpointError, which says whether the bytes are damaged, foreign or too new.
    """
    if data[:1] in (_POSITIONS, _EARLIEST, _LATEST):
        raise CheckpointError(
            "the checkpoint is damaged, or is not dagwatch's; for one of the Java client, "
            "use from_java"
        )
    if data.startswith(RECORD_MAGIC):
        raise CheckpointError("this is no checkpoint but a group's record, which needs group=")
    with unsealed(data, CHECKPOINT_MAGIC, _VERSION, "the checkpoint") as body:
        state = _state_from_json(body)
        java = bytes.fromhex(body["java"]) if "java" in body else None
    if java is not None and decode_java(java) != state:
        raise CheckpointError("the checkpoint is damaged: its Java form names other positions")
    return state, java


def _state_from_json(body: Any) -> CheckpointState:
    # Java's format allows any number as a segment's id. A consumer checks them when it opens.
    least = -_LARGEST_ID - 1 if body["topic"] is None else 0
    segments = {
        require_id(each["id"], least=least): segment_from_json(each) for each in body["segments"]
    }
    topic = None if body["topic"] is None else str(body["topic"])
    return CheckpointState(topic, segments, require_id(body["highest_id"]), bool(body["latest"]))


def segment_from_json(fields: Any) -> SegmentState:
    index, next_entry_id, created_ms = (
        fields["broker_index"],
        fields["next_entry"],
        fields["created_ms"],
    )
    position = ReadPosition(
        _entry_id(fields["entry"]),
        require_id(fields["last_index"], WHOLE),
        None if index is None else require_id(index, 2**64),
        None if next_entry_id is None else _entry_id(next_entry_id),
        tuple(sorted(map(_incomplete_from_json, fields.get("incomplete", ())))),
    )
    if any(each.first_chunk > position.entry_id for each in position.incomplete):
        raise ValueError("an incomplete message begins after the position")
    created_ms = None if created_ms is None else require_id(created_ms, 2**64)
    return SegmentState(position, bool(fields["finished"]), created_ms)


def _incomplete_from_json(fields: Any) -> Incomplete:
    first_chunk = _entry_id(fields["first_chunk"], least=0)
    return Incomplete(first_chunk, require_id(fields["publish_ms"], 2**64, least=0))


def _entry_id(pair: Any, *, least: int = -1) -> EntryId:
    ledger, entry = pair
    return require_id(ledger, least=least), require_id(entry, least=least)


def require_id(value: object, most: int = _LARGEST_ID, *, least: int = -1) -> int:
    # JSON's true is an int to Python, but not to protobuf.
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{value!r} is not an id")
    return value


# The Java client's format.

_POSITIONS, _EARLIEST, _LATEST = b"\x00", b"\x01", b"\x02"
_COUNT = struct.Struct(">I")
_SEGMENT_HEAD = struct.Struct(">qI")


def encode_java(state: CheckpointState) -> bytes:
    if not state.segments:
        return _LATEST if state.is_latest else _EARLIEST
    parts = [_POSITIONS, _COUNT.pack(len(state.segments))]
    for number, segment in sorted(state.segments.items()):
        entry_id, last_index = segment.position[:2]
        if segment.position.incomplete:
            # Java cannot look back for chunks. From here it repeats messages, and loses none.
            ledger, first_chunk = segment.position.incomplete[0].first_chunk
            entry_id, last_index = (ledger, first_chunk - 1), WHOLE
        last = message_id(entry_id)
        if entry_id[1] >= 0:  # without it, Java would deliver that whole batch again
            last.batch_index = last_index
        serialized = last.SerializeToString()
        parts += _SEGMENT_HEAD.pack(number, len(serialized)), serialized
    return b"".join(parts)


def decode_java(data: bytes) -> CheckpointState:
    """Raises CheckpointError if the bytes are damaged, or are not the Java client's."""
    if data in (_EARLIEST, _LATEST):
        return CheckpointState(None, {}, highest_id=-1, is_latest=data == _LATEST)
    if not data.startswith(_POSITIONS):
        advice = (
            "; for one of dagwatch, use from_bytes" if data.startswith(CHECKPOINT_MAGIC) else ""
        )
        raise CheckpointError(f"the checkpoint is damaged, or is not the Java client's{advice}")
    try:
        segments = _java_segments(data)
    except (struct.error, DecodeError, ValueError):
        raise CheckpointError(
            "the checkpoint is damaged: it does not hold exactly the positions that it claims"
        ) from None
    return CheckpointState(None, segments, max([-1, *segments]))


def _java_segments(data: bytes) -> dict[int, SegmentState]:
    segments = {}
    end = 1 + _COUNT.size
    for _ in range(_COUNT.unpack_from(data, 1)[0]):
        number, size = _SEGMENT_HEAD.unpack_from(data, end)
        start = end + _SEGMENT_HEAD.size
        end = start + size
        last = MessageIdData.FromString(data[start:end])
        entry_id = last.ledgerId, last.entryId
        if not last.IsInitialized() or min(*entry_id, last.batch_index) < -1:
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
