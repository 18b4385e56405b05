"""Follows every batch to its one outcome, and sees to it that each failure reaches a caller.

A batch is pending from its first message until it is stored, fails, or moves its messages to other
batches. It fails at the latest at its deadline, whichever segment holds it by then.

Each failed message is reported to `on_event` at once. It is then *unraised*, until `send` or
`Receipt.wait` raises it. A flush or a close raises the first unraised failure, and counts the rest.
A failure in a transaction is never unraised: it aborts that, whose block then raises.

A caller on another thread may be interrupted while an error is on its way to it. So it is given a
`DeferredError`, and the failure stays unraised until the very statement that raises it.
"""

import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter

import trio

from .._model.errors import SendError
from .._model.events import SendFailed
from .._model.log import log
from .._net.timers import Timer, Timers
from .._session.status import Status
from .batch import Batch, Failure
from .memory_limit import BATCH_OVERHEAD_BYTES, MemoryLimit
from .messages import KEY, VALUE, OutgoingMessage, key_as_text

_WARNING_INTERVAL_SECONDS = 10
# Of failed batches, this much is kept so that `flush` can hand back a failed message.
_FAILURES_KEPT_BYTES = 1024 * 1024
# All flushes defer under this one key, so that of two that overlap only the first raises.
_FLUSH = object()


class DeferredError:
    """A failure for a caller on another thread, which raises it with `raise deferred.take()`.

    `take` is an atomic `dict.pop` with no Python code around it, so that nothing can come between
    marking the failure as raised and raising it.
    """

    def __init__(self, untaken: dict[object, SendError], key: object, error: SendError) -> None:
        untaken[key] = error
        self.take: Callable[[], SendError] = partial(untaken.pop, key, error)
        self._untaken, self._key = untaken, key

    @property
    def is_taken(self) -> bool:
        return self._key not in self._untaken


