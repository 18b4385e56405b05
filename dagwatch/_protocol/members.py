"""The members of a batch, each a header's length, that header and a value.

Protobuf takes three times as long over a header as this does, which knows only the usual one: a
key, if any, and then the value's size.
"""

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from google.protobuf.message import DecodeError

from .schema import SingleMessageMetadata

_LENGTH = struct.Struct(">I")
_LENGTH_AND_KEY_FIELD = struct.Struct(">IBB")
_KEY_TAG = 0x12
_LONGEST_ONE_BYTE_SIZE = 0x7F
_NULL_VALUE = SingleMessageMetadata(payload_size=0, null_value=True).SerializeToString()


def encode_batch(
    keys: Sequence[str | None], values: Sequence[bytes | None], extras: Mapping[int, bytes]
) -> bytes:
    """Serialised protobuf fields can simply be joined, so each of `extras` ends its header."""
    after_keys = [_NULL_VALUE if value is None else _size_field(len(value)) for value in values]
    for index, rare_fields in extras.items():
        after_keys[index] += rare_fields
    parts: list[bytes] = []
    for key, rest, value in zip(keys, after_keys, values, strict=True):
        if key is None:
            parts += _LENGTH.pack(len(rest)), rest, value or b""
        else:
            encoded = key.encode()
            parts += _before_key(len(encoded), len(rest)), encoded, rest, value or b""
    return b"".join(parts)


def read_usual_members(
    payload: bytes, count: int, keys: list[str | None], values: list[bytes | None]
) -> int:
    """Add up to `count`, until one is unusual. Returns where they end, even beyond the payload."""
    end, unpack = 0, _LENGTH_AND_KEY_FIELD.unpack_from
    with suppress(struct.error, ValueError, DecodeError):
        for _ in range(count):
            header_size, tag, key_size = unpack(payload, end)
            start = end + 4 + header_size
            if tag == _KEY_TAG and key_size <= _LONGEST_ONE_BYTE_SIZE:
                key_end = end + 6 + key_size
                key = payload[end + 6 : key_end].decode()
            else:
                key, key_end = None, end + 4
            end = start + _size_in(payload[key_end:start])
            keys.append(key)
            values.append(payload[start:end])
    return end


@lru_cache(4096)
def _size_field(size: int) -> bytes:
    return SingleMessageMetadata(payload_size=size).SerializeToString()


@lru_cache(4096)
def _size_in(fields: bytes) -> int:
    """Raises ValueError unless that is all that they say."""
    size = SingleMessageMetadata.FromString(fields[:6]).payload_size
    if size < 0 or _size_field(size) != fields:
        raise ValueError
    return size


@lru_cache(4096)
def _before_key(key_size: int, rest_size: int) -> bytes:
    field = SingleMessageMetadata(partition_key="k" * key_size).SerializePartialToString()
    return _LENGTH.pack(len(field) + rest_size) + field[: len(field) - key_size]
