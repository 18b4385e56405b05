"""The entry, which is what a producer sends in one frame and the broker stores as one unit.

    | 0e 02 | size | BrokerEntryMetadata |    only if the broker has put it in front
    | 0e 01 | CRC32C of all that follows |    optional, though this client always writes it
    | size | MessageMetadata |
    | payload |                               compressed as a whole, if the metadata says so

Sizes and the checksum take 4 bytes, big-endian. If the metadata has `num_messages_in_batch`, the
payload is a batch (see batches.py). Otherwise it is the value of a single message, whose key and
properties are in the metadata.

Reading takes two steps, so that an entry can wait in a buffer as it came: `open_entry` checks the
checksum and reads the metadata, and `decode_payload` gives the messages. The broker does not look
inside a payload, so nothing in one is trusted: every size and count is checked, and a bad entry
raises UnreadableEntryError.
"""

import base64
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import google_crc32c
from google.protobuf.message import DecodeError

from .._model.entry_info import EntryFields, Extras
from .._model.text import text_of
from .batches import SequenceIds, join_messages, read_usual_messages
from .compression import DecompressionError, decompress
from .schema import (
    BrokerEntryMetadata,
    KeyValue,
    MessageMetadata,
    SingleMessageMetadata,
)

MAX_EXPANDED_BYTES = 64 * 1024 * 1024
# Decoded, headers take up to forty times their size, so a few compressed kilobytes could otherwise
# cost gigabytes. This is more than fits in a frame by default.
MAX_EXPANDED_HEADER_BYTES = 6 * 1024 * 1024
LONGEST_USUAL_KEY = 127

_EXTRAS_BYTES = 192  # the memory of an `Extras` and its numbers
_SMALL_VALUE_BYTES = 4096
CHECKSUM_MAGIC = b"\x0e\x01"
_BROKER_METADATA_MAGIC = b"\x0e\x02"
_U32 = struct.Struct(">I")

# Makes a named tuple from all its fields, in half the time of calling its class.
_new_tuple = tuple.__new__


class UnreadableEntryError(Exception):
    """The entry is corrupt or uses an unsupported feature. Its connection can still be used."""


class UnsupportedEntryError(UnreadableEntryError):
    """The entry is intact and another client could read it, but this one cannot."""


class Contents(NamedTuple):
    """The messages of an entry, as parallel lists.

    `extras` has an item, by index, for each message that has any of those fields, or whose key is
    longer than LONGEST_USUAL_KEY.
    """

    keys: list[str | None]
    values: list[bytes | None]
    extras: dict[int, Extras]


def key_values(pairs: Mapping[str, str]) -> list[KeyValue]:
    return [KeyValue(key=key, value=value) for key, value in pairs.items()]


def encode_batch(
    keys: Sequence[str | None], values: Sequence[bytes | None], extras: Mapping[int, bytes]
) -> bytes:
    """Build a batch's payload as `join_messages` does, from keys that are still text."""
    return join_messages([None if key is None else key.encode() for key in keys], values, extras)


def pack_entry(metadata: MessageMetadata, payload: bytes) -> bytes:
    """Build an entry, with its checksum, from a payload that is already compressed."""
    serialized = metadata.SerializeToString()
    head = _U32.pack(len(serialized)) + serialized
    checksum = google_crc32c.extend(google_crc32c.value(head), payload)
    return b"".join((CHECKSUM_MAGIC, _U32.pack(checksum), head, payload))


def unpack_entry(entry: bytes, *, verify: bool = True) -> tuple[MessageMetadata, bytes]:
    """Like `open_entry`, but return a copy of the payload in place of its offset."""
    metadata, start = open_entry(entry, verify=verify)
    return metadata, entry[start:]


def open_entry(entry: bytes, *, verify: bool = True) -> tuple[MessageMetadata, int]:
    """Verify the checksum, if there is one. Return the metadata and the payload's offset."""
    try:
        at = 0
        if entry.startswith(_BROKER_METADATA_MAGIC):
            at = _end_of_broker_metadata(entry)
        if entry.startswith(CHECKSUM_MAGIC, at):
            (checksum,) = _U32.unpack_from(entry, at + 2)
            at += 6
            if verify and checksum != google_crc32c.value(memoryview(entry)[at:]):
                raise UnreadableEntryError("its checksum does not match")
        end = at + 4 + _U32.unpack_from(entry, at)[0]
        metadata = MessageMetadata.FromString(entry[at + 4 : end])
    except (struct.error, DecodeError):
        raise UnreadableEntryError("its metadata cannot be decoded") from None
    if end > len(entry) or not metadata.IsInitialized():
        raise UnreadableEntryError("its metadata is incomplete")
    return metadata, end


