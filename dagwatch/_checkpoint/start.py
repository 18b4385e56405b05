"""Turns each kind of `start` into a position on every segment.

    "earliest"      before whatever is the oldest entry left; the broker is not asked
    "latest"        after the last stored entry
    a datetime      before the first entry that was published at that time or later
    a timedelta     as for the datetime that long ago
    BeforeNewest    as for a datetime, once the time of the topic's newest message is found
    a Checkpoint    its own positions, once it is found to be of this topic

This runs once, while the consumer opens. The searches within one segment are in `search.py`.
"""

from collections.abc import Container
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple, TypeAlias

import trio

from .._consume.options import End
from .._consume.received_entry import ReadStatistics
from .._model.errors import CheckpointError
from .._model.layout import Layout
from .._model.log import log
from .._model.times import time_or_age_to_ms
from .._topic.readers import EARLIEST, EntryId, find_end
from .._topic.segment import SegmentJobs
from .checkpoint import BeforeNewest, Checkpoint
from .position import OLDEST_LEFT, CheckpointState, ReadPosition, SegmentState
from .search import MAX_ATTEMPTS, find_entry_before, find_last_entry, find_newest

Start: TypeAlias = End | datetime | timedelta | Checkpoint | BeforeNewest
Until: TypeAlias = datetime | timedelta


class Probe(NamedTuple):
    """What the search for the newest message took, for the consumer's statistics."""

    attempts: int = 0  # on the segment that took the most
    seconds: float = 0.0
    fell_back: bool = False  # it gave up, so the consumer starts at the earliest message


def require_start(start: object) -> None:
    forms = "'earliest', 'latest', a datetime, a timedelta, a Checkpoint or a BeforeNewest"
    if isinstance(start, datetime | timedelta):
        time_or_age_to_ms("start", start)
    elif isinstance(start, str):
        if start not in ("earliest", "latest"):
            raise ValueError(f"start must be {forms}, not {start!r}")
    elif not isinstance(start, Checkpoint | BeforeNewest):
        advice = "; use Checkpoint.from_bytes()" if isinstance(start, bytes) else ""
        raise TypeError(f"start must be {forms}, not {type(start).__name__}{advice}")


def group_start_to_ms(start: Start) -> int:
    """Check the `start` of a group, and return it as a publish time. "earliest" is 0."""
    if isinstance(start, datetime | timedelta):
        return time_or_age_to_ms("start", start)
    if start != "earliest":
        raise ValueError(
            f"with group=, start must be 'earliest', a datetime or a timedelta, not {start!r}; "
            "it counts only for a segment that has no record in the store"
        )
    return 0


def until_to_ms(until: object) -> int | None:
    """Check the caller's `until`, and return it as a publish time."""
    if until is None:
        return None
    if not isinstance(until, datetime | timedelta):
        raise TypeError(f"until must be a datetime or a timedelta, not {type(until).__name__}")
    return time_or_age_to_ms("until", until)


