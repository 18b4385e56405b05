"""A batch: the messages in one entry's payload, and the ack sets that name some of them.

The messages follow each other, each with a header that is a protobuf `SingleMessageMetadata`:

    | size of the header | header | value |

The usual header has only a key, if any, the value's size and, from Pulsar's own clients, a sequence
id. Calling protobuf for each one would take several times as long as the way taken here.
This file treats the usual header as three runs of bytes:

    | size of the header, key's tag, key's size | key | value's size, sequence id |
    |                  prefix                   |     |          suffix           |

Apart from the sequence id, the prefix and the suffix depend only on sizes, which repeat. Protobuf
is asked once for each, and its answers are cached. Writing joins cached bytes. Reading stops at the
first header that is not usual, such as one with properties, and entries.py reads on with protobuf.

An ack set has a bit for each message of a batch: bit i is set while message i is unacknowledged.
The client holds it as one int, and the wire as a list of 64-bit words.
"""

import struct
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

from google.protobuf.message import DecodeError

from .schema import SequenceIdFields, SingleMessageMetadata
from .varints import cached, varint_of

_Unpack = Callable[[bytes, int], tuple[bytes, ...]]  # gives the prefix, the key and the suffix

_LENGTH = struct.Struct(">I")
_PREFIX = struct.Struct(">IBB")  # the header's length, its first tag, and the byte after that
_first_bytes = struct.Struct(f"{_PREFIX.size}s").unpack_from
_KEY_TAG, _SIZE_TAG = 0x12, b"\x18"
_PROPERTY_TAG, _NAME_TAG, _VALUE_TAG = b"\x0a", b"\x0a", b"\x12"
_LARGEST_ONE_BYTE_NUMBER = 0x7F
_CONTINUING_BYTES = bytes(range(0x80, 0x100))  # every byte of a varint but its last
_LONGEST_ID_BYTES, _LONGEST_SUFFIX_BYTES = 9, 18
_NULL_VALUE = SingleMessageMetadata(payload_size=0, null_value=True).SerializeToString()


def encode_extras(
    properties: Mapping[str, str],
    event_ms: int | None,
    *,
    binary_key: bool = False,
    ordering_key: bytes | None = None,
) -> bytes:
    """Encode the header fields that most messages lack. A `binary_key` is written as base64."""
    parts: list[bytes] = []
    for name_text, value_text in properties.items():
        name, value = str.encode(name_text), str.encode(value_text)
        pair = (_NAME_TAG, varint_of(len(name)), name, _VALUE_TAG, varint_of(len(value)), value)
        field = b"".join(pair)
        parts += _PROPERTY_TAG, varint_of(len(field)), field
    if event_ms is not None or binary_key or ordering_key is not None:
        others = SingleMessageMetadata(
            event_time=event_ms,
            partition_key_b64_encoded=binary_key or None,
            ordering_key=ordering_key,
        )
        parts.append(others.SerializePartialToString())
    return b"".join(parts)


def encode_raw_properties(properties: Mapping[bytes, bytes]) -> bytes:
    """Encode properties that are not UTF-8, to go in front of the result of `encode_extras`."""
    pairs = (
        _field(_NAME_TAG, name) + _field(_VALUE_TAG, value) for name, value in properties.items()
    )
    return b"".join(_field(_PROPERTY_TAG, pair) for pair in pairs)


def _field(tag: bytes, content: bytes) -> bytes:
    return tag + varint_of(len(content)) + content


def join_messages(
    keys: Sequence[bytes | None],
    values: Sequence[bytes | None],
    extras: Mapping[int, bytes],
    sequence_ids: Sequence[int] = (),
) -> bytes:
    """Build a batch's payload. `extras` has the results of `encode_extras`, by message index.

    Serialised protobuf fields can simply be joined, so the extras are appended to their header.
    """
    if len(values) == 1 and not sequence_ids:  # setting up the lists would take four times as long
        key, value = keys[0], values[0]
        suffix = (_NULL_VALUE if value is None else _size_field_of(len(value))) + extras.get(0, b"")
        prefix = _prefix_of((None if key is None else len(key), len(suffix)))
        return b"".join((prefix, key or b"", suffix, value or b""))
    try:  # usually every message has a key and a value, and len(None) says when one has not
        encoded, bodies = cast("Sequence[bytes]", keys), cast("Sequence[bytes]", values)
        suffixes = list(map(_size_field_of, map(len, bodies)))
        key_sizes: list[int | None] = list(map(len, encoded))
    except TypeError:
        encoded, bodies = [key or b"" for key in keys], [value or b"" for value in values]
        suffixes = [
            _NULL_VALUE if value is None else _size_field_of(len(value)) for value in values
        ]
        key_sizes = [None if key is None else len(key) for key in keys]
    for index, number in enumerate(sequence_ids):
        suffixes[index] += SingleMessageMetadata(sequence_id=number).SerializePartialToString()
    for index, rare_fields in extras.items():
        suffixes[index] += rare_fields
    parts = [b""] * (4 * len(values))
    parts[0::4] = map(_prefix_of, zip(key_sizes, map(len, suffixes), strict=True))
    parts[1::4], parts[2::4], parts[3::4] = encoded, suffixes, bodies
    return b"".join(parts)


