"""A topic whose position the caller keeps, and how a checkpoint of it is taken.

Each segment has a `SegmentReader`, which is started once the segment's ancestors are done. A
segment's messages pass three points, and a checkpoint must name the first:

    with the application  |  decoded, in the inbox  |  fetched, in the reader  |  on the broker
                          ^ the checkpoint          ^ the reader's `state`

Handing out a message records nothing, so that it stays cheap and another thread can do it. So
`snapshot` works the position out afterwards. It begins with each reader's state, and goes back:

- for a segment whose GapError still waits in the inbox, to its state before that gap, so that a
  consumer that starts from the checkpoint reports the gap again;
- for a segment that has messages in the inbox, to just before the first of them.

A pruned segment's reader stays until it has delivered what it had fetched, and then the gap.
"""

from collections.abc import Iterator, Mapping

from .._consume.assignment import LineageAssignment
from .._consume.blockers import Blocker
from .._consume.losses import PRUNED
from .._consume.topic_consumer import SharedParts, TopicConsumer, TopicState
from .._model.errors import CorruptError, GapError
from .._model.layout import Layout, Segment
from .._model.names import TopicName
from .._topic.readers import EntryId
from .delivery import count_in_inbox, state_before
from .position import BEGINNING, CheckpointState, SegmentState
from .segment_reader import SegmentReader

_AWAITS_THE_END = "segment {} waits for its last entries; a transaction may be open"
_HELD_BACK = "the broker has more of segment {} and sends none, as under a dispatch rate"
_LOOKS_BACK = "segment {} waits for the earlier chunks of a message, which are being read again"


