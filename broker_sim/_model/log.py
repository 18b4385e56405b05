"""The storage behind one segment or one partition, and the clients attached to it."""

from functools import partial
from typing import Literal, TypeAlias

from dagwatch._protocol.codes import ServerError

from .cursor import Cursor
from .entry import Content, Entry, count_messages
from .errors import ChangeError, RefusalError
from .ledgers import Ledgers, Place
from .lineage import Segment
from .storage import Storage, Writer
from .world import World

Transaction: TypeAlias = Literal["aborted", "open"]

# Pulsar confirms a seek just before it lifts its fence, and a quick SUBSCRIBE can come between.
_CHANCE_OF_A_LATE_FENCE = 0.1


class Log:
    def __init__(self, name: str, world: World) -> None:
        self.name = name
        self.namespace = "/".join(name.partition("://")[2].split("/")[:2])
        self.segment: Segment | None = None  # a classic topic's log has none
        self.owner: int | None = None
        self.ledgers = Ledgers(world.ledger_ids)
        self.cursors: dict[str, Cursor] = {}
        self.producers: dict[str, Writer] = {}
        # Clients without the marker that allows a classic topic to be migrated.
        self.unmarked: set[object] = set()
        # Those that failed for the lack of a beginning get no answer until the next unload.
        self.hung_subscriptions: set[str] = set()
        # A count, since the blocks that cause them can overlap.
        self.storage_failures = 0
        self.storage = Storage(
            self.append, partial(world.call_later, world.storage_delay), world.rng
        )
        self._world = world
        self._not_due: set[int] = set()

    @property
    def sealed(self) -> bool:
        return self.ledgers.sealed

    @property
    def in_use(self) -> bool:
        return bool(self.producers) or any(cursor.consumers for cursor in self.cursors.values())

    @property
    def routed_segment(self) -> Segment | None:
        """The segment whose range its keys must lie in. A partition follows other rules."""
        return None if self.segment is None or self.segment.legacy_name else self.segment

    def backlog(self, subscription: str) -> int:
        """In messages, where the admin service counts entries."""
        if cursor := self.cursors.get(subscription):
            return cursor.progress.open_messages
        entries = self.ledgers.entries
        return count_messages(entries) - count_messages(entries, before=self.ledgers.first_stored)

    def add_cursor(self, name: str, start: Place | None = None, *, durable: bool = True) -> Cursor:
        """By default at the oldest entry. One that exists stays where it is."""
        if name not in self.cursors:
            start = start or self.ledgers.earliest
            self.cursors[name] = Cursor(self.ledgers, self._not_due, start, durable=durable)
        return self.cursors[name]

    def seek(self, subscription: str, publish_ms: int) -> None:
        """This closes the consumers. Even a reader's cursor is kept, for it to come back to."""
        if (index := self.ledgers.index_at_time(publish_ms)) is None:
            reason = "Reset subscription to publish time error: Incorrect parameter input"
            raise RefusalError(ServerError.UnknownError, reason)
        cursor = self.cursors[subscription]
        cursor.evict_consumers()
        cursor.move_to(self.ledgers.place_at(index))
        cursor.fenced = self._world.rng.random() < _CHANCE_OF_A_LATE_FENCE
        self.cursors[subscription] = cursor

    def append(self, content: Content, transaction: Transaction | None = None) -> Entry:
        index = len(self.ledgers.entries)
        entry = self.ledgers.append(content)
        if transaction == "aborted" or not content.is_parsable:
            self.ledgers.discarded.add(index)
        elif transaction == "open":
            self.ledgers.in_open_transaction.append(index)
        if (delay_ms := content.deliver_at_ms - self._world.clock_ms()) > 0:
            self._not_due.add(index)
            self._world.call_later(delay_ms / 1000, partial(self._make_due, index))
        for cursor in self.cursors.values():
            cursor.deal()
        return entry

    def end_transactions(self, *, commit: bool) -> None:
        if self.ledgers.in_open_transaction:
            self.ledgers.end_transactions(commit=commit)
            self._settle()

    def require_active(self, verb: str) -> None:
        if self.sealed:
            raise ChangeError(f"Cannot {verb} {self.name}, which is sealed")

    def trim(self, keep: int) -> None:
        """No consumer is told, not even of an end that this brings it to."""
        was_held_back = bool(self.ledgers.in_open_transaction)
        self.ledgers.trim(keep)
        for cursor in self.cursors.values():
            cursor.acknowledge_before(self.ledgers.first_stored)
        if was_held_back:
            self._settle()

    def seal(self) -> None:
        self.storage.seal(list(self.producers.values()))
        self.ledgers.seal()
        self._settle()

    def unload(self) -> None:
        self.storage.unload(list(self.producers.values()))
        for cursor in list(self.cursors.values()):
            cursor.evict_consumers()
            cursor.last_type, cursor.fenced = None, False
        self.cursors = {name: cursor for name, cursor in self.cursors.items() if cursor.durable}
        self.owner = None
        self.hung_subscriptions.clear()
        self.ledgers.reload()

    def _settle(self) -> None:
        for cursor in self.cursors.values():
            cursor.settle()

    def _make_due(self, index: int) -> None:
        self._not_due.remove(index)
        for cursor in self.cursors.values():
            cursor.make_due(index)
