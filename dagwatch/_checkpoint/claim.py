"""A group member's hold on one segment: its fence, its reader, and what it has yet to save.

    wanted --> the fence is held --a receive loads the record--> reading
                      ^                                            |
                      +------------ the fence is lost -------------+
                                                                   | no longer wanted, or finished
    released <-- a receive <-- save(), if messages are unsaved <---+

Messages are handed out only while the fence is held. When reading stops, all that the application
has not taken is withdrawn, and the claim keeps the position after the rest. That can still be saved
without the fence. When the fence is held again, reading goes on from that position or from the
record, whichever is further, so a reconnect alone repeats nothing.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from .._consume.options import SubscriptionOptions
from .._consume.segment_consumer import ConsumerContext
from .._model.errors import GapError
from .._model.layout import Segment
from .._model.message import Message
from .._topic.readers import EntryId, find_end
from .._topic.segment import Job, JobSession
from .delivery import InInbox, state_before
from .fence import Fence
from .position import BEGINNING, OLDEST_LEFT, ReadPosition, SegmentState
from .records import Origin, Record
from .search import find_entry_before
from .segment_reader import SegmentReader
from .start import beyond_the_end_error


class Progress(NamedTuple):
    """What a claim has handed out."""

    state: SegmentState | None  # None until its start is known
    messages: int


class _CountingReader(SegmentReader):
    """A reader that counts its messages, and tells when its position moves without any."""

    messages = 0

    @property
    def has_entries(self) -> bool:
        return self._final_state is None and super().has_entries

    def decode_next_entry(self) -> list[Message]:
        before = self.progress.delivered
        messages = super().decode_next_entry()
        self.messages += len(messages)
        if not messages and self.progress.delivered is not before:
            self._on_change(self)
        return messages


class Claim:
    """What one member has of one segment. `on_change` may be called from anywhere."""

    def __init__(
        self,
        context: ConsumerContext,
        options: SubscriptionOptions,
        segment_id: int,
        origin: Origin,
        on_change: Callable[[], None],
    ) -> None:
        self.segment_id, self.origin = segment_id, origin
        self.fence: Fence | None = None
        self.reader: _CountingReader | None = None
        self.is_wanted = True
        self.is_loaded = False  # the record was loaded, and the fence has been held ever since
        self.fence_losses = 0
        self.saved_messages = 0
        # A save has begun, and only a later receive shows that the caller has committed it.
        self.awaits_receive = False
        self._context, self._options, self._on_change = context, options, on_change
        self._state: SegmentState | None = None  # while there is no reader
        self._messages = 0  # that earlier readers have handed out
        self._final_gap: GapError | None = None
        self._search: JobSession[Any] | None = None

    @property
    def is_held(self) -> bool:
        return self.fence is not None and self.fence.is_attached

    @property
    def needs_load(self) -> bool:
        return self.is_wanted and self.is_held and not self.is_loaded

    @property
    def gap_to_raise(self) -> GapError | None:
        last_gap = self.reader and self.reader.last_gap
        gap = last_gap[0] if last_gap else self._final_gap
        return gap if gap in self._context.inbox.errors.copy() else None

    def progress(self, in_inbox: Mapping[object, InInbox]) -> Progress:
        """As for a checkpoint: before any message or gap that still waits in the inbox."""
        reader = self.reader
        if reader is None:
            return Progress(None if self.gap_to_raise else self._state, self._messages)
        messages = self._messages + reader.messages
        if waiting := in_inbox.get(reader):
            return Progress(state_before(waiting.first), messages - waiting.messages)
        if reader.last_gap and self.gap_to_raise:
            return Progress(reader.last_gap[1], messages)
        return Progress(reader.state, messages)

    def note_save(self, saved: Progress) -> None:
        self.saved_messages = max(self.saved_messages, saved.messages)
        if self.fence and saved.state and saved.state.position.entry_id[1] >= 0:
            self.fence.note_save(saved.state.position.entry_id)

    # Taking the segment.

    def want(self, segment: Segment) -> None:
        self.is_wanted = True
        if self.fence is None:
            group, name = self._options.subscription, self._options.name
            watch = self._context.watch
            self.fence = Fence(watch, segment, group, name, self.note_fence_loss, self._on_change)
            self.fence.start()

    def begin(self, record: Record | None) -> None:
        """Start to read. The record must have been loaded under the fence that is held now."""
        assert self.fence is not None
        self.is_loaded, segment = True, self.fence.segment
        if record is not None:
            self.origin = record.origin
        if record is not None and record.state.is_beyond(self._state):
            self.saved_messages = self._messages
            if segment._is_partition and not record.state.finished:
                self._find(find_end, lambda end: self._read_unless_beyond(record.state, end.mark))
            else:
                self._read_from(record.state)
        elif self._state is not None:
            self._read_from(self._state)
        elif self.origin.precedes(segment.id):
            self._read_after(BEGINNING)
        elif start_ms := self.origin.start_ms:
            search = partial(find_entry_before, self._context.reads, start_ms)
            self._find(search, self._note_start)
        else:
            self._read_after(OLDEST_LEFT)

    def end_with(self, gap: GapError, state: SegmentState) -> None:
        """Count a pruned segment as finished, once this gap has been raised."""
        self._final_gap, self._state = gap, state._replace(finished=True)

    def _find(self, job: Job[Any], then: Callable[[Any], None]) -> None:
        def on_end() -> None:
            self._search = None
            if search.result is not None:  # or else the segment has been pruned
                then(search.result)

        assert self.fence is not None
        search = self._search = JobSession(self._context.watch, self.fence.segment, job, on_end)
        search.default_reader_prefix = self._options.subscription
        search.start()

    def _read_unless_beyond(self, state: SegmentState, end: EntryId) -> None:
        # A partition has no time of creation, so this is the only sign of another cluster's record.
        watch = self._context.watch
        assert watch.layout is not None
        if error := beyond_the_end_error("record", watch.layout, self.segment_id, state, end):
            watch.status.fail(error)
        else:
            self._read_from(state)

    def _note_start(self, entry_id: EntryId) -> None:
        # Reading begins with another load, so that the same receive saves this start before any
        # message is handed out. After a crash or a rollback, the next `start` may be a later one.
        assert self.fence is not None
        self._state = SegmentState(ReadPosition(entry_id), False, self.fence.segment._created_ms)
        self.is_loaded = False
        self._on_change()

    def _read_after(self, position: ReadPosition) -> None:
        assert self.fence is not None
        self._read_from(SegmentState(position, False, self.fence.segment._created_ms))

    def _read_from(self, state: SegmentState) -> None:
        assert self.fence is not None
        self._state = state
        if not state.finished:
            reader = self.reader = _CountingReader(
                self._context, self.fence.segment, state, None, None, lambda _: self._on_change()
            )
            reader.default_reader_prefix = self._options.subscription
            reader.start()
        self._on_change()

    # Letting go.

    def revoke(self) -> None:
        """Hand out no more. A fence that is held is kept, until `drop_fence`."""
        self.is_wanted = False
        self._stop_reading()
        if not self.is_held:
            self.drop_fence()

    def drop_fence(self) -> None:
        fence, self.fence = self.fence, None
        if fence is not None:
            fence.stop()

    def note_fence_loss(self) -> None:
        """Hand out no more until the record has been loaded again, under the fence."""
        self.fence_losses += 1
        self._stop_reading()
        self._on_change()

    def _stop_reading(self) -> None:
        self.is_loaded = False
        if self._search is not None:
            self._search.stop()
            self._search = None
        inbox, reader = self._context.inbox, self.reader
        if reader is None:
            if self._withdraw_gap():
                self._state = None
            return
        withdrawn: list[Message] = []
        inbox.withdraw(reader, withdrawn.append)
        has_withdrawn_gap = self._withdraw_gap()
        self.reader = None
        reader.close()
        self._messages += reader.messages - len(withdrawn)
        if withdrawn:
            self._state = state_before(withdrawn[0])
        elif has_withdrawn_gap and reader.last_gap:
            self._state = reader.last_gap[1]
        else:
            self._state = reader.state

    def _withdraw_gap(self) -> bool:
        """Take back a GapError that has not been raised. The segment's next reader finds it too."""
        if gap := self.gap_to_raise:
            with suppress(ValueError):  # a receive on another thread was quicker
                self._context.inbox.errors.remove(gap)
                return True
        return False
