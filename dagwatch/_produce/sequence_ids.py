"""Sequence ids that the application gives, so that a broker drops what it sends again.

A broker keeps one number for each producer name and segment: its *mark*, the highest id stored. It
drops a whole entry whose lowest id is not above the mark, whatever else is in it. So a message is
lost in silence as soon as a higher id gets ahead of it, and all the rules serve to prevent that:

- Ids rise from call to call, and a segment's batches are written in that order. A segment has only
  one open batch, which ends when a message is for another bucket.
- Sealed segments hand over together, in the order of the ids, since two may merge into one child.
- A message without a key goes where the key `str(id)` would, so that a replay finds the same mark.
- Messages at or below the mark are left out, so that they cannot take later ones with them.
- A failure that a resend could mend stops the producer, before later ids can pass the failed one.

A batch in flight is known by its highest id.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise

from .._model.arguments import require_int
from .._model.errors import DagwatchError
from .._model.log import log
from .._session.status import Status
from .batch import Batch, Failure, Group
from .batching import BatchAccumulator
from .checker import map_by_index, one_for_each
from .context import ProducerContext
from .memory_limit import BATCH_OVERHEAD_BYTES
from .messages import OPTIONS, EntryOptions, MessageList, MessageRows, OutgoingMessage, with_options
from .staging import Waiter

_GREATEST_ID = 2**63 - 1  # a broker's numbers are signed
_NO_OPTIONS = EntryOptions()


class SequenceIds:
    """Checks the ids of a producer's calls, on the caller's thread, and puts them in messages."""

    def __init__(self, *, are_required: bool) -> None:
        self.are_required = are_required
        self._latest = [-1]  # the id before the latest call's, and then that call's own
        self._waiter: Waiter | None = None  # the latest call, if it has had to wait for room

    def number(
        self, message: OutgoingMessage, sequence_id: object, transaction: object
    ) -> OutgoingMessage:
        """Give a checked message its id. Raises TypeError or ValueError."""
        self._check_use("sequence_id", sequence_id, transaction)
        self._take([checked := _require_id(sequence_id)])
        return _with_id(message, checked)

    def number_all(
        self, listed: MessageList, sequence_ids: Iterable[object] | None, transaction: object
    ) -> MessageList:
        self._check_use("sequence_ids", sequence_ids, transaction)
        given = one_for_each("sequence_ids", sequence_ids, len(listed.sizes))
        self._take(checked := map_by_index(_require_id, given))
        return MessageRows(list(map(_with_id, listed.messages(), checked)))

    def note_waiter(self, waiter: Waiter) -> None:
        """The latest call waits for room. Ids that it does not queue may be given again."""
        if self.are_required:
            self._waiter = waiter

    def _check_use(self, name: str, given: object, transaction: object) -> None:
        if transaction is not None:
            raise ValueError(
                "sequence ids cannot be combined with transaction=, since a broker would drop an "
                "aborted message that is sent again; use a producer without them"
            )
        if not self.are_required:
            raise ValueError(f"{name}= needs a producer that is opened with sequence_ids=True")
        if given is None:
            raise ValueError(f"{name}= is needed, since the producer has sequence_ids=True")

    def _take(self, ids: list[int]) -> None:
        latest, waiter = self._latest, self._waiter
        if waiter is not None and waiter.is_withdrawn:
            latest = latest[: 1 + sum(waiter.message_counts[: waiter.withdraw()])]
        rising = [latest[-1], *ids]
        for index, (before, number) in enumerate(pairwise(rising)):
            if number <= before:
                where = f"at index {index}: " if len(ids) > 1 else ""
                raise ValueError(where + _not_rising(number, before))
        self._latest, self._waiter = rising, None


class OrderedAccumulator(BatchAccumulator):
    """The batches of one segment, whose ids rise within each and from each to the next."""

    _last_id = -1
    _newest_ids: list[int]  # those of the newest batch, which alone can grow

    def add(self, message: OutgoingMessage, since: float) -> Batch:
        options, context = message[OPTIONS], self._context
        assert options is not None
        number = options.sequence_id
        assert number is not None
        if is_late := number <= self._last_id:  # threads have raced past the check of the call
            self._close_all()
        rest = None if options.deliver_at_ms is None else EntryOptions(options.deliver_at_ms)
        batch = super().add(with_options(message, rest), since)
        self._newest_ids.append(number)
        if is_late:
            context.pending_sends.fail(
                batch, Failure(_not_rising(number, self._last_id), None, retryable=False)
            )
            self.drop_done()
            return batch
        self._last_id = number
        if len(batch.keys) > 1 and (batch.keys[-1] != batch.keys[-2] or batch.has_other_keys):
            # In a later layout, this message may be for another bucket than the one before.
            batch.reserved += BATCH_OVERHEAD_BYTES
            context.memory.reserved += BATCH_OVERHEAD_BYTES
        return batch

    def note_mark(self, mark: int) -> None:
        """Take back the batches in flight if another run has written some of their ids."""
        below = (batch for batch in self.in_flight.values() if batch.sequence_ids[0] <= mark)
        if any(mark < batch.sequence_id or not batch.writes for batch in below):
            self.requeue_in_flight()

    def id_in_flight(self, named: int) -> int:
        """The id that a batch is known by. A reply may name its lowest instead."""
        batches = self.in_flight.values()
        return next((each.sequence_id for each in batches if each.sequence_ids[0] == named), named)

    def pop_above(
        self, mark: int, is_prepared: Callable[[Batch], bool], about: str
    ) -> Batch | None:
        """Like `pop_ready`, but leave out the messages at or below the segment's mark."""
        while not self._context.is_halted:
            batch = self.pop_ready(is_prepared)
            if batch is None or batch.sequence_ids[0] > mark:
                return batch
            self._leave_out(batch, mark, about)
        return None

    def _leave_out(self, batch: Batch, mark: int, about: str) -> None:
        context = self._context
        if not context.pending_sends.deduplicated:
            log.info("%s has sequence ids up to %d, so those are not sent again", about, mark)
        count = bisect_right(batch.sequence_ids, mark)
        if rest := len(batch.values) - count:
            batch, above = context.divider.into(batch, [0] * count + [1] * rest)
            self.ready.appendleft(above)
        context.pending_sends.left_out(batch)

    def _begin_batch(self, group: Group, since: float, options: EntryOptions | None) -> Batch:
        self._close_all()
        batch = super()._begin_batch(group, since, options)
        batch.sequence_ids = self._newest_ids = []
        return batch