class StartResolver:
    """Asks the brokers where a consumer starts and stops, on the segments of one layout."""

    def __init__(self, jobs: SegmentJobs, layout: Layout, reads: ReadStatistics) -> None:
        self.probe = Probe()
        self._jobs, self._layout, self._reads = jobs, layout, reads

    async def resolve(self, start: Start) -> CheckpointState:
        if isinstance(start, Checkpoint):
            return await self._restore(start._state)
        if isinstance(start, BeforeNewest):
            newest_ms = await self._find_newest()
            if newest_ms is not None and newest_ms > 1000 * start.seconds:
                return await self._at_time(newest_ms - round(1000 * start.seconds))
        elif isinstance(start, datetime | timedelta):
            return await self._at_time(time_or_age_to_ms("start", start))
        elif start == "latest":
            return await self._at_the_end()
        return self._state(dict.fromkeys(self._layout.segments, OLDEST_LEFT.entry_id))

    async def ends(self, numbers: list[int]) -> dict[int, EntryId]:
        """The last stored entry of each of these segments, unless it has been pruned meanwhile."""
        segments = [self._layout.segments[number] for number in numbers]
        return {
            n: end.mark for n, end in (await self._jobs.run_on_segments(segments, find_end)).items()
        }

    async def _at_the_end(self) -> CheckpointState:
        entry_ids = await self._jobs.run_on_segments(
            self._layout.segments.values(), find_last_entry
        )
        segments = self._layout.segments.values()
        return self._state(entry_ids, {s.id for s in segments if not s._may_grow})

    async def _at_time(self, publish_ms: int) -> CheckpointState:
        segments = self._layout.segments.values()
        return self._state(
            await self._jobs.run_on_segments(
                segments, partial(find_entry_before, self._reads, publish_ms)
            )
        )

    async def _restore(self, state: CheckpointState) -> CheckpointState:
        if state.is_latest:
            return await self._at_the_end()
        if not state.segments:
            return await self.resolve("earliest")
        _check_origin(state, self._layout)
        # A Java checkpoint, or a partition, has no time of creation to compare. The only other sign
        # of another topic is a position beyond the segment's end.
        unproven = [
            number
            for number, saved in state.segments.items()
            if saved.created_ms is None and number in self._layout.segments
        ]
        for number, end in (await self.ends(unproven)).items():
            saved = state.segments[number]
            if error := beyond_the_end_error("checkpoint", self._layout, number, saved, end):
                raise error
        return state

    async def _find_newest(self) -> int | None:
        """The publish time of the topic's newest message, or None if none was found.

        The active segments are asked first, and then the parents of those that showed no message.
        """
        began, segments = trio.current_time(), self._layout.segments
        asked: set[int] = set()
        times, attempts, gave_up = [], 0, False
        to_ask = {segment.id for segment in self._layout.active}
        while to_ask and not gave_up:
            asked |= to_ask
            job = partial(find_newest, self._reads)
            found = await self._jobs.run_on_segments([segments[n] for n in sorted(to_ask)], job)
            times += [newest.publish_ms for newest in found.values() if newest.publish_ms]
            attempts = max([attempts, *(newest.attempts for newest in found.values())])
            gave_up = any(newest.gave_up for newest in found.values())
            empty = [number for number, newest in found.items() if not newest.publish_ms]
            to_ask = {parent for number in empty for parent in segments[number].parents} - asked
        self.probe = Probe(attempts, trio.current_time() - began, gave_up and not times)
        if self.probe.fell_back:
            log.warning(
                "%d attempts found no message near the end of %s, which aborted or open "
                "transactions may fill; reading it from its earliest message",
                MAX_ATTEMPTS,
                self._layout.topic,
            )
        return max(times, default=None)

    def _state(
        self, entry_ids: dict[int, EntryId], finished: Container[int] = ()
    ) -> CheckpointState:
        states = {
            number: SegmentState(
                ReadPosition(entry_ids.get(number, EARLIEST)),
                # A segment without a result was pruned during the search. It counts as finished,
                # since the consumer had not begun and so has missed nothing.
                finished=number not in entry_ids or number in finished,
                created_ms=segment._created_ms,
            )
            for number, segment in self._layout.segments.items()
        }
        return CheckpointState(self._layout.topic, states, max(states))


def _check_origin(state: CheckpointState, layout: Layout) -> None:
    """Raise CheckpointError if the layout shows that the checkpoint is not of this topic."""
    if state.topic is None:
        for number in (min(state.segments), state.highest_id):
            if not 0 <= number <= max(layout.segments):
                raise _another_topic_error("checkpoint", layout, f"it names segment {number}")
        return
    if state.topic != layout.topic:
        raise CheckpointError(f"the checkpoint is of {state.topic}, not of {layout.topic}")
    for segment in layout.segments.values():
        saved = state.segments.get(segment.id)
        is_the_same = saved is not None and saved.created_ms == segment._created_ms
        if segment.id <= state.highest_id and not is_the_same:
            raise CheckpointError(
                f"the checkpoint is of an earlier {layout.topic}, which was deleted and created "
                "again; start at 'earliest' instead"
            )


def beyond_the_end_error(
    what: str, layout: Layout, segment_id: int, saved: SegmentState, end: EntryId
) -> CheckpointError | None:
    """The error for a saved position that lies beyond its segment's last entry, if it does."""
    ledger, entry = entry_id = saved.position.entry_id
    if entry < 0 or entry_id <= end:
        return None
    evidence = f"it names the entry {ledger}:{entry} of segment {segment_id}"
    return _another_topic_error(what, layout, evidence)


def _another_topic_error(what: str, layout: Layout, evidence: str) -> CheckpointError:
    return CheckpointError(
        f"the {what} is of another topic: {evidence}, which {layout.topic} does not have"
    )