def without_broker_metadata(entries: list[bytes]) -> list[bytes]:
    """The entries as their producers wrote them, if a broker has put something before the first."""
    if not entries[0].startswith(_BROKER_METADATA_MAGIC):
        return entries
    return [
        entry[_end_of_broker_metadata(entry) :]
        if entry.startswith(_BROKER_METADATA_MAGIC)
        else entry
        for entry in entries
    ]


def broker_index(entry: bytes) -> int | None:
    """Return the index in its segment of the entry's last message, if the broker records that."""
    if not entry.startswith(_BROKER_METADATA_MAGIC):
        return None
    try:
        about = BrokerEntryMetadata.FromString(entry[6 : _end_of_broker_metadata(entry)])
    except DecodeError:
        return None
    return about.index if about.HasField("index") else None


def _end_of_broker_metadata(entry: bytes) -> int:
    """The offset after its magic number, its size and itself. It may lie past a corrupt entry."""
    return 6 + int.from_bytes(entry[2:6])


def entry_fields_in(metadata: MessageMetadata) -> EntryFields:
    return EntryFields(
        metadata.deliver_at_time or None,
        tuple(map(text_of, metadata.replicate_to)),
        metadata.schema_id if metadata.HasField("schema_id") else None,
    )


def decode_batch(metadata: MessageMetadata, data: bytes, start: int = 0) -> Contents:
    """Return all the messages of an entry that needs no key and no other entry to be read.

    The simulator reads stored entries with it. It raises UnsupportedEntryError for any other.
    """
    if metadata.encryption_keys:
        raise UnsupportedEntryError("it is encrypted; pass its private key as decrypt=")
    if metadata.num_chunks_from_msg > 1:
        raise UnsupportedEntryError("it is a chunk, and so only a part of a message")
    return decode_payload(metadata, data, start)[0]


def decode_payload(
    metadata: MessageMetadata,
    data: bytes,
    start: int = 0,
    max_expanded_bytes: int = MAX_EXPANDED_BYTES,
) -> tuple[Contents, SequenceIds | int]:
    """Return the messages of the payload at `start`, which is whole and no longer encrypted.

    It returns all of them or raises UnreadableEntryError. An entry that is not a batch gives one
    message. With them come their sequence ids, or the entry's if they have none of their own.
    """
    contents = _new_tuple(Contents, ([], [], {}))
    ids = add_payload(contents, metadata, data, start, max_expanded_bytes)
    return contents, ids or metadata.sequence_id


def add_payload(
    contents: Contents,
    metadata: MessageMetadata,
    data: bytes,
    start: int,
    max_expanded_bytes: int = MAX_EXPANDED_BYTES,
) -> SequenceIds | None:
    """Like `decode_payload`, but append the messages. Returns their own ids, if each has one."""
    buffer: bytes | memoryview = data
    if metadata.compression:
        buffer, start = _expand(metadata, memoryview(data)[start:], max_expanded_bytes), 0
    if metadata.HasField("num_messages_in_batch"):
        return add_batch(contents, metadata.num_messages_in_batch, buffer, start, len(data))
    _add(contents, metadata, bytes(buffer[start:]))
    return None


def _expand(metadata: MessageMetadata, payload: memoryview, limit: int) -> bytes | memoryview:
    size = metadata.uncompressed_size
    if size > limit:
        raise UnreadableEntryError(
            f"it claims to expand to {size:,} bytes, over the limit of {limit:,}"
        )
    try:
        return decompress(metadata.compression, payload, size)
    except DecompressionError as error:
        raise UnreadableEntryError(f"it cannot be decompressed: {error}") from None


