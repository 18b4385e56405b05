"""Where messages went that were routed together."""

from collections.abc import Sequence
from typing import TypeAlias

from .batch import Batch

# Neighbours in a batch: the index of the first there, and the number that each had when routed.
Run: TypeAlias = tuple[Batch, int, Sequence[int]]


class Places:
    """Few receipts are waited for, so a message's place is worked out only when one asks.

    Any thread may ask, while the producer's own adds to `runs`.
    """

    def __init__(self) -> None:
        self.runs: list[Run] = []
        self._by_number: dict[int, tuple[Batch, int]] = {}

    def of(self, number: int) -> tuple[Batch, int] | None:
        """None until that message is routed."""
        known = self._by_number
        if number not in known:
            known = self._by_number = {
                each: (batch, index)
                for batch, first, numbers in self.runs.copy()
                for index, each in enumerate(numbers, first)
            }
        return known.get(number)
