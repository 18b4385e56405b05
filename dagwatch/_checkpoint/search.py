"""Finds the entry after which a reader must start, for the end of a segment or for a time."""

import tenacity
import trio

from .._consume.reads import Reads
from .._model.errors import DagwatchError
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.refusals import is_not_ready
from .._topic.readers import (
    EARLIEST,
    LATEST,
    EntryId,
    find_end,
    get_last_message_id,
    last_message_id_at,
    open_reader,
    reader_name,
)
from .._topic.segment import SegmentSession
from .sampling import Sighting, sample


async def after_the_last(session: SegmentSession, connection: Connection) -> EntryId:
    return await _if_stored(session, connection, (await find_end(session, connection)).mark)


async def before_time(
    reads: Reads, publish_ms: int, session: SegmentSession, connection: Connection
) -> EntryId:
    """The entry before the first one that was published at that time or later."""
    end = (await find_end(session, connection)).mark
    if end[1] < 0:
        return end
    # In a sealed segment that it has loaded anew, a broker's own search fails or lands too early.
    if session.is_sealed:
        entry_id = await _search(reads, publish_ms, session, connection, end)
    else:
        entry_id = await _seek(publish_ms, session, connection)
    return await _if_stored(session, connection, entry_id)


async def _seek(publish_ms: int, session: SegmentSession, connection: Connection) -> EntryId:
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


async def _search(
    reads: Reads, publish_ms: int, session: SegmentSession, connection: Connection, end: EntryId
) -> EntryId:
    """Back by ledgers, and then by halves. What cannot be seen counts as not too old."""

    async def look(start: EntryId) -> Sighting:
        return await sample(reads, session, connection, start, end, entries=1)

    def is_too_old(sighting: Sighting) -> bool:
        return sighting.publish_ms is not None and sighting.publish_ms < publish_ms

    if is_too_old(await look(end)):  # as for most of a long history
        return end
    ledger, last = end
    while last >= 0 and not is_too_old(first := await look((ledger, 0))):
        ledger, last = first.predecessor
    low, high = min(0, last), last
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (
            (middle, high) if is_too_old(await look((ledger, middle))) else (low, middle - 1)
        )
    return ledger, low


async def _if_stored(session: SegmentSession, connection: Connection, entry_id: EntryId) -> EntryId:
    """A mark can name an entry that is trimmed already, which would later pass for a gap."""
    if entry_id[1] < 0:
        return entry_id
    mark = (await last_message_id_at(session, connection, entry_id)).mark
    return entry_id if mark[0] <= entry_id[0] else (mark[0], -1)
