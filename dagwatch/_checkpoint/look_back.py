"""Reads a stretch of one segment again: one entry, or the other chunks of a message.

A chunked message lies at its last chunk, and nothing there says where the others are. So they are
sought in a window that ends at that chunk, and grows fourfold until it holds the first one:

    stored        ..  x  A0  x  B0  A1  x  B1  A2
    1st window                          x  B1  A2     as many entries as the message has chunks
    2nd window    ..  x  A0  x  B0  A1  x  B1  A2

It all goes through temporary readers, which keep nothing but that message's chunks.
"""

import enum
from collections.abc import Callable

import trio

from .._consume.assembly import MAX_CHUNKS, Assembly, uuid_of
from .._consume.flow import flow_frames
from .._consume.joined_entry import Fault, JoinedEntry
from .._consume.received_entry import ReadStatistics, ReceivedEntry
from .._model.errors import RequestTimeoutError
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.entries import UnreadableEntryError
from .._protocol.frames import Frame
from .._topic.readers import (
    EARLIEST,
    EntryId,
    acknowledge_through,
    find_end,
    get_last_message_id,
    last_message_id_at,
    open_reader,
)
from .._topic.segment import SegmentSession

# The search ends with the first window that is this large.
MAX_WINDOW_ENTRIES, MAX_WINDOW_BYTES = 100_000, 1024**3
_WINDOW_GROWTH = 4
_MAX_PERMITS = 100
_POLL_SECONDS = 0.05


async def read_through(
    session: SegmentSession,
    connection: Connection,
    start: EntryId,
    goal: EntryId,
    on_entry: Callable[[ReceivedEntry], None],
) -> None:
    """Pass on each entry from `start` to `goal` that is still stored, and was not aborted.

    The segment must reach as far as `goal`. The session counts as attached once the reading begins,
    so only silence can time it out.
    """
    permits, reached, has_arrived = 0, start, trio.Event()

    def grant_permits() -> None:
        nonlocal permits
        # More permits than there are entries left would bring entries beyond the goal.
        left = goal[1] - reached[1] + 1 if reached[0] == goal[0] else _MAX_PERMITS
        if permits <= (wanted := min(left, _MAX_PERMITS)) // 2:
            connection.send_from(flow_frames(reader, [wanted - permits]))
            permits = wanted

    def on_frame(frame: Frame) -> None:
        nonlocal permits, reached
        if isinstance(frame.command, schema.CloseConsumer):
            session.restart("the broker closed its reader, as it does to move or prune a segment")
        elif isinstance(frame.command, schema.Message) and not has_arrived.is_set():
            entry = ReceivedEntry.of(frame.command, frame.entry)
            if start <= entry.entry_id <= goal:
                on_entry(entry)
            if entry.entry_id >= goal:
                has_arrived.set()
            else:
                permits -= entry.permits
                reached = entry.entry_id[0], entry.entry_id[1] + 1
                connection.send(acknowledge_through(reader, entry.entry_id))
                grant_permits()

    timeout = session.pool.settings.request_timeout
    async with open_reader(session, connection, start, on_frame) as reader:
        session.attached()
        grant_permits()
        progress, deadline = reached, trio.current_time() + timeout
        while True:
            with trio.move_on_after(_POLL_SECONDS):
                await has_arrived.wait()
                return
            # Nothing is sent when the broker passes aborted or trimmed entries, but the mark moves.
            mark = (await get_last_message_id(session, connection, reader)).mark
            if mark >= goal or has_arrived.is_set():
                return
            if reached != progress:
                progress, deadline = reached, trio.current_time() + timeout
            elif trio.current_time() >= deadline:
                raise RequestTimeoutError(
                    f"{connection.address} has not sent the entry {goal[0]}:{goal[1]} of "
                    f"{session.about} in {timeout:g} s; an open transaction may hold it back"
                )


class NoMessage(enum.Enum):
    """Why a last chunk stands for no message."""

    REPEAT = enum.auto()  # its producer sent it again, and the message lies at its first copy
    GONE = enum.auto()  # the segment no longer has the first chunk