class PendingSends:
    """The batches of a producer that have no outcome, its counters, and its unraised failures."""

    def __init__(
        self, status: Status, timers: Timers, memory: MemoryLimit, send_timeout: float | None
    ) -> None:
        self.sent = self.failed = self.possible_duplicates = self.deduplicated = 0
        self.pending: dict[Batch, None] = {}
        self.timeout = math.inf if send_timeout is None else send_timeout
        # Deadlines this close together count as one, which keeps them cheap.
        self.granularity = 0 if send_timeout is None else send_timeout / 1000
        self.on_expiry: Callable[[], None] = lambda: None
        self.on_gap: Callable[[Batch], None] = lambda _: None  # see sequence_ids.py
        self._status, self._timers, self._memory = status, timers, memory
        self._timer, self._timer_due = Timer(), math.inf
        self._unraised = _Unraised()
        self._untaken: dict[object, SendError] = {}  # the deferred errors that are not yet taken
        self._raised_by_close: SendError | None = None
        self._next_warning = -math.inf

    def track(self, batch: Batch) -> None:
        """Begin to follow a new batch. Whoever adds messages to it counts their memory."""
        self.pending[batch] = None
        self._memory.used += BATCH_OVERHEAD_BYTES
        self._memory.reserved += batch.reserved
        self._watch_deadline(batch.since + self.timeout)

    def oldest(self) -> Batch | None:
        """The batch with the oldest message. After a move, that need not be the first to begin."""
        return min(self.pending, key=attrgetter("since"), default=None)

    def stored(self, batch: Batch, position: tuple[int, int, int] | None) -> None:
        batch.position = position
        self.sent += len(batch.values)
        self._finish(batch)
        self._memory.admit_waiters()

    def left_out(self, batch: Batch) -> None:
        """End a batch that its segment has already."""
        self.deduplicated += len(batch.values)
        self._finish(batch)
        self._memory.admit_waiters()

    def moved(self, batch: Batch, locations: list[tuple[Batch, int]]) -> None:
        """End a batch whose messages are now in other batches, at these indexes."""
        batch.moved_to = locations
        self._finish(batch)

    def fail(self, batch: Batch, failure: Failure) -> None:
        """Fail every message of a batch, and release its memory.

        The caller must admit the waiters, once it has removed the batch from its accumulator.
        """
        if (transaction := batch.transaction) is None:
            self._report(batch, failure)
            self._unraised.add(batch)
            if batch.sequence_ids and failure.retryable:
                self.on_gap(batch)
        else:
            transaction.note_failure(is_unanswered=batch.writes > 0)
            batch.writes, batch.failure = 0, failure  # the abort undoes any write
            if transaction.error is None:
                self._report(batch, failure)
                transaction.abort(str(error := self._error(batch, 0)), error)
            else:
                self.failed += len(batch.values)
            failure.aborted = transaction.error
        self._finish(batch)

    def refuse(self, messages: list[OutgoingMessage], failure: Failure) -> SendError:
        """Fail messages that never entered the buffer. Returns the error to raise for them all."""
        batch = Batch(0, math.inf, None)
        batch.values = [message[VALUE] for message in messages]
        batch.keys = [message[KEY] for message in messages]
        self._report(batch, failure)
        error = self._error(batch, 0)
        if len(messages) > 1:
            error.add_note(f"nor were the {len(messages) - 1:,} messages after it")
        return error

    def timed_out(self, what: str) -> Failure:
        """The failure for a `send_timeout`, which names what the producer was waiting for."""
        obstacle = self._status.waiting_for or "the broker sent no receipt"
        return Failure(f"{what} within {self.timeout:g} s; {obstacle}", None, True)

    def error_to_raise(self, batch: Batch, index: int) -> SendError:
        """The error of a failed message, which counts as raised from now on."""
        assert batch.failure is not None
        if index not in batch.failure.raised:
            batch.failure.raised.add(index)
            batch.failure.on_raised(batch)
        return self._error(batch, index)

    def defer(self, error: SendError) -> DeferredError:
        """Let a result of `error_to_raise` count as unraised again, until its caller takes it."""
        return DeferredError(self._untaken, object(), error)

    def defer_unraised(self) -> DeferredError | None:
        """`take_unraised`, for a flush on another thread."""
        error = self.take_unraised()
        for key in self._untaken.copy().keys() - {_FLUSH}:  # the error stands for these too
            self._untaken.pop(key, None)
        return None if error is None else DeferredError(self._untaken, _FLUSH, error)

    def take_unraised_for_close(self) -> SendError | None:
        """`take_unraised`, for a close. A flush that the close cuts short raises the same."""
        self._raised_by_close = self.take_unraised()
        return self._raised_by_close

    def take_unraised(self) -> SendError | None:
        """The first failure that no call has raised. It then stands for all the others."""
        if self._raised_by_close is not None:
            return self._raised_by_close
        unraised, self._unraised = self._unraised, _Unraised()
        untaken = list(self._untaken.copy().values())  # other threads may be taking some
        if not (count := len(untaken) + unraised.count):
            return None
        if untaken:
            error = untaken[0]
        elif first := unraised.first():
            error = self._error(*first)
        else:
            unknown = f"a message for {self._status.topic} failed, among too many to keep"
            error = SendError(unknown, key=None, value=None, maybe_stored=True, retryable=False)
        if count > 1:
            error.add_note(f"{count - 1:,} more failed; on_event is told of each")
        return error

    def _report(self, batch: Batch, failure: Failure) -> None:
        batch.failure = failure
        self.failed += len(batch.values)
        if trio.current_time() >= self._next_warning:
            self._next_warning = trio.current_time() + _WARNING_INTERVAL_SECONDS
            log.warning("%s (%d failed so far)", self._error(batch, 0), self.failed)
        if self._status.has_on_event:
            for index in range(len(batch.values)):
                self._status.emit(SendFailed, error=self._error(batch, index))

    def _error(self, batch: Batch, index: int) -> SendError:
        assert batch.failure is not None
        fate = "may have been stored" if batch.maybe_stored else "was not stored"
        error = SendError(
            f"a message for {self._status.topic} {fate}: {batch.failure.why}",
            key=key_as_text(batch.keys[index]),
            value=batch.values[index],
            maybe_stored=batch.maybe_stored,
            retryable=batch.failure.retryable,
        )
        error.__cause__ = batch.failure.cause
        return error

    def _finish(self, batch: Batch) -> None:
        del self.pending[batch]
        self._memory.used -= batch.memory
        self._memory.reserved -= batch.reserved
        batch.done, batch.make_ready = True, None
        batch.options = batch.chunks = None  # they may hold a compressed copy of its message
        if batch.failure is None or batch.failure.aborted:
            # A receipt that the caller keeps must not keep the messages alive.
            batch.values, batch.keys, batch.extras, batch.sequence_ids = [], [], {}, ()
        if (waiters := batch.waiters) is not None:
            batch.waiters = None
            for wake in waiters:
                wake()
        if not self.pending:
            self._status.wake()

    def _watch_deadline(self, deadline: float) -> None:
        """Keep the one timer at the earliest deadline of all pending batches."""
        if deadline < self._timer_due:
            self._timer.cancel()
            self._timer_due = deadline
            self._timer = self._timers.call_later(deadline - trio.current_time(), self._expire)

    def _expire(self) -> None:
        limit = max(self._timer_due, trio.current_time()) + self.granularity
        for batch in [batch for batch in self.pending if batch.since + self.timeout <= limit]:
            what = "it was not confirmed" if batch.maybe_stored else "it could not be sent"
            self.fail(batch, self.timed_out(what))
        self._timer_due = math.inf
        if oldest := self.oldest():
            self._watch_deadline(oldest.since + self.timeout)
        self.on_expiry()
        self._memory.admit_waiters()


class _Unraised:
    """Counts the failures that no call has raised, and keeps their first and last batches."""

    def __init__(self) -> None:
        self.count = 0
        self._batches: dict[Batch, None] = {}
        self._bytes = 0

    def add(self, batch: Batch) -> None:
        assert batch.failure is not None
        batch.failure.on_raised = self._discount
        self.count += len(batch.values)
        if self._bytes > _FAILURES_KEPT_BYTES and len(self._batches) > 1:
            self._forget(next(reversed(self._batches)))
        self._batches[batch] = None
        self._bytes += batch.memory

    def first(self) -> tuple[Batch, int] | None:
        for batch in self._batches:
            for index in range(len(batch.values)):
                if batch.failure and index not in batch.failure.raised:
                    return batch, index
        return None

    def _discount(self, batch: Batch) -> None:
        self.count -= 1
        if (
            batch in self._batches
            and batch.failure
            and len(batch.failure.raised) == len(batch.values)
        ):
            self._forget(batch)

    def _forget(self, batch: Batch) -> None:
        del self._batches[batch]
        self._bytes -= batch.memory
