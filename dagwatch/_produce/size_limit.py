"""Finds out how large a batch may be, since a broker does not announce a topic's `maxMessageSize`.

The broker refuses an entry over that limit, and stores the entries behind it. Simply resending a
refused batch in pieces would therefore put its keys out of order. So the limit is found by trial:

1. A batch that is larger than any confirmed one goes *on trial*: nothing that could overtake it is
   written until it has its answer.
2. If it is stored, batches up to its size need no trial any more.
3. If it is refused, it is divided and sent again, and batches are half its size for a minute.

A single message cannot be divided, so it fails and later ones go on. Unless it is small, it has a
trial all the same: if its refusal were lost and a later entry stored, a broker that deduplicates
could confirm its resend without storing it. With `chunking` it does not fail, but is cut into
chunks of half the size, as often as need be. The size that passes is used for a minute.

A limit that is lowered while batches are in flight can refuse one that had no trial. `SizeRefusal`
deals with that.
"""

import math
import sys
from collections.abc import Iterable
from itertools import islice

import trio

from .._model.errors import DagwatchError
from .._model.routing import BUCKET_POINT_MASK
from .batch import MAX_BATCH_BYTES, Batch, Failure, passed_over
from .chunks import CHUNK_FIELDS_BYTES
from .memory_limit import BATCH_OVERHEAD_BYTES, MemoryLimit
from .messages import ANY_CHUNK_BYTES, SIZE, EntryOptions
from .packing import least_chunk_bytes
from .pending import PendingSends

# Hardly any topic's limit is lower.
SMALL_BATCH_BYTES = 1024
# A transaction's entries are written one at a time, so each costs a whole round trip.
_MAX_TRANSACTIONAL_BATCH_BYTES = 1024 * 1024
# A limit may be raised again, and trying a larger batch costs only a round trip.
_REMEMBER_A_REFUSAL_SECONDS = 60


