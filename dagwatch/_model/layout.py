"""A topic's segments at one moment."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping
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
    """One log of a topic. It owns the key hashes from `start` to `end`, both included."""

    id: int
    start: int
    end: int
    sealed: bool
    parents: tuple[int, ...]
    children: tuple[int, ...]
    _name: str = field(repr=False)
    _bucket_splits: tuple[int, ...] = field(repr=False)
    # None for a partition of a classic topic, whose reported time is that of the lookup.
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
    """What differs between two layouts. `replaced` means the topic was deleted and made anew."""

    added: tuple[Segment, ...]
    sealed: tuple[Segment, ...]
    removed: tuple[Segment, ...]
    replaced: bool


@dataclass(frozen=True, slots=True)
class Layout:
    """A topic's DAG of segments. `epoch` may repeat or fall, so compare whole layouts."""

    topic: str
    epoch: int
    segments: Mapping[int, Segment] = field(hash=False, repr=False)
    active: tuple[Segment, ...] = field(compare=False)
    classic: bool
    _starts: tuple[int, ...] = field(compare=False, repr=False)

    def segment_for(self, key: str) -> Segment:
        """The active segment that receives messages with this key."""
        return self._segment_at(hash_key(require_utf8("key", key)))

    def changes_since(self, earlier: "Layout") -> LayoutChange:
        """Compare with an earlier layout of the topic, however many changes lie between."""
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
