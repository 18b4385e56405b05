"""The bytes of the official Java client's message ids. All numbers are big-endian and signed.

    segment id, 8 bytes | a sized MessageIdData | positions | a sized topic name | topics

    sized        a length of 4 bytes, or -1 for none, and then so many bytes
    positions    a count of 4 bytes, and for each: a segment id, 8 bytes | a sized MessageIdData
    topics       a count of 4 bytes, or -1, and for each: a sized topic name | positions

The last three parts are what Java needs to acknowledge cumulatively. They do not identify the
message, so ours are empty, and Java's are only checked. The bytes may end before any of them.

A classic client's id is a MessageIdData alone, whose partition is our segment id.
"""

import struct
from io import BytesIO
from typing import NamedTuple

from google.protobuf.message import DecodeError

from .._protocol.schema import MessageIdData

_SEGMENT_ID, _NUMBER = struct.Struct(">q"), struct.Struct(">i")
_EMPTY_PARTS = struct.pack(">iii", 0, -1, -1)
# A MessageIdData begins with its ledger's tag. No segment id is so large as to begin with that.
_CLASSIC_START = b"\x08"


class JavaId(NamedTuple):
    """What Java compares of an id. The last two are -1 where they do not apply."""

    segment_id: int
    ledger: int
    entry: int
    partition: int
    batch_index: int


def encode_java_id(java: JavaId) -> bytes:
    fields = MessageIdData(ledgerId=java.ledger, entryId=java.entry, batch_size=0)
    if java.partition >= 0:
        fields.partition = java.partition
    if java.batch_index >= 0:
        fields.batch_index = java.batch_index
    data: bytes = fields.SerializeToString()
    return _SEGMENT_ID.pack(java.segment_id) + _NUMBER.pack(len(data)) + data + _EMPTY_PARTS


def decode_java_id(data: bytes) -> JavaId:
    """Raises ValueError if the bytes are damaged."""
    try:
        if is_classic_id(data):
            fields = MessageIdData.FromString(data)
            segment_id = max(fields.partition, 0)
        else:
            segment_id, fields = _read_id(BytesIO(data), len(data))
        if not fields.IsInitialized() or min(fields.partition, fields.batch_index) < -1:
            raise ValueError
    except (struct.error, DecodeError, ValueError):
        raise ValueError(
            f"these {len(data):,} bytes are damaged, or are not a message id of the Java client"
        ) from None
    return JavaId(segment_id, fields.ledgerId, fields.entryId, fields.partition, fields.batch_index)


def is_classic_id(data: bytes) -> bool:
    return data.startswith(_CLASSIC_START)


def _read_id(stream: BytesIO, end: int) -> tuple[int, MessageIdData]:
    segment_id = _read(stream, _SEGMENT_ID)
    fields = MessageIdData.FromString(_read_sized(stream))
    for skip in (_skip_positions, _read_sized, _skip_topics):
        if stream.tell() < end:
            skip(stream)
    if stream.tell() < end:
        raise ValueError
    return segment_id, fields


def _read(stream: BytesIO, number: struct.Struct) -> int:
    value: int = number.unpack(stream.read(number.size))[0]
    return value


def _read_count(stream: BytesIO) -> int:
    if (count := _read(stream, _NUMBER)) < -1:
        raise ValueError
    return max(count, 0)


def _read_sized(stream: BytesIO) -> bytes:
    size = _read_count(stream)
    if len(data := stream.read(size)) < size:
        raise ValueError
    return data


def _skip_positions(stream: BytesIO) -> None:
    for _ in range(_read_count(stream)):
        _read(stream, _SEGMENT_ID)
        _read_sized(stream)


def _skip_topics(stream: BytesIO) -> None:
    for _ in range(_read_count(stream)):
        _read_sized(stream)
        _skip_positions(stream)
