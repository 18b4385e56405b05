"""The members of a batch, each a header's length, that header and a value.

The usual header has a key, if any, the value's size and, from Pulsar's own clients, a sequence id.
Protobuf would take several times as long over each, so it is asked once for each size here, and its
answers are remembered.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from typing import TypeVar, cast

from google.protobuf.message import DecodeError

from .schema import SingleMessageMetadata

K = TypeVar("K")
V = TypeVar("V")
_Unpack = Callable[[bytes, int], tuple[bytes, ...]]  # to the opening, the key and the rest

_LENGTH = struct.Struct(">I")
_OPENING = struct.Struct(">IBB")  # the header's length, its first tag, and the byte after that
_KEY_TAG, _SIZE_TAG = 0x12, b"\x18"
_PROPERTY_TAG, _NAME_TAG, _VALUE_TAG = b"\x0a", b"\x0a", b"\x12"
_LARGEST_ONE_BYTE_NUMBER = 0x7F
_CONTINUING_BYTES = bytes(range(0x80, 0x100))  # all of a number's but its last
_LONGEST_ID_BYTES, _LONGEST_REST_BYTES = 9, 18
_NULL_VALUE = SingleMessageMetadata(payload_size=0, null_value=True).SerializeToString()
_MOST_REMEMBERED = 4096


def encode_extras(properties: Mapping[str, str], event_ms: int | None) -> bytes:
    """The rare part of a header."""
    parts: list[bytes] = []
    for name_text, value_text in properties.items():
        name, value = str.encode(name_text), str.encode(value_text)
        pair = (_NAME_TAG, _varint_of(len(name)), name, _VALUE_TAG, _varint_of(len(value)), value)
        field = b"".join(pair)
        parts += _PROPERTY_TAG, _varint_of(len(field)), field
    if event_ms is not None:
        parts.append(SingleMessageMetadata(event_time=event_ms).SerializePartialToString())
    return b"".join(parts)


def join_messages(
    keys: Sequence[bytes | None], values: Sequence[bytes | None], extras: Mapping[int, bytes]
) -> bytes:
    """Serialised protobuf fields can simply be joined, so each of `extras` ends its header."""
    try:  # usually each has a key and a value
        encoded, bodies = cast("Sequence[bytes]", keys), cast("Sequence[bytes]", values)
        rests = list(map(_size_field_of, map(len, bodies)))
        key_sizes: list[int | None] = list(map(len, encoded))
    except TypeError:
        encoded, bodies = [key or b"" for key in keys], [value or b"" for value in values]
        rests = [_NULL_VALUE if value is None else _size_field_of(len(value)) for value in values]
        key_sizes = [None if key is None else len(key) for key in keys]
    for index, rare_fields in extras.items():
        rests[index] += rare_fields
    parts = [b""] * (4 * len(values))
    parts[0::4] = map(_opening_of, zip(key_sizes, map(len, rests), strict=True))
    parts[1::4], parts[2::4], parts[3::4] = encoded, rests, bodies
    return b"".join(parts)


def read_usual_messages(
    payload: bytes, end: int, count: int, keys: list[str | None], values: list[bytes | None]
) -> int:
    """Add up to `count` from `end` on, until one is unusual. Returns where they claim to end."""
    with suppress(struct.error, ValueError, DecodeError):
        expected, unpack, length, has_key = _shape_of(payload[end : end + _OPENING.size])
        rest = unpack(payload, end)[2]
        has_ids = rest[:-1].rstrip(_CONTINUING_BYTES) != _SIZE_TAG
        size_in = _size_in_fields_with_id if has_ids else _size_in
        for _ in repeat(None, count):
            # Most keys are as long as the one before, and then one step takes the header apart.
            try:
                opening, key, rest = unpack(payload, end)
            except struct.error:
                opening = b""
            if opening != expected:
                expected, unpack, length, has_key = _shape_of(payload[end : end + _OPENING.size])
                opening, key, rest = unpack(payload, end)
            start, size = end + length, size_in(rest)
            keys.append(key.decode() if has_key else None)
            end = start + size
            values.append(payload[start:end])
    return end


def _size_in_fields_with_id(fields: bytes) -> int:
    """The id differs in every header, so it is left out of what is remembered."""
    before_id = fields[:-1].rstrip(_CONTINUING_BYTES)
    if fields[-1] > _LARGEST_ONE_BYTE_NUMBER or len(fields) - len(before_id) > _LONGEST_ID_BYTES:
        raise ValueError
    return _size_in_fields_cut_at_id(before_id)


class _Memo(dict[K, V]):
    def __init__(self, function: Callable[[K], V]) -> None:
        self._function = function

    def __missing__(self, key: K) -> V:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        value = self[key] = self._function(key)
        return value


def _remembered(function: Callable[[K], V]) -> Callable[[K], V]:
    """Like `functools.lru_cache`, whose every call costs twice as much."""
    return _Memo(function).__getitem__


@_remembered
def _shape_of(opening: bytes) -> tuple[bytes, _Unpack, int, bool]:
    """What all such headers open with, how to unpack one, its length, and whether it has a key."""
    header_size, tag, key_size = _OPENING.unpack(opening)
    has_key = tag == _KEY_TAG and key_size <= _LARGEST_ONE_BYTE_NUMBER
    if not has_key:
        opening, key_size = opening[: _LENGTH.size], 0
    rest_size = _LENGTH.size + header_size - len(opening) - key_size
    if not 0 < rest_size <= _LONGEST_REST_BYTES:
        raise ValueError
    header = struct.Struct(f"{len(opening)}s{key_size}s{rest_size}s")
    return opening, header.unpack_from, header.size, has_key


@_remembered
def _opening_of(sizes: tuple[int | None, int]) -> bytes:
    """All that comes before the key's own bytes."""
    key_size, rest_size = sizes
    if key_size is None:
        return _LENGTH.pack(rest_size)
    field = SingleMessageMetadata(partition_key="k" * key_size).SerializePartialToString()
    return _LENGTH.pack(len(field) + rest_size) + field[: len(field) - key_size]


@_remembered
def _varint_of(number: int) -> bytes:
    return _size_field_of(number).removeprefix(_SIZE_TAG)


@_remembered
def _size_field_of(size: int) -> bytes:
    return SingleMessageMetadata(payload_size=size).SerializeToString()


@_remembered
def _size_in(fields: bytes) -> int:
    """Raises ValueError unless that is all that they say."""
    size = SingleMessageMetadata.FromString(fields).payload_size
    if size < 0 or _size_field_of(size) != fields:
        raise ValueError
    return size


@_remembered
def _size_in_fields_cut_at_id(fields: bytes) -> int:
    """Raises ValueError if they say more, except for Java's note on how the key is written."""
    found = SingleMessageMetadata.FromString(fields + b"\0")
    usual = SingleMessageMetadata(payload_size=found.payload_size, sequence_id=0)
    if found.HasField("partition_key_b64_encoded"):
        usual.partition_key_b64_encoded = False
    if found.payload_size < 0 or usual.SerializeToString() != fields + b"\0":
        raise ValueError
    return found.payload_size
