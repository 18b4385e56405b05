"""Many checked messages without extras, as a list for each field.

Whole lists are checked, cut and joined by the interpreter's own loops, at half the cost of drafts.
"""

from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple

from .batch import Draft


class Columns(NamedTuple):
    values: Sequence[bytes | None]
    keys: Sequence[str | None]
    hashes: Sequence[int | None]
    sizes: Sequence[int]

    @classmethod
    def of(cls, drafts: Sequence[Draft]) -> "Columns":
        return cls._make([draft[field] for draft in drafts] for field in (0, 1, 2, 4))

    def draft(self, index: int) -> Draft:
        return self.values[index], self.keys[index], self.hashes[index], b"", self.sizes[index]

    def drafts(self) -> Iterator[Draft]:
        return zip(self.values, self.keys, self.hashes, repeat(b""), self.sizes)

    def cut(self, start: int, stop: int) -> "Columns":
        return Columns._make(column[start:stop] for column in self)

    def pick(self, indexes: list[int]) -> "Columns":
        if len(indexes) == 1:  # itemgetter would give the bare item
            return self.cut(indexes[0], indexes[0] + 1)
        return Columns._make(map(itemgetter(*indexes), self))
