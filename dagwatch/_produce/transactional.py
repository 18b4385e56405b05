"""A producer's sends in transactions.

They take the same way as any message, with these differences:

    in a batch    It has messages of one transaction only. It lingers for longer, since no consumer
                  can see it before the commit, and each entry costs the broker a metadata write.
    in flight     It has its segment to itself, like a message in chunks. Entries that wait for
                  their metadata writes together are stored in any order.
    in doubt      It is never written twice. Deduplication knows nothing of transactions, and an
                  open one hides its entries from seal recovery. So the transaction aborts.
    failed        That aborts the transaction, whose error is then the only one that is raised.
    aborted       An entry that reaches its segment together with ABORT can be stored as open, and
                  holds back all that follows until ABORT comes again. So ABORT waits for the
                  answer to an entry in flight, and is repeated later if none has come.

A commit covers every call that did not raise. A caller on another thread first takes the current
`StagedMessages`, then checks that the transaction is open, and then adds to them. The commit, for
its part, ends the open stage before it has those routed. So an `add` is either covered or refused.
Until the producer has joined the transaction, a commit would not ask it. So such a caller waits in
the buffer's line instead, and the I/O thread joins as the call arrives there.
"""

from typing import TYPE_CHECKING

import trio

from .._model.errors import ClosedError, DagwatchError, TransactionAbortedError
from .._net.timers import Timer
from .._session.pool import ConnectionPool
from .._transactions.participant import Outcome, Participant
from .._transactions.transaction import Transaction, require_transaction
from .batch import Batch, Failure
from .context import ProducerContext
from .messages import EntryOptions
from .router import Router
from .staging import Waiter

if TYPE_CHECKING:
    from .buffer import SendBuffer

# Long enough for most transactions to reach their commit, and so need one entry for each bucket.
_LINGER_SECONDS = 0.05
# An abort's inputs come again only after its ABORT, so that must not wait long for a receipt.
_AWAIT_RECEIPT_SECONDS = 2


class OpenTransactions:
    """The transactions that a producer has sent in, until they end."""

    def __init__(
        self, pool: ConnectionPool, buffer: "SendBuffer", context: ProducerContext, router: Router
    ) -> None:
        self.sends: dict[Transaction, TransactionalSends] = {}  # any thread may look one up
        self._pool, self._buffer, self._context, self._router = pool, buffer, context, router
        context.on_recovery = self._abort_those_on

    def require_open(self, transaction: object) -> Transaction:
        """Check a `transaction=` argument. Any thread may call it."""
        checked = require_transaction(transaction, self._pool)
        checked._check_open()
        return checked

    def sends_in(self, transaction: object) -> "TransactionalSends":
        """The producer's part in an open transaction. Any thread may ask; a `join` must follow."""
        checked = self.require_open(transaction)
        return self.sends.get(checked) or self.sends.setdefault(
            checked, TransactionalSends(checked, self._buffer, self._context, self._router)
        )

    def abort_all(self, reason: str, cause: DagwatchError | None = None) -> None:
        for sends in list(self.sends.values()):
            sends.abort(reason, cause)

    def _abort_those_on(self, segment_id: int) -> None:
        """An open transaction hides the end of a segment, and may itself wait for its recovery."""
        for sends in list(self.sends.values()):
            if segment_id in sends.segments:
                sends.abort(f"segment {segment_id} was sealed with other sends in doubt")


def give_up_send(transaction: Transaction) -> DagwatchError | None:
    """Abort, since a `send` has ended without its outcome. Returns the transaction's error."""
    transaction._abort("a send was cancelled or timed out before it had its receipt")
    return transaction._error


class TransactionalSends(Participant):
    """A producer's part in one transaction.

    Any thread may use `options`, `has_joined` and `check_open`.
    """

    def __init__(
        self,
        transaction: Transaction,
        buffer: "SendBuffer",
        context: ProducerContext,
        router: Router,
    ) -> None:
        self.options = EntryOptions(transaction=self)  # which all its messages share
        self.txn_id = transaction._id
        self.check_open, self.abort = transaction._check_open, transaction._abort
        self.has_joined = False
        self.error: TransactionAbortedError | None = None
        self.segments: set[int] = set()  # those that it has written to
        self._transaction, self._buffer = transaction, buffer
        self._context, self._router = context, router
        self._is_committing = self._has_stopped_waiting = False
        self._timer = Timer()

    def join(self) -> None:
        """Take part in the transaction, unless it does already. Raises if that comes too late."""
        if not self.has_joined:
            try:
                self.check_open()
                self._buffer.status.check_open()
            except DagwatchError:
                self._forget()
                raise
            self._transaction._join(self._buffer, lambda: self)
            self.has_joined = True

    def admit(self) -> DagwatchError | None:
        """A call has arrived in the buffer's line. Returns its error if it has come too late."""
        try:
            self.join()
        except DagwatchError as error:
            return error
        if self.error is None and self._is_committing:
            return ClosedError(
                f"a message was not sent, since the block of transaction {self.txn_id} had ended"
            )
        return self.error

    def begin_staging(self) -> None:
        """Stage a busy trio caller's next messages, which then need no check of their own."""
        if self.error is None and not self._is_committing:
            self._buffer.begin_staging(self._transaction, self.options)

    def linger_on(self) -> None:
        """See to it that a new batch is written in time, or dropped if it has come too late."""
        if not self._timer.pending:
            linger = min(_LINGER_SECONDS, self._context.pending_sends.timeout / 10)
            delay = 0 if self.error else max(linger, self._context.options.linger)
            self._timer = self._context.timers.call_later(delay, self._end_lingering)

    def note_failure(self, *, is_unanswered: bool) -> None:
        """One of its batches is about to fail, perhaps without an answer to its write."""
        if is_unanswered or self._has_stopped_waiting:
            self._transaction._abort_again_later()

    async def store_sends(self) -> None:
        self._buffer.retire_staging()
        self._is_committing = True
        self._buffer.join_line(waiter := Waiter([]))  # behind the calls that wait for room
        await self._buffer.wait_in_line(waiter)
        await self._wait_for_batches()

    def note_abort(self, error: TransactionAbortedError) -> None:
        # A failing batch may be the cause, so the accumulators must not be changed just now.
        self.error = error
        self._buffer.stop_staging_for(self._transaction)
        self._timer.cancel()
        self.linger_on()

    async def prepare_abort(self) -> None:
        with trio.move_on_after(_AWAIT_RECEIPT_SECONDS) as waiting:
            await self._wait_for_batches()
        if waiting.cancelled_caught:
            self._has_stopped_waiting = True
            self._transaction._abort_again_later()

    def end(self, outcome: Outcome) -> None:
        self._forget()

    def _forget(self) -> None:
        self._buffer.transactions.sends.pop(self._transaction, None)

    def _batches(self) -> list[Batch]:
        return [each for each in self._context.pending_sends.pending if each.transaction is self]

    async def _wait_for_batches(self) -> None:
        while batches := self._batches():  # a seal or a refusal for size makes new ones
            for batch in batches:
                await batch.wait()

    def _end_lingering(self) -> None:
        if self.error is None:
            for batch in self._batches():
                batch.flush()
            return
        self._buffer.refuse_waiters_of(self, self.error)
        for batch in self._batches():
            if not self._router.is_in_flight(batch):
                self._context.lingering.pop(batch, None)
                self._context.pending_sends.fail(batch, Failure(self.error.reason, None, True))
        self._router.drop_done()
        self._context.memory.admit_waiters()
