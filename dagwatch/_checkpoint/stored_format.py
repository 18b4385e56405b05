"""The bytes of a checkpoint, as docs/checkpoints.md lays them down.

Users keep these for years. Every version must stay readable, and must keep the magic, the version
and the checksum where they are.
"""

import json
import struct
from typing import Any

import google_crc32c

from .._model.errors import CheckpointError
from .._topic.readers import EntryId
from .position import WHOLE, ReadPosition
from .state import SegmentState, State

_MAGIC = b"DWCP"
_VERSION = 1
_HEAD = struct.Struct(">4sH")
_CHECKSUM = struct.Struct(">I")
_LARGEST_ID = 2**63 - 1


def encode(state: State) -> bytes:
    segments = [
        {
            "id": number,
            "created_ms": created_ms,
            "finished": finished,
            "entry": position.entry_id,
            "last_index": position.last_index,
            "broker_index": position.broker_index,
            "next_entry": position.follower,
        }
        for number, (position, finished, created_ms) in sorted(state.segments.items())
    ]
    body = {
        "topic": state.topic,
        "highest_id": state.highest_id,
        "latest": state.is_latest,
        "segments": segments,
    }
    data = _HEAD.pack(_MAGIC, _VERSION) + json.dumps(body, separators=(",", ":")).encode()
    return data + _CHECKSUM.pack(google_crc32c.value(data))


def decode(data: bytes) -> State:
    if not data:
        raise CheckpointError("the checkpoint is damaged: it is empty")
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        advice = "; for one of the Java client, use from_java" if data[0] <= 2 else ""
        raise CheckpointError(f"the checkpoint is damaged, or is not dagwatch's{advice}")
    covered, checksum = data[: -_CHECKSUM.size], data[-_CHECKSUM.size :]
    if len(covered) < _HEAD.size or checksum != _CHECKSUM.pack(google_crc32c.value(covered)):
        raise CheckpointError(
            "the checkpoint is damaged: its checksum does not match; it must be stored whole, "
            "and as binary data"
        )
    version = _HEAD.unpack_from(covered)[1]
    if version > _VERSION:
        raise CheckpointError(
            f"the checkpoint is of the newer version {version}, and this dagwatch reads up to "
            f"version {_VERSION}; upgrade dagwatch"
        )
    try:
        return _state(json.loads(covered[_HEAD.size :]))
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise CheckpointError(f"the checkpoint is damaged: {error!r}") from None


def _state(body: Any) -> State:
    segments = {_number(about["id"], least=0): _segment(about) for about in body["segments"]}
    topic = None if body["topic"] is None else str(body["topic"])
    return State(topic, segments, _number(body["highest_id"]), bool(body["latest"]))


def _segment(about: Any) -> SegmentState:
    index, follower, created_ms = about["broker_index"], about["next_entry"], about["created_ms"]
    position = ReadPosition(
        _entry_id(about["entry"]),
        _number(about["last_index"], WHOLE),
        None if index is None else _number(index, 2**64),
        None if follower is None else _entry_id(follower),
    )
    created_ms = None if created_ms is None else _number(created_ms, 2**64)
    return SegmentState(position, bool(about["finished"]), created_ms)


def _entry_id(pair: Any) -> EntryId:
    ledger, entry = pair
    return _number(ledger), _number(entry)


def _number(value: object, most: int = _LARGEST_ID, *, least: int = -1) -> int:
    # JSON's true is an int to Python, but not to protobuf.
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{value!r} is not an id")
    return value
