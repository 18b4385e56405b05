"""A short look at the publish times in one stretch of a segment.

A reader is never given the entries of an aborted transaction, which its mark passes, nor any from
an open transaction on, where there is only silence.
"""

from typing import NamedTuple

import trio

from .._consume.reads import Reads
from .._consume.received_entry import ReceivedEntry
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.frames import Frame
from .._topic.readers import EntryId, acknowledge_through, get_last_message_id, open_reader
from .._topic.segment import SegmentSession

PATIENCE_SECONDS = 0.5
_POLL_SECONDS = 0.01


class Sighting(NamedTuple):
    publish_ms: int | None  # the newest
    is_complete: bool  # nothing is unseen between the start and the goal
    predecessor: EntryId


async def sample(
    reads: Reads,
    session: SegmentSession,
    connection: Connection,
    start: EntryId,
    goal: EntryId,
    *,
    entries: int,
    patience: float = PATIENCE_SECONDS,
) -> Sighting:
    """Read from `start` to `goal`, but only so many entries, and only for so long."""
    arrivals: list[ReceivedEntry] = []
    news = trio.Event()

    def on_frame(frame: Frame) -> None:
        if isinstance(frame.command, schema.Message):
            reads.count(len(frame.entry))
            arrivals.append(arrival := ReceivedEntry(frame.command, frame.entry))
            connection.send(acknowledge_through(reader, arrival.entry_id))
            if len(arrivals) < entries and arrival.entry_id < goal:
                connection.send(schema.Flow(consumer_id=reader, messagePermits=arrival.permits))
            news.set()

    async with open_reader(session, connection, start, on_frame) as reader:
        predecessor = mark = (await get_last_message_id(session, connection, reader)).mark
        connection.send(schema.Flow(consumer_id=reader, messagePermits=1))
        deadline = trio.current_time() + patience
        while mark < goal and trio.current_time() < deadline:
            with trio.move_on_after(_POLL_SECONDS):
                await news.wait()
            news = trio.Event()
            mark = (await get_last_message_id(session, connection, reader)).mark
            mark = max([mark, *(arrival.entry_id for arrival in arrivals)])
            if len(arrivals) >= entries:
                break
    times = [arrival.metadata.publish_time for arrival in arrivals if not arrival.is_damaged]
    return Sighting(max(times, default=None), mark >= goal, predecessor)
