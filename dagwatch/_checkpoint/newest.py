"""Finds the publish time of a segment's newest message.

Its log may end in entries that a reader is never given: those of aborted transactions, which the
reader's mark passes, and all from an open transaction on, where there is only silence. Every
shortcut here errs towards an older time, which makes a window wider and never narrower.
"""

from typing import NamedTuple

import trio

from .._consume.arrival import Arrival
from .._consume.reads import Reads
from .._link.connection import Connection
from .._protocol import schema
from .._protocol.frames import Frame
from .._watch.readers import Place, acknowledge_through, ask_bearings, find_end, open_reader
from .._watch.segment_session import SegmentSession

MAX_ATTEMPTS = 12
_FIRST_STEP, _STEP_GROWTH = 4, 4
_ENTRIES_PER_ATTEMPT = 4
_PATIENCE_SECONDS = 0.5
_POLL_SECONDS = 0.01


class Newest(NamedTuple):
    publish_ms: int | None
    attempts: int
    gave_up: bool = False


class _Sighting(NamedTuple):
    publish_ms: int | None
    is_complete: bool  # nothing is unseen between the start and the goal
    predecessor: Place


async def find_newest(reads: Reads, session: SegmentSession, connection: Connection) -> Newest:
    attempts = 0

    async def look(start: Place) -> _Sighting:
        """Silence is not absence, so it asks once more, with more patience."""
        nonlocal attempts
        for patience in (_PATIENCE_SECONDS, 2 * _PATIENCE_SECONDS):
            attempts += 1
            sighting = await _read(reads, session, connection, start, goal, patience)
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


async def _read(
    reads: Reads,
    session: SegmentSession,
    connection: Connection,
    start: Place,
    goal: Place,
    patience: float,
) -> _Sighting:
    arrivals: list[Arrival] = []
    news = trio.Event()

    def on_frame(frame: Frame) -> None:
        if isinstance(frame.command, schema.Message):
            reads.count(len(frame.entry))
            arrivals.append(arrival := Arrival(frame.command, frame.entry))
            connection.send(acknowledge_through(reader, arrival.place))
            if len(arrivals) < _ENTRIES_PER_ATTEMPT and arrival.place < goal:
                connection.send(schema.Flow(consumer_id=reader, messagePermits=arrival.permits))
            news.set()

    async with open_reader(session, connection, start, on_frame) as reader:
        predecessor = mark = (await ask_bearings(session, connection, reader)).mark
        connection.send(schema.Flow(consumer_id=reader, messagePermits=1))
        deadline = trio.current_time() + patience
        while mark < goal and trio.current_time() < deadline:
            with trio.move_on_after(_POLL_SECONDS):
                await news.wait()
            news = trio.Event()
            mark = (await ask_bearings(session, connection, reader)).mark
            mark = max([mark, *(arrival.place for arrival in arrivals)])
            if len(arrivals) >= _ENTRIES_PER_ATTEMPT:
                break
    times = [arrival.metadata.publish_time for arrival in arrivals if not arrival.is_damaged]
    return _Sighting(max(times, default=None), mark >= goal, predecessor)
