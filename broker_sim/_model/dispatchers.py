"""Dispatchers, which decide which consumer of a subscription is sent which entry of a log.

There is one class for each of Pulsar's subscription types:

    Dispatcher
      ExclusiveDispatcher           one consumer or reader, in order
        FailoverDispatcher          one active consumer among several       failover.py
      MultiConsumerDispatcher       tracks which consumer has each entry
        SharedDispatcher            consumers take turns
        KeySharedDispatcher         a key stays with one consumer           key_shared.py

All of them read the log forwards, skip what is acknowledged, and send only to a consumer that has
permits. An entry is sent whole and costs a permit for each unacknowledged message, so a consumer's
permits can fall below zero.

An Exclusive dispatcher remembers only how far it has read, and redelivers by rewinding. With
several consumers, each entry that has been read is in one of these states:

    read --> queued --> pending at a consumer --> acknowledged
      |       ^  ^              |
      v       |  +--------------+  a negative ack, or the consumer leaves
    delayed --+

A dispatcher lasts from a subscription's first consumer to its last, and so do redelivery counts.
"""

import heapq
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from dagwatch._protocol import schema
from dagwatch._protocol.batches import to_words
from dagwatch._protocol.codes import ServerError
from dagwatch._protocol.frames import Command

from .acks import AckState
from .environment import LogContext
from .errors import RefusalError

# Pulsar's default for dispatcherMaxReadBatchSize.
ENTRIES_PER_READ = 100


class Client(Protocol):
    """The connection on which a consumer or a member of a group is sent commands."""

    # The client's address and version, for the statistics.
    address: str
    version: str

    def send(self, command: Command, entry: bytes = b"") -> None: ...


