"""What one subscription has acknowledged in one log, as Pulsar's managed cursor records it.

Entries are named by their index in the log:

    index     0   1   2   3   4   5   6
              A   A   A   .   A   p   .       A acknowledged, p partly, . not at all
                      ^   ^
    mark-delete position  first_unacked

Everything before `first_unacked` is acknowledged. Later entries can be acknowledged individually,
and a batch in part. Acknowledging the entry at `first_unacked` moves it on to the next gap. No
acknowledgement is ever undone: a seek replaces the whole `AckState`.
"""

from collections.abc import Mapping

from dagwatch._protocol.batches import all_bits

from .entries import Position, count_messages
from .ledgers import Ledgers, ReadPosition


class AckState:
    """The mark-delete position of a cursor, and the acknowledgements beyond it."""

    def __init__(
        self, ledgers: Ledgers, start: ReadPosition, pending: Mapping[int, int] = {}
    ) -> None:
        self.ledgers, self.entries = ledgers, ledgers.entries
        self.first_unacked = start.next_index
        self._start = start
        # By entry, a bit for each message whose ack waits for the end of a transaction.
        self._pending = pending
        self._individually_acked: set[int] = set()
        # For each such entry, a bit for each message that is still unacknowledged.
        self._partly_acked: dict[int, int] = {}
        self._acked_messages = count_messages(self.entries, before=start.next_index)

    @property
    def mark_delete_position(self) -> Position:
        """The position up to which, inclusive, everything is acknowledged."""
        if self.first_unacked == self._start.next_index:
            return self._start.mark_delete_position
        return self.entries[self.first_unacked - 1].position

    @property
    def backlog_entries(self) -> int:
        return len(self.entries) - self.first_unacked - len(self._individually_acked)

    @property
    def backlog_messages(self) -> int:
        return count_messages(self.entries) - self._acked_messages

    def is_unacked(self, index: int) -> bool:
        """Whether any message of the entry is still unacknowledged."""
        return index >= self.first_unacked and index not in self._individually_acked

    def unacked_bits(self, index: int) -> int:
        """A bit for each unacknowledged message of an entry."""
        if not self.is_unacked(index):
            return 0
        return self._partly_acked.get(index) or all_bits(self.entries[index].messages)

    def deliverable_bits(self, index: int) -> int:
        """A bit for each message of an entry that has no ack, not even a pending one."""
        return self.unacked_bits(index) & ~self._pending.get(index, 0)

    def acknowledge(self, index: int, still_unacked: int) -> None:
        """Acknowledge all messages of an entry but those whose bits are set in `still_unacked`."""
        before = self.unacked_bits(index)
        if after := before & still_unacked:
            self._partly_acked[index] = after
        elif before:
            self._partly_acked.pop(index, None)
            self._individually_acked.add(index)
            while self.first_unacked in self._individually_acked:
                self._individually_acked.remove(self.first_unacked)
                self.first_unacked += 1
        self._acked_messages += (before ^ after).bit_count()
