"""The two objects in which a caller hands messages to the send buffer.

`StagedMessages` are messages that are accepted but not yet routed. A `Waiter` is a call whose
messages are not accepted yet, because the buffer is full.

Under `aio` and `blocking` both are shared between a caller's thread and the I/O thread, and
neither has a lock. A caller can be stopped at any instruction: for good by Ctrl-C, or for a while
by a signal handler that uses the same producer. A lock that it held would stop everybody else.
Instead, each decision is one `list.append`, which is atomic. Where two threads compete, both append
to the same list, and the earlier item wins.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

from .._model.errors import DagwatchError
from .batch import Batch
from .memory_limit import BATCH_OVERHEAD_BYTES, MESSAGE_OVERHEAD_BYTES
from .messages import SIZE, EntryOptions, MessageList, OutgoingMessage

if TYPE_CHECKING:
    from .transactional import TransactionalSends

# What one call adds: a single message, or the list of an `enqueue_many`.
Item: TypeAlias = OutgoingMessage | MessageList
# Messages that lie side by side in a batch: the index of the first, and the number of each.
Run: TypeAlias = tuple[Batch, int, Sequence[int]]

# Other threads' messages are collected within this, so a full batch waits out no long linger.
LONGEST_STAGING_SECONDS = 0.01


class StagedMessages:
    """Messages that wait a moment, so that they can be routed together.

    Routing many at once is much cheaper than routing each, and so is crossing to the I/O thread
    once for all of them. Any thread may `add` until the router calls `close`. Each message gets a
    number, by which its receipt can later `locate` it.

    Args:
        limit: How much memory the messages may take once they are routed.
        overhead: What to count for each item beyond its size.
        since: From when their age and `send_timeout` count. None is the moment of routing. Those
            of other threads count from at most `LONGEST_STAGING_SECONDS` before that.
    """

    __slots__ = (
        "_counts",
        "_items",
        "_locations",
        "_overhead",
        "has_lists",
        "is_announced",
        "limit",
        "on_routed",
        "options",
        "runs",
        "since",
        "size",
        "transaction",
    )

    def __init__(self, limit: int = 0, overhead: int = 0, since: float | None = None) -> None:
        self.limit, self._overhead, self.since = limit, overhead, since
        self.size = 0  # never less than the memory that the items will take
        # A trio caller's messages may all be in one transaction, and get its options when routed.
        self.transaction: object = None
        self.options: EntryOptions | None = None
        self.has_lists = False  # whether any item may be a list
        self.is_announced = False  # the I/O thread will come for them unasked
        self.runs: list[Run] | None = None  # where they went, once they are routed
        self.on_routed: dict[object, Callable[[], None]] = {}  # for the I/O thread alone
        self._items: list[Item] | None = []  # None once closed
        self._counts: list[int] = []  # the first says how many items came before the close
        self._locations: dict[int, tuple[Batch, int]] = {}

    @classmethod
    def of(cls, item: Item, size: int) -> "StagedMessages":
        """Hold just one item, with the number 0, that needs at most `size` bytes of memory."""
        staged = cls()
        staged._items, staged.size = [item], size
        staged.has_lists = isinstance(item, MessageList)
        return staged

    def add(self, item: Item, size: int) -> int | None:
        """Add an item and return its number, or None if it is over the limit or comes too late.

        The bytes are counted first and never taken off again. So a caller that is refused or
        interrupted leaves `size` too high, which only matters until the routing.
        """
        # CPython switches threads and runs signal handlers at calls and loops, so not within `+=`.
        # Without the GIL an update could be lost, which would cost only the budget's precision.
        self.size += size + self._overhead
        items = self._items
        if items is None or self.size > self.limit:
            return None
        number = len(items)
        items.append(item)
        if items[number] is item and self._items is not None:
            return number
        return self._number_after_race(items, item)

    def add_part(self, part: "StagedMessages") -> bool:
        """Like `add`, for the one item of a waiter's part. Returns whether it was added."""
        assert part._items is not None
        self.has_lists = True
        size = part.size + BATCH_OVERHEAD_BYTES  # as for any item, with one batch's reserve
        return self.add(part._items[0], size - self._overhead) is not None

    def close(self) -> list[Item]:
        """Take the items out. They are not kept, since a receipt keeps this object alive."""
        items, self._items = self._items, None
        assert items is not None
        return items[: self._count_at_close(items)]

    def note_routing(self, runs: list[Run]) -> None:
        self.runs = runs
        while self.on_routed:
            self.on_routed.pop(next(iter(self.on_routed)))()

    def locate(self, number: int) -> tuple[Batch, int] | None:
        """The batch that a message was routed to, and its index there. None until it is routed."""
        if self.runs is None:
            return None
        if not self._locations:  # few receipts are ever waited for, so this is done on demand
            self._locations = {
                each: (batch, index)
                for batch, first, numbers in self.runs
                for index, each in enumerate(numbers, first)
            }
        return self._locations[number]

    def messages(self) -> Iterator[OutgoingMessage]:
        """The messages that are here now."""
        for item in self._items or ():
            yield from item.messages() if isinstance(item, MessageList) else (item,)

    @property
    def count(self) -> int:
        """How many messages are here now."""
        items = self._items or ()
        if not self.has_lists:
            return len(items)
        return sum(len(item.sizes) if isinstance(item, MessageList) else 1 for item in items)

    @property
    def least_memory(self) -> int:
        """What the messages take without the batches that they will need."""
        return sum(message[SIZE] + MESSAGE_OVERHEAD_BYTES for message in self.messages())

    def _number_after_race(self, items: list[Item], item: Item) -> int | None:
        """Settle an `add` that coincided with another, or with the close."""
        number = next(each for each in reversed(range(len(items))) if items[each] is item)
        is_in_time = self._items is not None or number < self._count_at_close(items)
        return number if is_in_time else None

    def _count_at_close(self, items: list[Item]) -> int:
        """The first thread to ask after the close fixes the answer for all."""
        self._counts.append(len(items))
        return self._counts[0]


