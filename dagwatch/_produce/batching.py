"""A lane's batches, from their first message to their receipt."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile

from .._model.errors import DagwatchError
from .._model.routing import BUCKET_POINT_MASK, buckets_by_point
from .._net.timers import Timer, Timers
from .batch import (
    BATCH_OVERHEAD_BYTES,
    EXTRAS_OVERHEAD_BYTES,
    MAX_BATCH_MESSAGES,
    MESSAGE_OVERHEAD_BYTES,
    Batch,
    Group,
    OutgoingMessage,
)
from .columns import Columns, picker
from .dividing import Divider, Setback
from .memory_limit import MemoryLimit
from .options import ProducerOptions
from .pending import PendingSends
from .places import Run
from .sizes import SMALL_BATCH_BYTES, Sizes

_EVERY_GROUP = -1


@dataclass
class ProducerContext:
    """What all lanes of a producer have in common."""

    options: ProducerOptions
    timers: Timers
    memory: MemoryLimit
    pending_sends: PendingSends

    def __post_init__(self) -> None:
        # A batch fails at its oldest message's deadline, so it takes none with a much later one.
        self.deadline_spread = self.options.linger + self.pending_sends.granularity
        self.sizes = Sizes()
        self.divider = Divider(self.pending_sends, self.memory)
        self.lingering: dict[Batch, None] = {}
        self._linger_timer = Timer()

    def linger_on(self, batch: Batch) -> None:
        self.lingering[batch] = None
        if not self._linger_timer.pending:  # one timer serves every lane
            self._linger_timer = self.timers.call_later(self.options.linger, self.flush_all)

    def flush_all(self) -> None:
        lingering, self.lingering = self.lingering, {}
        for batch in lingering:
            batch.flush()


class BatchAccumulator:
    """A batch lingers, is due, and is written. Until that last moment it can still grow.

    Each bucket has batches of its own, or with `by_key` each key.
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
        self.in_flight: dict[int, Batch] = {}  # by sequence id, oldest first
        self.ready: deque[Batch] = deque()
        self._open: dict[Group, Batch] = {}
        self._on_trial: dict[Group, Batch] = {}
        self._setback: Setback | None = None
        self._context, self._sizes, self._on_ready = context, context.sizes, on_ready
        self._buckets, self._bucket_at = len(bucket_splits) + 1, buckets_by_point(bucket_splits)

    def add(self, draft: OutgoingMessage, deadline: float, deliver_at_ms: int | None) -> Batch:
        """Returns the batch that the message is now the last of."""
        value, key, key_hash, extras, size = draft
        context = self._context
        point = (key_hash or 0) & BUCKET_POINT_MASK
        group = key if self.by_key else self._bucket_at[point]
        batch = self._open.get(group)
        if (
            batch is None
            or batch.size + size > self._sizes.max_batch_bytes
            or len(batch.values) == MAX_BATCH_MESSAGES
            or not batch.deadline <= deadline <= batch.deadline + context.deadline_spread
            or deliver_at_ms is not None
        ):
            batch = self._begin_batch(group, deadline)
        if extras:
            batch.extras[len(batch.values)] = extras
            context.memory.used += EXTRAS_OVERHEAD_BYTES
        batch.values.append(value)
        batch.keys.append(key)
        if point < batch.least_point:
            batch.least_point = point
        if point > batch.greatest_point:
            batch.greatest_point = point
        batch.size += size
        context.memory.used += size + MESSAGE_OVERHEAD_BYTES
        if deliver_at_ms is not None:  # a delay applies to a whole entry, so it goes alone
            batch.deliver_at_ms = deliver_at_ms
            self._close(group)
        return batch

    def add_all(self, messages: Columns, deadline: float) -> list[Run]:
        """As `add` for each, but cheaper."""
        points = [(key_hash or 0) & BUCKET_POINT_MASK for key_hash in messages.hashes]
        runs: list[Run] = []
        for indexes in self._sort_by_key(messages) if self.by_key else self._sort_by_bucket(points):
            runs += self._fill_group(messages.pick(indexes), picker(indexes)(points), deadline)
        return runs

    @property
    def is_held_up(self) -> bool:
        """Whether the answer to a written batch may let others be written."""
        return bool(self._on_trial) or self._setback is not None

    def pop_ready(self) -> Batch | None:
        """The next batch to write, if one may be written now."""
        if self._setback is not None:
            if self.in_flight:
                return None
            self.ready.extendleft(reversed(self._take_unconfirmed()))
            self._context.memory.admit()
        if (
            not self.ready
            or _EVERY_GROUP in self._on_trial
            or self.ready[0].group in self._on_trial
        ):
            return None
        batch, most_bytes = self.ready.popleft(), self._sizes.max_batch_bytes
        if self._open.get(batch.group) is batch:
            del self._open[batch.group]
        if batch.size > most_bytes and len(batch.values) > 1:
            batch, *rest = self._context.divider.by_size(batch, most_bytes)
            self.ready.extendleft(reversed(rest))
        return batch

    def put_on_trial(self, batch: Batch) -> None:
        self._on_trial[_held_up_by(batch)] = batch

    def pop_in_flight(self, batch: Batch) -> None:
        """The broker has answered for it."""
        del self.in_flight[batch.sequence_id]
        if self._on_trial and self._on_trial.get(group := _held_up_by(batch)) is batch:
            del self._on_trial[group]

    def take_back(self, batch: Batch, cause: DagwatchError) -> None:
        """A written batch is too large. It is due again once the others have their answers."""
        if self._setback is None:
            context = self._context
            self._setback = Setback(self.in_flight.values(), context.pending_sends, context.divider)
        self._setback.refused[batch] = cause
        self.pop_in_flight(batch)

    def unwrite(self) -> int:
        """Make the written batches due again, for new ids. Returns how many messages they hold."""
        messages = sum(len(batch.values) for batch in self.in_flight.values())
        batches = self._take_unconfirmed()
        for batch in batches:
            batch.inherits_doubt, batch.writes = batch.maybe_stored, 0
        self.ready.extendleft(reversed(batches))
        return messages

    def take_all(self) -> list[Batch]:
        """Those of each group in their order."""
        for group in list(self._open):
            self._close(group)
        batches = [*self._take_unconfirmed(), *self.ready]
        self.ready.clear()
        return batches

    def drop_done(self) -> bool:
        """Returns whether any of them had been written."""
        in_flight = len(self.in_flight)
        self.in_flight = {n: batch for n, batch in self.in_flight.items() if not batch.done}
        self.ready = deque(batch for batch in self.ready if not batch.done)
        self._open = {n: batch for n, batch in self._open.items() if not batch.done}
        self._on_trial = {n: batch for n, batch in self._on_trial.items() if not batch.done}
        return len(self.in_flight) < in_flight

    def _take_unconfirmed(self) -> list[Batch]:
        setback, self._setback = self._setback, None
        batches = setback.settle() if setback else list(self.in_flight.values())
        self.in_flight.clear()
        self._on_trial.clear()
        return batches

    def _sort_by_bucket(self, points: list[int]) -> Iterable[list[int]]:
        buckets: list[list[int]] = [[] for _ in range(self._buckets)]
        for index, bucket in enumerate(picker(points)(self._bucket_at)):
            buckets[bucket].append(index)
        return filter(None, buckets)

    def _sort_by_key(self, messages: Columns) -> Iterable[list[int]]:
        keys: defaultdict[bytes | None, list[int]] = defaultdict(list)
        for index, key in enumerate(messages.keys):
            keys[key].append(index)
        return keys.values()

    def _fill_group(self, messages: Columns, points: Sequence[int], deadline: float) -> list[Run]:
        """One message finds or begins a batch, and all that fit follow it there."""
        context, count, stop = self._context, len(messages.sizes), 0
        runs: list[Run] = []
        while stop < count:
            batch, start = self.add(messages.draft(stop), deadline, None), stop + 1
            sizes = messages.sizes[start : start + MAX_BATCH_MESSAGES - len(batch.values)]
            fitting, size = _fit(sizes, self._sizes.max_batch_bytes - batch.size)
            stop = start + fitting
            runs.append((batch, len(batch.values) - 1, messages.numbers[start - 1 : stop]))
            if fitting:
                batch.values += messages.values[start:stop]
                batch.keys += messages.keys[start:stop]
                batch.least_point = min(batch.least_point, min(points[start:stop]))
                batch.greatest_point = max(batch.greatest_point, max(points[start:stop]))
                batch.size += size
                context.memory.used += size + fitting * MESSAGE_OVERHEAD_BYTES
        return runs

    def _begin_batch(self, group: Group, deadline: float) -> Batch:
        self._close(group)
        batch = self._open[group] = Batch(group, deadline, self._make_ready)
        self._context.pending_sends.track(batch)
        self._context.linger_on(batch)
        return batch

    def _close(self, group: Group) -> None:
        if batch := self._open.pop(group, None):
            batch.flush()

    def _make_ready(self, batch: Batch) -> None:
        self._context.lingering.pop(batch, None)
        self.ready.append(batch)
        self._on_ready()


