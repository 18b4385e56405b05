"""A transaction, and the order of the steps that end it.

    OPEN --> PREPARING --> COMMITTING --> ENDED
      |          |                          ^
      +----------+-------> ABORTING --------+

A broker's commit checks nothing: it succeeds after a failed send, a refused ack or the deadline. So
the client sends COMMIT only after these steps, and aborts at any doubt before that:

    1. Every send has its receipt.
    2. Only now the acks are sent, so that an ordinary abort has none at the broker. Each has a
       clean response.
    3. COMMIT is repeated until it is answered. After `request_timeout` ABORT takes its place, whose
       answer also tells whether a COMMIT has arrived.

Nobody but this client commits. So from ABORTING on it is certain that nothing takes effect, even
if the broker never hears of it, and "aborted" is never wrong.

The steps run in a task of the client, where no cancellation of the application can cut them short.
"""

import enum
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TypeVar, cast

import trio

from .._model.errors import (
    ClosedError,
    DagwatchError,
    TransactionAbortedError,
    TransactionUnknownError,
)
from .._model.log import log
from .._protocol.codes import TxnAction
from .._session.pool import ConnectionPool
from .coordinator import Coordinator, Request, TxnId
from .participant import Outcome, Participant

ParticipantT = TypeVar("ParticipantT", bound=Participant)

_REPEAT_ABORT_AFTER_SECONDS = (1, 5, 30)
# Work that is to fill the wait for an answer begins this much later, so the request leaves first.
_WRITE_SECONDS = 0.001


class Stage(enum.IntEnum):
    """How far a transaction has come. It only moves forward, and an abort skips stages."""

    OPEN = enum.auto()
    PREPARING = enum.auto()  # its block is left; its sends are awaited, and then its acks
    COMMITTING = enum.auto()  # COMMIT may have been written, so the client cannot abort it
    ABORTING = enum.auto()
    ENDED = enum.auto()


class Transaction:
    """Sends and acks that take effect together, or not at all.

    Get one from `Client.open_transaction`, and pass it as `transaction=` to the sends and acks of
    that client's producers and consumers. Any number of tasks may share it.

    Example:
        async with client.open_transaction() as transaction:
            consumer.ack(message, transaction=transaction)
            await producer.enqueue(result, transaction=transaction)
    """

    def __init__(
        self,
        pool: ConnectionPool,
        coordinator: Coordinator,
        txn_id: TxnId,
        lifetime: float,
        deadline: float,
    ) -> None:
        self._pool, self._coordinator, self._id = pool, coordinator, txn_id
        self._lifetime, self._deadline = lifetime, deadline
        self._stage = Stage.OPEN
        self._error: TransactionAbortedError | None = None  # set once it cannot commit any more
        self._outcome: Outcome | None = None
        self._why_given_up: str | None = None  # by the application; see `forbid_commit`
        self._block_has_ended = False
        self._participants: dict[object, Participant] = {}
        self._commit: Request | None = None
        self._preparing = trio.CancelScope()
        self._asked_to_commit = trio.Event()
        self._decided = trio.Event()  # it is committed or aborted, or that cannot be told in time
        self._ended = trio.Event()
        self._repeating = trio.CancelScope()  # see `_abort_again_later`

    @trio.lowlevel.enable_ki_protection
    def abort(self) -> None:
        """Undo its sends and acks, and let its block end without an error.

        The messages that it has acknowledged come again. Within the block, it may be repeated.

        Raises:
            ClosedError: Its block has ended, or its commit is under way.

        Example:
            if not is_valid(result):
                transaction.abort()
        """
        if self._block_has_ended or (self._commit is not None and self._error is None):
            raise self._closed_error()
        forbid_commit(self, "the application aborted it")
        self._abort_if_given_up()

    def __repr__(self) -> str:
        return f"<Transaction {self._id}, {(self._outcome or self._stage).name.lower()}>"

    # What producers and consumers call.

    def _check_open(self) -> None:
        """Raise unless it takes more sends and acks. Any thread may call it."""
        if self._why_given_up or self._block_has_ended:
            raise self._closed_error()
        if self._stage is not Stage.OPEN:
            raise self._error.with_traceback(None) if self._error else self._closed_error()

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
            self._note_abort(reason, cause)

    def _abort_again_later(self) -> None:
        """Repeat ABORT a few times after the end, since a send or an ack may arrive so late.

        Until then, such an entry holds back all behind it, and such an ack hides its message.
        Another call starts the repeats anew.
        """
        self._repeating.cancel()
        repeating = self._repeating = trio.CancelScope()

        @trio.lowlevel.enable_ki_protection
        async def repeat() -> None:
            with repeating:
                await self._ended.wait()
                for delay in _REPEAT_ABORT_AFTER_SECONDS:
                    await trio.sleep(delay)
                    about = f"another abort of transaction {self._id}"
                    await self._coordinator.try_to_abort(about, self._id)

        self._pool.start_soon(repeat)

    # What its block and its client call.

    def _ask_to_commit(self) -> None:
        self._stage = max(self._stage, Stage.PREPARING)
        self._asked_to_commit.set()

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        with trio.move_on_at(self._deadline), self._preparing:
            await self._asked_to_commit.wait()
            await _run_all(each.store_sends for each in self._participants.values())
            await _run_all(each.send_acks for each in self._participants.values())
        if trio.current_time() >= self._deadline:
            self._abort(f"its lifetime of {self._lifetime:g} s is over")
        self._abort_if_given_up()
        if self._stage is Stage.PREPARING:
            await self._send_commit()
        if self._stage is not Stage.ENDED:
            await self._send_abort()

    def _end(self, outcome: Outcome) -> None:
        """Tell the participants, unless that has been done."""
        if self._stage is not Stage.ENDED:
            self._stage = Stage.ENDED
            self._outcome = outcome if self._error is None else Outcome.ABORTED
            for participant in list(self._participants.values()):
                participant.end(self._outcome)
            self._decided.set()
            self._ended.set()

    # The steps.

    async def _send_commit(self) -> None:
        self._stage = Stage.COMMITTING
        request = self._commit = Request(f"the commit of transaction {self._id}")
        for participant in self._participants.values():
            self._pool.timers.call_later(_WRITE_SECONDS, participant.use_the_wait)
        outcome = None
        limit = trio.move_on_after(self._pool.settings.request_timeout)
        with limit, suppress(DagwatchError):
            outcome = await self._coordinator.end(request, self._id, TxnAction.COMMIT)
        if outcome is Outcome.ABORTED:
            # An ack that came after the sweep hides its message until one more END_TXN.
            self._note_abort("the broker has aborted it, as it does when its lifetime is over")
        elif not request.writes:
            self._note_abort(f"its commit reached no broker: {request.obstacle}", request.obstacle)
        elif outcome is Outcome.UNKNOWN and request.writes == 1:
            self._note_abort(str(request.obstacle), request.obstacle)
        elif outcome is not None:
            self._end(outcome)
        else:  # an ABORT may still find out in the time that is left
            time_left = limit.deadline - trio.current_time()
            self._pool.timers.call_later(time_left, self._decided.set)

    async def _send_abort(self) -> None:
        await _run_all(each.prepare_abort for each in self._participants.values())
        request = Request(f"the abort of transaction {self._id}")
        try:
            outcome = await self._coordinator.end(request, self._id, TxnAction.ABORT)
        except DagwatchError as error:
            log.warning("%s; unless it has ended, it stays open until its lifetime is over", error)
            outcome = Outcome.UNKNOWN
        if outcome is Outcome.COMMITTED and self._commit is not None:
            # A broker may have recorded the commit and died before it told the segments.
            with suppress(DagwatchError):
                await self._coordinator.end(self._commit, self._id, TxnAction.COMMIT)
        if self._error is None and self._commit is not None:
            result, cause = outcome.name.lower(), self._commit.obstacle
            log.warning("transaction %s, whose commit was in doubt, is %s", self._id, result)
            if outcome is Outcome.ABORTED:
                self._note_abort(str(cause or "its commit went unanswered"), cause)
        self._end(outcome)

    def _abort_if_given_up(self) -> None:
        if self._why_given_up:
            self._abort(self._why_given_up)

    def _note_abort(self, reason: str, cause: BaseException | None = None) -> None:
        if self._stage is Stage.ENDED:
            return
        error = TransactionAbortedError(
            f"transaction {self._id} was aborted: {reason}", reason=reason
        )
        error.__cause__ = cause
        log.info("%s", error)
        self._error, self._stage = error, Stage.ABORTING
        self._preparing.cancel()
        self._decided.set()
        for participant in list(self._participants.values()):
            participant.note_abort(error)

    def _closed_error(self) -> ClosedError:
        return ClosedError(f"transaction {self._id} is over; open another")


