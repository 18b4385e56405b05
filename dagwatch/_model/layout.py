"""A topic's layout, which is the DAG of its segments at one moment, and the walks along it.

A segment is a log that owns a range of the hash ring. A split, a merge or a rebucket seals segments
and gives their ranges to new ones, their children:

    0 [0000-ffff] sealed ──┬── 1 [0000-7fff] sealed ──┬── 3 [0000-ffff] active
                           └── 2 [8000-ffff] sealed ──┘

A key's messages lie along one path down this graph. So reading a segment only after all of its
ancestors keeps each key in order. A broker prunes only roots, so no path has a piece missing.

`build_layout` refuses a layout unless all of this holds, and the rest of the client relies on it:

- The ids are unique, and the graph has no cycle.
- The active segments have no children, and cover the ring exactly once.
- The bucket boundaries of each segment rise.

A classic topic is a layout too, with an active segment for each partition. There the ids must run
from 0 without a gap, and the ranges mean nothing. A migration seals those segments.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from types import MappingProxyType
from typing import Any

from .arguments import require_utf8
from .errors import ProtocolError
from .routing import RING_END, classic_partition, hash_key, ring_point


@dataclass(frozen=True, slots=True, kw_only=True)
class Segment:
    """One log of a topic, which owns a range of the key hashes.

    On a classic topic it stands for one partition, and its range means nothing.

    Attributes:
        id: Its number within the topic.
        start: The first point that it owns on the ring, which runs from 0 to 65535.
        end: The last point that it owns.
        sealed: Whether it takes no more messages, since its range has gone to its children.
        parents: The ids of the segments that it took over from, unless those have been pruned.
        children: The ids of the segments that took over from it.
    """

    id: int
    start: int
    end: int
    sealed: bool
    parents: tuple[int, ...]
    children: tuple[int, ...]
    # The name of the topic under which the broker serves this segment.
    _name: str = field(repr=False)
    # The bucket points at which a new bucket begins; see routing.py.
    _bucket_splits: tuple[int, ...] = field(repr=False)
    # This is None for a classic topic's partition, for which the broker gives the lookup's time.
    _created_ms: int | None = field(repr=False)

    @property
    def _is_partition(self) -> bool:
        return self._created_ms is None

    @property
    def _may_grow(self) -> bool:
        """Whether it can still take messages.

        A migration publishes its layout first and seals the partitions afterwards, so a partition
        may grow although the layout calls it sealed.
        """
        return not self.sealed or self._is_partition


@dataclass(frozen=True, slots=True)
class LayoutChange:
    """What differs between two layouts of a topic. `Layout.changes_since` returns one.

    Attributes:
        added: The segments that only the later layout has.
        sealed: The segments that are newly sealed, including added ones that are sealed already.
        removed: The segments that only the earlier layout has, because the broker pruned them.
        replaced: Whether the topic was deleted and created again. Then every earlier segment is in
            `removed`, every later one is in `added`, and `sealed` is empty.
    """

    added: tuple[Segment, ...]
    sealed: tuple[Segment, ...]
    removed: tuple[Segment, ...]
    replaced: bool


@dataclass(frozen=True, slots=True)
class Layout:
    """All the segments of a topic at one moment. Get one from a `Watch` or from `Admin`.

    It never changes, and can be compared, hashed and pickled.

    Attributes:
        topic: The topic's full name.
        epoch: The broker's count of changes. It may repeat or fall, so compare whole layouts.
        segments: Every segment by its id, the sealed ones included.
        active: The segments that take messages, in the order of their ranges or partitions.
        classic: Whether the topic is a classic one, with a segment for each partition.
    """

    topic: str
    epoch: int
    segments: Mapping[int, Segment] = field(hash=False, repr=False)
    active: tuple[Segment, ...] = field(compare=False)
    classic: bool
    # The `start` of each active segment, to search in.
    _starts: tuple[int, ...] = field(compare=False, repr=False)

    def segment_for(self, key: str) -> Segment:
        """Return the active segment that receives the messages with this key.

        On a classic topic, that is the partition which `classic_hashing="murmur3"` chooses.

        Raises:
            TypeError: The key is not a `str`.
            ValueError: It cannot be written as UTF-8.
        """
        return self._segment_at(hash_key(require_utf8("key", key)))

    def changes_since(self, earlier: "Layout") -> LayoutChange:
        """Compare with an earlier layout of the topic, however many changes lie between.

        Args:
            earlier: A layout of the same topic.

        Returns:
            The segments that were added, sealed and removed since then.

        Raises:
            ValueError: `earlier` is a layout of another topic.
        """
        if not isinstance(earlier, Layout):
            raise TypeError(f"earlier must be a Layout, not {type(earlier).__name__}")
        if earlier.topic != self.topic:
            raise ValueError(f"cannot compare a layout of {self.topic} with {earlier.topic}")
        now, before = self.segments, earlier.segments
        if self._replaces(earlier):
            return LayoutChange(tuple(now.values()), (), tuple(before.values()), replaced=True)
        sealed_before = {segment.id for segment in before.values() if segment.sealed}
        return LayoutChange(
            added=tuple(s for s in now.values() if s.id not in before),
            sealed=tuple(s for s in now.values() if s.sealed and s.id not in sealed_before),
            removed=tuple(s for s in before.values() if s.id not in now),
            replaced=False,
        )

    def _segment_at(self, key_hash: int) -> Segment:
        if self.classic:
            return self.active[classic_partition(key_hash, len(self.active))]
        return self.active[bisect_right(self._starts, ring_point(key_hash)) - 1]

    def _replaces(self, earlier: "Layout") -> bool:
        """Whether the topic was deleted and created again since the `earlier` layout."""
        # A recreated topic repeats segment ids and names; only their times of creation differ.
        shared = [
            (s, earlier.segments[n]) for n, s in self.segments.items() if n in earlier.segments
        ]
        if shared:
            return any((a._name, a._created_ms) != (b._name, b._created_ms) for a, b in shared)
        return self.epoch < earlier.epoch

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout._from_segments, (self.topic, self.epoch, list(self.segments.values()))

    @classmethod
    def _from_segments(cls, topic: str, epoch: int, segments: Iterable[Segment]) -> "Layout":
        # Stored pickles name this method, and older ones `build_layout`, so both must stay.
        return build_layout(topic, epoch, segments)


# Lineage.


def ancestors(layout: Layout, segment_ids: Iterable[int]) -> set[int]:
    """Return the ids of all segments that any of these descends from."""
    return _reach(layout, segment_ids, lambda segment: segment.parents)


def descendants(layout: Layout, segment_ids: Iterable[int]) -> set[int]:
    """Return the ids of all segments that descend from any of these."""
    return _reach(layout, segment_ids, lambda segment: segment.children)


def readable(layout: Layout, finished: set[int]) -> set[int]:
    """Return the unfinished segments whose ancestors are all finished.

    Looking at the parents is not enough, since an empty parent can finish before the grandparent.
    """
    unfinished = layout.segments.keys() - finished
    return unfinished - descendants(layout, unfinished)


def _reach(
    layout: Layout, segment_ids: Iterable[int], neighbours: Callable[[Segment], tuple[int, ...]]
) -> set[int]:
    found: set[int] = set()
    frontier = list(segment_ids)
    while frontier:
        if segment := layout.segments.get(frontier.pop()):
            new = set(neighbours(segment)) - found
            found |= new
            frontier += new
    return found


# Building and checking.


def build_layout(topic: str, epoch: int, segments: Iterable[Segment]) -> Layout:
    """Make a layout from what a broker said, or raise ProtocolError if it cannot be true."""
    ordered = sorted(segments, key=lambda segment: segment.id)
    active = [segment for segment in ordered if not segment.sealed]
    classic = all(segment._is_partition for segment in active)
    if not classic:
        active.sort(key=lambda segment: segment.start)
    fault = (
        _find_bad_segment(ordered)
        or (_find_missing_partition(active) if classic else _find_bad_coverage(active))
        or _find_cycle(ordered)
    )
    if fault:
        raise ProtocolError(
            f"the broker sent an invalid layout for {topic} (epoch {epoch}): {fault}"
        )
    by_id = MappingProxyType({segment.id: segment for segment in ordered})
    return Layout(topic, epoch, by_id, tuple(active), classic, tuple(s.start for s in active))


def _find_bad_segment(segments: list[Segment]) -> str | None:
    listings = Counter(segment.id for segment in segments)
    for segment in segments:
        if listings[segment.id] > 1:
            return f"segment {segment.id} is listed more than once"
        if not 0 <= segment.start <= segment.end <= RING_END:
            return f"segment {segment.id} has the range {segment.start} to {segment.end}"
        if segment.children and not segment.sealed:
            return f"segment {segment.id} is active but has children"
        if any(a >= b for a, b in pairwise((0, *segment._bucket_splits, RING_END + 1))):
            return f"the bucket boundaries of segment {segment.id} do not rise within the ring"
    return None


def _find_missing_partition(active: list[Segment]) -> str | None:
    if not active:
        return "no segment is active"
    missing = set(range(len(active))) - {segment.id for segment in active}
    return f"partition {min(missing)} is missing" if missing else None


def _find_bad_coverage(active: list[Segment]) -> str | None:
    uncovered = 0
    for segment in active:
        if segment.start < uncovered:
            return f"hash {segment.start} belongs to two active segments"
        if segment.start > uncovered:
            break
        uncovered = segment.end + 1
    return f"hash {uncovered} belongs to no active segment" if uncovered <= RING_END else None


def _find_cycle(segments: list[Segment]) -> str | None:
    lineage = TopologicalSorter[int]()
    for segment in segments:
        lineage.add(segment.id, *segment.parents)
        for child in segment.children:
            lineage.add(child, segment.id)
    try:
        lineage.prepare()
    except CycleError as error:
        return "its segments form the cycle " + " > ".join(map(str, error.args[1]))
    return None
