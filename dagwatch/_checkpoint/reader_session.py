"""The half of a checkpoint consumer's reader that fetches a segment's entries into its buffer.

A reader is a consumer on a subscription that is not durable. Each attachment starts a new one at
the last entry that was fetched. What is buffered outlasts a reconnect, so nothing comes twice.
So an entry that the budget has no room for is simply dropped, and the reader attaches again.

    WAITING --start--> READING --the broker reports the end, or it is pruned--> COMPLETE
                          +------it passes its bound, or the time `until`-----> AT_BOUND

A reader keeps no message alive, and the broker gives no sign when a trim has deleted entries ahead
of it. `position.py` has the rules for when to suspect that. While a second, temporary reader checks
a suspicion, whatever comes is held back.

This half moves the position `fetched`. The other, in `segment_reader.py`, moves `delivered`.
"""

import enum
from abc import abstractmethod
from functools import partial

from .._consume.received_entry import ReceivedEntry
from .._consume.segment_consumer import ConsumerContext, SegmentConsumer
from .._model.errors import BrokerError
from .._model.layout import Segment
from .._net.connection import Connection
from .._net.timers import Timer
from .._protocol import schema
from .._protocol.refusals import policy_of
from .._topic.readers import (
    EntryId,
    LastMessageId,
    acknowledge_through,
    find_end,
    get_last_message_id,
    last_message_id_at,
    reader_command,
)
from .position import (
    WHOLE,
    Loss,
    NextEntry,
    ReadPosition,
    ReadProgress,
    SegmentState,
    assess_loss,
    needs_trim_check,
)
from .throttle_check import ReaderThrottleCheck

_MARK_POLL_SECONDS = 0.1
# On an active segment a reader's acks can wait. Their only use there is that the broker can then
# report the end, if the segment has been sealed and the layout that says so was lost.
_IDLE_ACK_SECONDS = 1.0


class Phase(enum.Enum):
    """Where a reader is in the diagram at the top of this module."""

    WAITING = enum.auto()
    READING = enum.auto()
    AT_BOUND = enum.auto()
    COMPLETE = enum.auto()


_ENDED = Phase.AT_BOUND, Phase.COMPLETE


class _End(enum.Enum):
    """Word of an end, which waits for a trim check just as an entry does."""

    OF_SEGMENT = enum.auto()
    AT_BOUND = enum.auto()


