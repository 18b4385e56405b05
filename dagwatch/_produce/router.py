"""Chooses each message's segment, and keeps every key in order when the layout changes.

The hash of a message's routing key (keys.py) chooses one of the active segments, each of which has
a `SegmentProducer`. Messages without any key go to the segments in turn.

A split or a merge seals a segment, and its keys then belong to its children. Their older messages
may still be in flight, so the newer ones cannot simply go to a child. A *hand-over* comes between:

1. The sealed segment's producer stops writing. It goes on collecting the messages of its keys.
2. It is closed at the broker. The answer to that comes after every receipt that is still to come.
3. If batches remain that were written and have no receipt, `SealRecovery` reads the end of the
   segment to learn which of them it has stored.
4. All that is not stored is routed again, oldest first. From then on the keys go to the children.

Only the keys of that segment wait. The parents of a merge share no key, so each hands over by
itself. If a child is sealed meanwhile, a key stays with the oldest hand-over that covers it.
"""

import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import cast

from .._model.layout import Layout, Segment, build_layout
from .._model.routing import CLASSIC_HASHES, RING_END, first_hash_at, hash_key
from .._topic.dag_watch import DagWatch
from .batch import Batch
from .batching import BatchAccumulator, EarlyAccumulator
from .context import ProducerContext
from .keys import partitioning_key
from .messages import (
    KEY,
    KEY_HASH,
    OPTIONS,
    ROUTING_KEY,
    EntryOptions,
    MessageColumns,
    MessageList,
    OutgoingMessage,
    with_options,
)
from .seal_recovery import SealRecovery
from .segment_producer import MakeSegmentProducer, SegmentProducer
from .staging import Run, StagedMessages

# With fewer messages than this for each bucket, routing them one by one is cheaper.
_MESSAGES_WORTH_GROUPING = 12
# Stand-ins for the time before the first layout has come.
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
    """A sealed segment whose messages have yet to move to its children."""

    producer: SegmentProducer
    last_layout: Layout  # the last in which it was active, which says what its keys are
    # False once its topic is replaced, when the segment's name may mean another segment.
    can_be_read: bool = True
    recovery: SealRecovery | None = None


