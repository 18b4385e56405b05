"""How each type of subscription deals a log's entries to its consumers.

A dealer lasts from a subscription's first consumer to its last, and so do redelivery counts.
"""

import heapq
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Container, Iterable, Sequence

from dagwatch._protocol import schema
from dagwatch._protocol.ack_sets import to_words
from dagwatch._protocol.codes import ServerError

from .consumer import Consumer
from .errors import RefusalError
from .progress import Progress

# Pulsar's default for dispatcherMaxReadBatchSize.
_ENTRIES_PER_READ = 100


class Dealer(ABC):
    def __init__(self, progress: Progress) -> None:
        self.consumers: deque[Consumer] = deque()
        self._progress = progress
        self._unread = progress.first_open

    def add(self, consumer: Consumer) -> None:
        self.consumers.append(consumer)

    def remove(self, consumer: Consumer) -> None:
        self.consumers.remove(consumer)

    @abstractmethod
    def deal(self) -> None:
        """Send all that can be sent now."""

    @abstractmethod
    def redeliver(self, consumer: Consumer, indexes: Sequence[int] | None) -> None:
        """Take back those entries, or all that the consumer holds."""

    def acknowledge(self, index: int, still_open: int) -> None:
        self._progress.acknowledge(index, still_open)

    def _read(self) -> int | None:
        ledgers = self._progress.ledgers
        while (index := self._unread) < ledgers.readable_end:
            self._unread += 1
            if index in ledgers.discarded:
                self._progress.acknowledge(index, 0)
            elif self._progress.is_open(index):
                return index
        return None

    def _send(self, index: int, consumer: Consumer, command: schema.Message) -> int:
        """Returns the number of unacknowledged messages in the entry."""
        entry, still_open = self._progress.entries[index], self._progress.open_bits(index)
        command.consumer_id = consumer.id
        command.message_id.CopyFrom(entry.position.id)
        count = still_open.bit_count()
        if count < entry.messages:
            command.ack_set.extend(to_words(still_open, entry.messages))
            consumer.permits -= count
        else:
            consumer.permits -= max(entry.content.claimed_count, 0)
        data = entry.indexed_data if consumer.gets_entry_index else entry.content.data
        consumer.client.send(command, data)
        return count


class ExclusiveDealer(Dealer):
    """One consumer or reader, which gets entries in order, delayed or not."""

    def add(self, consumer: Consumer) -> None:
        if self.consumers:
            raise RefusalError(ServerError.ConsumerBusy, "Exclusive consumer is already connected")
        super().add(consumer)

    def deal(self) -> None:
        (consumer,) = self.consumers
        while consumer.is_ready:
            # A whole entry for each permit, however many messages that is.
            for _ in range(min(consumer.permits, _ENTRIES_PER_READ)):
                if (index := self._read()) is None:
                    return
                self._send(index, consumer, schema.Message(consumer_epoch=consumer.epoch))

    def redeliver(self, consumer: Consumer, indexes: Sequence[int] | None) -> None:
        self._unread = self._progress.first_open  # whichever entries were named


class SharingDealer(Dealer):
    """Remembers who holds each entry, and withholds delayed ones."""

    def __init__(self, progress: Progress, not_due: Container[int]) -> None:
        super().__init__(progress)
        self._not_due = not_due
        self._withheld: set[int] = set()
        self._holders: dict[int, Consumer] = {}
        self._redeliveries: Counter[int] = Counter()

    def remove(self, consumer: Consumer) -> None:
        super().remove(consumer)
        self._take_back(list(consumer.held), consumer)

    def redeliver(self, consumer: Consumer, indexes: Sequence[int] | None) -> None:
        held = consumer.held.intersection(consumer.held if indexes is None else indexes)
        self._redeliveries.update(held)
        self._take_back(held, consumer)
        consumer.blocked = False

    def acknowledge(self, index: int, still_open: int) -> None:
        finished = self._progress.acknowledge(index, still_open)
        holder = self._holders.get(index)  # not always the consumer that acknowledges
        if holder:
            holder.count_unacknowledged(-finished)
        if not self._progress.is_open(index):
            self._redeliveries.pop(index, None)
            if holder:
                self._let_go(index, holder)

    def make_due(self, index: int) -> None:
        if index in self._withheld:
            self._withheld.remove(index)
            self._queue(index)

    @abstractmethod
    def _queue(self, index: int) -> None:
        """Keep an entry that has been read until somebody can take it."""

    def _read(self) -> int | None:
        while (index := super()._read()) is not None and index in self._not_due:
            self._withheld.add(index)
        return index

    def _hand(self, index: int, consumer: Consumer) -> None:
        self._holders[index] = consumer
        consumer.held.add(index)
        command = schema.Message(redelivery_count=self._redeliveries.get(index))
        consumer.count_unacknowledged(self._send(index, consumer, command))

    def _let_go(self, index: int, consumer: Consumer) -> None:
        del self._holders[index]
        consumer.held.remove(index)

    def _take_back(self, indexes: Iterable[int], consumer: Consumer) -> None:
        for index in indexes:
            consumer.count_unacknowledged(-self._progress.open_bits(index).bit_count())
            self._let_go(index, consumer)
            self._queue(index)


