"""A checkpoint consumer reads every segment itself, each once all before it are finished."""

from collections.abc import Mapping
from typing import cast

from .._consume.losses import PRUNED
from .._consume.options import ConsumerOptions
from .._consume.topic_consumer import TopicConsumer
from .._model.errors import GapError
from .._model.layout import Layout, Segment
from .._model.lineage import descendants, readable
from .._topic.dag_watch import DagWatch
from .._topic.readers import EntryId
from .position import BEGINNING
from .segment_reader import Reading, SegmentReader
from .state import SegmentState, State


class CheckpointEngine(TopicConsumer[SegmentReader]):
    def __init__(self, watch: DagWatch, options: ConsumerOptions) -> None:
        super().__init__(watch, options)
        self._highest_id = -1
        self._has_bounds = self._is_stopped = self._is_exhausted = False
        self._has_raised_at_end = False
        self._is_starting = self._must_start_again = False
        # Segments that are gone, each with the error before whose raising a checkpoint keeps it.
        self._gone: dict[int, tuple[GapError, SegmentState]] = {}

    @property
    def is_exhausted(self) -> bool:
        return self._is_exhausted

    def conclude(self) -> None:
        held = next((feed.held_at for feed in self.feeds.values() if feed.held_at), None)
        if held is None or self._has_raised_at_end:
            super().conclude()
        else:
            self._has_raised_at_end = True
            self.inbox.report(held)

    def begin_at(self, state: State, layout: Layout, bounds: Mapping[int, EntryId] | None) -> None:
        """`state` and `bounds` go with `layout`. With bounds, later segments are not read."""
        self._layout = layout
        for number, saved in state.segments.items():
            if number not in layout.segments and not saved.finished:
                self._report_gone(number, saved)
        if state.segments:
            self._report_unseen(state.highest_id, layout)
        for number, segment in layout.segments.items():
            saved = state.segments.get(number, SegmentState(BEGINNING))
            self._add_feed(segment, saved, (bounds or {}).get(number))
        self._has_bounds = bounds is not None
        assert self._watch.layout is not None
        self.follow(self._watch.layout)

    def snapshot(self) -> State:
        """After every message that has left the inbox, and every gap that has been raised."""
        segments = {number: feed.state for number, feed in self.feeds.items()}
        gaps = {n: feed.last_gap for n, feed in self.feeds.items() if feed.last_gap} | self._gone
        for number, (error, before) in gaps.items():
            if error in self.inbox.errors:
                segments[number] = before
        seen: set[object] = set()
        for message in self.inbox.ready.copy():
            reading = cast(Reading, message._info)
            if reading.supplier not in seen:
                seen.add(reading.supplier)
                created_ms = cast(SegmentReader, reading.supplier).segment._created_ms
                position = reading.position_before(message._index)
                segments[reading.segment_id] = SegmentState(position, False, created_ms)
        return State(self._status.topic, segments, self._highest_id)

    def stop(self) -> None:
        self._is_stopped = True
        for feed in list(self.feeds.values()):
            feed.stop()

    def _add_feed(self, segment: Segment, saved: SegmentState, bound: EntryId | None) -> None:
        feed = SegmentReader(self._context, segment, saved, bound, self._on_feed_change)
        self.feeds[segment.id] = feed
        self._highest_id = max(self._highest_id, segment.id)

    def _adopt(self, layout: Layout) -> None:
        for segment in layout.segments.values():
            if feed := self.feeds.get(segment.id):
                if segment.sealed:
                    feed.send_ack()
                    feed.last_entry.note_seal()
            elif not self._has_bounds:
                self._add_feed(segment, SegmentState(BEGINNING), None)
        self._start_what_is_readable()

    def _on_pruned(self, segment_id: int) -> None:
        self.feeds[segment_id].vanish()
        self._forget_if_gone(self.feeds[segment_id])

    def _report_pruned(self, segment_id: int) -> None:
        if not self._has_bounds:
            self._report_gone(segment_id, SegmentState(BEGINNING))

    def _report_gone(self, segment_id: int, saved: SegmentState) -> None:
        certain = saved.position.follower is not None
        error = self.losses.describe_gap(segment_id, PRUNED, certain=certain)
        self._remember_gap(segment_id, error, saved)
        self.losses.report_gap(error)

    def _remember_gap(self, segment_id: int, error: GapError, saved: SegmentState) -> None:
        if not self.inbox.errors:
            self._gone.clear()
        self._gone[segment_id] = error, saved

    def _on_feed_change(self, feed: SegmentReader) -> None:
        self._forget_if_gone(feed)
        self._start_what_is_readable()

    def _forget_if_gone(self, feed: SegmentReader) -> None:
        assert self._layout is not None
        if feed.segment.id in self._layout.segments:
            return
        if feed.held_at:
            feed.vanish()
        if feed.state.finished:
            self.feeds.pop(feed.segment.id, None)
            if feed.last_gap:
                self._remember_gap(feed.segment.id, *feed.last_gap)

    def _start_what_is_readable(self) -> None:
        # A feed that starts at its bound is done at once, and calls this again.
        self._must_start_again = True
        if self._is_starting:
            return
        self._is_starting = True
        while self._must_start_again:
            self._must_start_again = False
            current = self._readable()
            for feed in current:
                if not (feed.is_started or self._is_stopped):
                    feed.start()
        self._is_starting = False
        self._is_exhausted = self._has_bounds and all(feed.held_at for feed in current)
        self._status.wake()

    def _readable(self) -> list[SegmentReader]:
        layout = self._layout
        assert layout is not None
        unfinished = {number: feed for number, feed in self.feeds.items() if not feed.is_done}
        # Pruning has unlinked these from their children, which must still wait for their buffers.
        pruned = [feed for number, feed in unfinished.items() if number not in layout.segments]
        heirs = {
            segment.id
            for feed in pruned
            for segment in layout.segments.values()
            if _inherits_from(segment, feed.segment)
        }
        numbers = readable(layout, layout.segments.keys() - unfinished.keys())
        return pruned + [
            unfinished[n] for n in sorted(numbers - heirs - descendants(layout, heirs))
        ]

    def _explain_stall(self) -> str | None:
        assert self._layout is not None
        for segment in self._layout.segments.values():
            feed = self.feeds.get(segment.id)
            if feed is None or feed.is_started or feed.is_done:
                continue
            for parent in filter(None, map(self.feeds.get, segment.parents)):
                if parent.is_started and not parent.is_done:
                    state = f"{parent.segment.id} ({parent.prefetch.messages:,} buffered)"
                    return f"segment {segment.id} waits for its parent {state}"
        for number, feed in self.feeds.items():
            if self._has_bounds and feed.is_attached and not feed.has_entries:
                return f"segment {number} waits for its last entries; a transaction may be open"
        return None


def _inherits_from(segment: Segment, elder: Segment) -> bool:
    shares_keys = elder._is_partition or (segment.start <= elder.end and elder.start <= segment.end)
    return shares_keys and segment.id > elder.id and not segment._is_partition