def read_usual_messages(
    batches: Iterable[tuple[bytes, int, int]],
    keys: list[str | None],
    values: list[bytes | None],
    suffixes: list[bytes],
) -> int:
    """Append the messages of batches to `keys` and `values`.

    A batch is given as its bytes, the offset of its first message, and its count. If the headers
    have sequence ids, their `suffixes` are appended too, for `SequenceIds`.

    It stops at the first header that is not usual, or after a batch that does not end where its
    bytes do. It returns the offset at which the last message claims to end.
    """
    expected = None
    try:
        for payload, end, count in batches:
            if expected is None:
                if (shape := _shape_of(_first_bytes(payload, end)[0])) is None:
                    break
                expected, unpack, length, has_key = shape
                has_ids = unpack(payload, end)[2][:-1].rstrip(_CONTINUING_BYTES) != _SIZE_TAG
                size_in = _size_in_fields_with_id if has_ids else _size_in
            while count > 0:
                # Most keys are as long as the one before, and then one step takes the header apart.
                try:
                    prefix, key, suffix = unpack(payload, end)
                except struct.error:
                    prefix = b""
                if prefix != expected:
                    if (shape := _shape_of(_first_bytes(payload, end)[0])) is None:
                        return end
                    expected, unpack, length, has_key = shape
                    prefix, key, suffix = unpack(payload, end)
                start, size = end + length, size_in(suffix)
                keys.append(key.decode() if has_key else None)
                end = start + size
                values.append(payload[start:end])
                if has_ids:
                    suffixes.append(suffix)
                count -= 1
            if end != len(payload):
                break
    except (struct.error, ValueError, DecodeError):
        return end
    return end


class SequenceIds:
    """The sequence ids in a batch's headers, by index. Few are asked for, so they are read late."""

    __slots__ = ("_ids", "_suffixes")

    def __init__(self, suffixes: list[bytes], later_ids: list[int]) -> None:
        later = SequenceIdFields(ids=later_ids).SerializeToString() if later_ids else b""
        self._suffixes = b"".join(suffixes) + later
        self._ids: Sequence[int] | None = None

    def __getitem__(self, index: int) -> int:
        if self._ids is None:
            self._ids = array("Q", SequenceIdFields.FromString(self._suffixes).ids)
        return self._ids[index]


def _size_in_fields_with_id(fields: bytes) -> int:
    """Like `_size_in`, for a suffix that ends in a sequence id.

    The id differs in every header, so it is cut off before the cache is asked.
    """
    before_id = fields[:-1].rstrip(_CONTINUING_BYTES)
    if fields[-1] > _LARGEST_ONE_BYTE_NUMBER or len(fields) - len(before_id) > _LONGEST_ID_BYTES:
        raise ValueError
    return _size_in_fields_cut_at_id(before_id)


@cached
def _shape_of(prefix: bytes) -> tuple[bytes, _Unpack, int, bool] | None:
    """Work out from a header's first bytes how to read every header that begins the same way.

    Returns their prefix, the function that unpacks one, its length, and whether it has a key.
    Returns None if the suffix is too long or too short for a usual header.
    """
    header_size, tag, key_size = _PREFIX.unpack(prefix)
    has_key = tag == _KEY_TAG and key_size <= _LARGEST_ONE_BYTE_NUMBER
    if not has_key:
        prefix, key_size = prefix[: _LENGTH.size], 0
    suffix_size = _LENGTH.size + header_size - len(prefix) - key_size
    if not 0 < suffix_size <= _LONGEST_SUFFIX_BYTES:
        return None
    header = struct.Struct(f"{len(prefix)}s{key_size}s{suffix_size}s")
    return prefix, header.unpack_from, header.size, has_key


@cached
def _prefix_of(sizes: tuple[int | None, int]) -> bytes:
    """Return the prefix for a key and a suffix of these sizes. With no key, its size is None."""
    key_size, suffix_size = sizes
    if key_size is None:
        return _LENGTH.pack(suffix_size)
    field = SingleMessageMetadata(partition_key="k" * key_size).SerializePartialToString()
    return _LENGTH.pack(len(field) + suffix_size) + field[: len(field) - key_size]


@cached
def _size_field_of(size: int) -> bytes:
    return SingleMessageMetadata(payload_size=size).SerializeToString()


@cached
def _size_in(fields: bytes) -> int:
    """Return the value's size from a suffix, or raise ValueError if it holds anything else."""
    size = SingleMessageMetadata.FromString(fields).payload_size
    if size < 0 or _size_field_of(size) != fields:
        raise ValueError
    return size


@cached
def _size_in_fields_cut_at_id(fields: bytes) -> int:
    """Like `_size_in`, for a suffix that ends in the tag of a sequence id.

    It may also hold the flag by which the Java client says that the key is not in base64.
    """
    found = SingleMessageMetadata.FromString(fields + b"\0")
    usual = SingleMessageMetadata(payload_size=found.payload_size, sequence_id=0)
    if found.HasField("partition_key_b64_encoded"):
        usual.partition_key_b64_encoded = False
    if found.payload_size < 0 or usual.SerializeToString() != fields + b"\0":
        raise ValueError
    return found.payload_size


# Ack sets.


def all_bits(count: int) -> int:
    """Return the ack set of a batch of `count` messages, none of which is acknowledged."""
    return (1 << count) - 1


def to_words(bits: int, count: int) -> list[int]:
    """Convert the ack set of a batch of `count` messages to the wire's signed 64-bit words."""
    words = (count + 63) // 64
    return list(struct.unpack(f"<{words}q", bits.to_bytes(8 * words, "little")))


def from_words(words: Sequence[int]) -> int:
    return int.from_bytes(struct.pack(f"<{len(words)}q", *words), "little")
