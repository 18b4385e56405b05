"""The storage behind one segment or one partition, and the clients attached to it."""

from bisect import bisect_left
from functools import partial

from dagwatch._protocol import schema

from .cursor import Cursor
from .entry import Entry, count_messages
from .lineage import Segment
from .storage import Storage, Write, Writer
from .world import World


class Log:
    def __init__(self, name: str, world: World) -> None:
        self.name = name
        self.namespace = "/".join(name.partition("://")[2].split("/")[:2])
        self.segment: Segment | None = None  # a classic topic's log has none
        self.owner: int | None = None
        self.sealed = False
        self.entries: list[Entry] = []
        self.cursors: dict[str, Cursor] = {}
        self.producers: dict[str, Writer] = {}
        # Clients without the marker that allows a classic topic to be migrated.
        self.unmarked: set[object] = set()
        # Pulsar 5.0.1 cannot open an empty sealed log at its start once it has loaded it anew,
        # and then hangs on that subscription's name until the next unload.
        self.lacks_a_beginning = False
        self.hung_subscriptions: set[str] = set()
        self.storage = Storage(
            self._append, partial(world.call_later, world.storage_delay), world.rng
        )
        self._world = world
        self._not_due: set[int] = set()
        self._ledger, self._in_ledger = next(world.ledger_ids), 0

    @property
    def in_use(self) -> bool:
        return bool(self.producers) or any(cursor.consumers for cursor in self.cursors.values())

    def backlog(self, subscription: str) -> int:
        """In messages, where the admin service counts entries."""
        cursor = self.cursors.get(subscription)
        return cursor.progress.open_messages if cursor else count_messages(self.entries)

    def index_from(self, position: schema.MessageIdData) -> int:
        """The index of the first entry at or after a position."""
        return bisect_left(self.entries, (position.ledgerId, position.entryId), key=lambda e: e[:2])

    def index_of(self, position: schema.MessageIdData) -> int | None:
        index = self.index_from(position)
        found = self.entries[index][:2] if index < len(self.entries) else None
        return index if found == (position.ledgerId, position.entryId) else None

    def is_beyond_end(self, position: schema.MessageIdData) -> bool:
        last = self.entries[-1][:2] if self.entries else (self._ledger, -1)
        return (position.ledgerId, position.entryId) > last

    def position_before(self, index: int) -> schema.MessageIdData:
        if index:
            return self.entries[index - 1].id
        ledger = self.entries[0].ledger if self.entries else self._ledger
        return schema.MessageIdData(ledgerId=ledger, entryId=-1)

    def add_cursor(self, name: str, start: int, *, durable: bool = True) -> Cursor:
        if name not in self.cursors:
            self.cursors[name] = Cursor(self.entries, self._not_due, start, durable=durable)
            self.cursors[name].sealed = self.sealed
        return self.cursors[name]

    def seal(self) -> None:
        self.storage.seal(list(self.producers.values()))
        self.sealed = True
        for cursor in self.cursors.values():
            cursor.sealed = True
            cursor.settle()

    def unload(self) -> None:
        self.storage.unload(list(self.producers.values()))
        for cursor in list(self.cursors.values()):
            self._evict_consumers(cursor)
        self.owner = None
        self.lacks_a_beginning = self.sealed and not self.entries
        self.hung_subscriptions.clear()
        self._ledger, self._in_ledger = next(self._world.ledger_ids), 0

    def _append(self, write: Write) -> Entry:
        preceding = count_messages(self.entries)
        entry = Entry(
            self._ledger, self._in_ledger, write.messages, preceding, write.bucket_point, write.data
        )
        self._in_ledger += 1
        if write.delay > 0:
            self._not_due.add(len(self.entries))
            self._world.call_later(write.delay, partial(self._make_due, len(self.entries)))
        self.entries.append(entry)
        for cursor in self.cursors.values():
            cursor.deal()
        return entry

    def _make_due(self, index: int) -> None:
        self._not_due.remove(index)
        for cursor in self.cursors.values():
            cursor.make_due(index)

    def _evict_consumers(self, cursor: Cursor) -> None:
        for consumer in cursor.consumers:
            consumer.permits = 0  # or each would be dealt what the one before it gives back
        for consumer in list(cursor.consumers):
            consumer.on_evicted()
