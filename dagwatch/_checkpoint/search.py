"""Searches in one segment: for its last entry, for a publish time, and for its newest message.

All of them work through temporary readers, and so leave nothing on the broker. They rest on a
reader's mark-delete position, here called its mark. When a reader opens, the mark is the stored
entry just before its start, which is the only way to step back from one ledger to the one before.

Transactions make silence ambiguous. A reader is never given the entries of an aborted transaction,
although its mark passes them. From an open transaction on it is given nothing, and its mark stands
still. So every read here has a timeout, and each search errs towards an earlier start: a consumer
may get more than it asked for, and never less.

The search for a time assumes that publish times rise. On an active segment the broker does it, by a
SEEK. On a sealed one it is done here: back from the end, ledger by ledger, to one whose first entry
is older than the time, and then by bisection within that ledger.

The search for the newest message samples the last 4 entries, then the 16 before those, then 64, and
so on, until a sample shows a message. The broker's own idea of the last deliverable entry serves as
a shortcut, but is checked, since it can be too early.
"""

from typing import NamedTuple

import tenacity
import trio

from .._consume.received_entry import ReadStatistics, ReceivedEntry
from .._model.errors import DagwatchError
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.frames import Frame
from .._protocol.refusals import is_not_ready
from .._topic.readers import (
    EARLIEST,
    LATEST,
    EntryId,
    acknowledge_through,
    find_end,
    get_last_message_id,
    last_message_id_at,
    open_reader,
    reader_name,
)
from .._topic.segment import SegmentSession

_SAMPLE_TIMEOUT_SECONDS = 0.5
_POLL_SECONDS = 0.01

# For the search for the newest message.
MAX_ATTEMPTS = 12
_FIRST_STEP, _STEP_GROWTH = 4, 4
_ENTRIES_PER_ATTEMPT = 4


class _Sample(NamedTuple):
    """What a short read of one stretch of a segment has shown."""

    publish_ms: int | None  # the newest publish time in it, or None if no sound entry came
    is_complete: bool  # the read got to its goal, so nothing in the stretch is unseen
    predecessor: EntryId  # the stored entry before the stretch


async def _read_sample(
    reads: ReadStatistics,
    session: SegmentSession,
    connection: Connection,
    start: EntryId,
    goal: EntryId,
    *,
    max_entries: int,
    seconds: float = _SAMPLE_TIMEOUT_SECONDS,
) -> _Sample:
    """Read from `start` to `goal`, but only so many entries, and only for so long."""
    entries: list[ReceivedEntry] = []
    has_come = trio.Event()

    def on_frame(frame: Frame) -> None:
        if isinstance(frame.command, schema.Message):
            reads.count(len(frame.entry))
            entries.append(entry := ReceivedEntry.of(frame.command, frame.entry))
            connection.send(acknowledge_through(reader, entry.entry_id))
            if len(entries) < max_entries and entry.entry_id < goal:
                connection.send(schema.Flow(consumer_id=reader, messagePermits=entry.permits))
            has_come.set()

    async with open_reader(session, connection, start, on_frame) as reader:
        predecessor = mark = (await get_last_message_id(session, connection, reader)).mark
        connection.send(schema.Flow(consumer_id=reader, messagePermits=1))
        deadline = trio.current_time() + seconds
        # The mark is polled, since nothing is sent when the broker passes aborted entries.
        while mark < goal and trio.current_time() < deadline:
            with trio.move_on_after(_POLL_SECONDS):
                await has_come.wait()
            has_come = trio.Event()
            mark = (await get_last_message_id(session, connection, reader)).mark
            mark = max([mark, *(entry.entry_id for entry in entries)])
            if len(entries) >= max_entries:
                break
    times = [entry.metadata.publish_time for entry in entries if not entry.is_damaged]
    return _Sample(max(times, default=None), mark >= goal, predecessor)


# The entry after which a reader must start.


async def find_last_entry(session: SegmentSession, connection: Connection) -> EntryId:
    """The last stored entry. If there is none, the entry number is -1."""
    return await _if_stored(session, connection, (await find_end(session, connection)).mark)


async def find_entry_before(
    reads: ReadStatistics, publish_ms: int, session: SegmentSession, connection: Connection
) -> EntryId:
    """The entry before the first one that was published at that time or later."""
    end = (await find_end(session, connection)).mark
    if end[1] < 0:
        return end
    # In a sealed segment that it has loaded anew, a broker's own search fails or lands too early.
    if session.is_sealed:
        entry_id = await _bisect(reads, publish_ms, session, connection, end)
    else:
        entry_id = await _seek(publish_ms, session, connection)
    return await _if_stored(session, connection, entry_id)


