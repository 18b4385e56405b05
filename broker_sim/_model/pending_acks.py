"""The acks that one subscription has in transactions, which take effect only with a commit.

Until its transaction ends such an ack is *pending*. Its messages are then withheld from every
consumer, whatever becomes of the consumer that sent it. Pending acks outlast a seek, but not a
reload of the log, after which the commit succeeds without them.

An ack is refused as a conflict if one of its messages is acknowledged or pending already, even in
the same transaction. Pulsar 5.0.1 keeps one record of a batch's pending and acknowledged parts for
this, and misses some conflicts:

- Only on Shared and Key_Shared do plain acks enter the record. On Exclusive they do not stop a
  later ack of the whole entry.
- Once the record covers the whole batch, its pending parts stop no partial ack.
- A partial ack without `batch_size` is not compared at all.

An ack never looks at its transaction's state. So one that comes after the end stays pending until
the next END_TXN that touches the subscription.
"""

from typing import NamedTuple

from dagwatch._protocol.batches import all_bits
from dagwatch._protocol.codes import ServerError

from .acks import AckState
from .coordinator import State, Transaction
from .errors import RefusalError

# Only by these words of Pulsar can a client tell one conflict from the other.
_ACKED, _PENDING = "already acked before.", "in pending ack status."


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
        # By entry, a bit for each message that a partial ack has committed since the last load.
        self._committed_parts: dict[int, int] = {}

    def __contains__(self, transaction: Transaction) -> bool:
        return transaction in self._acks

    def is_pending_whole(self, index: int) -> bool:
        return index in self._whole_entries

    def goes_unanswered(self, ack: Ack, state: AckState) -> bool:
        """Whether it is for an unacknowledged part of an entry that is pending whole.

        Pulsar 5.0.1 fails on that, and never answers.
        """
        is_part = ack.left_out is not None and self.is_pending_whole(ack.entry)
        return is_part and not _named_bits(ack, state) & ~state.unacked_bits(ack.entry)

    def add(
        self, transaction: Transaction, acks: list[Ack], state: AckState, *, is_shared: bool
    ) -> None:
        """Make the acks of one command pending. One conflict refuses them all."""
        for ack in acks:
            if ack.is_cumulative:
                conflict = self._find_cumulative_conflict(transaction, ack, state)
            else:
                conflict = self._find_conflict(ack, state, is_shared)
            if conflict:
                ledger, number = state.entries[ack.entry].position
                reason = f"Transaction:{transaction.id} try to ack message:{ledger}:{number}"
                raise RefusalError(ServerError.TransactionConflict, f"{reason} {conflict}")
        self._acks.setdefault(transaction, []).extend(acks)
        self._withhold(acks, state)

    def take_ended(self, outcome: State, state: AckState) -> list[Ack]:
        """Remove and return the acks of the transactions that have ended with this outcome."""
        ended = [transaction for transaction in self._acks if transaction.state is outcome]
        taken = [ack for transaction in ended for ack in self._acks.pop(transaction)]
        for ack in taken:
            if outcome is State.COMMITTED and ack.left_out is not None:
                before = self._committed_parts.get(ack.entry, 0)
                self._committed_parts[ack.entry] = before | _named_bits(ack, state)
        self.bits.clear()
        self._whole_entries.clear()
        for acks in self._acks.values():
            self._withhold(acks, state)
        return taken

    def forget(self) -> None:
        self._acks.clear()
        self._committed_parts.clear()
        self.bits.clear()
        self._whole_entries.clear()

    def _withhold(self, acks: list[Ack], state: AckState) -> None:
        # A cumulative ack withholds nothing.
        for ack in (each for each in acks if not each.is_cumulative):
            self.bits[ack.entry] = self.bits.get(ack.entry, 0) | _named_bits(ack, state)
            if ack.left_out is None:
                self._whole_entries.add(ack.entry)

    def _find_conflict(self, ack: Ack, state: AckState, is_shared: bool) -> str | None:
        everything, named = all_bits(state.entries[ack.entry].messages), _named_bits(ack, state)
        acked, pending = everything & ~state.unacked_bits(ack.entry), self.bits.get(ack.entry, 0)
        recorded = pending | (acked if is_shared else self._committed_parts.get(ack.entry, 0))
        if acked == everything:
            return _ACKED
        if ack.left_out is None:
            return _PENDING if recorded else None
        if not ack.has_batch_size:
            return None
        if named & acked:
            return _ACKED
        return _PENDING if named & pending and recorded != everything else None

    def _find_cumulative_conflict(
        self, transaction: Transaction, ack: Ack, state: AckState
    ) -> str | None:
        if ack.entry < state.first_unacked:
            return _ACKED
        is_blocked = any(
            other.is_cumulative and (owner is not transaction or other.entry >= ack.entry)
            for owner, others in self._acks.items()
            for other in others
        )
        return _PENDING if is_blocked else None


def _named_bits(ack: Ack, state: AckState) -> int:
    return all_bits(state.entries[ack.entry].messages) & ~(ack.left_out or 0)
