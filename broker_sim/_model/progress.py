"""What a subscription has acknowledged in one log. Entries are named by their index."""

from dagwatch._protocol.ack_sets import all_bits

from .entry import Position, count_messages
from .ledgers import Ledgers, Place


class Progress:
    def __init__(self, ledgers: Ledgers, start: Place) -> None:
        self.ledgers, self.entries = ledgers, ledgers.entries
        self.first_open = start.next
        self._start = start
        self._finished_later: set[int] = set()
        self._partly_open: dict[int, int] = {}
        self._finished_messages = count_messages(self.entries, before=start.next)

    @property
    def mark(self) -> Position:
        """Pulsar's mark-delete position: everything up to it is acknowledged."""
        if self.first_open == self._start.next:
            return self._start.mark
        return self.entries[self.first_open - 1].position

    @property
    def open_entries(self) -> int:
        return len(self.entries) - self.first_open - len(self._finished_later)

    @property
    def open_messages(self) -> int:
        return count_messages(self.entries) - self._finished_messages

    def is_open(self, index: int) -> bool:
        return index >= self.first_open and index not in self._finished_later

    def open_bits(self, index: int) -> int:
        """A bit for each unacknowledged message of an entry."""
        if not self.is_open(index):
            return 0
        return self._partly_open.get(index) or all_bits(self.entries[index].messages)

    def acknowledge(self, index: int, still_open: int) -> int:
        """Returns how many messages this was the first acknowledgement of."""
        before = self.open_bits(index)
        if after := before & still_open:
            self._partly_open[index] = after
        elif before:
            self._partly_open.pop(index, None)
            self._finished_later.add(index)
            while self.first_open in self._finished_later:
                self._finished_later.remove(self.first_open)
                self.first_open += 1
        finished = (before ^ after).bit_count()
        self._finished_messages += finished
        return finished
