"""The inbox: the one queue from which a consumer hands out the messages of all its segments.

    segment 0: undecoded entries --+
    segment 1: undecoded entries --+-- fill() --> ready --> pop(), take() --> application
    segment 2: undecoded entries --+

A segment announces that it has entries, and they are decoded only when messages are asked for.
`fill` decodes one entry of each segment in turn, so that none starves.

A message is handed out by `ready.popleft()` and nothing else. No counter moves with it: statistics
and checkpoints are worked out from what is still in `ready`. That keeps the step cheap, and lets
the callers of `aio` and `blocking` take it on their own threads. Code on the I/O thread must
therefore expect `ready` to shrink from the front at any moment, and iterates only over a copy.

Errors that a receive is to raise, such as a gap, wait in `errors`. Nothing more is decoded while
one waits, and it is raised once `ready` is empty, so it comes at its place among the messages.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import repeat, starmap
from typing import NamedTuple, Protocol, cast

from .._model.errors import DagwatchError
from .._model.layout import Segment
from .._model.message import EntryInfo, Message
from .._session.status import Status
from .received_entry import ReceivedEntry

# The memory of a message beyond its value's bytes: its objects, and a key of a usual length.
_MESSAGE_BYTES = 320


class MessageSource(Protocol):
    """Where messages come from: a `SegmentConsumer`, as the inbox sees it."""

    status: Status
    segment: Segment

    @property
    def has_entries(self) -> bool: ...

    @property
    def buffered_bytes(self) -> int: ...

    def decode_next_entry(self) -> list[Message]: ...


class Delivery(EntryInfo):
    """One delivery of an entry to this consumer, which all its messages point to.

    When the same entry comes again, after a reconnect or a nack, that is another delivery. Each
    kind of segment consumer has a subclass, with what it needs to keep its position.
    """

    __slots__ = ("number", "source")

    number: int  # its place in the order of handing out, which `HandedOut` sets

    def __init__(self, source: MessageSource, entry: ReceivedEntry, redelivery_count: int) -> None:
        self.source = source
        self.topic = source.status.topic or ""
        self.segment_id = source.segment.id
        self.ledger, self.entry = entry.entry_id
        self.publish_ms = entry.metadata.publish_time
        self.redelivery_count = redelivery_count


def source_of(message: Message) -> MessageSource:
    return cast(Delivery, message._info).source


def memory_of(message: Message) -> int:
    """The bytes that a decoded message counts for in the budget. Any thread may call it."""
    size = len(message._payload or b"") + _MESSAGE_BYTES
    return size if message._extras is None else size + message._extras.size


def _payload_bytes(messages: Iterable[Message]) -> int:
    return sum([len(payload) for message in messages if (payload := message._payload)])


class InboxCounts(NamedTuple):
    """What an inbox has handed out of one topic, and what it holds of it, decoded or not."""

    received: int
    bytes_received: int
    buffered_bytes: int


class Inbox:
    """A consumer's decoded messages, and the segments that have more to decode."""

    def __init__(self, max_bytes: int, wake: Callable[[], None]) -> None:
        """`wake` is called whenever there may be something new to receive."""
        self.ready: deque[Message] = deque()
        self.errors: deque[DagwatchError] = deque()
        # Set by `process`, which holds messages of its own that a withdrawal must reach too.
        self.on_withdrawal: Callable[[MessageSource], None] | None = None
        self.max_bytes, self._wake = max_bytes, wake
        self._turns: dict[MessageSource, None] = {}  # the segments with entries, next in turn first
        self.is_open = True  # False while the consumer is paused, stopped or closing
        self.last_taken: Message | None = None
        self._added = self._added_bytes = 0
        self._added_by_topic: dict[str, list[int]] = {}
        # An upper bound, which spares `fill` from adding up the sizes each time.
        self._ready_bytes_at_most = 0

    # Any thread may call these three. They rely on `deque.popleft` being atomic.

    def pop(self) -> Message | None:
        """Hand out the next decoded message, if there is one, or raise the error that is next."""
        if not self.is_open:
            return None
        try:
            message = self.last_taken = self.ready.popleft()
        except IndexError:
            return next(iter(self.take(1)), None)
        return message

    def take(self, count: int) -> list[Message]:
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
            self.last_taken = batch[-1]
        return batch

    def take_if_full(self, count: int) -> list[Message]:
        """As `take`, but only if `count` messages are decoded already."""
        return self.take(count) if len(self.ready) >= count else []

    # The rest is for the I/O thread alone.

    def __bool__(self) -> bool:
        """Whether anything waits for a receive, decoded or not."""
        return bool(self.ready or self._turns or self.errors)

    @property
    def ready_bytes(self) -> int:
        return _payload_bytes(self.ready.copy())

    @property
    def taken(self) -> int:
        """How many messages have been handed out so far."""
        return self._added - len(self.ready)

    @property
    def taken_bytes(self) -> int:
        return self._added_bytes - self.ready_bytes

    def counts_by_topic(self) -> dict[str, InboxCounts]:
        """The counts of each topic that has had a message or an entry here."""
        counts = {topic: [*added, 0] for topic, added in self._added_by_topic.items()}
        for message in self.ready.copy():
            if each := counts.get(message._info.topic):
                each[0] -= 1
                each[1] -= len(message._payload or b"")
                each[2] += memory_of(message)
        for source in self._turns:
            counts.setdefault(source.status.topic or "", [0, 0, 0])[2] += source.buffered_bytes
        return {topic: InboxCounts(*each) for topic, each in counts.items()}

    def forget_topic(self, topic: str) -> None:
        """Drop the counts of a topic that is no longer read. The totals keep its part."""
        self._added_by_topic.pop(topic, None)

    def has_some_of(self, source: MessageSource) -> bool:
        """Whether anything of that segment waits for a receive, decoded or not."""
        return source in self._turns or any(source_of(m) is source for m in self.ready.copy())

    def announce(self, source: MessageSource) -> None:
        """Give a segment a turn, since it has entries to decode."""
        self._turns[source] = None
        self._wake()

    def report(self, error: DagwatchError) -> None:
        """Have a receive raise this, after the messages that are decoded already."""
        self.errors.append(error)
        self._wake()

    def fill(self, count: int, max_bytes: int | None = None) -> bool:
        """Decode entries until `count` messages or `max_bytes` are ready, or an error waits.

        Returns True if it ran out of entries first, so that waiting could add more.
        """
        if not self.ready:
            self._ready_bytes_at_most = 0
        while len(self.ready) < count and not self.errors and not self._is_full(max_bytes):
            if not self._turns:
                return True
            source = next(iter(self._turns))
            # Decoding can emit an event, and `on_event` may receive. That nested call finds this
            # segment still first in turn, perhaps with nothing left.
            if source.has_entries:
                self._add(source.decode_next_entry())
            self._turns.pop(source, None)
            if source.has_entries:
                self._turns[source] = None
        return False

    def redeliver(self, message: Message) -> None:
        """Queue a nacked message behind those that are ready. It counts as received again."""
        self._add([message])
        self._wake()

    def put_back(self, messages: list[Message]) -> None:
        """Return messages that were taken and not handled. They are the next to be taken."""
        self.ready.extendleft(reversed(messages))
        self._wake()

    def withdraw(self, source: MessageSource, take_back: Callable[[Message], None]) -> None:
        """Remove all that waits of one segment, and pass each of its messages to `take_back`."""
        self._turns.pop(source, None)
        if self.has_some_of(source):
            for message in reversed(self._empty_from_the_back()):
                if source_of(message) is not source:
                    self.ready.append(message)
                else:
                    self._added -= 1
                    self._added_bytes -= len(message._payload or b"")
                    if added := self._added_by_topic.get(message._info.topic):
                        added[0] -= 1
                        added[1] -= len(message._payload or b"")
                    take_back(message)
        if self.on_withdrawal:
            self.on_withdrawal(source)

    def _add(self, messages: list[Message]) -> None:
        size = _payload_bytes(messages)
        self._added += len(messages)
        self._added_bytes += size
        self._ready_bytes_at_most += size
        if messages:
            added = self._added_by_topic.setdefault(messages[0]._info.topic, [0, 0])
            added[0] += len(messages)
            added[1] += size
        self.ready.extend(messages)

    def _is_full(self, max_bytes: int | None) -> bool:
        limit = max_bytes or self.max_bytes
        if self._ready_bytes_at_most >= limit:
            self._ready_bytes_at_most = self.ready_bytes
        return self._ready_bytes_at_most >= limit

    def _empty_from_the_back(self) -> list[Message]:
        # Another thread may take from the front meanwhile. Working from the back means that what it
        # gets is still the oldest message, so no key falls out of order.
        removed = []
        try:
            while True:
                removed.append(self.ready.pop())
        except IndexError:
            return removed
