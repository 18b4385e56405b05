"""A transaction that is begun ahead, so that a loop of them does not wait for each beginning.

It is begun while the application works in the block before, when the broker has nothing else to do,
and only if blocks follow each other closely. If nobody takes it within a moment it is aborted.
Until then it is empty, and so holds nothing back.
"""

import math
from contextlib import suppress

import trio

from .._model.errors import DagwatchError
from .._session.pool import ConnectionPool
from .coordinator import Coordinator, Request, TxnId

# The broker gives it this much more time, so that whoever takes it has a whole lifetime left.
FRESH_SECONDS = 1.0


class Spare:
    """One transaction that is begun ahead, for a block with this `lifetime`."""

    def __init__(self, pool: ConnectionPool, coordinator: Coordinator, lifetime: float) -> None:
        self._coordinator, self._lifetime = coordinator, lifetime
        self._id: TxnId | None = None
        self._answered, self.is_gone = trio.Event(), trio.Event()
        self._fresh = trio.CancelScope(deadline=trio.current_time() + FRESH_SECONDS)
        pool.start_soon(self._run)

    async def take(self, lifetime: float) -> TxnId | None:
        """Its id, once at most, if it is still fresh and has this lifetime."""
        if lifetime != self._lifetime:
            return None
        if not self._answered.is_set():
            await self._answered.wait()
        if trio.current_time() >= self._fresh.deadline:
            return None
        txn_id, self._id = self._id, None
        self.discard()
        self.is_gone.set()
        return txn_id

    def discard(self) -> None:
        self._fresh.deadline = -math.inf

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        # An error is left for the next block to meet, when it begins a transaction of its own.
        with self._fresh, suppress(DagwatchError):
            request = Request("the next transaction")
            self._id, _ = await self._coordinator.begin(request, self._lifetime + FRESH_SECONDS)
            self._answered.set()
            await trio.sleep_forever()
        self._answered.set()
        txn_id, self._id = self._id, None
        if txn_id is not None:
            about = f"the abort of the unused transaction {txn_id}"
            await self._coordinator.try_to_abort(about, txn_id, FRESH_SECONDS)
        self.is_gone.set()