class _Window:
    """What one window has shown of the message that ends at `last`."""

    def __init__(self, last: ReceivedEntry, max_message_bytes: int, reads: ReadStatistics) -> None:
        self.found: JoinedEntry | NoMessage | None = None
        self.entries = self.bytes = 0
        self._last, self._uuid, self._reads = last, uuid_of(last.metadata), reads
        self._assembly = Assembly(max_message_bytes)

    def add(self, entry: ReceivedEntry) -> None:
        self._reads.count(len(entry.payload))
        self.entries += 1
        self.bytes += entry.size
        if not entry.is_chunk or uuid_of(entry.metadata) != self._uuid:
            return
        if entry.metadata.chunk_id == 0:
            self.found = _unreadable(self._last, "some of its message's chunks are missing")
        if (joined := self._assembly.add(entry)) is not None:
            is_the_one = joined.entry_id == entry.entry_id == self._last.entry_id
            if is_the_one or joined.fault is None:
                self.found = joined if is_the_one else NoMessage.REPEAT


async def find_message(
    last: ReceivedEntry,
    first_chunk: EntryId | None,
    max_message_bytes: int,
    reads: ReadStatistics,
    session: SegmentSession,
    connection: Connection,
) -> JoinedEntry | NoMessage:
    """Put together the message that ends with this chunk.

    `first_chunk` is where it probably begins, if that is known. If the message cannot be read, the
    result's `decode` says why.
    """
    start, step = first_chunk or last.entry_id, last.metadata.num_chunks_from_msg - 1
    is_oldest = False
    if first_chunk is None:
        start, is_oldest = await _step_back(session, connection, start, min(step, MAX_CHUNKS))
    while True:
        window = _Window(last, max_message_bytes, reads)
        await read_through(session, connection, start, last.entry_id, window.add)
        if window.found is not None or is_oldest:
            return window.found or NoMessage.GONE
        if window.entries >= MAX_WINDOW_ENTRIES or window.bytes >= MAX_WINDOW_BYTES:
            where = f"the {window.entries - 1:,} entries before it"
            return _unreadable(last, f"its message's first chunk is not among {where}")
        step = max(window.entries, step + 1) * (_WINDOW_GROWTH - 1)
        start, is_oldest = await _step_back(session, connection, start, step)


async def find_chunks(
    session: SegmentSession, connection: Connection, chunk: ReceivedEntry
) -> list[EntryId]:
    """The ids of all stored chunks of this chunk's message, in order. It keeps none of their bytes.

    A producer that restarts can use a uuid again, so the message reaches no further than from the
    chunk 0 at or before this one to the next chunk 0.
    """
    uuid, last = uuid_of(chunk.metadata), chunk.metadata.num_chunks_from_msg - 1
    numbers, passed = {chunk.entry_id: chunk.metadata.chunk_id}, 0

    def note(entry: ReceivedEntry) -> None:
        nonlocal passed
        passed += 1
        if entry.is_chunk and uuid_of(entry.metadata) == uuid:
            numbers[entry.entry_id] = entry.metadata.chunk_id

    def note_until_the_last(entry: ReceivedEntry) -> None:
        if not forwards.cancel_called and entry.entry_id != chunk.entry_id:
            note(entry)
            if numbers.get(entry.entry_id) in (0, last) or passed > MAX_WINDOW_ENTRIES:
                forwards.cancel()

    start, step = chunk.entry_id, min(max(chunk.metadata.chunk_id, 1), MAX_CHUNKS)
    is_oldest = False
    while not (0 in numbers.values() or is_oldest or passed > MAX_WINDOW_ENTRIES):
        goal, (start, is_oldest) = start, await _step_back(session, connection, start, step)
        await read_through(session, connection, start, goal, note)
        step *= _WINDOW_GROWTH
    if chunk.metadata.chunk_id != last:
        end, passed = (await find_end(session, connection)).mark, 0
        with trio.CancelScope() as forwards:
            await read_through(session, connection, chunk.entry_id, end, note_until_the_last)
    heads = [entry_id for entry_id, number in numbers.items() if number == 0]
    head = max((each for each in heads if each <= chunk.entry_id), default=EARLIEST)
    return sorted(each for each in numbers if each == head or (each > head and each not in heads))


async def _step_back(
    session: SegmentSession, connection: Connection, entry_id: EntryId, count: int
) -> tuple[EntryId, bool]:
    """The entry that many before this one, or else the oldest; and whether it is the latter."""
    ledger, entry = entry_id
    while count > entry:
        count -= entry + 1
        before = (await last_message_id_at(session, connection, (ledger, 0))).mark
        if before[1] < 0 or before[0] >= ledger:
            return (ledger, 0), True
        ledger, entry = before
    return (ledger, entry - count), False


def _unreadable(last: ReceivedEntry, reason: str) -> JoinedEntry:
    fault = Fault(UnreadableEntryError, reason, last.entry_id)
    return JoinedEntry.failed(last, [last.entry_id], fault)
