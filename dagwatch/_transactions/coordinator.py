"""The requests that begin and end transactions.

A cluster has several coordinators, each with a broker as its leader. But their state is in the
metadata store, so any broker begins and ends any transaction, and goes on doing so while a leader
is dead. All requests therefore go to the service URL, which also works behind a proxy.
"""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import trio

from .._model.errors import (
    DagwatchError,
    ProtocolError,
    RequestTimeoutError,
    UnsupportedBrokerError,
)
from .._model.log import log
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.codes import TxnAction
from .._protocol.frames import Frame
from .._protocol.refusals import are_transactions_off, has_ended_otherwise, is_unknown_transaction
from .._session.pool import ConnectionPool
from .._session.reconnect import Delays
from .._session.status import Status
from .participant import Outcome

ResultT = TypeVar("ResultT")


class TxnId(NamedTuple):
    """A transaction's id: its coordinator's number, and a count. Both may be 0."""

    most_bits: int
    least_bits: int

    def __str__(self) -> str:
        return f"({self.most_bits},{self.least_bits})"


class Request:
    """One request with all its repeats, as far as those who wait for it need to know."""

    def __init__(self, about: str) -> None:
        self.about, self.since = about, trio.current_time()
        self.writes = 0
        self.obstacle: DagwatchError | None = None  # why the last attempt has failed

    def explain(self) -> str:
        waits = f"{self.about} waits for the transaction coordinator"
        return f"{waits}: {self.obstacle}" if self.obstacle else waits


class Coordinator:
    """Sends a client's requests to the transaction coordinators, and repeats them until answered.

    Args:
        status: The client's, which is woken whenever the service URL has a new connection.
    """

    def __init__(self, pool: ConnectionPool, status: Status) -> None:
        self.unanswered: dict[Request, None] = {}
        self._pool, self._status = pool, status
        self._count = 1  # how many coordinators there are; number 0 always exists
        self._counted_on: Connection | None = None

    async def begin(self, request: Request, lifetime: float) -> tuple[TxnId, float]:
        """Returns the new transaction's id, and the earliest time at which it may be swept."""
        return await self._repeat(request, partial(self._begin, request, lifetime))

    async def end(self, request: Request, txn_id: TxnId, action: TxnAction) -> Outcome:
        """Returns how the transaction has ended, which need not be as `action` asks."""
        return await self._repeat(request, partial(self._end, request, txn_id, action))

    async def try_to_abort(self, about: str, txn_id: TxnId, seconds: float = math.inf) -> None:
        """An abort whose outcome nobody needs. It gives up at a refusal, or after `seconds`."""
        with trio.move_on_after(seconds), suppress(DagwatchError):
            await self.end(Request(about), txn_id, TxnAction.ABORT)

    async def _begin(
        self, request: Request, lifetime: float, connection: Connection
    ) -> tuple[TxnId, float]:
        deadline = trio.current_time() + lifetime
        command = schema.NewTxn(
            txn_ttl_millis=math.ceil(lifetime * 1000),
            tc_id=self._pool.settings.backoff.rng.randrange(self._count),
            scalable=True,
        )
        try:
            reply = await connection.call(command, request.about, schema.NewTxnResponse)
        except DagwatchError as error:
            if are_transactions_off(error):
                advice = "transactions need transactionCoordinatorEnabled=true on the brokers"
                raise UnsupportedBrokerError(f"{error}; {advice}") from error
            raise
        if not (reply.HasField("txnid_most_bits") and reply.HasField("txnid_least_bits")):
            raise ProtocolError(f"{connection.address} gave {request.about} no id")
        if connection is not self._counted_on:
            self._count_coordinators(connection)
        return TxnId(reply.txnid_most_bits, reply.txnid_least_bits), deadline

    def _count_coordinators(self, connection: Connection) -> None:
        """Ask for their number, which only spreads the load, so nothing waits for the answer."""

        def on_frame(frame: Frame) -> None:
            if isinstance(update := frame.command, schema.WatchTcAssignmentsUpdate):
                self._count = max(update.snapshot.parallelism, 1)
                connection.stop_listening(watch_id)
                connection.send(schema.WatchTcAssignmentsClose(watch_id=watch_id))

        self._counted_on, watch_id = connection, self._pool.new_id()
        connection.listen(watch_id, on_frame)
        connection.send(schema.WatchTcAssignments(watch_id=watch_id))

    async def _end(
        self, request: Request, txn_id: TxnId, action: TxnAction, connection: Connection
    ) -> Outcome:
        command = schema.EndTxn(
            txnid_most_bits=txn_id.most_bits,
            txnid_least_bits=txn_id.least_bits,
            txn_action=action,
            scalable=True,
        )
        commits = action is TxnAction.COMMIT
        try:
            await connection.call(command, request.about, schema.EndTxnResponse)
        except DagwatchError as error:
            if is_unknown_transaction(error):
                request.obstacle = error
                return Outcome.UNKNOWN
            if not has_ended_otherwise(error):
                raise
            commits = not commits
        return Outcome.COMMITTED if commits else Outcome.ABORTED

    async def _repeat(
        self, request: Request, attempt: Callable[[Connection], Awaitable[ResultT]]
    ) -> ResultT:
        """Make attempts until one returns, or raises an error that cannot pass."""
        service, delays = self._pool.service, Delays(self._pool.settings.backoff)
        self.unanswered[request] = None
        try:
            while True:
                while (connection := service.connection) is None:
                    request.obstacle = service.failure or request.obstacle
                    await self._status.wait_for_change()
                request.writes += 1
                try:
                    return await attempt(connection)
                except DagwatchError as error:
                    request.obstacle = error
                    if not error.retryable:
                        raise
                    log.info("repeating %s: %s", request.about, error)
                    if isinstance(error, RequestTimeoutError) and connection is service.connection:
                        service.try_another_address(error)
                if connection is service.connection:  # else the link has a delay of its own
                    await trio.sleep(delays.take())
        finally:
            del self.unanswered[request]
