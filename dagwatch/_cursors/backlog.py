"""Reads all that a subscription has not acknowledged, and acknowledges some of it on the way.

Segments are read one after another, parents first, so each key keeps its order. Each is read only
as far as it reached at the opening, by an Exclusive consumer, which keeps all others out meanwhile.

A segment's job hands its entries to the caller in batches, and sends the caller's acks:

    job      read -- offer a batch ------------ send acks ------------ read -- offer ...
    caller                \\-- decode, work, acknowledge --/ -- ask for the next --/

A lost connection starts the job again, and the broker then delivers all that is unacknowledged. So
what must outlast an attempt is in a `_Progress`: no message is offered twice, and no ack is lost.
"""

from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

import trio

from .._checkpoint.call import TopicCall
from .._checkpoint.look_back import read_through
from .._consume.assembly import Assembly
from .._consume.batch_index_acks import drops_partial_acks
from .._consume.options import SubscriptionOptions
from .._consume.received_entry import ReceivedEntry
from .._consume.subscription_type import EXCLUSIVE
from .._model.errors import BrokerError, DagwatchError, RequestTimeoutError
from .._model.layout import Segment
from .._model.message_id import MessageId
from .._model.names import TopicName
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.batches import all_bits
from .._protocol.entries import UnreadableEntryError
from .._session.pool import ConnectionPool
from .._topic.readers import EARLIEST, EntryId, find_end
from .._topic.segment import JobSession, SegmentSession
from .._topic.writers import Writers
from .cursor import Cursor, find_cursors, ids_to_acknowledge, is_held, open_cursor
from .entries import (
    Contents,
    StoredMessage,
    examine,
    incomplete_messages,
    stored_messages,
    unacknowledged_indexes,
)

# A batch ends with the entry that takes it to either limit.
_BATCH_MESSAGES, _BATCH_BYTES = 500, 8 * 1024 * 1024
_PERMITS = 32  # each may bring an entry of the largest size
_WAIT_FOR_OTHERS_SECONDS = 1  # enough for a consumer that is just leaving


@dataclass
class _Progress:
    """How far one segment has got."""

    offered: list[ReceivedEntry] = field(default_factory=list)  # until the caller wants more
    acks: list[schema.MessageIdData] = field(default_factory=list)  # until they are confirmed
    last_offered: EntryId = EARLIEST
    last_read: EntryId = EARLIEST
    incomplete: list[StoredMessage] = field(default_factory=list)  # known only at the end
    obstacle: DagwatchError | None = None  # what ended the latest attempt


