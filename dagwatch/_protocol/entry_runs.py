"""Reads the small entries of a `MessageRun` together, as though they were one batch.

It gives what `open_entry` and `decode_payload` give for each entry. Where it cannot be sure of
that, it gives None, and the caller reads the entries one by one, which also names any fault.

The metadata of all entries is parsed in one call, into a list for each field, as frame_runs.py
does with commands. An entry may lack a field, so a *marker* goes before each entry's metadata: a
value for each field that no producer writes. A list of two entries of which one has the field is

    marker, marker, value
"""

import struct
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import google_crc32c
from google.protobuf.message import DecodeError

from .batches import SequenceIds, read_usual_messages
from .entries import CHECKSUM_MAGIC, Contents, UnreadableEntryError, add_batch, add_payload
from .schema import MessageMetadata, MetadataRun, MetadataRunFields, PackedNumbers
from .varints import cached, varint_of

_HEAD = struct.Struct(">2sII")  # the checksum's magic, the checksum, and the metadata's size
_CHECKED_FROM, _METADATA_FROM = 6, _HEAD.size
_MARKER: dict[str, Any] = {
    "producer_name": "\0",
    "sequence_id": 2**63 + 1,
    "publish_time": 1,
    "uncompressed_size": 2**32 - 1,
    "num_messages_in_batch": -1,
    "schema_version": b"\0",
    "replicated_from": "\0",
}
_MARKER_BYTES = MetadataRunFields(**{k: [v] for k, v in _MARKER.items()}).SerializeToString()
_FIELDS_TAG = b"\x0a"


class RunMetadata(NamedTuple):
    """The metadata of a run's entries. Each list has an item for each entry."""

    payload_starts: list[int]
    producer_names: list[str | bytes]
    sequence_ids: list[int]
    publish_times: list[int]
    batch_counts: list[int | None]  # None for an entry that is no batch
    schema_versions: list[bytes]
    replicated_from: list[str | bytes]
    expanded_sizes: list[int | None]  # None for all, unless one is compressed


def open_run(entries: list[bytes]) -> RunMetadata | None:
    """Verify the checksums and read the metadata, unless an entry is a chunk or is encrypted."""
    parts: list[bytes] = []
    starts, unpack, checksum_of = [], _HEAD.unpack_from, google_crc32c.value
    try:
        for entry in entries:
            magic, checksum, size = unpack(entry)
            start = _METADATA_FROM + size
            if magic != CHECKSUM_MAGIC or start > len(entry):
                return None
            if checksum != checksum_of(entry[_CHECKED_FROM:]):
                return None
            parts += _marker_before(size), entry[_METADATA_FROM:start]
            starts.append(start)
        fields = MetadataRun.FromString(b"".join(parts)).fields
        # A list takes packed numbers too, which `open_entry` passes over as an unknown field.
        if PackedNumbers.FromString(b"".join(parts[1::2])).ListFields():
            return None
        if fields.num_chunks_from_msg or fields.encryption_keys or not fields.IsInitialized():
            return None
        return _as_lists(fields, starts)
    except (struct.error, DecodeError, ValueError):
        return None


def decode_run(
    entries: list[bytes], metadata: RunMetadata
) -> tuple[Contents, Sequence[SequenceIds | int]] | None:
    """The messages of all the entries in a row, and the sequence ids of each entry."""
    counts, contents = metadata.batch_counts, Contents([], [], {})
    is_plain = metadata.expanded_sizes[0] is None
    if is_plain and None not in counts and (usual := _decode_usual_batches(entries, metadata)):
        return usual
    ids: list[SequenceIds | int] = []
    rows = zip(entries, metadata.payload_starts, counts, metadata.sequence_ids, strict=True)
    try:
        for entry, start, count, sequence_id in rows:
            if is_plain and count is not None:
                own_ids = add_batch(contents, count, entry, start, len(entry))
            else:
                whole = MessageMetadata.FromString(entry[_METADATA_FROM:start])
                own_ids = add_payload(contents, whole, entry, start)
            ids.append(own_ids or sequence_id)
    except (UnreadableEntryError, DecodeError):
        return None
    return contents, ids


def _decode_usual_batches(
    entries: list[bytes], metadata: RunMetadata
) -> tuple[Contents, Sequence[SequenceIds | int]] | None:
    contents, suffixes = Contents([], [], {}), list[bytes]()
    counts: list[Any] = metadata.batch_counts
    batches = zip(entries, metadata.payload_starts, counts, strict=True)
    end = read_usual_messages(batches, contents.keys, contents.values, suffixes)
    if len(contents.values) != sum(counts) or end != len(entries[-1]):
        return None
    if not suffixes:
        return contents, metadata.sequence_ids
    bounds = pairwise(accumulate(counts, initial=0))
    return contents, [SequenceIds(suffixes[start:stop], []) for start, stop in bounds]


@cached
def _marker_before(metadata_bytes: int) -> bytes:
    """It begins a field that also holds the metadata, which so cannot run on into the next."""
    return _FIELDS_TAG + varint_of(len(_MARKER_BYTES) + metadata_bytes) + _MARKER_BYTES


def _as_lists(fields: MetadataRunFields, starts: list[int]) -> RunMetadata:
    """Raises ValueError if an entry lacks a required field, or has one with a marker's value."""

    def of_each(name: str, default: object = ValueError) -> list[Any]:
        marker, field, count = _MARKER[name], getattr(fields, name), len(starts)
        if len(field) == count and default is not ValueError:
            return [default] * count
        listed = field[:]
        values = listed[1::2]
        if len(values) == listed[::2].count(marker) == len(listed) - count and marker not in values:
            return list(values)
        if default is ValueError or listed.count(marker) != count:
            raise ValueError
        values = []
        for value in listed:
            if value == marker:
                values.append(default)
            else:
                values[-1] = value
        return list(values)

    counts = of_each("num_messages_in_batch", None)
    if min(filter(None, counts), default=1) < 0 or 0 in counts:
        raise ValueError
    return RunMetadata(
        starts,
        of_each("producer_name"),
        of_each("sequence_id"),
        of_each("publish_time"),
        counts,
        of_each("schema_version", b""),
        of_each("replicated_from", ""),
        of_each("uncompressed_size", 0) if any(fields.compression) else [None] * len(starts),
    )
