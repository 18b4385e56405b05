"""How a key becomes a place, exactly as in Pulsar's Java client.

The high 16 bits of the hash choose the segment and the low 16 the bucket inside it. Pulsar's draft
specification says otherwise, and the broker stores a misrouted message without complaint.
"""

from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise

import mmh3

RING_END = 0xFFFF
BUCKET_POINT_MASK = 0xFFFF

# With its default seed of 0. It is called for every message, so nothing is wrapped around it.
hash_key: Callable[[bytes], int] = mmh3.mmh3_32_uintdigest


def ring_point(key_hash: int) -> int:
    return key_hash >> 16


def first_hash_at(point: int) -> int:
    return point << 16


@lru_cache(16)  # segments with as many buckets have the same splits
def buckets_by_point(splits: tuple[int, ...]) -> Sequence[int]:
    """A table, which is cheaper for each message than a search."""
    table = array("H")
    for bucket, (start, end) in enumerate(pairwise((0, *splits, BUCKET_POINT_MASK + 1))):
        table += array("H", [bucket]) * (end - start)
    return table


def classic_partition(key_hash: int, partitions: int) -> int:
    return (key_hash & 0x7FFFFFFF) % partitions