def stop_at_a_gap(status: Status, context: ProducerContext) -> Callable[[Batch], None]:
    """Make what is to be called with a batch that has failed, though a resend could store it."""

    def on_gap(failed: Batch) -> None:
        if context.is_halted or status.is_closed:
            return
        assert failed.failure is not None
        first = min(batch.sequence_ids[0] for batch in context.pending_sends.pending)
        error = DagwatchError(
            f"{status.name} has stopped, since later ids would make the broker drop the resend of "
            f"a failed message; open it again, and send from sequence id {first} on. "
            f"The failure was: {failed.failure.why}"
        )
        error.__cause__ = failed.failure.cause
        context.is_halted = True
        # Its caller may be in the middle of failing more batches.
        context.timers.call_later(0, partial(status.fail, error))

    return on_gap


def _require_id(sequence_id: object) -> int:
    return require_int("sequence_id", sequence_id, 0, _GREATEST_ID)


def _with_id(message: OutgoingMessage, sequence_id: int) -> OutgoingMessage:
    deliver_at_ms = (message[OPTIONS] or _NO_OPTIONS).deliver_at_ms
    return with_options(message, EntryOptions(deliver_at_ms, sequence_id=sequence_id))


def _not_rising(number: int, before: int) -> str:
    return f"sequence id {number} is not above the one before, which is {before}"