class EarlyAccumulator(BatchAccumulator):
    """Holds what is sent before the first layout, which may turn out to be a classic topic's.

    Each key of a batch then needs a batch of its own, so room is held back for that.
    """

    def __init__(self, context: ProducerContext) -> None:
        super().__init__(context, (), lambda: None)
        self._newest_keys: set[bytes | None] = set()  # those of the newest batch

    def add(self, draft: OutgoingMessage, deadline: float, deliver_at_ms: int | None) -> Batch:
        batch, key = super().add(draft, deadline, deliver_at_ms), draft[1]
        if len(batch.values) == 1:
            self._newest_keys = {key}
        elif key not in self._newest_keys:
            self._newest_keys.add(key)
            batch.held_back += BATCH_OVERHEAD_BYTES
            self._context.memory.reserved += BATCH_OVERHEAD_BYTES
        return batch

    def add_all(self, messages: Columns, deadline: float) -> list[Run]:
        return [
            (batch := self.add(draft, deadline, None), len(batch.values) - 1, (number,))
            for number, draft in zip(messages.numbers, messages.drafts(), strict=True)
        ]


def _held_up_by(batch: Batch) -> Group:
    """What waits for a batch on trial.

    Key order needs only its own group to wait. If all do, a broker that deduplicates cannot count
    a refused batch as stored because a later one was. A small batch is too rarely refused for that.
    """
    return batch.group if batch.size <= SMALL_BATCH_BYTES else _EVERY_GROUP


def _fit(sizes: Sequence[int], memory: int) -> tuple[int, int]:
    """How many of the first fit, and their sum."""
    if (total := sum(sizes)) <= memory:
        return len(sizes), total
    totals = list(takewhile(memory.__ge__, accumulate(sizes)))
    return len(totals), totals[-1] if totals else 0
