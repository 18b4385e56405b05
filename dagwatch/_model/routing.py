"""How a key becomes a place, exactly as in Pulsar's Java client.

The high 16 bits of the hash choose the segment and the low 16 the bucket inside it. Pulsar's draft
specification says otherwise, and the broker stores a misrouted message without complaint.
"""

import mmh3

RING_END = 0xFFFF


def hash_key(key: bytes) -> int:
    return mmh3.mmh3_32_uintdigest(key, 0)


def ring_point(key_hash: int) -> int:
    return key_hash >> 16


def bucket_point(key_hash: int) -> int:
    return key_hash & 0xFFFF


def classic_partition(key_hash: int, partitions: int) -> int:
    return (key_hash & 0x7FFFFFFF) % partitions
