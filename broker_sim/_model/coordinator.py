"""The transaction coordinators, and the transactions that they remember.

    NEW_TXN --> open --+-- COMMIT -----------> committed --+--> forgotten, 15 minutes later
                       +-- ABORT, or a sweep --> aborted --+

The state is in the metadata store, so any broker begins and ends any transaction, and no crash
touches it. Ending one checks nothing but that state: a commit succeeds after a failed send, after a
refused or forgotten ack, and after the timeout until the sweep has come.

Pulsar sweeps at an interval. Here the sweep always comes a whole interval after the timeout, which
is the longest that a crashed client can hold its segments.
"""

import enum
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError

from .environment import Environment
from .errors import RefusalError

# Pulsar's default number of coordinators for scalable topics.
COORDINATORS = 16
# Pulsar's default for transactionCoordinatorScalableTopicsGcRetentionSeconds.
_RETENTION_SECONDS = 900


class TxnId(NamedTuple):
    """A transaction's id: its coordinator's number, and a count from 0."""

    most_bits: int
    least_bits: int

    @classmethod
    def of(cls, carrier: schema.Send | schema.Ack | schema.MessageMetadata) -> Self | None:
        """The id that a command or an entry carries. It counts only if both halves are written."""
        if carrier.HasField("txnid_most_bits") and carrier.HasField("txnid_least_bits"):
            return cls(carrier.txnid_most_bits, carrier.txnid_least_bits)
        return None

    def __str__(self) -> str:
        return f"({self.most_bits},{self.least_bits})"


class State(enum.Enum):
    """A transaction's state, under Pulsar's names."""

    OPEN = enum.auto()
    COMMITTED = enum.auto()
    ABORTED = enum.auto()


@dataclass(eq=False)
class Transaction:
    """One transaction. It has no id if no coordinator runs it, as with `Simulator.append`."""

    id: TxnId | None = None
    state: State = State.OPEN
    # The callbacks of the logs and cursors that it has touched, in order. Every END_TXN that
    # succeeds calls them, even a repeated one.
    observers: dict[Callable[[], None], None] = field(default_factory=dict)
    # For each consumer that has acknowledged in it, a call that returns the rule that an ABORT from
    # the client would break now, if there is one.
    abort_checks: dict[object, Callable[[], str | None]] = field(default_factory=dict)

    def end(self, state: State) -> None:
        self.state = state
        for observer in list(self.observers):
            observer()


class Coordinator:
    """All the coordinators of a cluster, which differ only in the ids that they give."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._transactions: dict[TxnId, Transaction] = {}
        self._begun: Counter[int] = Counter()

    @property
    def has_been_used(self) -> bool:
        return bool(self._begun)

    @property
    def open_transactions(self) -> list[Transaction]:
        return [each for each in self._transactions.values() if each.state is State.OPEN]

    def begin(self, number: int, timeout: float) -> TxnId:
        txn_id = TxnId(number, self._begun[number])
        self._begun[number] += 1
        transaction = self._transactions[txn_id] = Transaction(txn_id)
        self._env.call_later(
            timeout + self._env.transaction_sweep, partial(self.sweep, transaction)
        )
        return txn_id

    def find(self, txn_id: TxnId) -> Transaction:
        """The transaction of a send or an ack. One that is not known counts as aborted."""
        return self._transactions.get(txn_id) or Transaction(txn_id, State.ABORTED)

    def require_endable(self, txn_id: TxnId, state: State) -> Transaction:
        """The transaction that an END_TXN names. Raises RefusalError unless it can end so."""
        transaction = self._transactions.get(txn_id)
        if transaction is None:
            reason = f"Client is neither the owner of the transaction {txn_id} nor a super user"
            raise RefusalError(ServerError.TransactionNotFound, reason)
        if transaction.state not in (State.OPEN, state):
            reason = f"Transaction {txn_id} is {transaction.state.name}, not {state.name}"
            raise RefusalError(ServerError.InvalidTxnStatus, reason)
        return transaction

    def end(self, transaction: Transaction, state: State) -> None:
        if transaction.state is State.OPEN:
            self._env.call_later(_RETENTION_SECONDS, partial(self._forget, transaction))
        transaction.end(state)

    def sweep(self, transaction: Transaction) -> None:
        """Abort a transaction if it is still open. No client is told."""
        if transaction.state is State.OPEN:
            self.end(transaction, State.ABORTED)

    def _forget(self, transaction: Transaction) -> None:
        assert transaction.id is not None
        del self._transactions[transaction.id]
