"""A client's transactions, and the `async with` block around each."""

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial

import trio

from .._model.arguments import require_seconds
from .._model.errors import DagwatchError
from .._session.lifecycle import closing_limit, is_interruption
from .._session.pool import ConnectionPool
from .._session.status import Status, Wait
from .coordinator import Coordinator, Request, TxnId
from .participant import Outcome
from .spare import FRESH_SECONDS, Spare
from .transaction import Transaction, note_outcome, raise_unless_committed

# A transaction that a crash leaves open holds back its segments for its whole lifetime.
_LONGEST_LIFETIME_SECONDS = 24 * 3600


class Transactions:
    """Those of one client that the broker has not ended. One can outlast its block."""

    def __init__(self, pool: ConnectionPool, status: Status) -> None:
        self._pool, self._status = pool, status
        self._coordinator = Coordinator(pool, status)
        self._unended: dict[Transaction, None] = {}
        self._beginning: set[trio.CancelScope] = set()
        self._spare: Spare | None = None
        self._last_began = -math.inf  # when the block began that has last committed

    def open(self, lifetime: float) -> AbstractAsyncContextManager[Transaction]:
        if require_seconds("lifetime", lifetime) > _LONGEST_LIFETIME_SECONDS:
            most = f"{_LONGEST_LIFETIME_SECONDS:,}"
            raise ValueError(f"lifetime is in seconds, and at most {most}, not {lifetime}")
        return self._block(lifetime)

    def waits(self) -> Iterator[Wait]:
        for request in self._coordinator.unanswered:
            yield Wait(request.since, None, request.explain())

    def abort_all(self, cause: DagwatchError | None) -> None:
        """The client closes, or `cause` has stopped it. A commit that is under way goes on."""
        for scope in self._beginning:
            scope.cancel()
        if self._spare is not None:
            self._spare.discard()
        for transaction in list(self._unended):
            transaction._abort(str(cause or "its client was closed"), cause)

    async def wait_for_all(self) -> None:
        for transaction in list(self._unended):
            await transaction._ended.wait()
        if self._spare is not None:
            await self._spare.is_gone.wait()

    def abandon_all(self, cause: DagwatchError | None) -> None:
        """The client has stopped, so no more answers will come."""
        self.abort_all(cause)
        for transaction in list(self._unended):
            transaction._end(Outcome.UNKNOWN)

    @asynccontextmanager
    @trio.lowlevel.enable_ki_protection
    async def _block(self, lifetime: float) -> AsyncIterator[Transaction]:
        """It holds no cancel scope over the body, so it may be left in another task."""
        transaction = await self._begin(lifetime)
        if (began := trio.current_time()) - self._last_began < FRESH_SECONDS:
            self._begin_ahead(lifetime)
        try:
            yield transaction
            await trio.lowlevel.checkpoint_if_cancelled()
            transaction._ask_to_commit()
            await transaction._decided.wait()
            if transaction._error is not None:
                await self._await_the_end(transaction, quick=False)
        except BaseException as error:
            transaction._abort(f"its block was left by {type(error).__name__}")
            # The body's exception wins. A cancellation that is dropped here is raised again later.
            with suppress(trio.Cancelled):
                await self._await_the_end(transaction, quick=is_interruption(error))
            note_outcome(transaction, error)
            raise
        finally:
            transaction._block_has_ended = True
        raise_unless_committed(transaction)
        self._last_began = began

    async def _begin(self, lifetime: float) -> Transaction:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._status.check_open()
        request = Request("a new transaction")
        begun = None
        # It has no time limit, since a batch that is in no transaction would not come again.
        with trio.CancelScope() as scope:
            self._beginning.add(scope)
            try:
                begun = await self._get_id(request, lifetime)
            finally:
                self._beginning.remove(scope)
        self._status.check_open()
        assert begun is not None  # only the end of the client cancels the scope
        txn_id, deadline = begun
        transaction = Transaction(self._pool, self._coordinator, txn_id, lifetime, deadline)
        self._unended[transaction] = None
        self._pool.start_soon(partial(self._run, transaction))
        return transaction

    async def _get_id(self, request: Request, lifetime: float) -> tuple[TxnId, float]:
        if self._spare is not None and (txn_id := await self._spare.take(lifetime)):
            return txn_id, trio.current_time() + lifetime
        return await self._coordinator.begin(request, lifetime)

    def _begin_ahead(self, lifetime: float) -> None:
        if self._spare is None or self._spare.is_gone.is_set():
            self._spare = Spare(self._pool, self._coordinator, lifetime)

    @trio.lowlevel.enable_ki_protection
    async def _run(self, transaction: Transaction) -> None:
        await transaction._run()
        del self._unended[transaction]

    async def _await_the_end(self, transaction: Transaction, *, quick: bool) -> None:
        """Wait as long as a close does. The transaction's own task goes on after that."""
        with closing_limit(self._pool, quick=quick):
            await transaction._ended.wait()
