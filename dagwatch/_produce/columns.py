"""Many checked messages without extras, as a list for each field.

Whole lists are checked, cut and joined by the interpreter's own loops, which is cheaper.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple

from .batch import OutgoingMessage


class Columns(NamedTuple):
    values: Sequence[bytes | None]
    keys: Sequence[bytes | None]
    hashes: Sequence[int | None]
    sizes: Sequence[int]
    numbers: Sequence[int]  # by which to find them again once they are routed

    @classmethod
    def of(cls, drafts: Sequence[OutgoingMessage], first_number: int = 0) -> "Columns":
        fields = ([draft[field] for draft in drafts] for field in (0, 1, 2, 4))
        return cls._make([*fields, list(range(first_number, first_number + len(drafts)))])

    def draft(self, index: int) -> OutgoingMessage:
        return self.values[index], self.keys[index], self.hashes[index], b"", self.sizes[index]

    def drafts(self) -> Iterator[OutgoingMessage]:
        return zip(self.values, self.keys, self.hashes, repeat(b""), self.sizes)

    def cut(self, start: int, stop: int) -> "Columns":
        return Columns._make(column[start:stop] for column in self)

    def pick(self, indexes: list[int]) -> "Columns":
        return Columns._make(map(picker(indexes), self))


def picker(indexes: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter`, which for a single index would give the bare item."""
    if len(indexes) > 1:
        return itemgetter(*indexes)
    return lambda items: [items[index] for index in indexes]
