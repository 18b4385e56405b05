"""The requests that begin and end transactions.

A cluster has several coordinators, each with a broker as its leader. But their state is in the
metadata store, so any broker begins and ends any transaction, and goes on doing so while a leader
is dead. All requests therefore go to the service URL, which also works behind a proxy.
"""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, TypeVar

import trio

from .._model.errors import DagwatchError, ProtocolError, UnsupportedBrokerError
from .._model.log import log
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.codes import TxnAction
from .._protocol.refusals import (
    are_transactions_off,
    has_ended_otherwise,
    is_unknown_transaction,
)
from .._session.pool import ConnectionPool
from .._session.reconnect import Delays
from .participant import Outcome

ResultT = TypeVar("ResultT")


class TxnId(NamedTuple):
    """A transaction's id: its coordinator's number, and a count. Both may be 0."""

    most_bits: int
    least_bits: int

    def __str__(self) -> str:
        return f"({self.most_bits},{self.least_bits})"


class Coordinator:
    """Sends a client's requests to the transaction coordinators."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool

    async def begin(self, lifetime: float) -> TxnId:
        return await self._repeat(partial(self._begin, lifetime))

    async def end(self, txn_id: TxnId, action: TxnAction) -> Outcome:
        return await self._repeat(partial(self._end, txn_id, action))

    async def _begin(self, lifetime: float, connection: Connection) -> TxnId:
        command = schema.NewTxn(txn_ttl_millis=math.ceil(lifetime * 1000), tc_id=0, scalable=True)
        try:
            reply = await connection.call(command, "a new transaction", schema.NewTxnResponse)
        except DagwatchError as error:
            if are_transactions_off(error):
                raise UnsupportedBrokerError(
                    f"{error}; set transactionCoordinatorEnabled=true on the brokers"
                ) from error
            raise
        if not (reply.HasField("txnid_most_bits") and reply.HasField("txnid_least_bits")):
            raise ProtocolError(f"{connection.address} gave a new transaction no id")
        return TxnId(reply.txnid_most_bits, reply.txnid_least_bits)

    async def _end(self, txn_id: TxnId, action: TxnAction, connection: Connection) -> Outcome:
        command = schema.EndTxn(
            txnid_most_bits=txn_id.most_bits,
            txnid_least_bits=txn_id.least_bits,
            txn_action=action,
            scalable=True,
        )
        commits = action is TxnAction.COMMIT
        try:
            await connection.call(command, f"the end of {txn_id}", schema.EndTxnResponse)
        except DagwatchError as error:
            if is_unknown_transaction(error):
                return Outcome.UNKNOWN
            if not has_ended_otherwise(error):
                raise
            commits = not commits
        return Outcome.COMMITTED if commits else Outcome.ABORTED

    async def _repeat(self, request: Callable[[Connection], Awaitable[ResultT]]) -> ResultT:
        delays = Delays(self._pool.settings.backoff)
        while True:
            if (connection := self._pool.service.connection) is not None:
                try:
                    return await request(connection)
                except DagwatchError as error:
                    if not error.retryable:
                        raise
                    log.info("repeating a request to the transaction coordinator: %s", error)
            await trio.sleep(delays.take())
