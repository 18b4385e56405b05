"""A transaction's block, held open on the I/O thread for a caller on another thread.

    open() -> `opened` is done -> leave() -> `ended` is done -> finish()

The core's block commits only if `leave(None)` has reached it. That call goes through the portal,
and so comes after every send and ack that its thread has made. Any other end of the task aborts.
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import trio

from .._transactions.transaction import Transaction
from .future import Future
from .portal import Portal


class TransactionBridge:
    """The part of a transaction that `aio` and `blocking` share. They add their ways to wait."""

    def __init__(
        self, portal: Portal, opener: Callable[[], AbstractAsyncContextManager[Transaction]]
    ) -> None:
        self.portal, self._opener = portal, opener
        self.opened: Future[Transaction] = Future()
        self.ended: Future[None] = Future()
        self._leaving = trio.Event()
        self.ended.when_done(self._on_end)

    def open(self) -> None:
        """Begin to open. Wherever this is interrupted, `give_up` undoes it."""
        self.portal.launch(self.ended, self._hold)

    def abort(self) -> None:
        self.portal.call_soon(self.opened.result().abort)

    def commit(self) -> None:
        self.portal.call_soon(self._leaving.set)

    def give_up(self) -> None:
        if self.opened.is_done and self.opened.error is None:
            self.abort()
        self.portal.cancel(self.ended)

    async def _hold(self) -> None:
        async with self._opener() as core:
            self.opened.finish(core)
            await self._leaving.wait()

    def _on_end(self) -> None:
        if not self.opened.is_done:
            self.opened.finish(error=self.ended.error)


class TransactionFace:
    """The base of the `Transaction` of `aio` and of `blocking`."""

    def __init__(self, bridge: TransactionBridge) -> None:
        self._bridge, self._core = bridge, bridge.opened.result()

    def abort(self) -> None:
        """Undo its sends and acks, and let its block end quietly.

        It does not wait, and any thread may call it. It does nothing once the commit is on its way.
        """
        self._bridge.abort()


def core_of(transaction: object) -> Transaction:
    """Check a face's `transaction=` argument, and return the core's object behind it."""
    if not isinstance(transaction, TransactionFace):
        kind = type(transaction)
        name = "one of the trio client" if kind is Transaction else kind.__name__
        raise TypeError(f"transaction must be a Transaction of this client, not {name}")
    return transaction._core  # noqa: SLF001
