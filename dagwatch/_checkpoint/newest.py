"""Finds the publish time of a segment's newest message.

Its log may end in aborted or open transactions. Every shortcut here errs towards an older time,
which makes a window wider and never narrower.
"""

from typing import NamedTuple

from .._consume.reads import Reads
from .._net.connection import Connection
from .._topic.readers import EntryId, find_end
from .._topic.segment import SegmentSession
from .sampling import PATIENCE_SECONDS, Sighting, sample

MAX_ATTEMPTS = 12
_FIRST_STEP, _STEP_GROWTH = 4, 4
_ENTRIES_PER_ATTEMPT = 4


class Newest(NamedTuple):
    publish_ms: int | None
    attempts: int
    gave_up: bool = False


async def find_newest(reads: Reads, session: SegmentSession, connection: Connection) -> Newest:
    attempts = 0

    async def look(start: EntryId) -> Sighting:
        """Silence is not absence, so it asks once more, with more patience."""
        nonlocal attempts
        for patience in (PATIENCE_SECONDS, 2 * PATIENCE_SECONDS):
            attempts += 1
            sighting = await sample(
                reads,
                session,
                connection,
                start,
                goal,
                entries=_ENTRIES_PER_ATTEMPT,
                patience=patience,
            )
            if sighting.publish_ms or sighting.is_complete or attempts == MAX_ATTEMPTS:
                break
        return sighting

    goal, hint = await find_end(session, connection)
    step, at_least = _FIRST_STEP, None
    while goal[1] >= 0:
        if attempts == MAX_ATTEMPTS:
            return Newest(at_least, attempts, gave_up=at_least is None)
        start = goal[0], max(goal[1] - step + 1, 0)
        has_hint = hint[1] >= 0 and hint <= goal
        # The hint is exact unless it is stale, which shows in more entries coming after it.
        is_far_hint = has_hint and hint < start and attempts > 0
        if is_far_hint or (has_hint and hint >= start):
            start, hint = hint, (-1, -1)
        sighting = await look(start)
        if is_far_hint and not sighting.is_complete:
            at_least = sighting.publish_ms
        elif sighting.publish_ms:
            return Newest(sighting.publish_ms, attempts)
        else:
            goal, step = sighting.predecessor, step * _STEP_GROWTH
    return Newest(at_least, attempts)