class TopicReader(TopicConsumer[SegmentReader]):
    """The topic of a checkpoint consumer: its segment readers, and snapshots of their positions."""

    def __init__(
        self, shared: SharedParts, name: TopicName, *, create: bool, until_ms: int | None
    ) -> None:
        super().__init__(shared, name, create=create)
        # A segment that has ended at a bound still holds its descendants back. Their messages would
        # overtake the rest of it, which a consumer that starts from the checkpoint gets.
        self._assignment = LineageAssignment(self, is_done=lambda reader: reader.is_finished)
        self._until_ms = until_ms
        self._highest_id = -1
        self._stops_at_end = False
        self._has_given_final_error = False
        self._is_reconciling = self._must_reconcile_again = False
        # For segments that no longer have a reader: the gap, and the state that a snapshot keeps
        # until that is raised.
        self._gone: dict[int, tuple[GapError, SegmentState]] = {}

    def begin_at(
        self, state: CheckpointState, layout: Layout, bounds: Mapping[int, EntryId] | None
    ) -> None:
        """Start reading at `state`.

        `state` and `bounds` were worked out for `layout`, which the watch may have left behind by
        now. `bounds` has the last entry to read of each active segment, for `stop_at_end`. With
        bounds, segments that appear later are not read.
        """
        self.layout = layout
        for segment_id, saved in state.segments.items():
            if segment_id not in layout.segments and not saved.finished:
                self._report_gone(segment_id, saved)
        if state.segments:
            self._report_unseen(state.highest_id, layout)
        for segment_id, segment in layout.segments.items():
            saved = state.segments.get(segment_id, SegmentState(BEGINNING))
            self._add_reader(segment, saved, (bounds or {}).get(segment_id))
        self._stops_at_end = bounds is not None
        assert self.watch.layout is not None
        self._follow(self.watch.layout)

    def stop_at_end(self) -> None:
        """End at what the topic holds now. Segments that appear later are not read."""
        assert self.layout is not None
        self._stops_at_end = True
        for segment in self.layout.active:
            self.segment_consumers[segment.id].stop_at_end()
        self.reconcile()

    def snapshot(self) -> CheckpointState:
        """The position after every message that has left the inbox, and every raised gap."""
        readers = self.segment_consumers
        segments = {segment_id: reader.state for segment_id, reader in readers.items()}
        gaps = {n: reader.last_gap for n, reader in readers.items() if reader.last_gap} | self._gone
        for segment_id, (error, before) in gaps.items():
            if error in self.inbox.errors:
                segments[segment_id] = before
        for first, _ in count_in_inbox(self.inbox).values():
            segments[first._info.segment_id] = state_before(first)
        return CheckpointState(self.status.topic, segments, self._highest_id)

    def take_final_error(self) -> CorruptError | None:
        # A quiet end would claim that all was read, although a corrupt entry held some of it back.
        held = next((r.held_at for r in self.segment_consumers.values() if r.held_at), None)
        if held is None or self._has_given_final_error:
            return None
        self._has_given_final_error = True
        return held

    # Starting and stopping readers.

    def reconcile(self) -> None:
        # A reader that starts at its bound is done at once, and so calls this again from inside
        # `start`. That call only asks for another round, so a long lineage does not recurse.
        self._must_reconcile_again = True
        if self._is_reconciling:
            return
        self._is_reconciling = True
        while self._must_reconcile_again:
            self._must_reconcile_again = False
            assert self.layout is not None
            current = [self.segment_consumers[n] for n in self._assignment.select(self.layout)]
            for reader in current:
                if not reader.is_started and self.state is TopicState.ACTIVE:
                    reader.start()
        self._is_reconciling = False
        # Each segment that could be read, if any, is at its bound or stuck at a corrupt entry.
        self.is_exhausted = self._stops_at_end and all(r.is_done or r.held_at for r in current)
        self.status.wake()

    def _stop_reading(self) -> None:
        self.state = TopicState.STOPPED
        self._assignment.stop()
        for reader in list(self.segment_consumers.values()):
            reader.close()

    def _adopt(self, layout: Layout) -> None:
        for segment in layout.segments.values():
            if reader := self.segment_consumers.get(segment.id):
                if segment.sealed:
                    reader.note_seal()
            elif not self._stops_at_end:
                self._add_reader(segment, SegmentState(BEGINNING), None)
        self.reconcile()

    def _add_reader(self, segment: Segment, saved: SegmentState, bound: EntryId | None) -> None:
        reader = SegmentReader(
            self._context, segment, saved, bound, self._until_ms, self._on_reader_change
        )
        self.segment_consumers[segment.id] = reader
        self._highest_id = max(self._highest_id, segment.id)

    def _on_reader_change(self, reader: SegmentReader) -> None:
        self._forget_if_gone(reader)
        self.reconcile()

    # Segments that are pruned.

    def _on_pruned(self, segment_id: int) -> None:
        self.segment_consumers[segment_id].note_pruned()
        self._forget_if_gone(self.segment_consumers[segment_id])

    def _forget_if_gone(self, reader: SegmentReader) -> None:
        """Remove the reader of a pruned segment, once it has nothing left to deliver."""
        assert self.layout is not None
        if reader.segment.id in self.layout.segments:
            return
        if reader.held_at:  # its corrupt entry can never be fetched again, so the rest is a gap
            reader.note_pruned()
        if reader.state.finished:
            self.segment_consumers.pop(reader.segment.id, None)
            if reader.last_gap:
                self._remember_gap(reader.segment.id, *reader.last_gap)

    def _report_pruned(self, segment_id: int) -> None:
        if not self._stops_at_end:  # or else that segment lay beyond the end
            self._report_gone(segment_id, SegmentState(BEGINNING))

    def _report_gone(self, segment_id: int, saved: SegmentState) -> None:
        certain = saved.position.next_entry_id is not None
        error = self.losses.describe_gap(segment_id, PRUNED, certain=certain)
        self._remember_gap(segment_id, error, saved)
        self.losses.report_gap(error)

    def _remember_gap(self, segment_id: int, error: GapError, saved: SegmentState) -> None:
        if not self.inbox.errors:  # no earlier gap is still to be raised
            self._gone.clear()
        self._gone[segment_id] = error, saved

    # Explaining a stall.

    def blockers(self) -> Iterator[Blocker]:
        return blockers_of_readers(self.segment_consumers, awaits_bounds=self._stops_at_end)

    def _explain_stall(self) -> str | None:
        assert self.layout is not None
        readers = self.segment_consumers
        for segment_id in (n for n, reader in readers.items() if reader.is_looking_back):
            return _LOOKS_BACK.format(segment_id)
        for segment in self.layout.segments.values():
            reader = readers.get(segment.id)
            if reader is None or reader.is_started or reader.is_done:
                continue
            for parent in filter(None, map(readers.get, segment.parents)):
                if parent.is_started and not parent.is_done:
                    state = f"{parent.segment.id} ({parent.prefetch.messages:,} buffered)"
                    return f"segment {segment.id} waits for its parent {state}"
        for segment_id, reader in readers.items():
            if self._stops_at_end and reader.is_attached and not reader.has_entries:
                return _AWAITS_THE_END.format(segment_id)
        return None


def blockers_of_readers(
    readers: Mapping[int, SegmentReader], *, awaits_bounds: bool
) -> Iterator[Blocker]:
    """The readers that wait for earlier chunks, or for an end or entries that are due."""
    for segment_id, reader in readers.items():
        if reader.is_looking_back:
            what, chunk = _LOOKS_BACK.format(segment_id), reader.prefetch.first.entry_id
            yield Blocker(("chunks", segment_id), chunk, what, needs_demand=True)
        elif reader.awaits_the_broker and (awaits_bounds or reader.is_sealed):
            what = _AWAITS_THE_END.format(segment_id)
            yield Blocker(("end", segment_id), reader.progress.fetched, what, needs_demand=True)
        elif reader.throttle_check.is_held_back:
            what, fetched = _HELD_BACK.format(segment_id), reader.progress.fetched
            yield Blocker(("throttled", segment_id), fetched, what, needs_demand=True)
