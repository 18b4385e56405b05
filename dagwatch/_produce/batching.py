"""Collects a segment's messages into batches, and decides which batch is written next.

A segment is divided into buckets by key hash, and a broker gives each entry to the one consumer
that owns its bucket. So a batch holds messages of one bucket only. On a classic topic it may hold
those of one routing key. Either is called the batch's *group*, and each group has one open batch.

    lingering  -->  ready  -->  in flight  -->  done

    lingering   It waits for more messages. That ends after `linger`, or when the next message does
                not fit, or when a caller waits for it or for memory.
    ready       It waits for the connection's writer, and can still grow meanwhile. So batches are
                small on an idle connection and large on a busy one.
    in flight   It has a sequence id, was written, and waits for its receipt.
    done        It is stored or has failed, or its messages have moved to other batches.

The batches of a group are written in the order in which they began, which keeps each key in order.
A batch in flight becomes ready again only if it needs a new sequence id, and then it goes first.
A message that goes in chunks, or a batch of a transaction, is always the only batch in flight.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, repeat, takewhile
from operator import and_

from .._model.errors import DagwatchError
from .._model.routing import BUCKET_POINT_MASK, buckets_by_point
from .batch import MAX_BATCH_MESSAGES, Batch, Group
from .context import ProducerContext
from .memory_limit import (
    BATCH_OVERHEAD_BYTES,
    EXTRAS_OVERHEAD_BYTES,
    MESSAGE_OVERHEAD_BYTES,
)
from .messages import KEY, ROUTING_KEY, EntryOptions, MessageColumns, OutgoingMessage, picker
from .size_limit import SMALL_BATCH_BYTES, SizeRefusal
from .staging import Run

_EVERY_GROUP = -1


class BatchAccumulator:
    """The batches of one segment that have no outcome yet.

    Args:
        bucket_splits: Where the segment's buckets begin, except the first. Each is a *bucket
            point*: the low 16 bits of a key's hash.
        on_ready: Called whenever a batch becomes ready.
        by_key: Each key has batches of its own, instead of each bucket.
    """

    def __init__(
        self,
        context: ProducerContext,
        bucket_splits: tuple[int, ...],
        on_ready: Callable[[], None],
        *,
        by_key: bool = False,
    ) -> None:
        self.by_key = by_key
        # By sequence id, oldest first. A plain dict is slow to find its first after many removals.
        self.in_flight: OrderedDict[int, Batch] = OrderedDict()
        self.ready: deque[Batch] = deque()
        self._open: dict[Group, Batch] = {}  # those that can still grow
        self._on_trial: dict[Group, Batch] = {}  # by the group that waits; see size_limit.py
        self._refusal: SizeRefusal | None = None
        self._context, self._size_limit, self._on_ready = context, context.size_limit, on_ready
        self._ready_callback = self._make_ready  # bound once, and not for each batch
        self._buckets, self._bucket_at = len(bucket_splits) + 1, buckets_by_point(bucket_splits)

    def add(self, message: OutgoingMessage, since: float) -> Batch:
        """Add a message to the end of its group's open batch, or of a new one. Returns it."""
        value, key, routing_key, key_hash, extras, size, options = message
        context = self._context
        point = (key_hash or 0) & BUCKET_POINT_MASK
        group = routing_key if self.by_key else self._bucket_at[point]
        batch = self._open.get(group)
        if (
            batch is None
            or (
                batch.size + size > self._size_limit.max_batch_bytes
                and batch.size + size > self._size_limit.most_bytes(batch)
            )
            or len(batch.values) == MAX_BATCH_MESSAGES
            or not batch.since <= since <= batch.since + context.age_spread
            or options is not batch.options
        ):
            batch = self._begin_batch(group, since, options)
        if extras:
            batch.extras[len(batch.values)] = extras
            batch.has_other_keys |= routing_key != key
            context.memory.used += EXTRAS_OVERHEAD_BYTES
        batch.values.append(value)
        batch.keys.append(key)
        if point < batch.least_point:
            batch.least_point = point
        if point > batch.greatest_point:
            batch.greatest_point = point
        batch.size += size
        context.memory.used += size + MESSAGE_OVERHEAD_BYTES
        if options is not None and options.transaction is None and options.is_for_one_message:
            self._close(group)
        return batch

    def add_all(self, columns: MessageColumns, since: float) -> list[Run]:
        """Like `add` for each message, but cheaper. Returns where they went."""
        points = _points_of(columns.hashes)
        runs: list[Run] = []
        for indexes in self._sort_by_key(columns) if self.by_key else self._sort_by_bucket(points):
            runs += self._fill_group(columns.pick(indexes), picker(indexes)(points), since)
        return runs

    @property
    def is_held_up(self) -> bool:
        """Whether ready batches may be waiting for the answer to one that is in flight."""
        return bool(self._on_trial) or self._refusal is not None or self._awaits_an_empty_pipeline()

    @property
    def in_chunks(self) -> Batch | None:
        """The batch that is in flight as chunks, if there is one."""
        batch = self._on_trial.get(_EVERY_GROUP)
        return batch if batch is not None and batch.chunks is not None else None

    def holds(self, batch: Batch) -> bool:
        is_open = self._open.get(batch.group) is batch
        is_refused = self._refusal is not None and batch in self._refusal.refused
        return is_open or is_refused or batch in self.ready or batch in self.in_flight.values()

    def pop_ready(self, is_prepared: Callable[[Batch], bool]) -> Batch | None:
        """The next batch to write, if one may be written now.

        One with options waits until it `is_prepared`, and all others wait behind it.
        """
        if self._refusal is not None:
            if self.in_flight:
                return None
            self.ready.extendleft(reversed(self._take_unconfirmed()))
            self._context.memory.admit_waiters()
        if (
            not self.ready
            or _EVERY_GROUP in self._on_trial
            or self.ready[0].group in self._on_trial
        ):
            return None
        if self.ready[0].options is not None and (
            not is_prepared(self.ready[0]) or self._awaits_an_empty_pipeline()
        ):
            return None
        batch = self.ready.popleft()
        most_bytes = self._size_limit.most_bytes(batch)
        if self._open.get(batch.group) is batch:
            del self._open[batch.group]
        if batch.size > most_bytes and len(batch.values) > 1:
            batch, *rest = self._context.divider.by_size(batch, most_bytes)
            self.ready.extendleft(reversed(rest))
        return batch

    def put_on_trial(self, batch: Batch) -> None:
        """Write nothing that could overtake this batch until it has its answer."""
        self._on_trial[_held_up_by(batch)] = batch

    def pop_in_flight(self, batch: Batch) -> None:
        """Forget a batch that the broker has stored or refused."""
        del self.in_flight[batch.sequence_id]
        if self._on_trial and self._on_trial.get(group := _held_up_by(batch)) is batch:
            del self._on_trial[group]

    def hold_refused(self, batch: Batch, cause: DagwatchError) -> None:
        """Keep a batch that was too large. It is ready again once no other is in flight."""
        if self._refusal is None:
            context = self._context
            in_flight = self.in_flight.values()
            self._refusal = SizeRefusal(in_flight, context.pending_sends, context.divider)
        self._refusal.refused[batch] = cause
        self.pop_in_flight(batch)

    def requeue_in_flight(self) -> int:
        """Make the batches in flight ready again, for new ids. Counts the messages in doubt."""
        messages = sum(len(batch.values) for batch in self.in_flight.values() if batch.writes)
        batches = self._take_unconfirmed()
        for batch in batches:
            batch.inherits_doubt, batch.writes = batch.maybe_stored, 0
        self.ready.extendleft(reversed(batches))
        return messages

    def take_all(self) -> list[Batch]:
        """Remove and return every batch, with those of each group in their order."""
        self._close_all()
        batches = [*self._take_unconfirmed(), *self.ready]
        self.ready.clear()
        return batches

    def drop_done(self) -> bool:
        """Forget the batches that have failed. Returns whether any was in flight."""
        in_flight = len(self.in_flight)
        self.in_flight = OrderedDict(item for item in self.in_flight.items() if not item[1].done)
        self.ready = deque(batch for batch in self.ready if not batch.done)
        self._open = {n: batch for n, batch in self._open.items() if not batch.done}
        self._on_trial = {n: batch for n, batch in self._on_trial.items() if not batch.done}
        return len(self.in_flight) < in_flight

    def _awaits_an_empty_pipeline(self) -> bool:
        return bool(self.ready and self.in_flight and self.ready[0].goes_alone)

    def _take_unconfirmed(self) -> list[Batch]:
        refusal, self._refusal = self._refusal, None
        batches = refusal.settle() if refusal else list(self.in_flight.values())
        self.in_flight.clear()
        self._on_trial.clear()
        return batches

    def _sort_by_bucket(self, points: list[int]) -> Iterable[list[int]]:
        buckets: list[list[int]] = [[] for _ in range(self._buckets)]
        for index, bucket in enumerate(picker(points)(self._bucket_at)):
            buckets[bucket].append(index)
        return filter(None, buckets)

    def _sort_by_key(self, columns: MessageColumns) -> Iterable[list[int]]:
        keys: defaultdict[bytes | None, list[int]] = defaultdict(list)
        for index, key in enumerate(columns.keys):
            keys[key].append(index)
        return keys.values()

    def _fill_group(
        self, columns: MessageColumns, points: Sequence[int], since: float
    ) -> list[Run]:
        """Add messages of one group. One finds or begins a batch, and all that fit follow it."""
        context, count, stop = self._context, len(columns.sizes), 0
        runs: list[Run] = []
        while stop < count:
            batch, start = self.add(columns.message(stop), since), stop + 1
            sizes = columns.sizes[start : start + MAX_BATCH_MESSAGES - len(batch.values)]
            fitting, size = _fit(sizes, self._size_limit.most_bytes(batch) - batch.size)
            stop = start + fitting
            runs.append((batch, len(batch.values) - 1, columns.numbers[start - 1 : stop]))
            if fitting:
                batch.values += columns.values[start:stop]
                batch.keys += columns.keys[start:stop]
                added = points[start:stop]
                batch.least_point = min(batch.least_point, min(added))
                batch.greatest_point = max(batch.greatest_point, max(added))
                batch.size += size
                context.memory.used += size + fitting * MESSAGE_OVERHEAD_BYTES
        return runs

    def _begin_batch(self, group: Group, since: float, options: EntryOptions | None) -> Batch:
        self._close(group)
        batch = self._open[group] = Batch(group, since, self._ready_callback)
        batch.options = options
        self._context.pending_sends.track(batch)
        self._context.linger_on(batch)
        return batch

    def _close(self, group: Group) -> None:
        if batch := self._open.pop(group, None):
            batch.flush()

    def _close_all(self) -> None:
        for group in list(self._open):
            self._close(group)

    def _make_ready(self, batch: Batch) -> None:
        self._context.lingering.pop(batch, None)
        self.ready.append(batch)
        self._on_ready()


