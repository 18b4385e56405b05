"""Key_Shared subscriptions, which dispatch by entry bucket or by the hash of an entry's key.

Either way each entry falls into a *slot*, and each slot has one owner among the consumers. The
slots are assigned anew whenever a consumer joins or leaves.

The invariant is that all pending entries of a slot are at one consumer, which keeps each key in
order. So a slot whose owner has changed is *draining*: its entries queue up until the old owner has
acknowledged or given back all that it was sent. Other slots go on meanwhile.
`allowOutOfOrderDelivery` turns this off.
"""

import heapq
import itertools
from abc import abstractmethod
from bisect import bisect_right

from .acks import AckState
from .dispatchers import ENTRIES_PER_READ, Consumer, MultiConsumerDispatcher
from .environment import LogContext
from .hashing import HashRing, java_hash

# Pulsar's default for subscriptionKeySharedConsistentHashingReplicaPoints.
_POINTS_FOR_EACH_CONSUMER = 100
_KEY_SLOTS = 65535


class KeySharedDispatcher(MultiConsumerDispatcher):
    """Queues entries by slot, and sends each slot's to its owner. Subclasses define the slots."""

    def __init__(self, acks: AckState, context: LogContext, *, keeps_order: bool) -> None:
        super().__init__(acks, context)
        self._keeps_order = keeps_order
        # For each slot, `_queued` has a heap of the entries that wait, and `_in_flight` the
        # consumer with pending entries and their number. A slot with none has no item.
        self._queued: dict[int, list[int]] = {}
        self._in_flight: dict[int, tuple[Consumer, int]] = {}

    @property
    def draining_slots(self) -> int:
        """How many slots wait for an earlier owner to finish."""
        return sum(
            self._owner_of(slot) is not holder for slot, (holder, _) in self._in_flight.items()
        )

    def add(self, consumer: Consumer) -> None:
        super().add(consumer)
        self._assign_slots()

    def remove(self, consumer: Consumer) -> None:
        super().remove(consumer)
        self._assign_slots()

    def acknowledge(self, index: int, still_unacked: int) -> None:
        """Pulsar 5.0.1 keeps an entry pending if an ack of only a part of it finishes it."""
        holder, _ = self._delivered_to.get(index, (None, 0))
        super().acknowledge(index, still_unacked)
        if still_unacked and holder is not None and not self._acks.is_unacked(index):
            self._delivered_to[index] = holder, 0
            holder.pending_acks.add(index)
            self._note_in_flight(index, holder)

    @abstractmethod
    def _assign_slots(self) -> None: ...

    @abstractmethod
    def _slot_of(self, index: int) -> int: ...

    @abstractmethod
    def _owner_of(self, slot: int) -> Consumer: ...

    def _dispatch(self) -> None:
        while self._dispatch_round():
            pass

    def _dispatch_round(self) -> bool:
        """Send one read's worth of entries, queued ones first. Returns whether any was sent."""
        # Pulsar sends one entry for each permit, however many messages each entry holds.
        budget = {each: each.permits for each in self._owners() if each.is_ready}
        if not budget:
            return False
        heads = [(queued[0], slot) for slot, queued in self._queued.items()]
        heapq.heapify(heads)
        sent = 0
        while budget and sent < ENTRIES_PER_READ:
            if heads:
                slot = heapq.heappop(heads)[1]
            elif (index := self._read()) is not None:
                self._queue(index)
                slot = self._slot_of(index)
            else:
                break
            owner = self._owner_of(slot)
            # The entry stays queued if its owner can take no more, or if its slot is draining.
            if owner not in budget or self._in_flight.get(slot, (owner,))[0] is not owner:
                continue
            if self._is_deliverable(index := heapq.heappop(self._queued[slot])):
                self._deliver(index, owner)
                sent += 1
                budget[owner] -= 1
                if not budget[owner] or owner.blocked:
                    del budget[owner]
            if self._queued[slot]:
                heapq.heappush(heads, (self._queued[slot][0], slot))
            else:
                del self._queued[slot]
        return bool(sent)

    def _owners(self) -> list[Consumer]:
        return list(self.consumers)

    def _queue(self, index: int) -> None:
        heapq.heappush(self._queued.setdefault(self._slot_of(index), []), index)

    def _deliver(self, index: int, consumer: Consumer) -> None:
        super()._deliver(index, consumer)
        self._note_in_flight(index, consumer)

    def _note_in_flight(self, index: int, consumer: Consumer) -> None:
        if self._keeps_order:
            slot = self._slot_of(index)
            self._in_flight[slot] = consumer, self._in_flight.get(slot, (consumer, 0))[1] + 1

    def _remove_pending_ack(self, index: int, consumer: Consumer) -> None:
        super()._remove_pending_ack(index, consumer)
        if self._keeps_order:
            slot = self._slot_of(index)
            if left := self._in_flight.pop(slot)[1] - 1:
                self._in_flight[slot] = consumer, left


class BucketDispatcher(KeySharedDispatcher):
    """Key_Shared by entry bucket, by which the members of a group share one segment.

    A slot is a bucket, and `starts` has the first hash of each.
    """

    def __init__(self, acks: AckState, context: LogContext, starts: list[int]) -> None:
        super().__init__(acks, context, keeps_order=True)
        self.starts = starts
        self._by_bucket: list[Consumer] = []

    def _assign_slots(self) -> None:
        """Give each consumer, in the order of their names, an even run of neighbouring buckets."""
        ranked = sorted(self.consumers, key=lambda consumer: (consumer.name, consumer.id))
        self._by_bucket = []
        for rank, consumer in enumerate(ranked, 1):
            self._by_bucket += [consumer] * (
                rank * len(self.starts) // len(ranked) - len(self._by_bucket)
            )

    def _slot_of(self, index: int) -> int:
        return bisect_right(self.starts, self._acks.entries[index].content.bucket_hash) - 1

    def _owner_of(self, slot: int) -> Consumer:
        return self._by_bucket[slot]

    def _owners(self) -> list[Consumer]:
        return self._by_bucket


class AutoSplitDispatcher(KeySharedDispatcher):
    """Key_Shared with AUTO_SPLIT, which assigns slots by consistent hashing of consumer names.

    A slot is the hash of the entry's own sticky key, whatever keys the messages in its batch have.
    """

    def __init__(self, acks: AckState, context: LogContext, *, keeps_order: bool) -> None:
        super().__init__(acks, context, keeps_order=keeps_order)
        self._ring: HashRing[Consumer] = HashRing({})
        # Consumers of one name are told apart by the lowest number that was free at their arrival.
        self._numbers: dict[Consumer, int] = {}

    def _assign_slots(self) -> None:
        self._numbers = {each: n for each, n in self._numbers.items() if each in self.consumers}
        points: dict[int, Consumer] = {}
        for consumer in self.consumers:
            if consumer not in self._numbers:
                taken = {n for each, n in self._numbers.items() if each.name == consumer.name}
                self._numbers[consumer] = next(n for n in itertools.count() if n not in taken)
            for point in range(_POINTS_FOR_EACH_CONSUMER):
                label = f"{consumer.name}\0{self._numbers[consumer]}\0{point}"
                points.setdefault(_slot_of_key(label.encode()), consumer)
        self._ring = HashRing(points)

    def _slot_of(self, index: int) -> int:
        return _slot_of_key(self._acks.entries[index].content.sticky_key)

    def _owner_of(self, slot: int) -> Consumer:
        return self._ring.owner_of(slot)


def _slot_of_key(key: bytes) -> int:
    return java_hash(key) % _KEY_SLOTS + 1