def add_batch(
    contents: Contents, count: int, payload: bytes | memoryview, end: int, stored_bytes: int
) -> SequenceIds | None:
    """Read a batch from offset `end`: by the fast path as far as it goes, then by protobuf.

    It returns the messages' sequence ids, if each has one.
    """
    keys = contents.keys
    suffixes: list[bytes] = []
    stop, length = len(keys) + count, len(payload)
    header_limit = (
        stored_bytes if stored_bytes > MAX_EXPANDED_HEADER_BYTES else MAX_EXPANDED_HEADER_BYTES
    )
    if length <= header_limit:
        end = _read_usual(payload, end, count, contents, suffixes)
        if len(keys) == stop and count > 0 and end == length:
            return SequenceIds(suffixes, []) if suffixes else None
    is_view = type(payload) is not bytes
    header = SingleMessageMetadata()
    header_bytes, later_ids = 0, []
    for _ in range(stop - len(keys)):
        try:
            start = end + 4 + _U32.unpack_from(payload, end)[0]
            header_bytes += start - end
            if header_bytes > header_limit and start <= length:
                raise UnsupportedEntryError(
                    f"its messages' headers expand beyond the limit of {header_limit:,} bytes"
                )
            header.ParseFromString(payload[end + 4 : start])  # type: ignore[arg-type]
        except (struct.error, DecodeError):
            raise _mismatch(count) from None
        end = start + header.payload_size
        if not start <= end <= length:
            raise _mismatch(count)
        value = payload[start:end]
        has_empty_text = _add(contents, header, bytes(value) if is_view else value)
        # This check is slow, and a required field that is missing reads as 0 or as empty.
        if (has_empty_text or start == end) and not header.IsInitialized():
            raise _mismatch(count)
        if header.HasField("sequence_id"):
            later_ids.append(header.sequence_id)
    if count <= 0 or end != length:
        raise _mismatch(count)
    return SequenceIds(suffixes, later_ids) if len(suffixes) + len(later_ids) == count else None


def _read_usual(
    payload: Any, start: int, count: int, contents: Contents, suffixes: list[bytes]
) -> int:
    """Copy each value once if they are large. Small ones are cut sooner from a copy of them all."""
    keys, values, _ = contents
    if type(payload) is bytes or len(payload) <= _SMALL_VALUE_BYTES * count:
        return read_usual_messages([(bytes(payload), start, count)], keys, values, suffixes)
    views: list[Any] = []
    end = read_usual_messages([(payload, start, count)], keys, views, suffixes)
    values += map(bytes, views)
    return end


def _mismatch(count: int) -> UnreadableEntryError:
    return UnreadableEntryError(
        f"its batch does not hold exactly the {count:,} messages that it claims"
    )


def _add(contents: Contents, about: MessageMetadata | SingleMessageMetadata, value: Any) -> bool:
    """Append one message, given its value and the header or metadata that describes it.

    Returns whether a property's name or value is empty.
    """
    keys, values, extras = contents
    key: str | bytes | None = about.partition_key
    key_bytes, is_binary, size = None, False, 0
    if not key and not about.HasField("partition_key"):
        key = None
    elif isinstance(key, bytes):
        key_bytes, key = key, text_of(key)
    elif about.partition_key_b64_encoded:
        with suppress(ValueError):  # a key that is no base64 after all is its text
            key_bytes, is_binary = base64.b64decode(key or "", validate=True), True
    if key and len(key) > LONGEST_USUAL_KEY:
        size += key.__sizeof__()
    if key_bytes is not None:
        size += key_bytes.__sizeof__()
    ordering_key = None
    if about.HasField("ordering_key"):
        ordering_key = about.ordering_key
        size += ordering_key.__sizeof__()
    pairs, event_ms, has_empty_text = about.properties[:], about.event_time, False
    if pairs or event_ms or size:
        properties = {}
        raw: dict[bytes, bytes] | None = None
        for pair in pairs:
            name, text = pair.key, pair.value
            if not (type(name) is type(text) is str):  # protobuf gives bytes for what is not UTF-8
                raw = raw or {}
                raw[_bytes_of(name)] = _bytes_of(text)
                name, text = text_of(name), text_of(text)
                size += name.__sizeof__() + text.__sizeof__() + _EXTRAS_BYTES
            if not (name and text):
                has_empty_text = True
            properties[name] = text
            size += name.__sizeof__() + text.__sizeof__()
        size += properties.__sizeof__() + _EXTRAS_BYTES
        fields = properties, event_ms, size, None, ordering_key, key_bytes, is_binary, raw
        extras[len(keys)] = _new_tuple(Extras, fields)
    keys.append(key)
    values.append(None if about.null_value else value)
    return has_empty_text


def _bytes_of(field: str | bytes) -> bytes:
    return field.encode() if isinstance(field, str) else field
