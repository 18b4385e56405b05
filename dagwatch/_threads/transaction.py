"""A transaction's block, held open on the I/O thread for a caller on another thread.

    open() -> `opened` is done -> leave() or give_up() -> `ended` is done -> finish()

It commits only after `leave(None)`. That call goes through the portal, and so comes after every
send and ack that its thread has made. An exception forbids the commit on the caller's own thread,
where nothing can overtake it. Any other end of the task, such as the portal's, aborts too.

Unlike a `Handle`, this never ends quietly because its client has closed: a block that is left
without an error has committed.
"""

import asyncio
from contextlib import AbstractAsyncContextManager, suppress

import trio

from .._model.errors import ClosedError
from .._transactions.participant import Outcome
from .._transactions.transaction import (
    Transaction,
    forbid_commit,
    note_outcome,
    outcome_of,
    raise_unless_committed,
)
from .future import Future
from .host import is_interrupt
from .portal import Portal


class TransactionBridge:
    """The part of a transaction that `aio` and `blocking` share. They add their ways to wait."""

    def __init__(self, portal: Portal, block: AbstractAsyncContextManager[Transaction]) -> None:
        self.portal, self._block = portal, block
        self.opened: Future[Transaction] = Future()
        self.ended: Future[None] = Future()
        self.was_aborted = False  # by a call of `abort`
        self._is_left = False
        self._leaving = trio.Event()
        self.ended.when_done(self._on_end)

    def open(self) -> None:
        """Begin to open. Wherever this is interrupted, `give_up` undoes it."""
        self.portal.launch(self.ended, self._hold)

    def abort(self) -> None:
        """It waits for the I/O thread, which alone knows whether COMMIT is on its way."""
        self.portal.call(self._abort)

    def leave(self, body_error: BaseException | None) -> bool:
        """Begin to end the block. Returns whether that was an interruption, which ends it soon."""
        if body_error is None:
            self._is_left = True
            self.portal.call_soon(self._let_go)
            return False
        is_quick = is_interrupt(body_error) or isinstance(body_error, asyncio.CancelledError)
        self.give_up(f"its block was left by {type(body_error).__name__}", quick=is_quick)
        return is_quick

    def give_up(self, reason: str, *, quick: bool = True) -> None:
        """Abort unless it is too late, and end within `close_timeout`, or `quick` in a second."""
        self._is_left = True
        if self.portal.is_inherited:
            return
        if (core := self._core) is not None:
            forbid_commit(core, reason)
            self.portal.call_soon(self._abort_and_leave, core)
        if quick or core is None:
            self.portal.cancel(self.ended)

    def finish(self) -> None:
        """After `leave(None)`: raise unless it has committed, or `abort` was called."""
        if not self.ended.was_cancelled:
            self.ended.result()
        # If its client has closed, that has cancelled the core's block, but has decided it first.
        raise_unless_committed(self.opened.result())

    def note_outcome(self, interruption: BaseException) -> None:
        if (core := self._core) is not None:
            note_outcome(core, interruption)

    @property
    def _core(self) -> Transaction | None:
        has_begun = self.opened.is_done and self.opened.error is None
        return self.opened.result() if has_begun else None

    # On the I/O thread.

    async def _hold(self) -> None:
        async with self._block as core:
            self.opened.finish(core)
            await self._leaving.wait()

    def _abort(self) -> None:
        core = self.opened.result()
        if outcome_of(core) is Outcome.ABORTED and not self._is_left:
            # The core's block may have ended with its client, while the caller's goes on.
            forbid_commit(core, "the application aborted it")
        else:
            core.abort()
        self.was_aborted = True

    def _let_go(self) -> None:
        if not self.ended.is_done:
            self._leaving.set()

    def _abort_and_leave(self, core: Transaction) -> None:
        with suppress(ClosedError):
            core.abort()
        self._let_go()

    def _on_end(self) -> None:
        if not self.opened.is_done:
            self.opened.finish(error=self.ended.error)


class TransactionFace:
    """The base of the `Transaction` of `aio` and of `blocking`."""

    def __init__(self, bridge: TransactionBridge) -> None:
        self._bridge, self._core = bridge, bridge.opened.result()

    def abort(self) -> None:
        """Undo its sends and acks, and let its block end without an error.

        The messages that it has acknowledged come again. Any thread or signal handler may call it,
        and once it has returned, the transaction will not commit.

        Raises:
            ClosedError: Its block has ended, or its commit is under way.
        """
        self._bridge.abort()

    def __repr__(self) -> str:
        return repr(self._core)


def core_of(transaction: object) -> Transaction:
    """Check a face's `transaction=` argument, and return the core's object behind it."""
    if isinstance(transaction, TransactionFace):
        return transaction._core  # noqa: SLF001
    if isinstance(transaction, Transaction):
        raise TypeError("transaction must be from this client, not from one that runs on trio")
    raise TypeError(f"transaction must be a Transaction, not {type(transaction).__name__}")
