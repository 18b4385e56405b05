"""A scalable topic's segments, and how each change makes new ones.

The active segments always cover the ring of hashes, 0 to 65535, without gap or overlap. A segment's
range never changes. A change seals the segments that it replaces, and adds their children:

    split 0, then merge 1 and 2          segment   range        state

         +--> 1 --+                      0         0000-ffff    sealed
    0 ---+        +--> 3                 1         0000-7fff    sealed
         +--> 2 --+                      2         8000-ffff    sealed
                                         3         0000-ffff    active

- A split halves the range and the number of entry buckets, and a merge adds both up.
- A rebucket makes one child with the same range and another number of buckets.
- A prune forgets a sealed segment that has no parents left.

Each of these raises the epoch by one. Ids only rise, so `segments` lists parents before their
children, which other modules rely on. The partitions of a migrated classic topic are sealed
segments too, and are the parents of all its first real segments.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .errors import ChangeError

RING = 65536
# The first segments of a topic share this many entry buckets, and each has at least one.
_BUCKET_BUDGET = 4
_MAX_BUCKETS = 1024


@dataclass(eq=False)
class Segment:
    """A segment as the topic's metadata describes it. Its entries are in a `Log`.

    It owns the hashes from `start` to `end`, both included.
    """

    id: int
    start: int
    end: int
    buckets: int
    name: str
    created_epoch: int
    created_ms: int
    sealed_epoch: int | None = None
    sealed_ms: int | None = None
    parents: list[int] = field(default_factory=list)
    children: list[int] = field(default_factory=list)

    @property
    def sealed(self) -> bool:
        return self.sealed_epoch is not None

    @property
    def legacy_name(self) -> str | None:
        """The name of the classic partition that this segment stands for, if it does."""
        return self.name if self.name.startswith("persistent://") else None

    @property
    def bucket_splits(self) -> list[int]:
        """The first hash of each entry bucket but the first."""
        return [i * RING // self.buckets for i in range(1, self.buckets)]


class Lineage:
    """The directed acyclic graph of one topic's segments, which clients see as its layout."""

    def __init__(self, path: str, now_ms: Callable[[], int]) -> None:
        self.path = path
        self.epoch = 0
        self.next_id = 0
        self.segments: dict[int, Segment] = {}
        self._now_ms = now_ms

    def begin(self, count: int) -> None:
        """Cover the ring with `count` segments, the children of any partitions added before."""
        if not 1 <= count <= RING:
            raise ChangeError(f"numInitialSegments must be from 1 to {RING}")
        buckets = max(1, _BUCKET_BUDGET // count)
        self._seal_and_add_children(list(self.segments.values()), _even_ranges(count), buckets)

    def add_partitions(self, names: Sequence[str], *, whole_ring: bool) -> None:
        """Add a segment for each partition of a classic topic.

        A migration gives each the whole ring, since any key may be in any partition. The layout
        that a broker makes up for an unmigrated topic divides the ring among them.
        """
        ranges = [(0, RING - 1)] * len(names) if whole_ring else _even_ranges(len(names))
        for name, (start, end) in zip(names, ranges, strict=True):
            self._add(start, end, 1, name)

    def split(self, segment_id: int) -> None:
        parent = self._active(segment_id, "split")
        if parent.start == parent.end:
            raise ChangeError(f"Cannot split segment {segment_id}, which is one hash wide")
        middle = parent.start + (parent.end - parent.start) // 2
        self.epoch += 1
        halves = [(parent.start, middle), (middle + 1, parent.end)]
        self._seal_and_add_children([parent], halves, max(1, parent.buckets // 2))

    def merge(self, a: int, b: int) -> None:
        parents = [self._active(a, "merge"), self._active(b, "merge")]
        low, high = sorted(parents, key=lambda segment: segment.start)
        if low.end + 1 != high.start:
            raise ChangeError(f"Segments are not adjacent: {a} and {b}")
        self.epoch += 1
        self._seal_and_add_children(
            parents, [(low.start, high.end)], min(low.buckets + high.buckets, _MAX_BUCKETS)
        )

    def rebucket(self, segment_id: int, buckets: int) -> None:
        parent = self._active(segment_id, "rebucket")
        if not 1 <= buckets <= _MAX_BUCKETS:
            raise ChangeError(f"bucketCount must be from 1 to {_MAX_BUCKETS}")
        if buckets == parent.buckets:
            raise ChangeError(f"Segment {segment_id} already has the requested entry-bucket splits")
        self.epoch += 1
        self._seal_and_add_children([parent], [(parent.start, parent.end)], buckets)

    def prune(self, segment_id: int) -> Segment:
        segment = self._find(segment_id)
        if not segment.sealed or segment.parents:
            raise ChangeError(f"Segment {segment_id} must be sealed and have no parents left")
        self.epoch += 1
        for child in segment.children:
            self.segments[child].parents.remove(segment_id)
        return self.segments.pop(segment_id)

    def _find(self, segment_id: int) -> Segment:
        if segment_id not in self.segments:
            raise ChangeError(f"Segment not found: {segment_id!r}")
        return self.segments[segment_id]

    def _active(self, segment_id: int, operation: str) -> Segment:
        segment = self._find(segment_id)
        if segment.sealed:
            raise ChangeError(f"Cannot {operation} non-active segment: {segment_id}")
        return segment

    def _seal_and_add_children(
        self, parents: list[Segment], ranges: list[tuple[int, int]], buckets: int
    ) -> None:
        children = [self._add(start, end, buckets) for start, end in ranges]
        for child in children:
            child.parents = [parent.id for parent in parents]
        for parent in parents:
            parent.children = [child.id for child in children]
            parent.sealed_epoch, parent.sealed_ms = self.epoch, self._now_ms()

    def _add(self, start: int, end: int, buckets: int, name: str | None = None) -> Segment:
        name = name or f"segment://{self.path}/{start:04x}-{end:04x}-{self.next_id}"
        segment = Segment(self.next_id, start, end, buckets, name, self.epoch, self._now_ms())
        self.segments[segment.id] = segment
        self.next_id += 1
        return segment


def _even_ranges(count: int) -> list[tuple[int, int]]:
    """Divide the ring into equal ranges, of which the last also takes the remainder."""
    starts = [n * (RING // count) for n in range(count)]
    return [(start, after - 1) for start, after in zip(starts, [*starts[1:], RING], strict=True)]
