"""The acks that one subscription has in transactions, which take effect only with a commit.

Until its transaction ends such an ack is *pending*. Its messages are then withheld from every
consumer, whatever becomes of the consumer that sent it. Pending acks outlast a seek, but not a
reload of the log, after which the commit succeeds without them.

An ack is refused as a conflict if one of its messages is acknowledged or pending already, even in
the same transaction. It never looks at its transaction's state. So one that comes after the end
stays pending until the next END_TXN that touches the subscription.
"""

from typing import NamedTuple

from dagwatch._protocol.batches import all_bits
from dagwatch._protocol.codes import ServerError

from .acks import AckState
from .coordinator import State, Transaction
from .errors import RefusalError


class Ack(NamedTuple):
    """One message id of an ACK command."""

    entry: int
    # Its `ack_set`, with a bit for each message that it leaves out, or None for a whole entry.
    left_out: int | None
    # Without it, Pulsar cannot tell which bits an `ack_set` has cleared.
    has_batch_size: bool = False
    is_cumulative: bool = False


class PendingAcks:
    """One cursor's pending acks. Its `AckState` reads `bits`, to know what is withheld."""

    def __init__(self) -> None:
        # By entry, a bit for each message that an individual ack has made pending.
        self.bits: dict[int, int] = {}
        self._acks: dict[Transaction, list[Ack]] = {}
        self._whole_entries: set[int] = set()

    def __contains__(self, transaction: Transaction) -> bool:
        return transaction in self._acks

    def is_pending_whole(self, index: int) -> bool:
        return index in self._whole_entries

    def add(self, transaction: Transaction, acks: list[Ack], state: AckState) -> None:
        """Make the acks of one command pending. One conflict refuses them all."""
        for ack in acks:
            if self._conflicts(transaction, ack, state):
                ledger, number = state.entries[ack.entry].position
                reason = (
                    f"Transaction {transaction.id} tried to ack {ledger}:{number}, "
                    "which is already acked or pending"
                )
                raise RefusalError(ServerError.TransactionConflict, reason)
        self._acks.setdefault(transaction, []).extend(acks)
        self._withhold(acks, state)

    def take_ended(self, outcome: State, state: AckState) -> list[Ack]:
        """Remove and return the acks of the transactions that have ended with this outcome."""
        ended = [transaction for transaction in self._acks if transaction.state is outcome]
        taken = [ack for transaction in ended for ack in self._acks.pop(transaction)]
        self.bits.clear()
        self._whole_entries.clear()
        for acks in self._acks.values():
            self._withhold(acks, state)
        return taken

    def forget(self) -> None:
        self._acks.clear()
        self.bits.clear()
        self._whole_entries.clear()

    def _withhold(self, acks: list[Ack], state: AckState) -> None:
        # A cumulative ack withholds nothing.
        for ack in (each for each in acks if not each.is_cumulative):
            self.bits[ack.entry] = self.bits.get(ack.entry, 0) | _named_bits(ack, state)
            if ack.left_out is None:
                self._whole_entries.add(ack.entry)

    def _conflicts(self, transaction: Transaction, ack: Ack, state: AckState) -> bool:
        if ack.is_cumulative:
            return ack.entry < state.first_unacked or any(
                other.is_cumulative and (owner is not transaction or other.entry >= ack.entry)
                for owner, others in self._acks.items()
                for other in others
            )
        unacked, pending = state.unacked_bits(ack.entry), self.bits.get(ack.entry, 0)
        if ack.left_out is not None:
            if not ack.has_batch_size:
                return not unacked
            # Pulsar 5.0.1 takes an `ack_set` with no bit left for none at all.
            if pending == all_bits(state.entries[ack.entry].messages):
                pending = 0
        return bool(_named_bits(ack, state) & (pending | ~unacked))


def _named_bits(ack: Ack, state: AckState) -> int:
    return all_bits(state.entries[ack.entry].messages) & ~(ack.left_out or 0)