@dataclass(eq=False)
class Consumer:
    """The broker's record of one consumer on one log: its permits and its pending acks."""

    client: Client
    id: int
    name: str
    # Detaches it, and tells its client with CLOSE_CONSUMER.
    disconnect: Callable[[], None]
    epoch: int | None = None
    gets_entry_index: bool = False
    # Pulsar's priority level, where the lowest number is preferred. Only Failover uses it here.
    priority: int = 0
    # When it attached, and when it last sent an ACK, which is 0 before the first.
    attached_ms: int = 0
    last_ack_ms: int = 0
    # A batch costs a permit for each message, so the balance can go below zero.
    permits: int = 0
    has_had_permits: bool = False
    # The remaining fields are kept for Shared and Key_Shared only. `pending_acks` has the indexes
    # of entries, whereas `unacknowledged` counts messages.
    pending_acks: set[int] = field(default_factory=set)
    unacknowledged: int = 0
    blocked: bool = False
    # Permits that come while it is blocked count only once it is not.
    permits_while_blocked: int = 0

    @property
    def is_ready(self) -> bool:
        return self.permits > 0 and not self.blocked

    def add_permits(self, permits: int) -> None:
        self.has_had_permits = True
        if self.blocked:
            self.permits_while_blocked += permits
        else:
            self.permits += permits

    def count_unacknowledged(self, change: int, limit: int) -> None:
        """Adjust the count. At the limit, the consumer is blocked until it is down to half."""
        self.unacknowledged += change
        if 0 < limit <= self.unacknowledged:
            self.blocked = True
        elif self.blocked and (not limit or self.unacknowledged <= limit // 2):
            self.unblock()

    def unblock(self) -> None:
        self.blocked = False
        self.permits, self.permits_while_blocked = self.permits + self.permits_while_blocked, 0


class Dispatcher(ABC):
    """What all subscription types share: the consumers, the read position, and sending an entry."""

    def __init__(self, acks: AckState, context: LogContext) -> None:
        self.consumers: deque[Consumer] = deque()
        self._context = context
        self.restart(acks)

    def restart(self, acks: AckState) -> None:
        """Read on from the first unacknowledged entry of `acks`."""
        self._acks = acks
        self._unread = acks.first_unacked

    def add(self, consumer: Consumer) -> None:
        self.consumers.append(consumer)

    def remove(self, consumer: Consumer) -> None:
        self.consumers.remove(consumer)

    def close(self) -> None:  # noqa: B027
        """Stop any timer, because the last consumer has left."""

    def prepare_seek(self) -> list[Consumer]:
        """Get ready for a seek, and return the consumers that it disconnects."""
        return list(self.consumers)

    @property
    def active(self) -> Consumer | None:
        """The one consumer that is sent entries, under Exclusive or Failover."""
        return None

    def reads_for(self, consumer: Consumer) -> bool:
        """Whether this consumer's permits make the broker read."""
        return True

    @abstractmethod
    def dispatch(self) -> None:
        """Send all that can be sent now."""

    @abstractmethod
    def redeliver(self, consumer: Consumer, indexes: Sequence[int] | None) -> None:
        """Take back those entries, or with None all that the consumer has, to send them again."""

    def acknowledge(self, index: int, still_unacked: int) -> None:
        self._acks.acknowledge(index, still_unacked)

    def note_pending_ack(self, index: int) -> None:  # noqa: B027
        """Act on an ack in a transaction. Exclusive keeps no account of what it has sent."""

    def take_back(self, index: int) -> None:  # noqa: B027
        """Act on the abort of an entry's pending ack. Exclusive does nothing until a rewind."""

    def _is_deliverable(self, index: int) -> bool:
        """Whether an entry that is next in line has a message to send, or is passed over."""
        return bool(self._acks.deliverable_bits(index))

    def _read(self) -> int | None:
        """Read the next unacknowledged entry, or None at the end or over the dispatch rate."""
        ledgers, limiter = self._acks.ledgers, self._context.dispatch_limiter
        if limiter and limiter.is_exhausted:
            return None
        while (index := self._unread) < ledgers.readable_end:
            self._unread += 1
            if index in ledgers.discarded:
                self._acks.acknowledge(index, 0)
            elif self._is_deliverable(index):
                return index
        return None

    def _send(self, index: int, consumer: Consumer, command: schema.Message) -> None:
        """Send an entry and charge its permits."""
        entry, still_unacked = self._acks.entries[index], self._acks.deliverable_bits(index)
        command.consumer_id = consumer.id
        command.message_id.CopyFrom(entry.position.id)
        count = still_unacked.bit_count()
        if count < entry.messages:
            command.ack_set.extend(to_words(still_unacked, entry.messages))
            consumer.permits -= count
        else:
            consumer.permits -= max(entry.content.claimed_count, 0)
        if limiter := self._context.dispatch_limiter:
            limiter.consume(entry.messages)
        data = entry.indexed_data if consumer.gets_entry_index else entry.content.data
        consumer.client.send(command, data)


class ExclusiveDispatcher(Dispatcher):
    """An Exclusive subscription or a reader: one consumer gets all entries in order.

    As on Pulsar, a delayed entry is sent at once.
    """

    @property
    def active(self) -> Consumer | None:
        return self.consumers[0]

    def add(self, consumer: Consumer) -> None:
        if self.consumers:
            raise RefusalError(ServerError.ConsumerBusy, "Exclusive consumer is already connected")
        super().add(consumer)

    def dispatch(self) -> None:
        (consumer,) = self.consumers
        self._dispatch_to(consumer)

    def _dispatch_to(self, consumer: Consumer) -> None:
        while consumer.is_ready:
            # Pulsar reads one entry for each permit, however many messages each entry holds.
            for _ in range(min(consumer.permits, ENTRIES_PER_READ)):
                if (index := self._read()) is None:
                    return
                self._send(index, consumer, schema.Message(consumer_epoch=consumer.epoch))

    def redeliver(self, consumer: Consumer, indexes: Sequence[int] | None) -> None:
        # Pulsar ignores which entries were named, and rewinds to the first unacknowledged one.
        self._unread = self._acks.first_unacked


class MultiConsumerDispatcher(Dispatcher):
    """What Shared and Key_Shared have in common.

    It tracks which consumer has each entry, counts redeliveries, holds back delayed entries, and
    enforces the limits on unacknowledged messages.
    """

    def __init__(self, acks: AckState, context: LogContext) -> None:
        super().__init__(acks, context)
        # Whether the subscription as a whole has too many unacknowledged messages.
        self.blocked = False
        self._left_of_this_read = 0
        self._delayed: set[int] = set()
        # The entries that were passed over for their pending acks, and those that were lost.
        self._withheld: set[int] = set()
        # For each entry that a consumer has, that consumer and how many messages it is charged.
        self._delivered_to: dict[int, tuple[Consumer, int]] = {}
        self._redeliveries: Counter[int] = Counter()

    def dispatch(self) -> None:
        self._begin_read()
        self._dispatch()
        self._check_limit()

    def follow_policies(self) -> None:
        for consumer in self.consumers:
            self._count(consumer, 0)
        if not self._context.policies.delayed_delivery:
            for index in sorted(self._delayed):
                self.make_due(index)

    def remove(self, consumer: Consumer) -> None:
        super().remove(consumer)
        self._requeue(list(consumer.pending_acks), consumer)

    def redeliver(self, consumer: Consumer, indexes: Sequence[int] | None) -> None:
        pending_acks = consumer.pending_acks.intersection(
            consumer.pending_acks if indexes is None else indexes
        )
        self._redeliveries.update(pending_acks)
        self._requeue(pending_acks, consumer)
        consumer.unblock()

    def acknowledge(self, index: int, still_unacked: int) -> None:
        self._acks.acknowledge(index, still_unacked)
        self._credit(index)
        if not self._acks.is_unacked(index):
            self._redeliveries.pop(index, None)
            self._withheld.discard(index)

    def note_pending_ack(self, index: int) -> None:
        self._credit(index)

    def take_back(self, index: int) -> None:
        if index in self._delivered_to:
            self._requeue([index], self._delivered_to[index][0])
        elif index in self._withheld:
            self._withheld.remove(index)
            self._queue(index)
        if self._acks.is_unacked(index):
            self._redeliveries[index] += 1

    def lose(self, index: int) -> None:
        """Forget who has an entry, as Pulsar 5.0.1 does when it refuses an ack of all of it.

        Neither a negative ack nor its consumer's departure then brings it back.
        """
        if index in self._delivered_to:
            holder, charged = self._delivered_to[index]
            self._count(holder, -charged)
            self._remove_pending_ack(index, holder)
            self._withheld.add(index)

    def make_due(self, index: int) -> None:
        if index in self._delayed:
            self._delayed.remove(index)
            self._queue(index)

    @abstractmethod
    def _dispatch(self) -> None:
        """Send queued and unread entries to the consumers that can take them."""

    @abstractmethod
    def _queue(self, index: int) -> None:
        """Keep an entry that has been read until somebody can take it."""

    def _is_deliverable(self, index: int) -> bool:
        if super()._is_deliverable(index):
            return True
        if self._acks.is_unacked(index):
            self._withheld.add(index)
        return False

    def _credit(self, index: int) -> None:
        """Credit an entry's acks to the consumer that was sent it, whichever has sent them."""
        if index in self._delivered_to:
            holder, charged = self._delivered_to[index]
            charge = self._acks.deliverable_bits(index).bit_count()
            self._delivered_to[index] = holder, charge
            self._count(holder, charge - charged)
            if not self._is_deliverable(index):
                self._remove_pending_ack(index, holder)

    def _begin_read(self) -> None:
        """Start a read of as many entries as the consumers have permits for, up to a maximum.

        Pulsar checks the subscription's limit only between reads, so one read can take it far over.
        """
        self._check_limit()
        permits = sum(consumer.permits for consumer in self.consumers if consumer.is_ready)
        self._left_of_this_read = 0 if self.blocked else min(permits, ENTRIES_PER_READ)

    def _check_limit(self) -> None:
        """Block the subscription at its limit of unacked messages, and unblock it below half."""
        limit = self._context.policies.max_unacked_messages_per_subscription
        unacknowledged = sum(consumer.unacknowledged for consumer in self.consumers)
        if 0 < limit <= unacknowledged:
            self.blocked = True
        elif not limit or unacknowledged < max(limit // 2, 1):
            self.blocked = False

    def _read(self) -> int | None:
        if self._left_of_this_read <= 0:
            self._begin_read()
        if self.blocked:
            return None
        self._left_of_this_read -= 1
        not_due = self._context.not_due if self._context.policies.delayed_delivery else ()
        while (index := super()._read()) is not None and index in not_due:
            self._delayed.add(index)
        return index

    def _count(self, consumer: Consumer, change: int) -> None:
        limit = self._context.policies.max_unacked_messages_per_consumer
        consumer.count_unacknowledged(change, limit)

    def _deliver(self, index: int, consumer: Consumer) -> None:
        charge = self._acks.deliverable_bits(index).bit_count()
        self._delivered_to[index] = consumer, charge
        consumer.pending_acks.add(index)
        command = schema.Message(redelivery_count=self._redeliveries.get(index))
        self._send(index, consumer, command)
        self._count(consumer, charge)

    def _remove_pending_ack(self, index: int, consumer: Consumer) -> None:
        del self._delivered_to[index]
        consumer.pending_acks.remove(index)

    def _requeue(self, indexes: Iterable[int], consumer: Consumer) -> None:
        for index in indexes:
            self._count(consumer, -self._delivered_to[index][1])
            self._remove_pending_ack(index, consumer)
            self._queue(index)


class SharedDispatcher(MultiConsumerDispatcher):
    """A Shared subscription: consumers take turns, and redeliveries go before unread entries.

    The consumer that is sent a message's chunk 0 gets all its chunks, even after a negative ack,
    until it has been sent the last or has left. While it has no permits, all later entries wait.
    Any other chunk goes to whoever's turn it is.
    """

    def __init__(self, acks: AckState, context: LogContext) -> None:
        super().__init__(acks, context)
        self._queued: list[int] = []
        self._consumer_by_uuid: dict[str | None, Consumer] = {}

    def remove(self, consumer: Consumer) -> None:
        super().remove(consumer)
        chosen = self._consumer_by_uuid.items()
        self._consumer_by_uuid = {uuid: each for uuid, each in chosen if each is not consumer}

    def _dispatch(self) -> None:
        while any(consumer.is_ready for consumer in self.consumers):
            if (index := self._next()) is None:
                return
            content = self._acks.entries[index].content
            consumer = self._consumer_by_uuid.get(content.uuid) or self._next_in_turn()
            if not consumer.is_ready:
                self._queue(index)
                return
            if content.is_last_chunk:
                self._consumer_by_uuid.pop(content.uuid, None)
            elif content.is_first_chunk and content.uuid is not None:
                self._consumer_by_uuid[content.uuid] = consumer
            self._deliver(index, consumer)

    def _next_in_turn(self) -> Consumer:
        self.consumers.rotate(-1)
        return next(each for each in self.consumers if each.is_ready)

    def _queue(self, index: int) -> None:
        heapq.heappush(self._queued, index)

    def _next(self) -> int | None:
        while self._queued:
            if self._is_deliverable(index := heapq.heappop(self._queued)):
                return index
        return self._read()
