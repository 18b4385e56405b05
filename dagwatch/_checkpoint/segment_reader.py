"""A reader on one segment. The client keeps its position, and so must notice a trim itself."""

import enum
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from .._consume.inbox import Delivery
from .._consume.losses import PRUNED
from .._consume.received_entry import ReceivedEntry
from .._consume.segment_consumer import ConsumerContext, SegmentConsumer
from .._model.errors import BrokerError, GapError
from .._model.layout import Segment
from .._model.message import Message, make_messages
from .._net.connection import Connection
from .._net.timers import Timer
from .._protocol import schema
from .._protocol.entries import Contents, UnreadableEntryError
from .._protocol.refusals import policy_of
from .._topic.readers import (
    EntryId,
    LastMessageId,
    acknowledge_through,
    get_last_message_id,
    last_message_id_at,
    reader_command,
)
from .position import OLDEST_LEFT, WHOLE, Loss, ReadPosition, Sequel, Track, judge, needs_a_look
from .state import SegmentState

_MARK_POLL_SECONDS = 0.1
# On an active segment, an ack only lets the broker tell of a seal whose layout has been lost.
_IDLE_ACK_SECONDS = 1.0


@dataclass(slots=True, eq=False)
class Reading(Delivery):
    before: ReadPosition
    broker_index: int | None

    def position_before(self, index: int) -> ReadPosition:
        entry_id = self.ledger, self.entry
        if index == 0:
            return self.before._replace(follower=entry_id)
        return ReadPosition(entry_id, index - 1, self.broker_index, follower=entry_id)


class _End(enum.Enum):
    OF_SEGMENT = enum.auto()
    AT_BOUND = enum.auto()


class _Gap(NamedTuple):
    entries_before: int
    what_happened: str
    loss: Loss
    restart: ReadPosition