async def _run_all(steps: Iterable[Callable[[], Awaitable[None]]]) -> None:
    """Run one step of every participant, side by side."""
    async with trio.open_nursery() as nursery:
        for step in steps:
            nursery.start_soon(_run_one, step)


@trio.lowlevel.enable_ki_protection
async def _run_one(step: Callable[[], Awaitable[None]]) -> None:
    await trio.lowlevel.checkpoint_if_cancelled()
    await step()


def require_transaction(transaction: object, pool: ConnectionPool) -> Transaction:
    """Check a `transaction=` argument, whatever its stage. Any thread may call it."""
    if not isinstance(transaction, Transaction):
        raise TypeError(f"transaction must be a Transaction, not {type(transaction).__name__}")
    if transaction._pool is not pool:
        raise ValueError(
            f"transaction {transaction._id} is of another client; open it on the same client as "
            "its producers and consumers"
        )
    return transaction


def forbid_commit(transaction: Transaction, reason: str) -> None:
    """The part of `abort` that takes effect at once. Any thread may call it."""
    transaction._why_given_up = transaction._why_given_up or reason


def outcome_of(transaction: Transaction) -> Outcome | None:
    """What can truthfully be said of it now, or None if it is still open. Any thread may ask."""
    if transaction._error is not None:
        return Outcome.ABORTED
    return transaction._outcome or (None if transaction._commit is None else Outcome.UNKNOWN)


def raise_unless_committed(transaction: Transaction) -> None:
    """End a block that has raised nothing, once it is decided. After `abort` it ends quietly."""
    if transaction._error is not None:
        if not transaction._why_given_up:
            raise transaction._error.with_traceback(None)
    elif transaction._outcome is not Outcome.COMMITTED:
        cause = transaction._commit.obstacle if transaction._commit else None
        raise TransactionUnknownError(
            f"transaction {transaction._id} may or may not have committed, since its commit went "
            f"unanswered{f': {cause}' if cause else ''}"
        ) from cause


def note_outcome(transaction: Transaction, interruption: BaseException) -> None:
    """Say so on an exception that has come too late to abort. Any thread may call it."""
    if (outcome := outcome_of(transaction)) in (Outcome.COMMITTED, Outcome.UNKNOWN):
        has = "has committed" if outcome is Outcome.COMMITTED else "may have committed"
        interruption.add_note(f"transaction {transaction._id} {has}: its commit was under way")
