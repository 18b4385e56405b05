"""What one member knows of its group's records, from its own loads and saves. No I/O."""

from collections.abc import Iterable
from typing import NamedTuple

import trio

from .._model.layout import Layout
from .._topic.readers import EARLIEST
from .position import SegmentState
from .records import Origin, Record


class Sighting(NamedTuple):
    """A segment's record, or its lack of one, with the first and the last time of seeing it so."""

    record: Record | None
    since: float
    last_seen: float


class KnownRecords:
    """The last sighting of each segment's record.

    Attributes:
        origin: Where the group would begin, if this were its first member.
        finished: The segments that have been seen finished. That is never unlearnt.
    """

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.sightings: dict[int, Sighting] = {}
        self.finished: set[int] = set()
        self._origins = {origin}
        self._before_the_group: set[int] = set()  # pruned, as far as those origins tell

    def note(self, segment_id: int, record: Record | None) -> None:
        now, earlier = trio.current_time(), self.sightings.get(segment_id)
        since = earlier.since if earlier and earlier.record == record else now
        self.sightings[segment_id] = Sighting(record, since, now)
        if record is not None:
            if record.origin not in self._origins:
                self._origins.add(record.origin)
                self._before_the_group.clear()
            if record.state.finished:
                self.finished.add(segment_id)

    def forget(self, segment_id: int) -> None:
        """Have a record loaded anew before anything is concluded from it, unless it is final."""
        if segment_id not in self.finished:
            self.sightings.pop(segment_id, None)

    def state_of(self, segment_id: int) -> SegmentState | None:
        sighting = self.sightings.get(segment_id)
        return sighting.record.state if sighting and sighting.record else None

    def unchanged_for(self, segment_id: int) -> float:
        sighting = self.sightings.get(segment_id)
        return sighting.last_seen - sighting.since if sighting else 0.0

    def is_change(self, segment_id: int, state: SegmentState) -> bool:
        """Whether saving this state would move the record forward."""
        stored = self.state_of(segment_id)
        if stored is None:
            # That includes a start at a time, since the next member's `start` may be later.
            return state.finished or state.position.entry_id != EARLIEST
        return state.is_beyond(stored)

    def origin_for(self, segment_id: int, layout: Layout, pruned: Iterable[int]) -> Origin:
        """The earliest origin of those segments that may be this one's parents."""
        segment = layout.segments.get(segment_id)
        # A layout does not say whose parent a pruned segment was.
        parents = [*(segment.parents if segment else ()), *(n for n in pruned if n < segment_id)]
        sightings = filter(None, map(self.sightings.get, parents))
        inherited = [each.record.origin for each in sightings if each.record]
        return min(inherited, key=lambda o: (o.start_ms, o.segment_ids[-1]), default=self.origin)

    def may_be_unread(self, pruned: set[int]) -> set[int]:
        """Those pruned segments that are not known to be finished, or to precede the group."""
        unread = pruned - self.finished - self._before_the_group
        for segment_id in unread & self.sightings.keys():
            if not any(origin.includes(segment_id) for origin in self._origins):
                self._before_the_group.add(segment_id)
        return unread - self._before_the_group