class ReaderSession(SegmentConsumer):
    """A segment consumer that fetches from a saved position, and finds what was trimmed past it.

    Args:
        saved: Where to start.
        bound: The last entry to read, or None to read to the segment's end.
        until_ms: It ends before the first entry that was published then or later.
    """

    def __init__(
        self,
        context: ConsumerContext,
        segment: Segment,
        saved: SegmentState,
        bound: EntryId | None,
        until_ms: int | None,
    ) -> None:
        super().__init__(context, segment, ordered=True)
        self.progress = ReadProgress(saved.position)
        self.phase = Phase.COMPLETE if saved.finished else Phase.WAITING
        self.throttle_check = ReaderThrottleCheck(self)
        self._bound, self._until_ms = bound, until_ms
        self._needs_bound = False
        self._too_late: EntryId | None = None  # the entry before which `until_ms` has ended it
        self._entries_fetched = 0
        # What has come while it is not yet known whether a gap lies before it.
        self._unverified: list[ReceivedEntry | _End] = []
        self._unacked: EntryId | None = None  # the last entry that has come, until its ack is sent
        self._ack_timer, self._poll_timer = Timer(), Timer()

    @abstractmethod
    def _add_gap(self, what_happened: str, loss: Loss, restart: ReadPosition) -> None:
        """Queue a gap behind the entries that have been fetched so far."""

    @abstractmethod
    def _note_change(self) -> None:
        """Act on the end of fetching."""

    @property
    def is_started(self) -> bool:
        return self.phase is not Phase.WAITING

    @property
    def has_ended(self) -> bool:
        """Whether all is fetched, to the segment's end or to the bound."""
        return self.phase in _ENDED

    def start(self) -> None:
        self.phase = Phase.READING
        if self._has_reached_bound():
            self._end(_End.AT_BOUND)
        else:
            super().start()

    def stop_at_end(self) -> None:
        """Take the segment's last entry as its bound. It is found before the next subscribe."""
        self._needs_bound = True
        if self.connection is not None:
            self._subscribe_again()

    def send_acks(self) -> None:
        """Acknowledge all that has come.

        A reader's ack affects nobody else, but the broker reports the end only after it.
        """
        self._ack_timer.cancel()
        if self.connection is not None and self._unacked is not None:
            self.connection.send(acknowledge_through(self.consumer_id, self._unacked))
            self._unacked = None

    async def _subscribe(self, connection: Connection) -> None:
        if self._needs_bound:
            self._bound, self._needs_bound = (await find_end(self, connection)).mark, False
            if self._has_reached_bound():
                self._end(_End.AT_BOUND)
                return
        position = self.progress.fetched
        command = reader_command(self, self.consumer_id, position.entry_id)
        await self.subscribe(connection, command)
        if position.can_detect_trim:
            mark, last_deliverable = await get_last_message_id(self, connection, self.consumer_id)
            loss = assess_loss(position, mark, None)
            # If the broker numbers its messages and an entry is left, that entry will settle the
            # doubt when it comes.
            will_tell = position.broker_index is not None and last_deliverable[1] >= 0
            if not (loss is Loss.POSSIBLE and will_tell):
                self._note_loss(loss, mark)
        self.attached()
        self._fetch()
        self.throttle_check.start()
        if self._bound is not None:
            self._poll_mark(connection, self._bound)

    def _discard(self) -> None:
        # What is fetched stays, since a trim may take it before it could be fetched again.
        self._is_fetching = False
        self.prefetch.forget_permits()
        self._take_unverified()
        self._unacked = None
        self.throttle_check.stop()
        self._ack_timer.cancel()
        self._poll_timer.cancel()

    def _on_entry(self, entry: ReceivedEntry) -> None:
        self._unacked = entry.entry_id
        if not self._ack_timer.pending:
            delay = 0 if self.is_sealed or self._bound else _IDLE_ACK_SECONDS
            self._ack_timer = self.pool.timers.call_later(delay, self.send_acks)
        self._receive(entry)

    def _on_end(self) -> None:
        self._receive(_End.OF_SEGMENT)

    def _receive(self, item: ReceivedEntry | _End) -> None:
        """Accept an entry or an end, or hold it back until it is known what lies before it."""
        if not self._is_fetching:
            return
        if not (isinstance(item, _End) or self._has_room_for(item)):
            # The next attachment starts with this entry, and with permits that suit its size.
            self.prefetch.note_drop(item)
            self._subscribe_again()
        elif self._unverified:
            self._hold_back(item)
        elif needs_trim_check(self.progress.fetched, _as_next_entry(item)):
            self._hold_back(item)
            self.run_in_attempt(self._check_for_trim)
        else:
            self._accept(item)

    def _has_room_for(self, entry: ReceivedEntry) -> bool:
        if self._unverified and not self.prefetch:
            # The first that is held back is the segment's one entry beyond the budget.
            budget = self.prefetch.budget
            load = self.context.inbox.load(budget) - _size_of(self._unverified[0])
            return load + entry.size <= budget.limit_for_entries
        return self.prefetch.has_room_for(entry.size) or self.progress.fetched.covers(
            entry.entry_id
        )

    def _hold_back(self, item: ReceivedEntry | _End) -> None:
        self._unverified.append(item)
        self.prefetch.hold_aside(_size_of(item))

    def _take_unverified(self) -> list[ReceivedEntry | _End]:
        items, self._unverified = self._unverified, []
        self.prefetch.hold_aside(-sum(map(_size_of, items)))
        return items

    async def _check_for_trim(self) -> None:
        """Ask whether the last fetched entry is still stored, then accept what was held back."""
        connection, position = self.connection, self.progress.fetched
        assert connection is not None
        try:
            mark = (await last_message_id_at(self, connection, position.entry_id)).mark
            has_made_room = False
        except BrokerError as error:
            if not policy_of(error):
                raise
            # A limit on consumers or subscriptions has room for only one of our two readers.
            close = schema.CloseConsumer(consumer_id=self.consumer_id)
            self._poll_timer.cancel()
            await connection.call(close, self.about, schema.Success)
            mark = (await last_message_id_at(self, connection, position.entry_id)).mark
            has_made_room = True
        first, *later = self._take_unverified()
        self._note_loss(assess_loss(position, mark, _as_next_entry(first)), mark)
        self._accept(first)
        if has_made_room:
            self.served()
            self.restart("it had to make room for another reader")
            return
        for item in later:
            self._receive(item)

    def _accept(self, item: ReceivedEntry | _End) -> None:
        if isinstance(item, _End):
            self._end(item)
        elif self._bound is not None and item.entry_id > self._bound:
            self._end(_End.AT_BOUND)
        elif self.progress.fetched.covers(item.entry_id):
            # A start is inclusive, so each attachment brings its last entry again.
            self.prefetch.charge(item.permits)
            self.grant_permits()
        elif (
            self._until_ms and item.metadata.publish_time >= self._until_ms and not item.is_damaged
        ):
            self._too_late = item.entry_id
            self._end(_End.AT_BOUND)
        else:
            self.progress.fetched = ReadPosition(item.entry_id, WHOLE, item.broker_index)
            self._entries_fetched += 1
            super()._on_entry(item)
            if self._has_reached_bound():
                self._end(_End.AT_BOUND)

    def _end(self, end: _End) -> None:
        self.phase = Phase.COMPLETE if end is _End.OF_SEGMENT else Phase.AT_BOUND
        self.stop()
        self._note_change()

    def _has_reached_bound(self) -> bool:
        return self._bound is not None and self.progress.fetched.covers(self._bound)

    def _poll_mark(self, connection: Connection, bound: EntryId) -> None:
        """Keep asking for the reader's mark-delete position, and end once that is at the bound.

        The bound may be an entry of an aborted transaction, which the broker passes unsent.
        """

        def on_reply(reply: schema.GetLastMessageIdResponse) -> None:
            if LastMessageId.from_reply(reply).mark >= bound:
                self._receive(_End.AT_BOUND)
            else:
                again = partial(self._poll_mark, connection, bound)
                self._poll_timer = self.pool.timers.call_later(_MARK_POLL_SECONDS, again)

        question = schema.GetLastMessageId(consumer_id=self.consumer_id)
        self.request(connection, question, schema.GetLastMessageIdResponse, on_reply)

    def _note_loss(self, loss: Loss, mark: EntryId) -> None:
        """If entries were or may be lost, queue a gap, and go on from the oldest ledger left."""
        if loss is not Loss.NONE:
            self.progress.fetched = restart = ReadPosition((mark[0], -1))
            self._add_gap("was trimmed past the consumer's position", loss, restart)


def _size_of(item: ReceivedEntry | _End) -> int:
    return 0 if isinstance(item, _End) else item.size


def _as_next_entry(item: ReceivedEntry | _End) -> NextEntry | None:
    """What the trim check needs to know of an entry. None stands for an end."""
    if isinstance(item, _End):
        return None
    if item.broker_index is None or item.is_damaged:
        return NextEntry(item.entry_id, None)
    return NextEntry(item.entry_id, item.broker_index - item.permits + 1)
