"""A subscription's place in one log, and the dealing of entries to its consumers."""

import heapq
from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from dagwatch._protocol import schema
from dagwatch._protocol.ack_sets import all_bits, to_words


class Entry(NamedTuple):
    ledger: int
    number: int
    messages: int
    data: bytes

    @property
    def id(self) -> schema.MessageIdData:
        return schema.MessageIdData(ledgerId=self.ledger, entryId=self.number)


class Client(Protocol):
    def send(
        self, command: schema.Message | schema.ReachedEndOfTopic, entry: bytes = b""
    ) -> None: ...


@dataclass(eq=False)
class Consumer:
    client: Client
    id: int
    on_evicted: Callable[[], None]
    permits: int = 0
    has_flowed: bool = False


class Cursor:
    def __init__(
        self, entries: Sequence[Entry], not_due: Container[int], start: int, *, durable: bool
    ) -> None:
        self.durable, self.shared = durable, True
        self.consumers: deque[Consumer] = deque()
        self.sealed = False
        self._entries, self._not_due = entries, not_due
        self._withheld: set[int] = set()
        self._unread = start
        # Read and not wholly acknowledged, with a bit for each open message.
        self._open: dict[int, int] = {}
        self._holders: dict[int, Consumer] = {}
        self._returned: list[int] = []

    @property
    def backlog(self) -> int:
        return len(self._entries) - self._unread + len(self._open)

    @property
    def first_unacknowledged(self) -> int:
        return min(self._open, default=self._unread)

    def remove(self, consumer: Consumer) -> None:
        self.consumers.remove(consumer)
        for index in [index for index, holder in self._holders.items() if holder is consumer]:
            del self._holders[index]
            heapq.heappush(self._returned, index)
        self.dispatch()

    def flow(self, consumer: Consumer, permits: int) -> None:
        consumer.permits += permits
        consumer.has_flowed = True
        self.dispatch()
        self.announce_end()

    def acknowledge(self, index: int, still_open: int) -> None:
        if index in self._open:
            self._open[index] &= still_open
            if not self._open[index]:
                del self._open[index]
                self._holders.pop(index, None)
                self.announce_end()

    def acknowledge_up_to(self, index: int) -> None:
        for earlier in [each for each in self._open if each < index]:
            self.acknowledge(earlier, 0)

    def dispatch(self) -> None:
        while any(consumer.permits > 0 for consumer in self.consumers):
            index = self._next_index()
            if index is None:
                return
            if self.shared and index in self._not_due:  # other types ignore a delay
                self._withheld.add(index)
                continue
            self.consumers.rotate(-1)
            self._deliver(index, next(each for each in self.consumers if each.permits > 0))

    def release(self, index: int) -> None:
        if index in self._withheld:
            self._withheld.remove(index)
            heapq.heappush(self._returned, index)
            self.dispatch()

    def announce_end(self) -> None:
        # Only once the whole subscription has no backlog, and never before a consumer's first FLOW.
        if self.sealed and not self.backlog:
            for consumer in self.consumers:
                if consumer.has_flowed:
                    consumer.client.send(schema.ReachedEndOfTopic(consumer_id=consumer.id))

    def _next_index(self) -> int | None:
        while self._returned:
            if (index := heapq.heappop(self._returned)) in self._open:
                return index
        if self._unread == len(self._entries):
            return None
        self._open[self._unread] = all_bits(self._entries[self._unread].messages)
        self._unread += 1
        return self._unread - 1

    def _deliver(self, index: int, consumer: Consumer) -> None:
        entry, still_open = self._entries[index], self._open[index]
        command = schema.Message(consumer_id=consumer.id, message_id=entry.id)
        if still_open != all_bits(entry.messages):
            command.ack_set.extend(to_words(still_open, entry.messages))
        # A batch costs a permit for each message, so the balance can go below zero.
        consumer.permits -= still_open.bit_count()
        self._holders[index] = consumer
        consumer.client.send(command, entry.data)
