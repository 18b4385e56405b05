"""A transaction, and the order of the steps that end it."""

import enum
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar, cast

import trio

from .._model.errors import ClosedError, TransactionAbortedError, TransactionUnknownError
from .._protocol.codes import TxnAction
from .._session.pool import ConnectionPool
from .coordinator import Coordinator, TxnId
from .participant import Outcome, Participant

ParticipantT = TypeVar("ParticipantT", bound=Participant)


class Stage(enum.IntEnum):
    """How far a transaction has come. It only moves forward, and an abort skips stages."""

    OPEN = enum.auto()
    PREPARING = enum.auto()  # its block is left; its sends are awaited, and then its acks
    COMMITTING = enum.auto()  # COMMIT may have been written, so the client cannot abort it
    ABORTING = enum.auto()
    ENDED = enum.auto()


class Transaction:
    """Sends and acks that take effect together, or not at all.

    Get one from `Client.open_transaction`, and pass it as `transaction=`.
    """

    def __init__(
        self, pool: ConnectionPool, coordinator: Coordinator, txn_id: TxnId, lifetime: float
    ) -> None:
        self._pool, self._coordinator, self._id = pool, coordinator, txn_id
        self._stage = Stage.OPEN
        self._error: TransactionAbortedError | None = None  # set once it cannot commit any more
        self._outcome: Outcome | None = None
        self._is_given_up = False  # by the application
        self._participants: dict[object, Participant] = {}
        self._preparing = trio.CancelScope()
        self._decided, self._ended = trio.Event(), trio.Event()
        self._timer = pool.timers.call_later(lifetime, lambda: self._abort("its lifetime is over"))

    def abort(self) -> None:
        """Undo its sends and acks, and let its block end quietly."""
        self._is_given_up = True
        self._abort("the application aborted it")

    # What producers and consumers call.

    def _check_owner(self, pool: ConnectionPool) -> None:
        """Raise unless it belongs to the client with this pool. Any thread may call it."""
        if pool is not self._pool:
            raise ValueError("the transaction belongs to another client")

    def _check_open(self) -> None:
        """Raise unless it takes more sends and acks. Any thread may call it."""
        if self._error is not None and not self._is_given_up:
            raise self._error.with_traceback(None)
        if self._stage is not Stage.OPEN:
            raise ClosedError(f"transaction {self._id} has ended; use it inside its block")

    def _join(self, owner: object, new: Callable[[], ParticipantT]) -> ParticipantT:
        """The participant of a producer or consumer, which `new` makes at the first call.

        One that joins late is told at once of an abort and of an end that it has missed.
        """
        if owner not in self._participants:
            participant = self._participants[owner] = new()
            if self._error is not None:
                participant.note_abort(self._error)
            if self._outcome is not None:
                participant.end(self._outcome)
        return cast(ParticipantT, self._participants[owner])

    def _abort(self, reason: str, cause: BaseException | None = None) -> None:
        """Make sure that it never commits. It does nothing once COMMIT may have been written."""
        if self._stage < Stage.COMMITTING:
            self._stage = Stage.ABORTING
            self._error = TransactionAbortedError(
                f"transaction {self._id} was aborted: {reason}", reason=reason
            )
            self._error.__cause__ = cause
            self._preparing.cancel()
            self._decided.set()
            for participant in list(self._participants.values()):
                participant.note_abort(self._error)

    # Ending it.

    async def _run(self) -> None:
        await self._decided.wait()
        with self._preparing:
            await trio.lowlevel.checkpoint_if_cancelled()
            for participant in list(self._participants.values()):
                await participant.store_sends()
            for participant in list(self._participants.values()):
                await participant.send_acks()
        self._timer.cancel()
        if self._error is None:
            self._stage = Stage.COMMITTING
            self._outcome = await self._coordinator.end(self._id, TxnAction.COMMIT)
        else:
            for participant in list(self._participants.values()):
                await participant.prepare_abort()
            await self._coordinator.end(self._id, TxnAction.ABORT)
            self._outcome = Outcome.ABORTED
        self._stage = Stage.ENDED
        for participant in list(self._participants.values()):
            participant.end(self._outcome)
        self._ended.set()


def require_transaction(transaction: object, pool: ConnectionPool) -> Transaction:
    """Check a `transaction=` argument, whatever its stage. Any thread may call it."""
    if not isinstance(transaction, Transaction):
        raise TypeError(f"transaction must be a Transaction, not {type(transaction).__name__}")
    transaction._check_owner(pool)
    return transaction


@asynccontextmanager
async def run_transaction(
    pool: ConnectionPool, coordinator: Coordinator, lifetime: float
) -> AsyncIterator[Transaction]:
    transaction = Transaction(pool, coordinator, await coordinator.begin(lifetime), lifetime)
    pool.start_soon(transaction._run)
    try:
        yield transaction
    except BaseException as error:
        transaction._abort(f"its block raised {type(error).__name__}")
        transaction._is_given_up = True
        with trio.move_on_after(0.8, shield=True):
            await transaction._ended.wait()
        raise
    transaction._stage = max(transaction._stage, Stage.PREPARING)
    transaction._decided.set()
    with trio.move_on_after(lifetime + pool.settings.request_timeout):
        await transaction._ended.wait()
    was_given_up, transaction._is_given_up = transaction._is_given_up, True
    if transaction._error is not None:
        if not was_given_up:
            raise transaction._error
    elif transaction._outcome is Outcome.ABORTED:
        raise TransactionAbortedError("the broker aborted it", reason="the broker aborted it")
    elif transaction._outcome is not Outcome.COMMITTED:
        raise TransactionUnknownError(f"the commit of {transaction._id} went unanswered")
