"""The entries of one log in their ledgers, as Pulsar's managed ledger keeps them.

Clients name an entry by its `Position`. The model names it by its *index* in one list that only
grows, so an index stays valid whatever is trimmed:

    index       0     1   |   2     3   |   4     5
    position   1:0   1:1  |  3:0   3:1  |  7:0   7:1
               trimmed        ^                   ^
                              first_stored        readable_end, if 5 is in an open transaction

Entries are appended to the newest ledger. A rollover starts another, and so does a reload of the
log after an unload. A trim removes whole ledgers, oldest first. A sealed log, which Pulsar calls
terminated, takes no more entries.

Pulsar 5.0.1 has several faults with sealed logs that end in an empty ledger or that were reloaded.
They are reproduced here, each with a note, because a client must cope with them.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from .coordinator import State, Transaction
from .entries import Content, Entry, Position, count_messages


class ReadPosition(NamedTuple):
    """Where a cursor starts: the index that it reads next, and its mark-delete position there."""

    next_index: int
    mark_delete_position: Position


class Ledgers:
    """Which entries of a log are stored, and which of those can be delivered."""

    def __init__(self, ids: Iterator[int]) -> None:
        # Trimmed entries stay in the list, without their bytes, so that an index never changes.
        self.entries: list[Entry] = []
        self.first_stored = 0
        self.sealed = False
        self._reloaded_since_seal = False
        # The indexes of aborted and unparsable entries. The broker delivers none of them, and
        # acknowledges them itself when it reads them.
        self.discarded: set[int] = set()
        # By index, and in that order, the entries whose transaction is open.
        self.in_open_transaction: dict[int, Transaction] = {}
        # Whether Pulsar has recorded how far the log can be read. It does so at the first plain
        # entry, and at the first end of a transaction.
        self._has_watermark = False
        # The entries before this index are readable even in an open transaction. See `reload`.
        self._readable_since_reload = 0
        self._ids = ids
        # The next entry is written just after `_head`. `last_confirmed` is Pulsar's last confirmed
        # entry, which stays behind in the previous ledger while a new one is empty.
        self._head = self.last_confirmed = Position(next(ids), -1)

    @property
    def stored(self) -> range:
        """The indexes of the entries that have not been trimmed."""
        return range(self.first_stored, len(self.entries))

    @property
    def readable_end(self) -> int:
        """The index at which reading stops: the first entry of an open transaction, or the end."""
        first_held = next(iter(self.in_open_transaction), len(self.entries))
        return max(first_held, self._readable_since_reload)

    @property
    def has_no_ledger(self) -> bool:
        """Whether the log is sealed, empty and reloaded.

        Pulsar 5.0.1 loads such a log with no ledger at all, and then fails whenever it needs the
        first position.
        """
        return self._reloaded_since_seal and not self.stored

    @property
    def earliest(self) -> ReadPosition:
        return self.read_position_at(self.first_stored)

    @property
    def latest(self) -> ReadPosition:
        return ReadPosition(len(self.entries), self.last_confirmed)

    def read_position_at(self, index: int) -> ReadPosition:
        if index > self.first_stored:
            return ReadPosition(index, self.entries[index - 1].position)
        oldest = self.entries[self.first_stored].position if self.stored else self._head
        return ReadPosition(self.first_stored, Position(oldest.ledger, -1))

    def index_from(self, position: Position) -> int:
        """The index of the first stored entry at or after a position."""
        return bisect_left(self.entries, position, self.first_stored, key=_position)

    def index_of(self, position: Position) -> int | None:
        index = self.index_from(position)
        found = index < len(self.entries) and self.entries[index].position == position
        return index if found else None

    def index_at_time(self, publish_ms: int) -> int | None:
        """The index of the first entry published at or after a time, assuming that times rise.

        Returns None where the search of Pulsar 5.0.1 fails.
        """
        if not self.stored or _publish_ms(self.entries[self.first_stored]) >= publish_ms:
            return self.first_stored
        if (end := self._searchable_end()) == self.first_stored:
            return None
        if _publish_ms(self.entries[end - 1]) < publish_ms:
            return end
        return bisect_left(self.entries, publish_ms, self.first_stored, end, key=_publish_ms)

    def deliverable(self, *, newest_first: bool = False) -> Iterator[Entry]:
        """The entries that a new consumer could be sent now."""
        indexes = range(self.first_stored, self.readable_end)
        ordered = reversed(indexes) if newest_first else indexes
        return (self.entries[index] for index in ordered if index not in self.discarded)

    def reported_last(self) -> Entry | None:
        """The entry that GET_LAST_MESSAGE_ID reports, if any.

        Pulsar 5.0.1 searches back from the last position, and gives up if that is in an empty
        ledger.
        """
        if self.last_confirmed.number < 0:
            return None
        return next(self.deliverable(newest_first=True), None)

    def append(self, content: Content, transaction: Transaction | None) -> Entry:
        if transaction is not None:
            self.in_open_transaction[len(self.entries)] = transaction
        # A batch that a test has appended as "open" stays held back, whatever happens.
        self._has_watermark |= transaction is None or transaction.id is None
        self._head = self.last_confirmed = Position(self._head.ledger, self._head.number + 1)
        entry = Entry(self._head, content.message_count, count_messages(self.entries), content)
        self.entries.append(entry)
        return entry

    def replace(self, index: int, content: Content) -> None:
        self.entries[index] = self.entries[index]._replace(content=content)

    def settle_transactions(self) -> bool:
        """Release or discard the entries whose transaction has ended. True if there were any."""
        before = self.in_open_transaction
        self.in_open_transaction = {n: t for n, t in before.items() if t.state is State.OPEN}
        self.discarded.update(
            index
            for index, transaction in before.items()
            if transaction.state is State.ABORTED
            and transaction.id in (None, self.entries[index].content.txn_id)
        )
        has_settled_any = len(before) > len(self.in_open_transaction)
        self._has_watermark |= has_settled_any
        return has_settled_any

    def roll_over(self) -> None:
        """Start a new ledger, unless the current one is empty."""
        if self._head.number >= 0:
            self._head = Position(next(self._ids), -1)

    def reload(self) -> None:
        """Open the log anew after an unload.

        An active log starts a new ledger, even in place of an empty one. A sealed log does not.
        Without a watermark, Pulsar 5.0.1 makes all entries readable, even of open transactions.
        """
        if not self._has_watermark:
            self._readable_since_reload = len(self.entries)
        if self.sealed:
            self._reloaded_since_seal = True
        else:
            self._head = Position(next(self._ids), -1)
            self.last_confirmed = self.entries[-1].position if self.stored else self._head

    def seal(self) -> None:
        self.sealed, self.last_confirmed = True, self._head

    def trim(self, keep: int) -> None:
        """Remove all but the newest `keep` ledgers that hold entries."""
        first_kept = len(self.entries)
        for _ in range(keep):
            if first_kept == self.first_stored:
                return
            first_kept = self._start_of_ledger(first_kept - 1)
        if not keep:
            # Pulsar never removes its current ledger, so a sealed log must have ended in an
            # empty one.
            self.roll_over()
            if self.sealed:
                self.last_confirmed = self._head
        for index in range(self.first_stored, first_kept):
            self.replace(index, self.entries[index].content._replace(data=b""))
        self.first_stored = first_kept
        self.in_open_transaction = {
            n: t for n, t in self.in_open_transaction.items() if n >= first_kept
        }

    def _start_of_ledger(self, index: int) -> int:
        return index - self.entries[index].position.number

    def _searchable_end(self) -> int:
        """The index at which a search by time stops.

        Once it has reloaded a sealed log, Pulsar 5.0.1 does not search its last ledger.
        """
        if not self._reloaded_since_seal:
            return len(self.entries)
        last_ledger = self._start_of_ledger(len(self.entries) - 1)
        sealed_on_an_empty_ledger = self.last_confirmed.number < 0
        return last_ledger + 1 if sealed_on_an_empty_ledger else last_ledger


def _position(entry: Entry) -> Position:
    return entry.position


def _publish_ms(entry: Entry) -> int:
    return entry.content.publish_ms