class SharedDealer(SharingDealer):
    """Entries go to the consumers in turn, and those that came back go first."""

    def __init__(self, progress: Progress, not_due: Container[int]) -> None:
        super().__init__(progress, not_due)
        self._queued: list[int] = []

    def deal(self) -> None:
        while any(consumer.is_ready for consumer in self.consumers):
            if (index := self._next()) is None:
                return
            self.consumers.rotate(-1)
            self._hand(index, next(each for each in self.consumers if each.is_ready))

    def _queue(self, index: int) -> None:
        heapq.heappush(self._queued, index)

    def _next(self) -> int | None:
        while self._queued:
            if self._progress.is_open(index := heapq.heappop(self._queued)):
                return index
        return self._read()


class BucketDealer(SharingDealer):
    """Key_Shared by entry bucket: each bucket has one owner, and one holder at a time."""

    def __init__(self, progress: Progress, not_due: Container[int], starts: list[int]) -> None:
        super().__init__(progress, not_due)
        self.starts = starts
        self._owners: list[Consumer] = []
        # By bucket. The first is a heap, and neither keeps an empty value.
        self._queued: dict[int, list[int]] = {}
        self._out: dict[int, tuple[Consumer, int]] = {}

    @property
    def moving_buckets(self) -> int:
        """How many buckets wait for an earlier owner to finish."""
        return sum(self._owners[bucket] is not holder for bucket, (holder, _) in self._out.items())

    def add(self, consumer: Consumer) -> None:
        super().add(consumer)
        self._spread_buckets()

    def remove(self, consumer: Consumer) -> None:
        super().remove(consumer)
        self._spread_buckets()

    def deal(self) -> None:
        while self._deal_round():
            pass

    def _deal_round(self) -> bool:
        # A whole entry for each permit, however many messages that is.
        room = {each: each.permits for each in self._owners if each.is_ready}
        if not room:
            return False
        heads = [(queued[0], bucket) for bucket, queued in self._queued.items()]
        heapq.heapify(heads)
        dealt = 0
        while room and dealt < _ENTRIES_PER_READ:
            if heads:
                bucket = heapq.heappop(heads)[1]
            elif (index := self._read()) is not None:
                self._queue(index)
                bucket = self._bucket_of(index)
            else:
                break
            owner = self._owners[bucket]
            if owner not in room or self._out.get(bucket, (owner,))[0] is not owner:
                continue
            if self._progress.is_open(index := heapq.heappop(self._queued[bucket])):
                self._hand(index, owner)
                dealt += 1
                room[owner] -= 1
                if not room[owner] or owner.blocked:
                    del room[owner]
            if self._queued[bucket]:
                heapq.heappush(heads, (self._queued[bucket][0], bucket))
            else:
                del self._queued[bucket]
        return bool(dealt)

    def _spread_buckets(self) -> None:
        """Neighbouring buckets stay together, and the last names get any that are left over."""
        ranked = sorted(self.consumers, key=lambda consumer: (consumer.name, consumer.id))
        self._owners = []
        for rank, consumer in enumerate(ranked, 1):
            self._owners += [consumer] * (
                rank * len(self.starts) // len(ranked) - len(self._owners)
            )

    def _bucket_of(self, index: int) -> int:
        return bisect_right(self.starts, self._progress.entries[index].content.bucket_point) - 1

    def _queue(self, index: int) -> None:
        heapq.heappush(self._queued.setdefault(self._bucket_of(index), []), index)

    def _hand(self, index: int, consumer: Consumer) -> None:
        super()._hand(index, consumer)
        bucket = self._bucket_of(index)
        self._out[bucket] = consumer, self._out.get(bucket, (consumer, 0))[1] + 1

    def _let_go(self, index: int, consumer: Consumer) -> None:
        super()._let_go(index, consumer)
        bucket = self._bucket_of(index)
        if left := self._out.pop(bucket)[1] - 1:
            self._out[bucket] = consumer, left