class Backlog(TopicCall):
    """The unacknowledged messages of one subscription, among those stored at the opening.

    On a segment where the subscription has no cursor, that is every message.

    Attributes:
        writers: Finds the schemas of its messages, and those of any other topic.
    """

    _options: SubscriptionOptions

    def __init__(
        self, pool: ConnectionPool, topic: TopicName, options: SubscriptionOptions
    ) -> None:
        super().__init__(pool, "backlog", topic, options)
        self.writers = Writers(self._watch)
        self._segments: dict[int, Segment] = {}
        self._ends: dict[int, EntryId] = {}
        self._cursors: set[int] = set()
        self._progress = _Progress()

    @property
    def has_a_cursor(self) -> bool:
        """Whether the subscription exists on any segment."""
        return bool(self._cursors)

    async def batches(
        self, *, to_acknowledge: bool = False
    ) -> AsyncGenerator[list[StoredMessage], None]:
        """Yield the messages in batches, which never divide an entry. Close it after use.

        Those that lack chunks come last of their segment, and cannot be acknowledged.
        With `to_acknowledge`, it creates the cursors that are missing. Otherwise it creates none.

        Raises:
            BrokerError: The subscription has other consumers, which `is_held` tells.
            RequestTimeoutError: A segment has made no progress for as long as an open may take.
        """
        for number, end in sorted(self._ends.items()):  # a child's id is above its parents'
            if end[1] < 0:
                continue
            if to_acknowledge:
                self._cursors.add(number)
            async with aclosing(self._batches_of(self._segments[number])) as batches:
                async for batch in batches:
                    yield batch

    async def acknowledge(self, ids: Collection[MessageId]) -> None:
        """Acknowledge these messages of the latest batch, and wait for the broker's receipt."""
        done: defaultdict[EntryId, int] = defaultdict(int)  # a bit for each message
        for each in ids:
            done[each._ledger, each._entry] |= 1 << each._index
        progress = self._progress
        for entry in progress.offered:
            if bits := done.get(entry.entry_id):
                staying = all_bits(entry.count) & (entry.unacked_bits or -1) & ~bits
                entry_ids = entry.entry_id, *entry.other_chunks
                progress.acks += ids_to_acknowledge(entry_ids, entry.count, staying)
        self._status.wake()
        job = self._jobs[-1]
        await self._wait_for(lambda: not progress.acks or job.has_ended)
        if progress.acks and job.result is not None:  # a pruned segment needs none
            raise job.result

    async def drops_partial_acks(self, in_a_batch: MessageId) -> bool:
        """Whether the broker would confirm the ack of only a part of that entry, and drop it."""
        entry_id = in_a_batch._ledger, in_a_batch._entry
        timeout = self._pool.settings.request_timeout
        with trio.move_on_after(timeout):
            found = await self.run_on_segments(
                [self._segments[in_a_batch._segment_id]],
                partial(drops_partial_acks, entry_id=entry_id),
            )
            return any(found.values())
        raise RequestTimeoutError(
            f"the broker has not shown in {timeout:g} s that it keeps the ack of part of a batch"
        )

    async def _open(self) -> None:
        await super()._open()
        self._segments = dict(self.layout.segments)
        ends = await self.run_on_segments(self._segments.values(), find_end)
        self._ends = {number: end.mark for number, end in ends.items()}
        self._cursors = await find_cursors(self, self._options, self._segments.values())

    async def _batches_of(self, segment: Segment) -> AsyncGenerator[list[StoredMessage], None]:
        progress = self._progress = _Progress()
        job = JobSession(self._watch, segment, partial(self._attempt, progress), self._status.wake)
        self._jobs.append(job)
        self._status.fails_fast = False  # an outage is waited out, up to `_wait_for`'s limit
        job.start()
        try:
            while True:
                await self._wait_for(lambda: progress.offered or job.has_ended)
                if job.result is not None:
                    raise job.result
                if not progress.offered:
                    break
                yield [m for each in progress.offered for m in await self._messages(segment, each)]
                progress.offered = []
                self._status.wake()
        finally:
            job.stop()
        if progress.incomplete:
            yield progress.incomplete

    async def _messages(self, segment: Segment, entry: ReceivedEntry) -> list[StoredMessage]:
        """The messages of an entry that are not acknowledged."""
        try:
            messages = await self.decode(segment, entry)
        except UnreadableEntryError:  # examining each entry first would decode it twice
            contents = examine(entry, self._options)
            indexes = list(unacknowledged_indexes(entry, contents))
            return await stored_messages(self, segment, entry, contents, indexes)
        waiting = unacknowledged_indexes(entry, Contents(len(messages)))
        return [StoredMessage(messages[index].id, messages[index]) for index in waiting]

    async def _wait_for(self, condition: Callable[[], object]) -> None:
        settings, progress = self._pool.settings, self._progress
        timeout = settings.connect_timeout + settings.request_timeout
        while not condition():
            self._status.check_open()
            before = progress.last_read
            with trio.move_on_after(timeout) as waiting:
                await self._status.wait_until(lambda: condition() or self._status.is_closed)
            if waiting.cancelled_caught and progress.last_read == before:
                why = self._status.waiting_for or progress.obstacle or "the broker does not answer"
                raise RequestTimeoutError(
                    f"reading {self._status.topic} has stood still for {timeout:g} s: {why}"
                )

    # The job, which is cancelled whenever its attempt ends.

    async def _attempt(
        self, progress: _Progress, session: SegmentSession, connection: Connection
    ) -> BrokerError | None:
        """Go on with the segment. Returns the broker's refusal if others hold it."""
        end, wait = self._ends[session.segment.id], _WAIT_FOR_OTHERS_SECONDS
        try:
            if session.segment.id not in self._cursors:
                entries = _read_stored(session, connection, end)
                await self._offer_all(progress, session.segment, entries, None)
                return None
            async with open_cursor(
                session, connection, self._options, EXCLUSIVE, wait=wait
            ) as cursor:
                await self._send_acks_until_the_next(progress, cursor)
                await self._offer_all(progress, session.segment, cursor.entries(_PERMITS), cursor)
        except DagwatchError as error:
            if isinstance(error, BrokerError) and is_held(error):
                return error
            progress.obstacle = error
            raise
        return None

    async def _offer_all(
        self,
        progress: _Progress,
        segment: Segment,
        entries: AsyncGenerator[ReceivedEntry, None],
        cursor: Cursor | None,
    ) -> None:
        async def offer() -> None:
            await self._send_acks_until_the_next(progress, cursor)
            progress.offered, progress.last_offered = list(batch.values()), last
            self._status.wake()
            await self._send_acks_until_the_next(progress, cursor)

        assembly, count, size, last = Assembly(self._options.max_message_bytes), 0, 0, EARLIEST
        batch: dict[EntryId, ReceivedEntry] = {}
        end = self._ends[segment.id]
        async with aclosing(entries):
            async for entry in entries:
                if entry.entry_id > end:
                    break
                last = entry.entry_id
                progress.last_read = max(progress.last_read, last)
                whole = assembly.add(entry) if entry.is_chunk else entry
                # Each further chunk of a message that cannot be read fails in the same one's name.
                if whole is not None and whole.reported_id > progress.last_offered:
                    batch[whole.reported_id] = whole
                    count += whole.permits
                    size += whole.size + whole.metadata.uncompressed_size
                if last == end:
                    break
                if count >= _BATCH_MESSAGES or size >= _BATCH_BYTES:
                    await offer()
                    batch, count, size = {}, 0, 0
        if batch:
            await offer()
        progress.incomplete = list(incomplete_messages(segment, assembly))

    async def _send_acks_until_the_next(self, progress: _Progress, cursor: Cursor | None) -> None:
        """Send the caller's acks, until it asks for the next batch."""
        while progress.offered:
            await self._status.wait_until(lambda: progress.acks or not progress.offered)
            if progress.acks:
                assert cursor is not None
                await cursor.acknowledge(progress.acks)
                progress.acks = []
                self._status.wake()


async def _read_stored(
    session: SegmentSession, connection: Connection, end: EntryId
) -> AsyncGenerator[ReceivedEntry, None]:
    """Yield a segment's entries. A reader cannot be held back, so each stretch has its own."""
    stretch: list[ReceivedEntry] = []
    start, size = EARLIEST, 0

    def keep(entry: ReceivedEntry) -> None:
        nonlocal size
        if not reading.cancel_called:
            stretch.append(entry)
            if (size := size + entry.size) >= _BATCH_BYTES:
                reading.cancel()

    while start <= end:
        stretch, size = [], 0
        with trio.CancelScope() as reading:
            await read_through(session, connection, start, end, keep)
        for entry in stretch:
            yield entry
        if not reading.cancel_called:
            return
        ledger, number = stretch[-1].entry_id
        start = ledger, number + 1
