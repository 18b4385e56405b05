"""Which segments must be read before which, for every key to keep its order."""

from bisect import bisect_right
from collections.abc import Container, Iterable

from .layout import Layout
from .routing import RING_END


class Lineage:
    """A segment follows its parents, and whichever listed segments last owned its keys.

    The two differ after pruning. A broker deletes an empty segment even while its parent is
    unread, and its children then name no parent at all.
    """

    def __init__(self, layout: Layout) -> None:
        self._segments = layout.segments
        # In the order of the ids, which is that of creation.
        self.predecessors: dict[int, frozenset[int]] = {}
        starts = [0, RING_END + 1]
        # Every partition of a classic topic has keys from all over the ring.
        owners = [frozenset(s.id for s in layout.segments.values() if s._is_partition), frozenset()]
        for segment in layout.segments.values():
            if segment._is_partition:
                self.predecessors[segment.id] = frozenset()
                continue
            first, last = (_cut_at(starts, owners, n) for n in (segment.start, segment.end + 1))
            parents = frozenset(parent for parent in segment.parents if parent < segment.id)
            self.predecessors[segment.id] = parents.union(*owners[first:last])
            starts[first:last], owners[first:last] = [segment.start], [frozenset({segment.id})]

    def readable(self, finished: Container[int]) -> set[int]:
        """The segments before which nothing is left, however far back."""
        readable: set[int] = set()
        for number, predecessors in self.predecessors.items():
            if all(earlier in readable and earlier in finished for earlier in predecessors):
                readable.add(number)
        return readable

    def before(self, numbers: Iterable[int]) -> set[int]:
        found: set[int] = set()
        wanted = set(numbers)
        for number in reversed(self.predecessors):
            if number in wanted or number in found:
                found |= self.predecessors[number]
        return found

    def after(self, numbers: Iterable[int]) -> set[int]:
        found: set[int] = set()
        given = set(numbers)
        for number, predecessors in self.predecessors.items():
            if any(earlier in given or earlier in found for earlier in predecessors):
                found.add(number)
        return found

    def listed_ancestors(self, numbers: Iterable[int]) -> set[int]:
        """Only those that the broker still links to these segments."""
        found: set[int] = set()
        wanted = set(numbers)
        for segment in reversed(list(self._segments.values())):
            if segment.id in wanted or segment.id in found:
                found.update(segment.parents)
        return found


def _cut_at(starts: list[int], owners: list[frozenset[int]], point: int) -> int:
    """Make a stretch of the ring begin at `point`, and return its index."""
    index = bisect_right(starts, point) - 1
    if starts[index] != point:
        index += 1
        starts.insert(index, point)
        owners.insert(index, owners[index - 1])
    return index
