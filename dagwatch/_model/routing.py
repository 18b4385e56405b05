"""How a key chooses its segment, its bucket or its partition, exactly as in Pulsar's Java client.

A key is hashed once, as UTF-8, with 32-bit Murmur3. On a scalable topic each half of the hash is a
point from 0 to 65535:

    | high 16 bits: the point on the ring  | low 16 bits: the bucket point           |
    | picks the segment whose range has it | picks the bucket inside of that segment |

The halves are independent, so the keys of even a narrow segment spread over all of its buckets.
Pulsar's draft specification describes this otherwise. The Java client is what counts, because the
broker stores a misrouted message without complaint.

On a classic topic the hash, without its sign bit, is taken modulo the number of partitions. Classic
clients differ in their hash, so a producer can choose one of `CLASSIC_HASHES`.
"""

import struct
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Literal, TypeAlias

import mmh3

RING_END = 0xFFFF
BUCKET_POINT_MASK = 0xFFFF

# Murmur3 with its default seed of 0. It runs for every message, so nothing is wrapped around it.
hash_key: Callable[[bytes], int] = mmh3.mmh3_32_uintdigest


def ring_point(key_hash: int) -> int:
    return key_hash >> 16


def first_hash_at(point: int) -> int:
    """Return the lowest hash that falls on a point of the ring."""
    return point << 16


@lru_cache(16)  # segments with as many buckets have the same splits
def buckets_by_point(splits: tuple[int, ...]) -> Sequence[int]:
    """Return the bucket of each bucket point, given the points at which a new bucket begins.

    A table costs less for each message than a search would.
    """
    table = array("H")
    for bucket, (start, end) in enumerate(pairwise((0, *splits, BUCKET_POINT_MASK + 1))):
        table += array("H", [bucket]) * (end - start)
    return table


def classic_partition(key_hash: int, partitions: int) -> int:
    return (key_hash & 0x7FFFFFFF) % partitions


# The other hashes by which classic clients choose a partition.

ClassicHashing: TypeAlias = Literal["murmur3", "java_string", "boost"]

_32_BITS, _64_BITS = 2**32 - 1, 2**64 - 1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_BOOST_FACTOR = _GOLDEN_RATIO**2 & _64_BITS


def java_string_hash(key: bytes) -> int:
    """Compute Java's `String.hashCode`, which runs over UTF-16 code units."""
    result = 0
    for (unit,) in struct.iter_unpack(">H", key.decode().encode("utf-16-be")):
        result = (31 * result + unit) & _32_BITS
    return result


def boost_hash(key: bytes) -> int:
    """Compute Boost's hash of a string, as pulsar-client 3.13 does on a 64-bit machine."""
    salt = _scramble(_GOLDEN_RATIO)
    result = salt ^ len(key)
    # The last word holds the bytes that are left over, and counts even if there are none.
    for start in range(0, len(key) + 1, 8):
        salt += _GOLDEN_RATIO
        result ^= _scramble(salt + int.from_bytes(key[start : start + 8], "little"))
    return _scramble(salt + result)


def _scramble(number: int) -> int:
    high, low = divmod((number & _64_BITS) * _BOOST_FACTOR, _64_BITS + 1)
    return high ^ low


CLASSIC_HASHES: dict[ClassicHashing, Callable[[bytes], int]] = {
    "murmur3": hash_key,
    "java_string": java_string_hash,
    "boost": boost_hash,
}
