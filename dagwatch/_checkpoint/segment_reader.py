"""A checkpoint consumer on one segment: a Pulsar reader, whose position the client keeps.

`reader_session.py` fetches the entries. This half turns them into messages and gaps, and knows the
position after each. If entries were lost, a gap is queued at its place among the buffered ones,
and is reported when decoding gets there.

The reader `is_done` once all is fetched and the buffer is empty. Only then, and only if it is
COMPLETE, may the segment's children start.

Chunks wait in the buffer like other entries, and are put together as they are decoded. If a
message's earlier chunks must be sought (`chunks.py`), the reader detaches and decoding waits.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .._consume.joined_entry import JoinedEntry
from .._consume.losses import PRUNED
from .._consume.received_entry import ReceivedEntry
from .._consume.segment_consumer import ConsumerContext
from .._model.errors import GapError
from .._model.layout import Segment
from .._model.log import log
from .._model.message import Message, make_messages
from .._protocol.entries import Contents, UnreadableEntryError, entry_fields_in
from .._topic.readers import EntryId
from .._topic.segment import JobSession
from .chunks import ReaderChunks, is_last_chunk
from .delivery import ReaderDelivery
from .look_back import NoMessage, find_message
from .position import OLDEST_LEFT, WHOLE, Loss, ReadPosition, SegmentState
from .reader_session import Phase, ReaderSession


class _Gap(NamedTuple):
    """A gap that has been found, and is reported once so many entries have been decoded."""

    entries_before: int
    what_happened: str
    loss: Loss
    restart: ReadPosition


class SegmentReader(ReaderSession):
    """A reader that delivers its entries, and reports what was trimmed among them.

    Args:
        saved, bound, until_ms: As for its base.
        on_change: Called when it has ended, is done, or has stopped at a corrupt entry.
    """

    def __init__(
        self,
        context: ConsumerContext,
        segment: Segment,
        saved: SegmentState,
        bound: EntryId | None,
        until_ms: int | None,
        on_change: Callable[["SegmentReader"], None],
    ) -> None:
        super().__init__(context, segment, saved, bound, until_ms)
        # The last gap, and the state before it. A checkpoint keeps that state until the gap has
        # been raised, so that a restart cannot hide it.
        self.last_gap: tuple[GapError, SegmentState] | None = None
        self._on_change = on_change
        self._gaps: deque[_Gap] = deque()
        self._entries_decoded = 0
        self._final_state: SegmentState | None = None
        self._chunks = ReaderChunks(
            saved.position, context.options.max_message_bytes, self.prefetch.count_assembling
        )
        self._look_back: JobSession[JoinedEntry | NoMessage] | None = None

    @property
    def is_looking_back(self) -> bool:
        """Whether the earlier chunks of its next message are being sought."""
        return self._look_back is not None

    @property
    def has_entries(self) -> bool:
        return bool(self.prefetch or self._gaps) and self._look_back is None

    @property
    def is_done(self) -> bool:
        """Whether all is fetched and decoded, and every gap is reported."""
        return self.has_ended and not (self.prefetch or self._gaps)

    @property
    def is_finished(self) -> bool:
        """Whether it is done, and at the segment's very end."""
        return self.phase is Phase.COMPLETE and self.is_done

    @property
    def state(self) -> SegmentState:
        """The state after all that has been decoded, some of which may still be in the inbox."""
        if self._final_state is not None:
            return self._final_state
        position = self.progress.delivered
        if self.prefetch and not self._is_at_a_gap():
            entry = self.prefetch.first
            is_leftover = entry.is_chunk and self._chunks.is_leftover(entry)
            if entry.entry_id > position.entry_id and not is_leftover:
                position = position._replace(next_entry_id=entry.entry_id)
        elif self._too_late and self.is_done:
            position = position._replace(next_entry_id=self._too_late)
        elif self.is_finished:  # what is incomplete now was cut off by the seal
            position = position._replace(incomplete=())
        return SegmentState(position, self.is_finished, self.segment._created_ms)

    def close(self) -> None:
        """Stop for good and free the buffer. Its `state` stays, for a checkpoint after a close."""
        self.stop()
        self._final_state = self.state
        self.prefetch.clear()
        self._chunks.free()
        if self._look_back is not None:
            self._look_back.stop()
            self._look_back = None

    def note_pruned(self) -> None:
        """Stop, since the segment has been pruned.

        What is buffered is still delivered. A gap follows it, unless the end had been reached.
        """
        self.stop()
        if not self.has_ended:
            loss = Loss.CERTAIN if self.progress.fetched.next_entry_id else Loss.POSSIBLE
            self.phase = Phase.COMPLETE
            self.held_at = None
            self._add_gap(PRUNED, loss, OLDEST_LEFT)

    def decode_next_entry(self) -> list[Message]:
        if self._is_at_a_gap():
            messages: list[Message] = []
            gap, before = self._gaps[0], self.state
            self._gaps.popleft()
            self.progress.restart_at(gap.restart)
            if gap.restart.entry_id[1] < 0:
                self._chunks.note_trim()
            losses, certain = self.context.losses, gap.loss is Loss.CERTAIN
            error = losses.describe_gap(self.segment.id, gap.what_happened, certain=certain)
            self.last_gap = error, before
            losses.report_gap(error)
        elif self.prefetch.first.is_chunk and not self._take_chunk():
            messages = []
        else:
            messages = super().decode_next_entry()
        if self.is_done or self.held_at:
            self._note_change()
        return messages

    def _note_change(self) -> None:
        if self.is_done or self.held_at:
            self._chunks.free()
        self._on_change(self)

    def _add_gap(self, what_happened: str, loss: Loss, restart: ReadPosition) -> None:
        self._gaps.append(_Gap(self._entries_fetched, what_happened, loss, restart))
        self.context.inbox.announce(self)

    def _is_at_a_gap(self) -> bool:
        return bool(self._gaps) and self._gaps[0].entries_before == self._entries_decoded

    def _make_messages(self, entry: ReceivedEntry, contents: Contents) -> list[Message]:
        keys, payloads, extras = contents
        before, first = self.progress.delivered, 0
        if entry.entry_id == before.entry_id:  # the saved position lies within this entry
            # The Java client gives no index for an entry that is not a batch.
            is_batch = entry.metadata.HasField("num_messages_in_batch")
            first = before.last_index + 1 if is_batch else 1
        self._advance_past(entry)
        delivery = ReaderDelivery(self, entry, before, self.progress.delivered)
        if self.context.inbox.keeps_entry_fields:
            delivery.entry_fields = entry_fields_in(entry.metadata)
        return make_messages(payloads, keys, extras, delivery)[first:]

    def _skip(self, entry: ReceivedEntry) -> None:
        self._advance_past(entry)

    def _advance_past(self, entry: ReceivedEntry) -> None:
        self._entries_decoded += 1
        self.progress.advance(self._position_after(entry))

    def _position_after(self, entry: ReceivedEntry) -> ReadPosition:
        chunks = self._chunks
        if chunks.listed:
            chunks.forget_older_than(entry)
        return ReadPosition(entry.entry_id, WHOLE, entry.broker_index, None, chunks.listed)

    def _take_chunk(self) -> bool:
        """Take the chunk whose turn has come. Returns whether its message is now in its place."""
        chunk = self.prefetch.first
        if chunk.entry_id == self.progress.delivered.entry_id:  # Java's position after its message
            self._advance_past(self.prefetch.pop())
        elif (joined := self._chunks.add(chunk)) is not None:
            self.prefetch.replace_first(joined)
            return True
        elif is_last_chunk(chunk):
            self._start_look_back(chunk)
        else:
            # The position stays behind, so that it passes a chunk only with a later message.
            self.prefetch.pop()
            self._entries_decoded += 1
        return False

    def _start_look_back(self, chunk: ReceivedEntry) -> None:
        # A limit on consumers may have room for only one of our two readers.
        self.stop()
        first_chunk, options = self._chunks.first_chunk_of(chunk), self.context.options
        job = partial(
            find_message, chunk, first_chunk, options.max_message_bytes, self.context.reads
        )
        self._look_back = JobSession(self._watch, self.segment, job, self._on_looked_back)
        self._look_back.default_reader_prefix = self.default_reader_prefix
        self._look_back.start()

    def _on_looked_back(self) -> None:
        assert self._look_back is not None
        found, self._look_back = self._look_back.result or NoMessage.GONE, None
        if isinstance(found, JoinedEntry):
            self._chunks.note_end(found)
            self.prefetch.replace_first(found)
        else:
            self._pass_last_chunk(self.prefetch.pop(), found)
        self.context.inbox.announce(self)
        if self.phase is Phase.READING:
            self.start()
        elif self.is_done:
            self._note_change()

    def _pass_last_chunk(self, chunk: ReceivedEntry, why: NoMessage) -> None:
        self._entries_decoded += 1
        if why is NoMessage.REPEAT:
            return
        ledger, entry = chunk.entry_id
        what = f"no longer has the first chunks of the message at entry {ledger}:{entry}"
        self._chunks.note_gone(chunk)
        if self._chunks.is_leftover(chunk):
            log.warning("%s %s, which is left out", self.about, what)
        else:
            after = self._position_after(chunk)
            self._gaps.appendleft(_Gap(self._entries_decoded, what, Loss.CERTAIN, after))

    def _on_corrupt(self, entry: ReceivedEntry, error: UnreadableEntryError) -> None:
        if not self.context.losses.skips(error):
            # The segment is held here. All that was fetched behind this entry is dropped, and with
            # it the gaps and the end.
            self.progress.discard(entry.entry_id)
            self._entries_fetched = self._entries_decoded
            self._gaps.clear()
            self.phase, self._too_late = Phase.READING, None
            self.stop()
        super()._on_corrupt(entry, error)