class Router:
    """Owns the producers of a topic's segments, and puts each message in the batch of one.

    Messages come in through `add` singly, and through `add_staged` in any other number. The send
    buffer has already made sure that there is memory for them.
    """

    def __init__(
        self, watch: DagWatch, context: ProducerContext, make_producer: MakeSegmentProducer
    ) -> None:
        self.buckets = 0  # of all active segments together
        self.may_batch_by_key = False
        self._classic_hash = CLASSIC_HASHES[context.options.classic_hashing]
        self._watch, self._context, self._make_producer = watch, context, make_producer
        self._layout: Layout | None = None
        self._producers: dict[int, SegmentProducer] = {}  # by the id of their active segment
        self._hand_overs: list[_HandOver] = []  # oldest first
        self._turns = itertools.count()  # for the messages without a key
        # The active segments in the order of their hash ranges, and the hashes between them.
        # A classic topic has no such borders.
        self._ring: list[BatchAccumulator] = []
        self._borders: list[int] | None = None

    def collect_until_the_first_layout(self) -> None:
        """Accept messages already, for a stand-in segment that hands over at the first layout."""
        self._layout, self.buckets = _UNKNOWN, 1
        producer = SegmentProducer(
            self._watch, _WHOLE_RING, self._context, self._advance_hand_overs
        )
        self._producers = {_WHOLE_RING.id: producer}
        if self._context.options.classic_batch_by_key and not self._context.options.sequence_ids:
            producer.accumulator, self.may_batch_by_key = EarlyAccumulator(self._context), True

    def add(self, message: OutgoingMessage, since: float) -> Batch:
        """Route one message. Returns the batch that it is now the last of."""
        key_hash = message[KEY_HASH]
        if key_hash is None and (options := message[OPTIONS]) and options.sequence_id is not None:
            key = b"%d" % options.sequence_id
            accumulator = self._accumulator_for(key, key, hash_key(key))
        elif key_hash is None or self._borders is None or self._hand_overs:
            accumulator = self._accumulator_for(message[KEY], message[ROUTING_KEY], key_hash)
        else:
            accumulator = self._ring[bisect_right(self._borders, key_hash)]
        return accumulator.add(message, since)

    def add_staged(self, staged: StagedMessages, since: float) -> None:
        """Close and route staged messages, and tell them where they went.

        The batches are the very ones that `add` would make, but many messages cost much less.
        """
        items, start = staged.close(), 0
        singles = cast("list[OutgoingMessage]", items)  # only what lies between lists is used
        runs: list[Run] = []
        if staged.has_lists:
            for number, item in enumerate(items):
                if isinstance(item, MessageList):
                    if start < number:
                        runs += self._add_singles(singles[start:number], start, since, None)
                    self._add_list(item, since)
                    start = number + 1
        if start < len(items):
            rest = singles[start:] if start else singles
            runs += self._add_singles(rest, start, since, staged.options)
        staged.note_routing(runs)

    def follow(self, layout: Layout) -> None:
        """Start a producer for each new segment, and a hand-over for each that is gone."""
        earlier, retired = self._layout, self._producers
        replaced = earlier is not None and (
            earlier is _UNKNOWN or layout.changes_since(earlier).replaced
        )
        kept = {s.id: retired.pop(s.id) for s in layout.active if s.id in retired and not replaced}
        new = {
            segment.id: self._make_producer(
                self._watch, segment, self._context, self._advance_hand_overs
            )
            for segment in layout.active
            if segment.id not in kept
        }
        self._layout, self._producers = layout, kept | new
        self._ring = [self._producers[segment.id].accumulator for segment in layout.active]
        self._borders = None if layout.classic else list(map(first_hash_at, layout._starts[1:]))
        self.buckets = sum(len(segment._bucket_splits) + 1 for segment in layout.active)
        if earlier is not None:
            self._hand_overs += [_HandOver(producer, earlier) for producer in retired.values()]
        for hand_over in self._hand_overs:
            hand_over.can_be_read &= not replaced
        for producer in new.values():
            producer.start()
        for producer in retired.values():
            producer.stop()
        self._advance_hand_overs()
        self._note_batching()

    def is_in_flight(self, batch: Batch) -> bool:
        return any(
            producer.accumulator.in_flight.get(batch.sequence_id) is batch
            for producer in self._all_producers()
        )

    def drop_done(self) -> None:
        """Forget the batches that have timed out or are aborted, which may complete a hand-over."""
        for producer in self._all_producers():
            producer.drop_done()
        self._advance_hand_overs()

    def explain_recovery(self) -> str | None:
        """A sentence if a sealed segment is being read, which a status takes for attaching."""
        for hand_over in self._hand_overs:
            if (recovery := hand_over.recovery) and recovery.connection is not None:
                return f"{recovery.about} is sealed, and is read to learn which sends it stored"
        return None

    def explain(self, batch: Batch) -> str | None:
        """A sentence on what a pending batch waits for."""
        for hand_over in self._hand_overs:
            if (sealed := hand_over.producer).accumulator.holds(batch):
                return f"{sealed.about} is sealed, and waits for the broker's last receipts"
        holders = (each for each in self._producers.values() if each.accumulator.holds(batch))
        return next((producer.explain(batch) for producer in holders), None)

    def stop(self) -> None:
        hand_overs, self._hand_overs = self._hand_overs, []
        for producer in [*self._producers.values(), *(each.producer for each in hand_overs)]:
            producer.stop()
            producer.accumulator.take_all()
        for recovery in [each.recovery for each in hand_overs if each.recovery]:
            recovery.stop()

    def _all_producers(self) -> list[SegmentProducer]:
        return [*self._producers.values(), *(each.producer for each in self._hand_overs)]

    def _is_worth_grouping(self, count: int) -> bool:
        return count >= _MESSAGES_WORTH_GROUPING * self.buckets

    def _add_singles(
        self,
        messages: Sequence[OutgoingMessage],
        first_number: int,
        since: float,
        options: EntryOptions | None,
    ) -> list[Run]:
        """Route messages that were staged one by one, and give them these options, if any."""
        is_many = self._is_worth_grouping(len(messages))
        if is_many and (columns := MessageColumns.of(messages, first_number)):
            return self._add_columns(columns.with_options(options) if options else columns, since)
        if options is not None:
            messages = [with_options(message, options) for message in messages]
        return self._add_each(enumerate(messages, first_number), since)

    def _add_list(self, listed: MessageList, since: float) -> None:
        """Route the messages of an `enqueue_many`, which have no receipts to locate."""
        if isinstance(listed, MessageColumns):
            self._add_columns(listed, since)
        else:
            for message in listed.messages():
                self.add(message, since)

    def _add_columns(self, columns: MessageColumns, since: float) -> list[Run]:
        if not self._is_worth_grouping(len(columns.sizes)):
            return self._add_each(zip(columns.numbers, columns.messages(), strict=True), since)
        if len(self._ring) == 1 and not self._hand_overs:
            return self._ring[0].add_all(columns, since)
        groups: defaultdict[BatchAccumulator, list[int]] = defaultdict(list)
        ring, borders = self._ring, None if self._hand_overs else self._borders
        for index, key_hash in enumerate(columns.hashes):
            if borders is None or key_hash is None:
                key = columns.keys[index]
                groups[self._accumulator_for(key, key, key_hash)].append(index)
            else:
                groups[ring[bisect_right(borders, key_hash)]].append(index)
        runs: list[Run] = []
        for accumulator, indexes in groups.items():
            runs += accumulator.add_all(columns.pick(indexes), since)
        return runs

    def _add_each(self, numbered: Iterable[tuple[int, OutgoingMessage]], since: float) -> list[Run]:
        return [
            (batch := self.add(message, since), len(batch.values) - 1, (number,))
            for number, message in numbered
        ]

    def _accumulator_for(
        self, key: bytes | None, routing_key: bytes | None, key_hash: int | None
    ) -> BatchAccumulator:
        """Route the general way, which also covers no key, a classic topic and hand-overs."""
        layout = self._layout
        assert layout is not None
        if routing_key is None or key_hash is None:
            segment = layout.active[next(self._turns) % len(layout.active)]
            return self._producers[segment.id].accumulator
        key = partitioning_key(key, routing_key)
        for hand_over in self._hand_overs:
            sealed = hand_over.producer
            if self._segment_id(hand_over.last_layout, key, key_hash) == sealed.segment.id:
                return sealed.accumulator
        return self._producers[self._segment_id(layout, key, key_hash)].accumulator

    def _segment_id(self, layout: Layout, key: bytes, key_hash: int) -> int:
        return layout._segment_at(self._classic_hash(key) if layout.classic else key_hash).id

    def _note_batching(self) -> None:
        self.may_batch_by_key = any(
            producer.accumulator.by_key for producer in self._all_producers()
        )

    def _could_send(self) -> bool:
        return any(producer.is_attached for producer in self._producers.values())

    def _advance_hand_overs(self) -> None:
        """Take each hand-over as far as it can go now."""
        waiting_for_others = []
        for hand_over in list(self._hand_overs):
            producer, recovery = hand_over.producer, hand_over.recovery
            if hand_over not in self._hand_overs or not producer.is_quiet:
                continue
            in_doubt = any(batch.writes for batch in producer.accumulator.in_flight.values())
            if not (in_doubt and hand_over.can_be_read) or (recovery and recovery.has_ended):
                if self._context.options.sequence_ids:  # see sequence_ids.py
                    waiting_for_others.append(hand_over)
                else:
                    self._complete([hand_over])
            elif recovery is None:
                self._context.on_recovery(producer.segment.id)
                hand_over.recovery = SealRecovery(
                    self._watch,
                    producer,
                    self._context.pending_sends,
                    could_send=self._could_send,
                    on_end=self._advance_hand_overs,
                )
                hand_over.recovery.start()
        if waiting_for_others and waiting_for_others == self._hand_overs:
            self._complete(waiting_for_others)

    def _complete(self, hand_overs: list[_HandOver]) -> None:
        """End hand-overs, and route their messages again with the times of their calls."""
        self._hand_overs = [each for each in self._hand_overs if each not in hand_overs]
        self._note_batching()
        locations: dict[Batch, list[tuple[Batch, int]]] = {
            batch: [] for each in hand_overs for batch in each.producer.accumulator.take_all()
        }
        moves = [(batch, message) for batch in locations for message in batch.messages()]
        if self._context.options.sequence_ids:
            ids = (number for batch in locations for number in batch.sequence_ids)
            moves = [move for _, move in sorted(zip(ids, moves, strict=True), key=itemgetter(0))]
        for batch, message in moves:
            target = self.add(message, batch.since)
            target.inherits_doubt |= batch.maybe_stored
            locations[batch].append((target, len(target.values) - 1))
        pending_sends = self._context.pending_sends
        for batch, moved_to in locations.items():
            if batch.writes:
                pending_sends.possible_duplicates += len(moved_to)
            pending_sends.moved(batch, moved_to)
        self._context.flush_all()
        self._context.memory.admit_waiters()
        for recovery in [each.recovery for each in hand_overs if each.recovery]:
            recovery.stop()
