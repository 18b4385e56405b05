"""Which segments a group may read, and which member gets each."""

from collections.abc import Container, Iterable, Sequence

from dagwatch._protocol import schema

from .lineage import RING, Lineage, Segment


def next_to_read(lineage: Lineage, drained: Container[int]) -> list[Segment]:
    """The segments that are not drained, and all of whose ancestors are."""
    cleared: set[int] = set()
    eligible = []
    for segment in lineage.segments.values():  # parents come before their children
        if cleared.issuperset(segment.parents):
            if segment.id in drained:
                cleared.add(segment.id)
            else:
                eligible.append(segment)
    return eligible


def assign(
    segments: Iterable[Segment], members: Iterable[str], *, may_share: bool
) -> dict[str, list[schema.AssignedSegment]]:
    ordered = sorted(segments, key=lambda segment: (segment.start, segment.end, segment.id))
    names = sorted(members)
    shares: dict[str, list[schema.AssignedSegment]] = {name: [] for name in names}
    if may_share and len(names) > len(ordered):
        waiting = iter(names)
        for segment, seats in zip(ordered, _seats(ordered, len(names)), strict=True):
            for _ in range(seats):
                shares[next(waiting)].append(_describe(segment, shared=seats > 1))
    elif names:
        for turn, segment in enumerate(ordered):
            shares[names[turn % len(names)]].append(_describe(segment, shared=False))
    return shares


def _seats(segments: Sequence[Segment], members: int) -> list[int]:
    """How many members each segment gets: one more in turn, while it has a bucket to spare."""
    offers = sorted(
        (seat, place)
        for place, segment in enumerate(segments)
        for seat in range(min(segment.buckets, members))
    )
    seats = [0] * len(segments)
    for _, place in offers[:members]:
        seats[place] += 1
    return seats


def _describe(segment: Segment, *, shared: bool) -> schema.AssignedSegment:
    assigned = schema.AssignedSegment(
        segment_id=segment.id,
        hash_start=segment.start,
        hash_end=segment.end,
        segment_topic=segment.name,
    )
    if shared:  # each sharer is given the whole list
        splits = segment.bucket_splits
        for start, after in zip([0, *splits], [*splits, RING], strict=True):
            assigned.bucket_ranges.add(start=start, end=after - 1)
    return assigned