class SizeLimit:
    """What a producer has learned about its topic's limit. All its segments share it."""

    def __init__(self) -> None:
        self.max_batch_bytes = MAX_BATCH_BYTES
        self._broker_limit = self._half_of_refused = sys.maxsize
        self._largest_confirmed = 0  # an entry's size on the wire, after compression
        self._refused_at = math.inf
        # The size of a chunk, with its metadata, that passed after larger ones were refused.
        self._passing_chunk, self._passing_chunk_until = 0, -math.inf

    def learn_broker_limit(self, limit: int) -> None:
        self._broker_limit = limit
        self._update()

    def most_bytes(self, batch: Batch) -> int:
        """How large this batch may be, which without a transaction is `max_batch_bytes`."""
        if batch.transaction is None:
            return self.max_batch_bytes
        return min(_MAX_TRANSACTIONAL_BATCH_BYTES, self._broker_limit, self._half_of_refused)

    def needs_trial(self, batch: Batch) -> bool:
        is_largest = batch.entry_bytes > self._largest_confirmed
        return is_largest and (len(batch.values) > 1 or batch.size > SMALL_BATCH_BYTES)

    def note_confirmed(self, batch: Batch) -> None:
        if batch.entry_bytes > self._largest_confirmed:
            self._largest_confirmed = batch.entry_bytes
        if batch.chunks is not None:
            self._note_chunks_confirmed(batch)
        is_limited = self._refused_at < math.inf
        if is_limited and trio.current_time() > self._refused_at + _REMEMBER_A_REFUSAL_SECONDS:
            self._half_of_refused, self._refused_at = sys.maxsize, math.inf
            self._update()

    def note_refused(self, batch: Batch) -> None:
        """Learn from a batch that the broker has refused for its size."""
        if batch.entry_bytes <= self._largest_confirmed:  # the limit has been lowered
            self._largest_confirmed = 0
        if len(batch.values) > 1:
            self._half_of_refused = min(self._half_of_refused, batch.size // 2)
            self._refused_at = trio.current_time()
            self._update()

    def chunk_bytes(self, batch: Batch, broker_limit: int) -> int:
        """How much payload each chunk of a message may have, if an entry may have that limit."""
        options = batch.options
        assert options is not None
        assert options.packed is not None
        assert options.chunk_bytes is not None
        header_bytes = options.packed.header_bytes + CHUNK_FIELDS_BYTES
        most = min(options.chunk_bytes, broker_limit - header_bytes)
        least = least_chunk_bytes(len(options.packed.payload), header_bytes)
        passing = self._passing_chunk - header_bytes
        is_known = trio.current_time() <= self._passing_chunk_until and passing >= least
        # If not even the least fits, the entry is found too large, and its message fails.
        return max(min(most, passing) if is_known else most, least)

    def _update(self) -> None:
        self.max_batch_bytes = min(MAX_BATCH_BYTES, self._broker_limit, self._half_of_refused)

    def _note_chunks_confirmed(self, batch: Batch) -> None:
        options = batch.options
        if options and options.packed and batch.chunks and options.chunk_bytes != ANY_CHUNK_BYTES:
            header_bytes = options.packed.header_bytes + CHUNK_FIELDS_BYTES
            self._passing_chunk = batch.chunks.chunk_bytes + header_bytes
            self._passing_chunk_until = trio.current_time() + _REMEMBER_A_REFUSAL_SECONDS


def cut_smaller(batch: Batch) -> bool:
    """Have a message go in chunks of half the size. Returns False if they can be no smaller."""
    options, value_bytes = batch.options or EntryOptions(), len(batch.values[0] or b"")
    if batch.chunks is None or options.packed is None:
        refused = total = min(value_bytes, batch.entry_bytes)  # the entry may be compressed
        header_bytes = batch.size - value_bytes
    else:
        refused, total = batch.chunks.chunk_bytes, len(options.packed.payload)
        header_bytes = options.packed.header_bytes + CHUNK_FIELDS_BYTES
    if refused <= (least := least_chunk_bytes(total, header_bytes)):
        return False
    batch.options = options._replace(chunk_bytes=max((refused + 1) // 2, least))
    return True


class BatchDivider:
    """Moves the messages of a batch into smaller batches, which their receipts then follow."""

    def __init__(self, pending_sends: PendingSends, memory: MemoryLimit) -> None:
        self._pending_sends, self._memory = pending_sends, memory

    def by_size(self, batch: Batch, most_bytes: int) -> list[Batch]:
        """Divide into pieces of at most `most_bytes`. A larger message gets a piece to itself."""
        numbers, piece, filled = [], 0, 0
        for message in batch.messages():
            size = message[SIZE]
            if filled and filled + size > most_bytes:
                piece, filled = piece + 1, 0
            filled += size
            numbers.append(piece)
        return self.into(batch, numbers)

    def into(self, batch: Batch, numbers: list[int]) -> list[Batch]:
        """Move each message to the piece of its number. The numbers run from 0, without gaps."""
        pieces = [Batch(batch.group, batch.since, None) for _ in range(max(numbers) + 1)]
        locations = []
        for number, (value, key, _, key_hash, extras, size, _) in zip(
            numbers, batch.messages(), strict=True
        ):
            piece, point = pieces[number], (key_hash or 0) & BUCKET_POINT_MASK
            locations.append((piece, len(piece.values)))
            if extras:
                piece.extras[len(piece.values)] = extras
            piece.values.append(value)
            piece.keys.append(key)
            piece.least_point = min(piece.least_point, point)
            piece.greatest_point = max(piece.greatest_point, point)
            piece.size += size
        ids = iter(batch.sequence_ids)  # a batch that has any is divided only into runs
        for piece in pieces:
            piece.sequence_ids = tuple(islice(ids, len(piece.values)))
            piece.inherits_doubt, piece.has_other_keys = batch.maybe_stored, batch.has_other_keys
            piece.options = batch.options
            self._pending_sends.track(piece)
            self._memory.used += piece.memory - BATCH_OVERHEAD_BYTES
        self._pending_sends.moved(batch, locations)
        return pieces


class SizeRefusal:
    """The batches that were in flight on a segment when the broker refused one for its size.

    Nothing new is written until each has its answer. Usually the refused batch was on trial, so
    nothing with its keys was written behind it. But after a limit is lowered some batches were. If
    the broker has stored those, the messages that they overtook must fail, to keep key order.
    """

    def __init__(
        self, in_flight: Iterable[Batch], pending_sends: PendingSends, divider: BatchDivider
    ) -> None:
        self.refused: dict[Batch, DagwatchError] = {}
        # Their keys are kept here, because a batch drops its own once it is stored.
        self._in_flight = [(batch, batch.routing_keys()) for batch in in_flight]
        self._pending_sends, self._divider = pending_sends, divider

    def settle(self) -> list[Batch]:
        """Fail what was overtaken. Returns the batches that have no outcome yet, oldest first."""
        left: list[Batch] = []
        stored_later: set[bytes | None] = set()
        is_passed = False  # by any later batch
        for batch, keys in reversed(self._in_flight):
            may_be_stored = batch.writes > 0
            if batch in self.refused and not batch.done:
                if batch.sequence_ids and is_passed:  # a broker would now drop its pieces
                    self._pending_sends.fail(batch, passed_over(self.refused[batch]))
                else:
                    left += self._fail_overtaken(batch, stored_later)
            elif not batch.done:
                left.append(batch)
            if may_be_stored:
                is_passed = True
                stored_later.update(key for key in keys if key is not None)
        return left[::-1]

    def _fail_overtaken(self, batch: Batch, overtaken: set[bytes | None]) -> list[Batch]:
        """Fail the messages with these keys. Returns a batch of the others, if there are any."""
        cause, fails = self.refused[batch], [int(key in overtaken) for key in batch.routing_keys()]
        # It is sent again under a new sequence id, so earlier writes can no longer be looked for.
        batch.inherits_doubt, batch.writes = batch.maybe_stored, 0
        if not any(fails):
            return [batch]
        *others, lost = [batch] if all(fails) else self._divider.into(batch, fails)
        why = f"its batch met a lowered limit, and a later message of its key went ahead; {cause}"
        self._pending_sends.fail(lost, Failure(why, cause, retryable=True))
        return others
