"""Finds the first unacknowledged messages of a subscription on each segment.

A broker tells exactly what is unacknowledged only by delivering it. So the way to a segment's
messages depends on who else is there:

    no cursor          A reader gets them from the start, since none is acknowledged.
    no consumer        An Exclusive consumer gets them, and leaves without an ack. It keeps others
                       out meanwhile, so its time is limited.
    queue consumers    What they hold would not be delivered, and what they do not hold is not ours
                       to take. So a reader gets the entries after the cursor's mark. The first is
                       certainly in the backlog, and the others if the backlog has no holes. Which
                       messages of a batch are acknowledged stays unknown.
    a stream member    Nothing can attach.
"""

from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import islice

import trio

from .._checkpoint.call import TopicCall
from .._checkpoint.look_back import MAX_WINDOW_ENTRIES, read_through
from .._consume.assembly import Assembly, uuid_of
from .._consume.options import SubscriptionOptions
from .._consume.received_entry import ReceivedEntry
from .._consume.subscribing import MAX_PEEK_SECONDS
from .._consume.subscription_type import EXCLUSIVE, SHARED
from .._model.errors import BrokerError, RequestTimeoutError
from .._model.layout import Segment
from .._model.message_id import MessageId
from .._model.names import TopicName
from .._net.connection import Connection
from .._session.pool import ConnectionPool
from .._topic.readers import EARLIEST, EntryId, find_end
from .._topic.segment import SegmentSession
from .cursor import find_cursors, is_held, no_such_subscription, open_cursor
from .entries import (
    Contents,
    StoredMessage,
    examine,
    incomplete_messages,
    stored_messages,
    unacknowledged_indexes,
)

_MOST_AHEAD = 100


@dataclass
class Peeked:
    """What one segment has shown.

    Attributes:
        backlog: Its unacknowledged entries, or None if it has no cursor or is held.
        messages: The first unacknowledged ones, in stored order.
        uncertain: The ids of those among them that may be acknowledged, as parts of a batch.
        is_held: Whether a stream member holds it, so that nothing is known.
        hides_later_ones: Whether the messages end early, since queue consumers are attached.
        timeout: Why they end early, if the broker has withheld an entry.
    """

    segment: Segment
    backlog: int | None = None
    messages: list[StoredMessage] = field(default_factory=list)
    uncertain: set[MessageId] = field(default_factory=set)
    is_held: bool = False
    hides_later_ones: bool = False
    timeout: RequestTimeoutError | None = None


class _FirstMessages:
    """Takes a segment's entries in stored order, until they hold `count` messages."""

    def __init__(self, options: SubscriptionOptions, count: int) -> None:
        self.entries: dict[EntryId, tuple[ReceivedEntry, Contents, list[int]]] = {}
        self.left = count
        self.is_beside_consumers = False
        self._options, self.assembly = options, Assembly(options.max_message_bytes)

    def add(self, entry: ReceivedEntry) -> None:
        whole = self.assembly.add(entry) if entry.is_chunk else entry
        # Each further chunk of a message that cannot be read fails in the name of the same one.
        if whole is None or whole.reported_id in self.entries:
            return
        contents = examine(whole, self._options)
        # If any message of a batch may be the one that is stuck, the batch is not cut short.
        limit = None if self.is_beside_consumers else self.left
        indexes = list(islice(unacknowledged_indexes(whole, contents), limit))
        self.entries[whole.reported_id] = whole, contents, indexes
        self.left = max(self.left - len(indexes), 0)


