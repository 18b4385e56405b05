"""Acknowledgements inside a batch: bit i is set while message i is unacknowledged."""

import struct
from collections.abc import Sequence


def all_bits(count: int) -> int:
    return (1 << count) - 1


def to_words(bits: int, count: int) -> list[int]:
    """Signed 64-bit words for a batch of `count` messages."""
    words = (count + 63) // 64
    return list(struct.unpack(f"<{words}q", bits.to_bytes(8 * words, "little")))


def from_words(words: Sequence[int]) -> int:
    return int.from_bytes(struct.pack(f"<{len(words)}q", *words), "little")
