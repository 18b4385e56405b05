"""How a key's hash decides a segment, an entry bucket and a consumer.

On a scalable topic, the 32 bits of a key's Murmur3 hash are used in two halves:

    high 16 bits   the segment whose hash range holds them
    low 16 bits    the entry bucket within that segment

A producer must send each key to its segment, keep each batch within one bucket, and write the least
and the greatest low half into the batch's metadata. A real broker checks none of this, although a
mistake reorders keys. The simulator checks it all and reports a violation.

Key_Shared with AUTO_SPLIT, and Failover on a topic without partitions, pick a consumer by
consistent hashing instead, on a `HashRing`.
"""

import base64
import binascii
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Generic, TypeVar

import mmh3

from dagwatch._protocol import schema
from dagwatch._protocol.entries import Contents

from .lineage import Segment

T = TypeVar("T")


def bucket_hash(metadata: schema.MessageMetadata) -> int:
    """The 16-bit hash that decides an entry's bucket.

    A broker trusts `entry_hash_min`, and hashes the entry's partition key only if that is missing.
    """
    if metadata.HasField("entry_hash_min"):
        return metadata.entry_hash_min
    keyless = f"{metadata.producer_name}-{metadata.sequence_id}"
    key = metadata.partition_key if metadata.HasField("partition_key") else keyless
    return _hash(key) % 65536


def sticky_key(metadata: schema.MessageMetadata) -> bytes:
    """The key by which Key_Shared with AUTO_SPLIT dispatches an entry.

    It is the ordering key, or else the partition key, or else a key that no other entry has.
    """
    if metadata.HasField("ordering_key"):
        return metadata.ordering_key
    if not metadata.HasField("partition_key"):
        return f"{metadata.producer_name}-{metadata.sequence_id}".encode()
    # Protobuf hands back bytes for a string that is not valid UTF-8.
    key = text if isinstance(text := metadata.partition_key, bytes) else text.encode()
    if metadata.partition_key_b64_encoded:
        with suppress(binascii.Error):
            return base64.b64decode(key)
    return key


def set_entry_hash_range(metadata: schema.MessageMetadata, keys: Iterable[str | None]) -> None:
    """Write the range of the keys' bucket hashes into a batch's metadata, as a producer must."""
    if low_bits := _low_bits(keys):
        metadata.entry_hash_min, metadata.entry_hash_max = min(low_bits), max(low_bits)


def find_misrouted_key(segment: Segment, keys: Iterable[str | None]) -> str | None:
    """The first of the keys that does not belong to the segment, if there is one."""
    for key in dict.fromkeys(keys):
        if key is not None and not segment.start <= _hash(key) // 65536 <= segment.end:
            return key
    return None


def find_routing_violation(
    segment: Segment, metadata: schema.MessageMetadata, contents: Contents
) -> str | None:
    """The routing rule that an entry sent to this segment breaks, if it breaks one."""
    if (key := find_misrouted_key(segment, contents.keys)) is not None:
        return f"a key goes to the segment of its hash's high 16 bits, but {key!r} came here"
    low_bits = _low_bits(contents.keys)
    if not low_bits or not metadata.HasField("num_messages_in_batch"):
        return None
    least, greatest = metadata.entry_hash_min, metadata.entry_hash_max
    if not metadata.HasField("entry_hash_min") or least > min(low_bits) or greatest < max(low_bits):
        return "a batch is stamped with the least and greatest low 16 bits of its keys' hashes"
    splits = segment.bucket_splits
    if bisect_right(splits, least) != bisect_right(splits, greatest):
        return "a batch holds the keys of one bucket only"
    return None


def _hash(key: str) -> int:
    return mmh3.hash(key, signed=False)


def _low_bits(keys: Iterable[str | None]) -> list[int]:
    return [_hash(key) % 65536 for key in set(keys) if key is not None]


def java_hash(data: bytes) -> int:
    """Murmur3 without its sign bit, as Pulsar's `Murmur3_32Hash` gives it."""
    return mmh3.hash(data, signed=False) & 0x7FFFFFFF


class HashRing(Generic[T]):
    """Consistent hashing: a hash belongs to the owner of the first point at or above it.

    Beyond the last point, the ring wraps round to the first.
    """

    def __init__(self, points: Mapping[int, T]) -> None:
        self._points = sorted(points)
        self._owners = [points[point] for point in self._points]

    def owner_of(self, hashed: int) -> T:
        return self._owners[bisect_left(self._points, hashed) % len(self._points)]
