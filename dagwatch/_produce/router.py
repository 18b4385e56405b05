"""Chooses each message's lane, and keeps every key in order when the layout changes."""

import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter

from .._model.classic_hashes import CLASSIC_HASHES
from .._model.layout import Layout, Segment, build_layout
from .._model.routing import RING_END, first_hash_at
from .._topic.dag_watch import DagWatch
from .batch import Batch, OutgoingMessage
from .batching import BatchAccumulator, EarlyAccumulator, ProducerContext
from .columns import Columns
from .places import Run
from .seal_recovery import SealRecovery
from .segment_producer import SegmentProducer

_MESSAGES_WORTH_GROUPING = 12  # for each bucket
_WHOLE_RING = Segment(
    id=0,
    start=0,
    end=RING_END,
    sealed=False,
    parents=(),
    children=(),
    _name="",
    _bucket_splits=(),
    _created_ms=0,
)
_UNKNOWN = build_layout("", 0, [_WHOLE_RING])


@dataclass(eq=False)
class _HandOver:
    lane: SegmentProducer
    last_layout: Layout
    # False once its topic is replaced, when the segment's name may mean another segment.
    can_be_read: bool = True
    recovery: SealRecovery | None = None


class Router:
    """A lane whose segment was sealed goes on collecting its keys, but writes no more.

    Once the fate of all that it wrote is known, the rest is routed again, in order. Other keys
    never wait: the parents of a merge share no key, so each hands over by itself.
    """

    def __init__(self, watch: DagWatch, context: ProducerContext) -> None:
        self.buckets = 0
        self.may_batch_by_key = False
        self._classic_hash = CLASSIC_HASHES[context.options.classic_hashing]
        self._watch, self._context = watch, context
        self._layout: Layout | None = None
        self._lanes: dict[int, SegmentProducer] = {}
        self._hand_overs: list[_HandOver] = []  # oldest first
        self._turns = itertools.count()
        # The active segments in ring order, and the hashes that part them. None on a classic topic.
        self._ring: list[BatchAccumulator] = []
        self._borders: list[int] | None = None

    def collect_until_the_first_layout(self) -> None:
        """In a lane that is never started, and that hands over like any other."""
        self._layout, self.buckets = _UNKNOWN, 1
        lane = SegmentProducer(self._watch, _WHOLE_RING, self._context, self._advance)
        self._lanes = {_WHOLE_RING.id: lane}
        if self._context.options.classic_batch_by_key:
            lane.accumulator, self.may_batch_by_key = EarlyAccumulator(self._context), True

    def add(
        self, draft: OutgoingMessage, deadline: float, deliver_at_ms: int | None = None
    ) -> Batch:
        key_hash = draft[2]
        if key_hash is None or self._borders is None or self._hand_overs:
            accumulator = self._accumulator_for(draft[1], key_hash)
        else:
            accumulator = self._ring[bisect_right(self._borders, key_hash)]
        return accumulator.add(draft, deadline, deliver_at_ms)

    def add_drafts(
        self,
        drafts: Sequence[OutgoingMessage],
        deadline: float,
        deliver_at_ms: int | None = None,
        first_number: int = 0,
    ) -> list[Run]:
        """As `add` for each, but cheaper if they are many and plain."""
        is_plain = deliver_at_ms is None and not any(map(itemgetter(3), drafts))
        if is_plain and self._is_worth_grouping(len(drafts)):
            return self.add_all(Columns.of(drafts, first_number), deadline)
        return self._add_each(enumerate(drafts, first_number), deadline, deliver_at_ms)

    def add_all(self, messages: Columns, deadline: float) -> list[Run]:
        """As `add` for each, but cheaper."""
        if not self._is_worth_grouping(len(messages.sizes)):
            return self._add_each(zip(messages.numbers, messages.drafts(), strict=True), deadline)
        if len(self._ring) == 1 and not self._hand_overs:
            return self._ring[0].add_all(messages, deadline)
        groups: defaultdict[BatchAccumulator, list[int]] = defaultdict(list)
        ring, borders = self._ring, None if self._hand_overs else self._borders
        for index, key_hash in enumerate(messages.hashes):
            if borders is None or key_hash is None:
                groups[self._accumulator_for(messages.keys[index], key_hash)].append(index)
            else:
                groups[ring[bisect_right(borders, key_hash)]].append(index)
        runs: list[Run] = []
        for accumulator, indexes in groups.items():
            runs += accumulator.add_all(messages.pick(indexes), deadline)
        return runs

    def follow(self, layout: Layout) -> None:
        earlier, retired = self._layout, self._lanes
        replaced = earlier is not None and (
            earlier is _UNKNOWN or layout.changes_since(earlier).replaced
        )
        kept = {s.id: retired.pop(s.id) for s in layout.active if s.id in retired and not replaced}
        new = {
            segment.id: SegmentProducer(self._watch, segment, self._context, self._advance)
            for segment in layout.active
            if segment.id not in kept
        }
        self._layout, self._lanes = layout, kept | new
        self._ring = [self._lanes[segment.id].accumulator for segment in layout.active]
        self._borders = None if layout.classic else list(map(first_hash_at, layout._starts[1:]))
        self.buckets = sum(len(segment._bucket_splits) + 1 for segment in layout.active)
        if earlier is not None:
            self._hand_overs += [_HandOver(lane, earlier) for lane in retired.values()]
        for hand_over in self._hand_overs:
            hand_over.can_be_read &= not replaced
        for lane in new.values():
            lane.start()
        for lane in retired.values():
            lane.stop()
        self._advance()
        self._note_batching()

    def drop_expired(self) -> None:
        for lane in self._all_lanes():
            lane.drop_expired()
        self._advance()

    def stop(self) -> None:
        hand_overs, self._hand_overs = self._hand_overs, []
        for lane in [*self._lanes.values(), *(each.lane for each in hand_overs)]:
            lane.stop()
            lane.accumulator.take_all()
        for recovery in [each.recovery for each in hand_overs if each.recovery]:
            recovery.stop()

    def _all_lanes(self) -> list[SegmentProducer]:
        return [*self._lanes.values(), *(each.lane for each in self._hand_overs)]

    def _is_worth_grouping(self, count: int) -> bool:
        return count >= _MESSAGES_WORTH_GROUPING * self.buckets

    def _add_each(
        self,
        drafts: Iterable[tuple[int, OutgoingMessage]],
        deadline: float,
        deliver_at_ms: int | None = None,
    ) -> list[Run]:
        return [
            (batch := self.add(draft, deadline, deliver_at_ms), len(batch.values) - 1, (number,))
            for number, draft in drafts
        ]

    def _accumulator_for(self, key: bytes | None, key_hash: int | None) -> BatchAccumulator:
        layout = self._layout
        assert layout is not None
        if key is None or key_hash is None:
            return self._lanes[layout.active[next(self._turns) % len(layout.active)].id].accumulator
        for hand_over in self._hand_overs:
            if self._segment_id(hand_over.last_layout, key, key_hash) == hand_over.lane.segment.id:
                return hand_over.lane.accumulator
        return self._lanes[self._segment_id(layout, key, key_hash)].accumulator

    def _segment_id(self, layout: Layout, key: bytes, key_hash: int) -> int:
        return layout._segment_at(self._classic_hash(key) if layout.classic else key_hash).id

    def _note_batching(self) -> None:
        self.may_batch_by_key = any(lane.accumulator.by_key for lane in self._all_lanes())

    def _could_send(self) -> bool:
        return any(lane.is_attached for lane in self._lanes.values())

    def _advance(self) -> None:
        for hand_over in list(self._hand_overs):
            lane, recovery = hand_over.lane, hand_over.recovery
            if hand_over not in self._hand_overs or not lane.is_quiet:
                continue
            in_doubt = any(batch.writes for batch in lane.accumulator.in_flight.values())
            if not (in_doubt and hand_over.can_be_read) or (recovery and recovery.has_ended):
                self._complete(hand_over)
            elif recovery is None:
                hand_over.recovery = SealRecovery(
                    self._watch,
                    lane,
                    self._context.pending_sends,
                    could_send=self._could_send,
                    on_end=self._advance,
                )
                hand_over.recovery.start()

    def _complete(self, hand_over: _HandOver) -> None:
        self._hand_overs.remove(hand_over)
        self._note_batching()
        pending_sends = self._context.pending_sends
        for batch in hand_over.lane.accumulator.take_all():
            places = []
            for draft in batch.drafts():
                target = self.add(draft, batch.deadline, batch.deliver_at_ms)
                target.inherits_doubt |= batch.maybe_stored
                places.append((target, len(target.values) - 1))
            if batch.writes:
                pending_sends.possible_duplicates += len(places)
            pending_sends.moved(batch, places)
        self._context.flush_all()
        self._context.memory.admit()
        if hand_over.recovery is not None:
            hand_over.recovery.stop()
