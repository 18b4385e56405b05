"""How a key becomes a place, exactly as in Pulsar's Java client.

The high 16 bits of the hash choose the segment and the low 16 the bucket inside it. Pulsar's draft
specification says otherwise, and the broker stores a misrouted message without complaint.
"""

from collections.abc import Callable

import mmh3

RING_END = 0xFFFF
BUCKET_POINT_MASK = 0xFFFF

# With its default seed of 0. It is called for every message, so nothing is wrapped around it.
hash_key: Callable[[bytes], int] = mmh3.mmh3_32_uintdigest


def ring_point(key_hash: int) -> int:
    return key_hash >> 16


def first_hash_at(point: int) -> int:
    return point << 16


def bucket_point(key_hash: int) -> int:
    return key_hash & BUCKET_POINT_MASK


def classic_partition(key_hash: int, partitions: int) -> int:
    return (key_hash & 0x7FFFFFFF) % partitions
