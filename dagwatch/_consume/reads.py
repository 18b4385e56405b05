"""What reading has cost. A read is one entry as it comes from the broker, still compressed."""

from collections import Counter


class Reads:
    def __init__(self) -> None:
        self.bytes = self.cut_short = self.storage_errors = 0
        self.sizes: Counter[int] = Counter()  # by the least power of two that holds them

    def count(self, size: int) -> None:
        self.bytes += size
        self.sizes[1 << max(size - 1, 0).bit_length()] += 1
