"""Divides batches that are too large for their topic, and keeps each key in order meanwhile."""

from collections.abc import Iterable

from .._model.errors import DagwatchError
from .._model.routing import BUCKET_POINT_MASK
from .batch import BATCH_OVERHEAD_BYTES, Batch, Failure
from .memory_limit import MemoryLimit
from .pending import PendingSends


class Divider:
    def __init__(self, pending_sends: PendingSends, memory: MemoryLimit) -> None:
        self._pending_sends, self._memory = pending_sends, memory

    def by_size(self, batch: Batch, most_bytes: int) -> list[Batch]:
        """A message that exceeds `most_bytes` gets a piece to itself."""
        numbers, piece, filled = [], 0, 0
        for *_, size in batch.drafts():
            if filled and filled + size > most_bytes:
                piece, filled = piece + 1, 0
            filled += size
            numbers.append(piece)
        return self.into(batch, numbers)

    def into(self, batch: Batch, numbers: list[int]) -> list[Batch]:
        """Move each message to the piece of its number. The numbers run from 0, without gaps."""
        pieces = [Batch(batch.group, batch.deadline, None) for _ in range(max(numbers) + 1)]
        places = []
        for number, (value, key, key_hash, extras, size) in zip(
            numbers, batch.drafts(), strict=True
        ):
            piece, point = pieces[number], (key_hash or 0) & BUCKET_POINT_MASK
            places.append((piece, len(piece.values)))
            if extras:
                piece.extras[len(piece.values)] = extras
            piece.values.append(value)
            piece.keys.append(key)
            piece.least_point = min(piece.least_point, point)
            piece.greatest_point = max(piece.greatest_point, point)
            piece.size += size
        for piece in pieces:
            piece.inherits_doubt = batch.maybe_stored
            self._pending_sends.track(piece)
            self._memory.used += piece.memory - BATCH_OVERHEAD_BYTES
        self._pending_sends.moved(batch, places)
        return pieces


class Setback:
    """The batches that a lane had under way when the broker refused one for its size.

    The lane writes nothing new until each has its answer. Usually none of the same keys was written
    behind the refused one. But after a limit is lowered some were, and if the broker stored those,
    the messages that they overtook must fail.
    """

    def __init__(
        self, under_way: Iterable[Batch], pending_sends: PendingSends, divider: Divider
    ) -> None:
        self.refused: dict[Batch, DagwatchError] = {}
        # With their keys, which a batch lets go of once it is stored.
        self._under_way = [(batch, batch.keys) for batch in under_way]
        self._pending_sends, self._divider = pending_sends, divider

    def settle(self) -> list[Batch]:
        """Fail what was overtaken. Returns the batches that have no outcome yet, oldest first."""
        left: list[Batch] = []
        stored_later: set[bytes | None] = set()
        for batch, keys in reversed(self._under_way):
            may_be_stored = batch.writes > 0
            if batch in self.refused and not batch.done:
                left += self._spare_the_rest(batch, stored_later)
            elif not batch.done:
                left.append(batch)
            if may_be_stored:
                stored_later.update(key for key in keys if key is not None)
        return left[::-1]

    def _spare_the_rest(self, batch: Batch, overtaken: set[bytes | None]) -> list[Batch]:
        cause, fails = self.refused[batch], [int(key in overtaken) for key in batch.keys]
        # It is sent again under a new sequence id, so earlier writes can no longer be looked for.
        batch.inherits_doubt, batch.writes = batch.maybe_stored, 0
        if not any(fails):
            return [batch]
        *spared, lost = [batch] if all(fails) else self._divider.into(batch, fails)
        why = f"its batch met a lowered limit, and a later message of its key went ahead; {cause}"
        self._pending_sends.fail(lost, Failure(why, cause, retryable=True))
        return spared