class Peek(TopicCall):
    """One run of `dagwatch subscriptions peek`. Opening it does all the work, and sets `segments`.

    It waits `wait` seconds for stream members to let go. In `segments`, parents come first.
    """

    _options: SubscriptionOptions
    segments: list[Peeked]

    def __init__(
        self,
        pool: ConnectionPool,
        topic: TopicName,
        options: SubscriptionOptions,
        *,
        count: int,
        wait: float = 0,
    ) -> None:
        super().__init__(pool, "peek", topic, options)
        self._count, self._wait = count, wait
        self._cursors: set[int] = set()

    async def _open(self) -> None:
        await super()._open()
        segments = self.layout.segments
        self._cursors = await find_cursors(self, self._options, segments.values())
        if not self._cursors:
            raise no_such_subscription(self.layout.topic, self._options.subscription)
        found = await self.run_on_segments(segments.values(), self._peek)
        self.segments = []
        # The messages are made only now, so that no cursor is held while a schema is fetched.
        for _, (peeked, first) in sorted(found.items()):  # a child's id is above its parents'
            for entry, contents, indexes in first.entries.values():
                messages = await stored_messages(self, peeked.segment, entry, contents, indexes)
                peeked.messages += messages
                if first.is_beside_consumers and contents.size > 1:
                    peeked.uncertain.update(each.id for each in messages)
            peeked.messages += islice(
                incomplete_messages(peeked.segment, first.assembly), first.left
            )
            peeked.messages.sort(key=lambda each: each.id)
            self.segments.append(peeked)

    async def _peek(
        self, session: SegmentSession, connection: Connection
    ) -> tuple[Peeked, _FirstMessages]:
        peeked, first = Peeked(session.segment), _FirstMessages(self._options, self._count)
        try:
            if session.segment.id in self._cursors:
                await self._read_backlog(session, connection, peeked, first)
            else:
                await self._read_after(EARLIEST, session, connection, peeked, first)
        except RequestTimeoutError as error:
            peeked.timeout, first.left = error, 0
        except BrokerError as error:
            if not is_held(error):
                raise
            peeked.is_held = True
        return peeked, first

    async def _read_backlog(
        self, session: SegmentSession, connection: Connection, peeked: Peeked, first: _FirstMessages
    ) -> None:
        options = self._options
        async with open_cursor(session, connection, options, SHARED, wait=self._wait) as cursor:
            mark, peeked.backlog = await cursor.mark(), await cursor.backlog()
        if not peeked.backlog:
            return
        try:
            async with open_cursor(session, connection, options, EXCLUSIVE) as cursor:
                with trio.move_on_after(MAX_PEEK_SECONDS):
                    async with aclosing(cursor.entries(min(self._count, _MOST_AHEAD))) as entries:
                        async for entry in entries:
                            first.add(entry)
                            if not first.left:
                                break
                    return
                raise RequestTimeoutError(
                    f"{connection.address} has not sent the rest of {session.about} in the "
                    f"{MAX_PEEK_SECONDS} s for which a peek may keep consumers out; an open "
                    "transaction or a limit on the dispatch rate may hold it back"
                )
        except BrokerError as error:
            if not is_held(error):
                raise
            first.is_beside_consumers = True
            await self._read_after(mark, session, connection, peeked, first)

    async def _read_after(
        self,
        mark: EntryId,
        session: SegmentSession,
        connection: Connection,
        peeked: Peeked,
        first: _FirstMessages,
    ) -> None:
        """Read what follows the mark with a reader, as far as it is known to be in the backlog."""
        # The end is found after the backlog, so acks and sends meanwhile can only suggest holes.
        end = (await find_end(session, connection)).mark
        if end[1] < 0 or end <= mark:
            return
        oldest: ReceivedEntry | None = None
        has_holes, passed = False, 0

        def on_entry(entry: ReceivedEntry) -> None:
            nonlocal oldest, has_holes, passed
            if oldest is None:
                oldest, (ledger, number) = entry, entry.entry_id
                if peeked.backlog is not None:
                    has_holes = (ledger, number + peeked.backlog - 1) != end
            is_its_chunk = entry.is_chunk and uuid_of(entry.metadata) == uuid_of(oldest.metadata)
            if first.left and (entry is oldest or is_its_chunk or not has_holes):
                first.add(entry)
            passed += 1
            if has_holes and (first.entries or passed > MAX_WINDOW_ENTRIES):
                shown = sum(1 + len(each.other_chunks) for each, _, _ in first.entries.values())
                peeked.hides_later_ones, first.left = shown < (peeked.backlog or 0), 0
            if not first.left:
                reading.cancel()

        start = EARLIEST if mark == EARLIEST else (mark[0], mark[1] + 1)
        with trio.CancelScope() as reading:
            await read_through(session, connection, start, end, on_entry)
