"""The inbox: the one queue from which a consumer hands out the messages of all its segments.

    segment 0: undecoded entries --+
    segment 1: undecoded entries --+-- fill() --> ready --> pop(), take() --> application
    segment 2: undecoded entries --+

A segment announces that it has entries, and they are decoded only when messages are wanted.
`fill` decodes one entry at a time, or one run of small ones, in the turns that `turns.py` gives, so
that none starves.

A message is handed out by `ready.popleft()` and nothing else. No counter moves with it: statistics
and checkpoints are worked out from what is still in `ready`. That keeps the step cheap, and lets
the callers of `aio` and `blocking` take it on their own threads. Code on the I/O thread must
therefore expect `ready` to shrink from the front at any moment, and iterates only over a copy.

The messages of an aborted transaction wait in `held_back`, which the next `fill` releases.

Errors that a receive is to raise, such as a gap, wait in `errors`. Nothing more is decoded while
one waits, and it is raised once `ready` is empty, so it comes at its place among the messages.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import groupby, repeat, starmap
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, cast
from weakref import WeakSet

from .._model.entry_info import EntryInfo
from .._model.errors import DagwatchError
from .._model.layout import Segment
from .._model.message import Message
from .._model.message_id import id_form
from .._session.status import Status
from .flow import Budget, Prefetch
from .received_entry import ReceivedEntry
from .turns import TopicTurns, Turns

# The memory of a message beyond its value's bytes: its objects, and a key of a usual length.
MESSAGE_BYTES = 320
DELIVERY_BYTES = 768  # of what the messages of one entry share, with the record of their acks


class Decoded(NamedTuple):
    """Messages of one segment, the size of their values, and all their memory."""

    messages: list[Message]
    value_bytes: int
    memory: int


class MessageSource(Protocol):
    """Where messages come from: a `SegmentConsumer`, as the inbox sees it."""

    status: Status
    segment: Segment
    prefetch: Prefetch
    inbox_topic: "InboxTopic"
    awaits_schema: bool

    @property
    def has_entries(self) -> bool: ...

    def decode_next_entry(self) -> list[Message]: ...

    def decode_next_run(self) -> Decoded | None: ...

    def grant_permits(self) -> None: ...


class InboxTopic(TopicTurns[MessageSource]):
    """What the inbox keeps for one topic: its turns, its counts, and all its segments."""

    def __init__(self) -> None:
        super().__init__()
        self.added = self.added_bytes = 0
        self.last_publish_ms: int | None = None
        self.all: WeakSet[MessageSource] = WeakSet()


class Delivery(EntryInfo):
    """One delivery of an entry to this consumer, which all its messages point to.

    When the same entry comes again, after a reconnect or a nack, that is another delivery. Each
    kind of segment consumer has a subclass, with what it needs to keep its position.
    """

    __slots__ = ("_count", "_extras_bytes", "_value_bytes", "bytes_per_message", "number", "source")

    number: int  # its place in the order of handing out, which `HandedOut` sets
    # The three private slots are for `Inbox._add_entry` alone. An entry of a run has them unset.

    def __init__(self, source: MessageSource, entry: ReceivedEntry, redelivery_count: int) -> None:
        self.source = source
        self.topic = source.status.topic or ""
        self.segment_id = source.segment.id
        self.ledger, self.entry = entry.entry_id
        metadata = entry.metadata
        self.publish_ms, self.entry_fields = metadata.publish_time, None
        self.id_form = id_form(source.segment, is_batch=metadata.HasField("num_messages_in_batch"))
        self.producer_name = name = metadata.producer_name
        self.replicated_from = cluster = metadata.replicated_from
        self.schema_version = version = metadata.schema_version
        self.sequence_ids, self.decoder = entry.sequence_ids, entry.decoder
        self.redelivery_count = redelivery_count
        shared_bytes = DELIVERY_BYTES + len(name) + len(cluster) + len(version)
        self.bytes_per_message = MESSAGE_BYTES + shared_bytes // (entry.permits or 1)
        self._count = entry.count
        self._value_bytes = entry.value_bytes
        self._extras_bytes = entry.extras_bytes


def source_of(message: Message) -> MessageSource:
    return cast(Delivery, message._info).source


def memory_of(message: Message) -> int:
    """The bytes that a decoded message counts for in the budget. Any thread may call it."""
    delivery: Delivery = message._info  # type: ignore[assignment]  # a cast would cost a call
    size = len(message._payload or b"") + delivery.bytes_per_message
    return size if message._extras is None else size + message._extras.size


def memory_of_all(messages: list[Message]) -> int:
    """The sum of `memory_of` for some messages of one delivery, without a call for each."""
    size = len(messages) * cast(Delivery, messages[0]._info).bytes_per_message
    extras_bytes = sum([extras.size for message in messages if (extras := message._extras)])
    return size + _payload_bytes(messages) + extras_bytes


def place_of(message: Message) -> tuple[int, int]:
    """Where a message comes in the order of handing out. Any thread may call it."""
    return cast(Delivery, message._info).number, message._index


def _payload_bytes(messages: Iterable[Message]) -> int:
    return sum([len(payload) for message in messages if (payload := message._payload)])


class InboxCounts(NamedTuple):
    """What an inbox has handed out of one topic, and what it holds of it, decoded or not."""

    received: int
    bytes_received: int
    buffered_bytes: int
    last_publish_ms: int | None = None  # of the entry that was decoded last


class Inbox:
    """A consumer's decoded messages, and the segments that have more to decode."""

    def __init__(self, max_bytes: int, wake: Callable[[], None]) -> None:
        """`wake` is called whenever there may be something new to receive."""
        self.ready: deque[Message[Any]] = deque()
        self.held_back: list[Message[Any]] = []
        # Makes those ready. It is given a function that decodes what the `fill` is asked for.
        self.on_release: Callable[[Callable[[], object]], None] = lambda _: None
        # The first and the last message of the latest `take`, without their values.
        self.last_batch: tuple[tuple[Any, int], tuple[Any, int]] | None = None
        self.errors: deque[DagwatchError] = deque()
        # Set by `process`, which holds messages of its own that a withdrawal must reach too.
        self.on_withdrawal: Callable[[MessageSource], None] | None = None
        # Set by an export, before its first receive. Only a checkpoint consumer heeds it.
        self.keeps_entry_fields = False
        self.max_bytes, self._wake = max_bytes, wake
        self._turns: Turns[MessageSource] = Turns()
        self._topics: dict[str, InboxTopic] = {}
        self.is_open = True  # False while the consumer is paused, stopped or closing
        self.last_taken: Message | None = None
        self._added = self._added_bytes = 0
        # An upper bound of the memory of `ready`. It is kept by runs, each the number and the
        # memory of the messages from one turn, which count until the last of them is handed out.
        self.memory = self._messages_in_runs = 0
        self._runs: deque[tuple[int, int]] = deque()
        # The entry that was decoded last may be its segment's one entry beyond the budget.
        self._last_source: MessageSource | None = None
        self._last_bytes = 0
        self._waits_for_room = False

    # Any thread may call these three. They rely on `deque.popleft` being atomic.

    def pop(self) -> Message[Any] | None:
        """Hand out the next decoded message, if there is one, or raise the error that is next."""
        if not self.is_open:
            return None
        try:
            message = self.last_taken = self.ready.popleft()
        except IndexError:
            return next(iter(self.take(1)), None) if self.errors else None
        return message

    def take(self, count: int) -> list[Message[Any]]:
        """Hand out up to `count` decoded messages, or else raise the error that is next."""
        batch: list[Message] = []
        # Errors are looked at first. One that is reported after this line may have messages before
        # it that this call does not see, and must not overtake them.
        has_error, pop = bool(self.errors), self.ready.popleft
        if self.is_open:
            with suppress(IndexError):  # another thread was quicker
                batch.extend(starmap(pop, repeat((), min(count, len(self.ready)))))
                if has_error and not batch:
                    raise self.errors.popleft()
        if batch:
            first, last = batch[0], batch[-1]
            self.last_taken = last
            self.last_batch = (first._info, first._index), (last._info, last._index)
        return batch

    def take_if_full(self, count: int) -> list[Message[Any]]:
        """As `take`, but only if `count` messages are decoded already."""
        return self.take(count) if len(self.ready) >= count else []

    # The rest is for the I/O thread alone.

    def __bool__(self) -> bool:
        """Whether anything waits for a receive, decoded or not."""
        return bool(self.ready or self.held_back or self.errors) or self._turns.first() is not None

    def waiting(self) -> list[Message[Any]]:
        """The decoded messages, whether they are ready or held back."""
        return [*self.held_back, *self.ready.copy()]

    @property
    def ready_bytes(self) -> int:
        """The memory of the decoded messages, to the message."""
        return sum(map(memory_of, self.waiting()))

    @property
    def taken(self) -> int:
        """How many messages have been handed out so far."""
        return self._added - len(self.ready) - len(self.held_back)

    @property
    def taken_bytes(self) -> int:
        return self._added_bytes - _payload_bytes(self.waiting())

    def counts_by_topic(self) -> dict[str, InboxCounts]:
        """The counts of each topic that has had a segment here."""
        counts = {
            topic: [topic.added, topic.added_bytes, sum(each.prefetch.bytes for each in topic.all)]
            for topic in self._topics.values()
        }
        for message in self.waiting():
            if each := counts.get(source_of(message).inbox_topic):
                each[0] -= 1
                each[1] -= len(message._payload or b"")
                each[2] += memory_of(message)
        return {
            name: InboxCounts._make([*counts[topic], topic.last_publish_ms])
            for name, topic in self._topics.items()
        }

    def forget_topic(self, topic: str) -> None:
        """Drop the counts of a topic that is no longer read. The totals keep its part."""
        self._topics.pop(topic, None)

    def join(self, source: MessageSource) -> InboxTopic:
        """Take note of a new segment, and return what it is to keep as its `inbox_topic`."""
        name = source.status.topic or ""
        topic = self._topics[name] = self._topics.get(name) or InboxTopic()
        topic.all.add(source)
        return topic

    def has_some_of(self, source: MessageSource) -> bool:
        """Whether anything of that segment waits for a receive, decoded or not."""
        return source in source.inbox_topic.sources or any(
            source_of(message) is source for message in self.waiting()
        )

    def announce(self, source: MessageSource) -> None:
        """Give a segment a turn, since it has entries to decode."""
        self._turns.add(source.inbox_topic, source)
        self._wake()

    def report(self, error: DagwatchError) -> None:
        """Have a receive raise this, after the messages that are decoded already."""
        self.errors.append(error)
        self._wake()

    def fill(self, count: int, max_bytes: int | None = None) -> bool:
        """Decode entries until `count` messages are ready, memory is short, or an error waits.

        With `max_bytes`, the messages are decoded ahead of any demand. They then take no more than
        that, and are no more than `max_prefetch`.

        Returns True if it ran out of entries first, so that waiting could add more.
        """
        ready, turns = self.ready, self._turns
        if self.held_back:
            self.on_release(partial(self.fill, count, max_bytes))
        if ready:
            self._forget_taken()
        else:  # the same in fewer steps, for the usual case
            self._runs.clear()
            self.memory = self._messages_in_runs = 0
        if self._waits_for_room:
            self._offer_room()
        while len(ready) < count and not self.errors:
            if self.memory and not self._may_decode_more(max_bytes):
                break
            if (source := turns.first()) is None:
                return True
            # Decoding can emit an event, and `on_event` may receive. That nested call finds this
            # segment still first in turn, perhaps with nothing left.
            if not source.has_entries:
                messages = []
            elif run := source.decode_next_run():  # of which nothing is exempt
                messages, self._last_source, self._last_bytes = run.messages, source, 0
                self._add(*run)
            elif messages := source.decode_next_entry():
                self._last_source, self._last_bytes = source, self._add_entry(messages)
            has_more = source.has_entries and not source.awaits_schema
            turns.end_turn(source.inbox_topic, source, len(messages), has_more)
            source.grant_permits()
        return False

    def redeliver(self, message: Message) -> None:
        """Queue a nacked message behind those that are ready. It counts as received again.

        It must have a delivery of its own.
        """
        self._add([message], len(message._payload or b""), memory_of(message))
        self._wake()

    def put_back(self, messages: list[Message]) -> None:
        """Return messages that were taken and not handled. They are the next to be taken."""
        if self.held_back:
            self.held_back[:0] = messages
        else:
            self.ready.extendleft(reversed(messages))
        self._count_again()
        self._wake()

    def hold_back_all(self) -> None:
        """Let no other thread take a message before the next `fill`."""
        self.held_back += reversed(self._empty_from_the_back())

    def hold_back(self, messages: list[Message]) -> None:
        """Keep messages for the next `fill`, at their old places. They count as received again."""
        if messages:
            for message in messages:
                self._count(message, 1)
            self.held_back = sorted([*self.held_back, *messages], key=place_of)
            self._count_again()
        self._wake()

    def release(self, is_wanted: Callable[[Message], bool]) -> list[Message]:
        """Empty `held_back`, and return those of its messages that are to be `append`ed."""
        held_back, self.held_back = self.held_back, []
        for message in held_back:
            self._count(message, -1)
        self._count_again()
        return list(filter(is_wanted, held_back))

    def append(self, messages: list[Message]) -> None:
        for message in messages:
            self._count(message, 1)
        self.ready.extend(messages)
        self._count_again()

    def withdraw(self, source: MessageSource, take_back: Callable[[Message], None]) -> None:
        """Remove all that waits of one segment, and pass each of its messages to `take_back`."""
        topic = source.inbox_topic
        topic.sources.pop(source, None)
        if self.has_some_of(source):
            held_back, self.held_back = self.held_back, []
            for kept, messages in (
                (self.held_back, held_back),
                (self.ready, reversed(self._empty_from_the_back())),
            ):
                for message in messages:
                    if source_of(message) is not source:
                        kept.append(message)
                    else:
                        self._count(message, -1)
                        take_back(message)
            self._count_again()
        if self._last_source is source:
            self._last_source, self._waits_for_room = None, False
        if self.on_withdrawal:
            self.on_withdrawal(source)

    # The inbox's part in the budget, whose model is in `flow.py`.

    def load(self, budget: Budget) -> int:
        """All that the consumer holds, apart from `process` and one entry of each segment."""
        self._forget_taken()
        load = budget.used - budget.exempt + self.memory
        if self._last_source is not None:
            prefetch = self._last_source.prefetch
            load -= max(self.exempt_bytes_of(prefetch) - prefetch.first_size, 0)
        return load

    def exempt_bytes_of(self, prefetch: Prefetch) -> int:
        """The memory of the entry that was decoded last, if it is that segment's and still here."""
        if self._last_source is None or self._last_source.prefetch is not prefetch:
            return 0
        return min(self._last_bytes, self.memory)

    def wait_for_room(self) -> None:
        """Have the segment that was decoded last grant its permits at the next `fill`."""
        self._waits_for_room = True

    def _offer_room(self) -> None:
        self._waits_for_room = False
        if self._last_source is not None:
            self._last_source.grant_permits()

    def _may_decode_more(self, max_bytes: int | None) -> bool:
        self._forget_taken()
        if self._waits_for_room:
            self._offer_room()
        if not self.memory:
            return True
        if self._waits_for_room or self.memory >= (max_bytes or self.max_bytes):
            return False
        if (source := self._turns.first()) is None:
            return True
        budget = source.prefetch.budget
        if max_bytes is not None and len(self.ready) >= (budget.max_messages or math.inf):
            return False
        # The entry that was decoded last counts in full, since the next would take its exemption.
        return budget.used - budget.exempt + self.memory < budget.limit_for_decoding

    def _add_entry(self, messages: list[Message]) -> int:
        """Queue messages of an entry that was decoded by itself, and return their memory."""
        delivery: Delivery = messages[0]._info  # type: ignore[assignment]
        count = len(messages)
        size = delivery._value_bytes if count == delivery._count else _payload_bytes(messages)
        memory = size + delivery._extras_bytes + count * delivery.bytes_per_message
        self._add(messages, size, memory)
        return memory

    def _add(self, messages: list[Message], value_bytes: int, memory: int) -> None:
        delivery: Delivery = messages[-1]._info  # type: ignore[assignment]
        count, topic = len(messages), delivery.source.inbox_topic
        self._added += count
        self._added_bytes += value_bytes
        topic.added += count
        topic.added_bytes += value_bytes
        topic.last_publish_ms = delivery.publish_ms
        self._runs.append((count, memory))
        self._messages_in_runs += count
        self.memory += memory
        self.ready.extend(messages)

    def _count(self, message: Message, sign: int) -> None:
        """Count one message as added, or with -1 as not added after all."""
        size, topic = sign * len(message._payload or b""), source_of(message).inbox_topic
        self._added += sign
        self._added_bytes += size
        topic.added += sign
        topic.added_bytes += size

    def _forget_taken(self) -> None:
        """Bring `memory` down by the runs whose last message has been handed out."""
        runs = self._runs
        while runs and self._messages_in_runs - runs[0][0] >= len(self.ready):
            if self.held_back:
                break
            count, size = runs.popleft()
            self._messages_in_runs -= count
            self.memory -= size

    def _count_again(self) -> None:
        ready = self.waiting()
        self._runs.clear()
        for _, run in groupby(ready, attrgetter("_info")):
            sizes = list(map(memory_of, run))
            self._runs.append((len(sizes), sum(sizes)))
        self._messages_in_runs, self.memory = len(ready), sum(size for _, size in self._runs)

    def _empty_from_the_back(self) -> list[Message]:
        # Another thread may take from the front meanwhile. Working from the back means that what it
        # gets is still the oldest message, so no key falls out of order.
        removed = []
        try:
            while True:
                removed.append(self.ready.pop())
        except IndexError:
            return removed