async def _seek(publish_ms: int, session: SegmentSession, connection: Connection) -> EntryId:
    """Have the broker move a reader to that time, and ask where it has landed."""

    def is_still_seeking(error: BaseException) -> bool:
        return isinstance(error, DagwatchError) and is_not_ready(error)

    async def find_cursor() -> EntryId:
        async with open_reader(session, connection, EARLIEST, subscription=name) as moved:
            return (await get_last_message_id(session, connection, moved)).mark

    name = reader_name(session)
    # The broker closes a reader that seeks, and keeps its cursor for the next one of that name.
    async with open_reader(session, connection, LATEST, subscription=name) as reader:
        seek = schema.Seek(consumer_id=reader, message_publish_time=publish_ms)
        await connection.call(seek, session.about, schema.Success)
        return await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(is_still_seeking),
            wait=tenacity.wait_exponential(0.002),
            stop=tenacity.stop_after_attempt(10),
            sleep=trio.sleep,
            reraise=True,
        )(find_cursor)


async def _bisect(
    reads: ReadStatistics,
    publish_ms: int,
    session: SegmentSession,
    connection: Connection,
    end: EntryId,
) -> EntryId:
    """Find the last entry that is older than the time. One that cannot be seen counts as newer."""

    async def read_at(start: EntryId) -> _Sample:
        return await _read_sample(reads, session, connection, start, end, max_entries=1)

    def is_older(sample: _Sample) -> bool:
        return sample.publish_ms is not None and sample.publish_ms < publish_ms

    if is_older(await read_at(end)):  # as it is for most segments of a long history
        return end
    ledger, last = end
    while last >= 0 and not is_older(first := await read_at((ledger, 0))):
        ledger, last = first.predecessor
    low, high = min(0, last), last
    while low < high:
        middle = (low + high + 1) // 2
        if is_older(await read_at((ledger, middle))):
            low = middle
        else:
            high = middle - 1
    return ledger, low


async def _if_stored(session: SegmentSession, connection: Connection, entry_id: EntryId) -> EntryId:
    """That entry, or if it has been trimmed, the start of the oldest ledger left.

    A mark can name an entry that is trimmed already. As a position, it would later pass for a gap.
    """
    if entry_id[1] < 0:
        return entry_id
    mark = (await last_message_id_at(session, connection, entry_id)).mark
    return entry_id if mark[0] <= entry_id[0] else (mark[0], -1)


# The newest message.


class NewestMessage(NamedTuple):
    """What the search for a segment's newest message has found."""

    publish_ms: int | None  # never later than the true time; None if no message was seen
    attempts: int  # how many samples it has read
    gave_up: bool = False  # no message was seen, but there may be one further back


async def find_newest(
    reads: ReadStatistics, session: SegmentSession, connection: Connection
) -> NewestMessage:
    """Find the publish time of a segment's newest message, in at most `MAX_ATTEMPTS` samples."""
    attempts = 0

    async def read_from(start: EntryId) -> _Sample:
        """A broker may only be slow, so a silent read is repeated once, with twice the time."""
        nonlocal attempts
        for seconds in (_SAMPLE_TIMEOUT_SECONDS, 2 * _SAMPLE_TIMEOUT_SECONDS):
            attempts += 1
            sample = await _read_sample(
                reads,
                session,
                connection,
                start,
                goal,
                max_entries=_ENTRIES_PER_ATTEMPT,
                seconds=seconds,
            )
            if sample.publish_ms or sample.is_complete or attempts == MAX_ATTEMPTS:
                break
        return sample

    # `goal` is the last entry that is not yet ruled out, and `hint` the broker's last deliverable.
    goal, hint = await find_end(session, connection)
    step, at_least = _FIRST_STEP, None
    while goal[1] >= 0:
        if attempts == MAX_ATTEMPTS:
            return NewestMessage(at_least, attempts, gave_up=at_least is None)
        start = goal[0], max(goal[1] - step + 1, 0)
        has_hint = hint[1] >= 0 and hint <= goal
        # The hint is exact unless it is stale, which shows in more entries coming after it. One
        # that lies before this step is therefore tried only after a first step has found nothing.
        is_far_hint = has_hint and hint < start and attempts > 0
        if is_far_hint or (has_hint and hint >= start):
            start, hint = hint, (-1, -1)
        sample = await read_from(start)
        if is_far_hint and not sample.is_complete:
            at_least = sample.publish_ms
        elif sample.publish_ms:
            return NewestMessage(sample.publish_ms, attempts)
        else:
            goal, step = sample.predecessor, step * _STEP_GROWTH
    return NewestMessage(at_least, attempts)
