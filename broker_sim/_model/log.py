"""The storage behind one segment or one partition, and the clients attached to it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dagwatch._protocol import schema

from .cursor import Cursor, Entry
from .lineage import Segment


@dataclass(eq=False)
class Producer:
    name: str
    on_evicted: Callable[[], None]


class Log:
    def __init__(self, name: str, ledger_ids: Iterator[int]) -> None:
        self.name = name
        self.segment: Segment | None = None  # a classic topic's log has none
        self.owner: int | None = None
        self.sealed = False
        self.entries: list[Entry] = []
        self.cursors: dict[str, Cursor] = {}
        self.producers: dict[str, Producer] = {}
        # Clients without the marker that allows a classic topic to be migrated.
        self.unmarked: set[object] = set()
        # Pulsar 5.0.1 cannot open an empty sealed log at its start once it has loaded it anew,
        # and then hangs on that subscription's name until the next unload.
        self.lacks_a_beginning = False
        self.hung_subscriptions: set[str] = set()
        self._ledger_ids = ledger_ids
        self._ledger, self._in_ledger = next(ledger_ids), 0

    @property
    def in_use(self) -> bool:
        return bool(self.producers) or any(cursor.consumers for cursor in self.cursors.values())

    def append(self, data: bytes, messages: int) -> Entry:
        entry = Entry(self._ledger, self._in_ledger, messages, data)
        self._in_ledger += 1
        self.entries.append(entry)
        for cursor in self.cursors.values():
            cursor.dispatch()
        return entry

    def index_from(self, position: schema.MessageIdData) -> int:
        """The index of the first entry at or after a position."""
        return bisect_left(self.entries, (position.ledgerId, position.entryId), key=lambda e: e[:2])

    def position_before(self, index: int) -> schema.MessageIdData:
        if index:
            return self.entries[index - 1].id
        ledger = self.entries[0].ledger if self.entries else self._ledger
        return schema.MessageIdData(ledgerId=ledger, entryId=-1)

    def add_cursor(self, name: str, start: int, *, durable: bool = True) -> Cursor:
        if name not in self.cursors:
            self.cursors[name] = Cursor(self.entries, start, durable=durable, shared=True)
            self.cursors[name].sealed = self.sealed
        return self.cursors[name]

    def delete_cursor(self, name: str) -> None:
        if name in self.cursors:
            self._evict_consumers(self.cursors[name])
            self.cursors.pop(name, None)

    def seal(self) -> None:
        self.sealed = True
        self._evict_producers()
        for cursor in self.cursors.values():
            cursor.sealed = True
            cursor.announce_end()

    def unload(self) -> None:
        self._evict_producers()
        for cursor in list(self.cursors.values()):
            self._evict_consumers(cursor)
        self.owner = None
        self.lacks_a_beginning = self.sealed and not self.entries
        self.hung_subscriptions.clear()
        self._ledger, self._in_ledger = next(self._ledger_ids), 0

    def _evict_producers(self) -> None:
        for producer in list(self.producers.values()):
            producer.on_evicted()

    def _evict_consumers(self, cursor: Cursor) -> None:
        for consumer in cursor.consumers:
            consumer.permits = 0  # or each would be dealt what the one before it gives back
        for consumer in list(cursor.consumers):
            consumer.on_evicted()
