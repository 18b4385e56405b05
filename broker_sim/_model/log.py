"""One segment or one classic partition, with the producers and subscriptions attached to it.

To a Pulsar broker each of these is a persistent topic of its own. It is called a *log* here, so
that "topic" always means what an application names.

A log has two independent states. It is *loaded* while a broker owns it: a lookup gives it an owner,
and an unload or that broker's crash takes the owner away and disconnects every client. It is
*sealed*, for good, once a change of the layout has replaced its segment. A sealed log takes no more
entries, and can still be read.
"""

from bisect import bisect_left
from collections import deque
from functools import partial

from dagwatch._protocol.codes import ServerError

from .acks import AckState
from .coordinator import State, Transaction
from .cursor import Cursor
from .entries import Content, Entry
from .environment import Environment, LogContext, RateLimiter
from .errors import ChangeError, RefusalError
from .exclusivity import Exclusivity
from .ledgers import Ledgers, ReadPosition
from .lineage import Segment
from .monitor import PolicyMonitor
from .names import namespace_of
from .policies import Policies
from .storage import Storage, Writer

# Pulsar confirms a seek just before it lifts its fence, and a quick SUBSCRIBE can come between.
_CHANCE_OF_A_LATE_FENCE = 0.1


class Log:
    """A log's entries, cursors and producers, and the events that affect them all."""

    def __init__(self, name: str, env: Environment) -> None:
        self.name = name
        self.namespace = namespace_of(name)
        self.segment: Segment | None = None  # a classic topic's log has none
        self.owner: int | None = None
        self.ledgers = Ledgers(env.ledger_ids)
        self.cursors: dict[str, Cursor] = {}
        self.producers: dict[str, Writer] = {}
        self.exclusivity = Exclusivity(self.producers)
        # The attached producers and consumers that lack the marker of a client for scalable topics.
        # While there are any, a classic topic cannot be migrated.
        self.legacy_clients: set[object] = set()
        # Durable subscriptions whose creation failed because the log `has_no_ledger`. Pulsar 5.0.1
        # answers no further SUBSCRIBE for them until the next unload.
        self.hung_subscriptions: set[str] = set()
        # How many `storage_failure` blocks are in force, since they can overlap.
        self.storage_failures = 0
        # What it has stored since it was loaded, for the statistics.
        self.messages_in = self.bytes_in = 0
        self.storage = Storage(self.append, env)
        self._env = env
        # The indexes of the entries that are chunks.
        self._chunks: list[int] = []
        self._context = LogContext(name, env)
        self.monitor = PolicyMonitor(
            self._context, self.ledgers, self.cursors, self._close_producers
        )
        # The subscribe rate, if there is one, counts each consumer name and id separately.
        self._subscribe_limiters: dict[tuple[str, int], RateLimiter] = {}
        # Pulsar does not load a log again once its namespace has moved, whatever backlog it has.
        self._was_unloaded_since_migration = False

    @property
    def policies(self) -> Policies:
        return self._context.policies

    @property
    def migrated_to(self) -> str | None:
        return self._context.migrated_to

    @property
    def serves_backlog(self) -> bool:
        """Whether a subscription can still be drained here after a migration."""
        return not self._was_unloaded_since_migration

    @property
    def sealed(self) -> bool:
        return self.ledgers.sealed

    @property
    def is_classic(self) -> bool:
        """Whether it is a classic topic's, even one that has since been migrated."""
        return self.name.startswith("persistent://")

    @property
    def in_use(self) -> bool:
        return bool(self.producers) or any(cursor.consumers for cursor in self.cursors.values())

    @property
    def routed_segment(self) -> Segment | None:
        """The segment in whose range all keys must lie, or None for a classic partition."""
        return None if self.segment is None or self.segment.legacy_name else self.segment

    def backlog(self, subscription: str) -> int:
        """A subscription's unacknowledged messages, or all stored ones if it has no cursor here.

        This counts messages, whereas the admin service counts entries. Any number of chunks with
        one uuid count as one.
        """
        cursor = self.cursors.get(subscription)
        acks = cursor.acks if cursor else AckState(self.ledgers, self.ledgers.earliest)
        chunks = self._chunks[bisect_left(self._chunks, acks.first_unacked) :]
        uuids = [acks.entries[index].content.uuid for index in chunks if acks.is_unacked(index)]
        return acks.backlog_messages - len(uuids) + len(set(uuids))

    def add_cursor(
        self, name: str, start: ReadPosition | None = None, *, durable: bool = True
    ) -> Cursor:
        """Return a subscription's cursor. A new one begins at `start`, or at the oldest entry."""
        if name not in self.cursors:
            start = start or self.ledgers.earliest
            self.cursors[name] = Cursor(self.ledgers, self._context, start, durable=durable)
            self.monitor.note_new_position(name)
        return self.cursors[name]

    def note_consumers_changed(self, subscription: str) -> None:
        """Act on a consumer's arrival or departure.

        A reader's cursor is deleted with its last consumer, and a durable one then begins to
        expire.
        """
        cursor = self.cursors[subscription]
        if cursor.durable or cursor.consumers:
            self.monitor.note_activity(subscription)
        else:
            del self.cursors[subscription]

    def acquire_subscribe_permit(self, consumer_name: str, consumer_id: int) -> bool:
        """Count one attempt against the subscribe rate, and return whether it is allowed."""
        if (rate := self.policies.subscribe_rate) is None:
            return True
        limiter = self._subscribe_limiters.setdefault(
            (consumer_name, consumer_id), RateLimiter(self._env, rate)
        )
        if limiter.is_exhausted:
            return False
        limiter.consume(1)
        return True

    def set_policies(self, policies: Policies) -> None:
        """Put policies into force. A lowered limit disconnects nobody who is attached already."""
        before, self._context.policies = self.policies, policies
        if policies == before:
            return
        if policies.subscribe_rate != before.subscribe_rate:
            self._subscribe_limiters.clear()
        if (rate := policies.dispatch_rate) != before.dispatch_rate:
            limiter = RateLimiter(self._env, rate, self._dispatch) if rate else None
            self._context.dispatch_limiter = limiter
        for producer in list(self.producers.values()):
            if policies.encryption_required and not producer.encrypts:
                producer.disconnect()
        self.monitor.follow(before)
        for cursor in self.cursors.values():
            cursor.follow_policies()

    def migrate(self, url: str) -> None:
        """Begin to send clients on to the cluster at `url`.

        Producers are only disconnected, and learn of the other cluster when they come back.
        """
        self._context.migrated_to = url
        self._was_unloaded_since_migration |= self.owner is None
        self.storage.unload(list(self.producers.values()))
        self._dispatch_and_notify()

    def seek(self, subscription: str, publish_ms: int | None) -> None:
        """Move a cursor to a publish time, or else to the end, which disconnects its consumers.

        Even a reader's cursor is kept, so that the reader finds it when it subscribes again.
        """
        ledgers = self.ledgers
        index = len(ledgers.entries) if publish_ms is None else ledgers.index_at_time(publish_ms)
        if index is None:
            reason = "Reset subscription to publish time error: Incorrect parameter input"
            raise RefusalError(ServerError.UnknownError, reason)
        cursor = self.cursors[subscription]
        cursor.seek(ledgers.read_position_at(index))
        cursor.fenced = self._env.rng.random() < _CHANCE_OF_A_LATE_FENCE
        # A reader's cursor was deleted when its consumer was disconnected, so it is put back.
        self.cursors[subscription] = cursor
        self.monitor.note_new_position(subscription)

    def append(self, content: Content, transaction: Transaction | None = None) -> Entry:
        """Store an entry at once, and dispatch it to the consumers that can take it."""
        index = len(self.ledgers.entries)
        entry = self.ledgers.append(content, transaction)
        self.messages_in += entry.messages
        self.bytes_in += len(content.data)
        if content.uuid is not None:
            self._chunks.append(index)
        if not content.is_parsable:
            self.ledgers.discarded.add(index)
        if transaction is not None:
            transaction.observers[self._settle_transactions] = None
            # It can have ended while the write was under way.
            if transaction.state is not State.OPEN:
                self.ledgers.settle_transactions()
        if (delay_ms := content.deliver_at_ms - self._env.clock_ms()) > 0:
            self._context.not_due.add(index)
            self._env.call_later(delay_ms / 1000, partial(self._make_due, index))
        self.monitor.note_entry(index)
        self._dispatch()
        return entry

    def end_transactions(self, *, commit: bool) -> None:
        """End the open transactions of this log that no coordinator runs."""
        for transaction in self.ledgers.in_open_transaction.values():
            if transaction.id is None:
                transaction.state = State.COMMITTED if commit else State.ABORTED
        self._settle_transactions()

    def require_active(self, operation: str) -> None:
        if self.sealed:
            raise ChangeError(f"Cannot {operation} {self.name}, which is sealed")

    def trim(self, keep: int) -> None:
        """Remove all ledgers but the newest `keep` that hold entries, and move the cursors on.

        Consumers are not told, not even that this has brought them to the end of a sealed log.
        """
        was_held_back = bool(self.ledgers.in_open_transaction)
        self.ledgers.trim(keep)
        for cursor in self.cursors.values():
            cursor.acknowledge_before(self.ledgers.first_stored)
        if was_held_back:
            self._dispatch_and_notify()

    def seal(self) -> None:
        # A waiter whose turn comes as the producers leave must find the log sealed.
        waiters, self.exclusivity.waiters = self.exclusivity.waiters, deque()
        self.storage.seal(list(self.producers.values()))
        self.ledgers.seal()
        if waiters:
            self.exclusivity.waiters = waiters
            self.exclusivity.note_departure()
        self._dispatch_and_notify()

    def unload(self) -> None:
        """Take the log from its broker: disconnect all clients, and forget what is not durable."""
        self.exclusivity.unload()
        self.storage.unload(list(self.producers.values()))
        for cursor in list(self.cursors.values()):
            cursor.disconnect_consumers()
            cursor.pending_acks.forget()
            cursor.last_type, cursor.fenced, cursor.has_read_past_end = None, False, False
        for name in [name for name, cursor in self.cursors.items() if not cursor.durable]:
            del self.cursors[name]
        self._was_unloaded_since_migration = self.migrated_to is not None
        self.owner = None
        self.messages_in = self.bytes_in = 0
        self.hung_subscriptions.clear()
        self.ledgers.reload()

    def _settle_transactions(self) -> None:
        if self.ledgers.settle_transactions():
            self._dispatch_and_notify()

    def _close_producers(self) -> None:
        for producer in list(self.producers.values()):
            producer.disconnect()

    def _dispatch(self) -> None:
        for cursor in self.cursors.values():
            cursor.dispatch()

    def _dispatch_and_notify(self) -> None:
        for cursor in list(self.cursors.values()):
            cursor.dispatch_and_notify()

    def _make_due(self, index: int) -> None:
        self._context.not_due.remove(index)
        for cursor in self.cursors.values():
            cursor.make_due(index)