# A message that is queued: where it was staged, and its number there.
Queued: TypeAlias = tuple[StagedMessages, int]


class Waiter:
    """A call that waits in line for memory.

    Its messages come in parts, each of which enters the buffer whole. Only a list that exceeds the
    buffer has several. A flush has none, and just waits for those ahead of it.

    The I/O thread lets the parts in, so a caller that is interrupted holds nobody up. But a call
    that times out must have queued nothing, even if the I/O thread is too busy to hear of it. So
    the I/O thread calls `accept` before it routes a part, the caller calls `withdraw` to give up,
    and whichever comes first decides.

    With `needs_offer`, the I/O thread only reserves the memory, and the caller itself accepts. An
    asyncio task needs that, because it can be cancelled after it was woken and before it runs.
    """

    def __init__(
        self, parts: list[StagedMessages], transaction: "TransactionalSends | None" = None
    ) -> None:
        self.parts, self.transaction = parts, transaction
        self.message_counts = [part.count for part in parts]
        self.needs_offer = False
        self._decisions: list[bool] = []  # True for each accepted part, up to the first False

        # Only the I/O thread sets these, once the waiter has joined the line.
        self.since = math.inf
        self.routed_parts = 0
        self.error: DagwatchError | None = None  # why it was refused, if it was
        self.earlier_batches: list[Batch] = []  # for a flush: those pending when its turn came
        self.wake: Callable[[], object] = lambda: None  # called as it leaves the line

    def accept(self, part: int) -> bool:
        """Decide that the next part is queued. Returns False if the call was withdrawn first."""
        self._decisions.append(True)
        return self._decisions[part]

    def withdraw(self) -> int:
        """Decide that no more parts are queued. Returns how many are. It may be repeated."""
        self._decisions.append(False)
        return self._decisions.index(False)

    @property
    def is_withdrawn(self) -> bool:
        return False in self._decisions

    @property
    def has_answered(self) -> bool:
        return bool(self._decisions)