class EarlyAccumulator(BatchAccumulator):
    """Holds what is sent before the first layout, which may turn out to be a classic topic's.

    Each key of a batch then needs a batch of its own, so memory is reserved for that.
    """

    def __init__(self, context: ProducerContext) -> None:
        super().__init__(context, (), lambda: None)
        self._newest_keys: set[tuple[bytes | None, ...]] = set()  # those of the newest batch

    def add(self, message: OutgoingMessage, since: float) -> Batch:
        batch, key = super().add(message, since), (message[KEY], message[ROUTING_KEY])
        if len(batch.values) == 1:
            self._newest_keys = {key}
        elif key not in self._newest_keys:
            self._newest_keys.add(key)
            batch.reserved += BATCH_OVERHEAD_BYTES
            self._context.memory.reserved += BATCH_OVERHEAD_BYTES
        return batch

    def add_all(self, columns: MessageColumns, since: float) -> list[Run]:
        return [
            (batch := self.add(message, since), len(batch.values) - 1, (number,))
            for number, message in zip(columns.numbers, columns.messages(), strict=True)
        ]


def _held_up_by(batch: Batch) -> Group:
    """The group that waits for a batch on trial, which may be every group.

    Key order needs only its own group to wait. If all do, a broker that deduplicates cannot count
    a refused batch as stored because a later one was. A small batch is too rarely refused for that.
    """
    if batch.size > SMALL_BATCH_BYTES or batch.goes_alone or batch.sequence_ids:
        return _EVERY_GROUP
    return batch.group


def _points_of(hashes: Sequence[int | None]) -> list[int]:
    """The bucket point of each hash. A message without a key has the point 0."""
    try:
        return list(map(and_, hashes, repeat(BUCKET_POINT_MASK)))
    except TypeError:
        return [(key_hash or 0) & BUCKET_POINT_MASK for key_hash in hashes]


def _fit(sizes: Sequence[int], limit: int) -> tuple[int, int]:
    """How many of the leading sizes fit within the limit together, and their sum."""
    if (total := sum(sizes)) <= limit:
        return len(sizes), total
    totals = list(takewhile(limit.__ge__, accumulate(sizes)))
    return len(totals), totals[-1] if totals else 0