class SegmentReader(SegmentConsumer):
    def __init__(
        self,
        context: ConsumerContext,
        segment: Segment,
        saved: SegmentState,
        bound: EntryId | None,
        on_change: Callable[["SegmentReader"], None],
    ) -> None:
        super().__init__(context, segment, ordered=True)
        self.track = Track(saved.position)
        self.is_started = False
        # All is fetched: to the segment's very end, or only to `bound`.
        self.has_ended = self._is_complete = saved.finished
        # The last gap, and the state before it, which a checkpoint keeps until that is raised.
        self.last_gap: tuple[GapError, SegmentState] | None = None
        self._bound, self._on_change = bound, on_change
        self._gaps: deque[_Gap] = deque()
        self._entries_fetched = self._entries_cut = 0
        # What has come while it is not yet known whether a gap lies before it.
        self._unverified: list[ReceivedEntry | _End] = []
        self._unacked: EntryId | None = None
        self._ack_timer, self._poll_timer = Timer(), Timer()

    @property
    def has_entries(self) -> bool:
        return bool(self.prefetch or self._gaps)

    @property
    def is_done(self) -> bool:
        return self.has_ended and not self.has_entries

    @property
    def state(self) -> SegmentState:
        """After all that has been cut into messages."""
        position = self.track.delivered
        if (
            self.prefetch
            and not self._is_at_a_gap()
            and self.prefetch.first.entry_id > position.entry_id
        ):
            position = position._replace(follower=self.prefetch.first.entry_id)
        return SegmentState(position, self.is_done and self._is_complete, self.segment._created_ms)

    def start(self) -> None:
        self.is_started = True
        if self._has_reached_bound():
            self._end(_End.AT_BOUND)
        else:
            super().start()

    def vanish(self) -> None:
        """The segment is pruned. What is buffered is still delivered, and then the gap."""
        self.stop()
        self.is_started = True
        if not self.has_ended:
            loss = Loss.CERTAIN if self.track.fetched.follower else Loss.POSSIBLE
            self.has_ended = self._is_complete = True
            self.held_at = None
            self._add_gap(PRUNED, loss, OLDEST_LEFT)

    def send_acks(self) -> None:
        """A reader's ack affects nobody else, but the broker tells of the end only after it."""
        self._ack_timer.cancel()
        if self.connection is not None and self._unacked is not None:
            self.connection.send(acknowledge_through(self.consumer_id, self._unacked))
            self._unacked = None

    send_ack = send_acks

    def decode_next_entry(self) -> list[Message]:
        if self._is_at_a_gap():
            messages: list[Message] = []
            gap, before = self._gaps[0], self.state
            self._gaps.popleft()
            self.track.reseed(gap.restart)
            losses, certain = self.context.losses, gap.loss is Loss.CERTAIN
            error = losses.describe_gap(self.segment.id, gap.what_happened, certain=certain)
            self.last_gap = error, before
            losses.report_gap(error)
        else:
            messages = super().decode_next_entry()
        if self.is_done or self.held_at:
            self._on_change(self)
        return messages

    async def _subscribe(self, connection: Connection) -> None:
        position = self.track.fetched
        command = reader_command(self, self.consumer_id, position.entry_id)
        await self.subscribe(connection, command)
        if position.can_be_overtaken:
            mark, last_deliverable = await get_last_message_id(self, connection, self.consumer_id)
            loss = judge(position, mark, None)
            # The broker's numbering will settle the doubt, if an entry is left to show it.
            will_tell = position.broker_index is not None and last_deliverable[1] >= 0
            if not (loss is Loss.POSSIBLE and will_tell):
                self._note_loss(loss, mark)
        self.attached()
        self._fetch()
        if self._bound is not None:
            self._poll_mark(connection, self._bound)

    def _discard(self) -> None:
        # What is fetched stays, since a trim may take it before it could be fetched again.
        self._is_fetching = False
        self.prefetch.forget_permits()
        self._unverified.clear()
        self._unacked = None
        self._ack_timer.cancel()
        self._poll_timer.cancel()

    def _on_arrival(self, arrival: ReceivedEntry) -> None:
        self._unacked = arrival.entry_id
        if not self._ack_timer.pending:
            delay = 0 if self.is_sealed or self._bound else _IDLE_ACK_SECONDS
            self._ack_timer = self.pool.timers.call_later(delay, self.send_acks)
        self._receive(arrival)

    def _on_end(self) -> None:
        self._receive(_End.OF_SEGMENT)

    def _receive(self, news: ReceivedEntry | _End) -> None:
        if not self._is_fetching:
            return
        if self._unverified:
            self._unverified.append(news)
        elif needs_a_look(self.track.fetched, _sequel(news)):
            self._unverified.append(news)
            self.run_in_attempt(self._look_back)
        else:
            self._accept(news)

    async def _look_back(self) -> None:
        """Is the last fetched entry still stored? A reader that a trim overtakes just jumps."""
        connection, position = self.connection, self.track.fetched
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
        (first, *later), self._unverified = self._unverified, []
        self._note_loss(judge(position, mark, _sequel(first)), mark)
        self._accept(first)
        if has_made_room:
            self.served()
            self.restart("it had to make room for another reader")
            return
        for news in later:
            self._receive(news)

    def _accept(self, news: ReceivedEntry | _End) -> None:
        if isinstance(news, _End):
            self._end(news)
        elif self._bound is not None and news.entry_id > self._bound:
            self._end(_End.AT_BOUND)
        elif self.track.fetched.covers(news.entry_id):
            # A start is inclusive, so each attachment brings its last entry again.
            self.prefetch.charge(news.permits)
            self._grant_permits()
        else:
            self.track.fetched = ReadPosition(news.entry_id, WHOLE, news.broker_index)
            self._entries_fetched += 1
            super()._on_arrival(news)
            if self._has_reached_bound():
                self._end(_End.AT_BOUND)

    def _end(self, end: _End) -> None:
        self.has_ended, self._is_complete = True, end is _End.OF_SEGMENT
        self.stop()
        self._on_change(self)

    def _has_reached_bound(self) -> bool:
        return self._bound is not None and self.track.fetched.covers(self._bound)

    def _poll_mark(self, connection: Connection, bound: EntryId) -> None:
        """The bound may be an aborted entry, which never comes. The mark moves past it, though."""

        def on_reply(reply: schema.GetLastMessageIdResponse) -> None:
            if LastMessageId.from_reply(reply).mark >= bound:
                self._receive(_End.AT_BOUND)
            else:
                again = partial(self._poll_mark, connection, bound)
                self._poll_timer = self.pool.timers.call_later(_MARK_POLL_SECONDS, again)

        question = schema.GetLastMessageId(consumer_id=self.consumer_id)
        self.request(connection, question, schema.GetLastMessageIdResponse, on_reply)

    def _note_loss(self, loss: Loss, mark: EntryId) -> None:
        if loss is not Loss.NONE:
            self.track.fetched = restart = ReadPosition((mark[0], -1))
            self._add_gap("was trimmed past the consumer's position", loss, restart)

    def _add_gap(self, what_happened: str, loss: Loss, restart: ReadPosition) -> None:
        self._gaps.append(_Gap(self._entries_fetched, what_happened, loss, restart))
        self.context.inbox.announce(self)

    def _is_at_a_gap(self) -> bool:
        return bool(self._gaps) and self._gaps[0].entries_before == self._entries_cut

    def _make_messages(self, arrival: ReceivedEntry, contents: Contents) -> list[Message]:
        keys, values, extras = contents
        before, first = self.track.delivered, 0
        if arrival.entry_id == before.entry_id:
            # The Java client gives no index for an entry that is not a batch.
            is_batch = arrival.metadata.HasField("num_messages_in_batch")
            first = before.last_index + 1 if is_batch else 1
        self._advance_past(arrival)
        reading = Reading(
            self.status.topic or "",
            self.segment.id,
            *arrival.entry_id,
            arrival.metadata.publish_time,
            0,
            extras,
            self,
            before,
            arrival.broker_index,
        )
        return make_messages(values, keys, reading)[first:]

    def _skip(self, arrival: ReceivedEntry) -> None:
        self._advance_past(arrival)

    def _advance_past(self, arrival: ReceivedEntry) -> None:
        self._entries_cut += 1
        self.track.advance(ReadPosition(arrival.entry_id, WHOLE, arrival.broker_index))

    def _meet_corrupt(self, arrival: ReceivedEntry, error: UnreadableEntryError) -> None:
        if not self.context.losses.skips(error):
            self.track.discard(arrival.entry_id)
            self._entries_fetched = self._entries_cut
            self._gaps.clear()
            self.has_ended = False
            self.stop()
        super()._meet_corrupt(arrival, error)


def _sequel(news: ReceivedEntry | _End) -> Sequel | None:
    if isinstance(news, _End):
        return None
    if news.broker_index is None or news.is_damaged:
        return Sequel(news.entry_id, None)
    return Sequel(news.entry_id, news.broker_index - news.permits + 1)
