"""The workers' side of `process`: which message may start now, with each key kept in order.

Workers take messages straight from the inbox, on the application's own thread or loop. A key is
*busy* from when one of its messages starts until that is finished, and its later messages wait in
the key's queue meanwhile.

    inbox --the key is free------------------> running --it returns--> acknowledged
      |                                         ^   |
      | the key is busy                         |   | it fails
      v                                         |   v
    queued --the one before is finished--> ready <-- `Retries`, on the client's loop

A message without a key, and any message of a queue consumer, has its id as its key. So a copy that
the broker delivers again waits for the first one, and is dropped if that succeeds.

An ordering key counts as a key. A message that has both takes whichever is free at once, queues for
the rest, and starts when it holds both. All queues are in the order of the inbox, so no two
messages can wait for each other.

The queued messages and those between attempts are limited in count and in bytes. That is how far
`process` looks past busy keys for a free one.

Ready messages start before those of the inbox. But retries can be due all the time, so each one
that fails again gives the inbox a turn.

The workers call one at a time. The client's loop may be another thread, and takes no lock:

- A queued or ready message is also in `waiting`. Whoever pops it from there has it, be that a
  worker that starts it or the loop that withdraws it for a hand-over.
- The loop gives a key back by appending to `ready`, with the message to try again or with none.
- A message enters its next place before it leaves the last. So wherever Ctrl-C stops a worker, the
  loop still finds the message, and can put it back into the inbox.
"""

from collections import deque
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from itertools import repeat, starmap
from typing import Any, NamedTuple, Protocol, TypeAlias

from ..._model.message import Message
from ..._transactions.transaction import Transaction
from ..ackable_delivery import AckableDelivery, delivery_of
from ..acks import ACKED
from ..flow import Budget
from ..inbox import Inbox, memory_of
from .failures import Failure, judge, why_not_committed

Key: TypeAlias = Hashable
# What tells a message from all others that a consumer may get, and is the same for every copy.
Identity: TypeAlias = tuple[str, int, int, int, int]

MAX_WAITING_MESSAGES = 10_000


def identity_of(message: Message) -> Identity:
    info = message._info
    return info.topic, info.segment_id, info.ledger, info.entry, message._index


class _BothKeys:
    """The key of one message that has a key and an ordering key."""

    __slots__ = ("awaited", "keys")

    def __init__(self, *keys: Key) -> None:
        self.keys = keys
        self.awaited: list[Key] = []  # those in whose queues the message still is


# A queued message, its size, and its keys if it has two.
_Queued: TypeAlias = tuple[Message, int, _BothKeys | None]


def _key_with_ordering_key(message: Message, ordering_key: bytes) -> Key:
    topic = message._info.topic
    ordering = topic, ordering_key, "ordering"  # the third part keeps it apart from any key
    return ordering if message._key is None else _BothKeys((topic, message._key), ordering)


class CoreCalls(NamedTuple):
    """How workers reach the client's loop. Under trio these are plain calls."""

    call_soon: Callable[..., object]  # has a function called there, in order
    ack: Callable[[Message], None]  # before any later `call_soon`
    fill: Callable[[], bool]  # decodes a message right now if it can, and says whether it has
    fill_soon: Callable[[], object]  # has some decoded, for a worker that does not wait for them


class RetriesView(Protocol):
    """What the workers use of `Retries`. They call its methods through `call_soon` alone."""

    count: int
    bytes: int

    @property
    def tried(self) -> Mapping[Identity, Any]: ...

    def on_failure(self, message: Message, key: Key, failure: Failure, started: float) -> None: ...

    def on_redelivery(self, message: Message, key: Key) -> None: ...

    def on_finished(self, message: Message, key: Key) -> None: ...

    def on_left_to(self, transaction: Transaction, message: Message, key: Key) -> None: ...

    def on_withdrawn(self, message: Message) -> None: ...


class Worker:
    """What one task or thread has in hand. The client's loop may read it at any moment."""

    __slots__ = ("is_retry", "key", "nacked", "slot", "started", "take_from_inbox", "transaction")

    def __init__(self, inbox: Inbox) -> None:
        self.slot: deque[Message] = deque(maxlen=1)
        self.key: Key = None
        self.started: float | None = None  # while its handler runs
        self.is_retry = False
        self.nacked: Message | None = None  # by the application, while its handler ran
        self.transaction: Transaction | None = None  # the last in which its message was acked
        # One call into C, within which no interrupt can come between the pop and the append.
        moves = map(self.slot.append, starmap(inbox.ready.popleft, repeat(())))
        self.take_from_inbox = partial(next, moves)


class KeyScheduler:
    """Gives workers the messages that may start now. It runs nothing, and never waits.

    Args:
        attempts: How often a message may be tried, or None for no limit.
        is_ordered: Whether messages with the same key must run one at a time, in order.
        last_failure_ends: Whether a message has nowhere to go after its last attempt.
    """

    retries: RetriesView  # set by `Processing`, since each of the two needs the other

    def __init__(
        self,
        inbox: Inbox,
        budget: Budget,
        core: CoreCalls,
        *,
        attempts: int | None,
        is_ordered: bool,
        last_failure_ends: bool,
    ) -> None:
        self.workers: list[Worker] = []
        self.ready: deque[tuple[Key, Message | None]] = deque()
        self.waiting: dict[Message, bool] = {}
        self.starts = 0
        self.is_ending = False  # any thread may set it
        self.has_withdrawals = False  # the loop has taken messages that are still in the queues
        # Failures that may end `process`. Nothing starts until the loop has decided.
        self.undecided: set[Message] = set()
        self._inbox, self._budget = inbox, budget
        self._call_soon, self._ack, self._fill, self._fill_soon = core
        self._attempts, self._is_ordered = attempts, is_ordered
        self._last_failure_ends = last_failure_ends
        # The busy keys, each with the messages behind it, if there are any.
        self._queues: dict[Key, deque[_Queued] | None] = {}
        self._queued = self._queued_bytes = 0
        self._inbox_leads_until = 0  # as a number of `starts`
        self._max_queued = min(budget.max_messages or MAX_WAITING_MESSAGES, MAX_WAITING_MESSAGES)

    # Any thread may call these.

    @property
    def has_room(self) -> bool:
        """Whether another message may be taken from the inbox."""
        return (
            self._queued < self._max_queued
            and self._queued + self.retries.count < MAX_WAITING_MESSAGES
            and self._queued_bytes + self.retries.bytes < self._budget.limit_for_process
        )

    @property
    def has_work(self) -> bool:
        """Whether `take` may find a message without any decoding."""
        if self.undecided or not self._inbox.is_open:
            return False
        return bool(self.ready or self.has_withdrawals or (self._inbox.ready and self.has_room))

    def has_queue(self, key: Key) -> bool:
        return any(map(self._queues.get, key.keys if isinstance(key, _BothKeys) else [key]))

    # The rest is for the workers alone.

    def add_worker(self) -> Worker:
        self.workers.append(worker := Worker(self._inbox))
        return worker

    def take(self, worker: Worker) -> Message | None:
        """Give the worker a message that may start, or None if there is none for now."""
        inbox, slot, queues = self._inbox, worker.slot, self._queues
        while inbox.is_open and not (self.is_ending or self.undecided):
            if self.has_withdrawals:
                self._drop_withdrawn()
            if self.ready and not (self.starts < self._inbox_leads_until and self._has_new()):
                key, message = self.ready.popleft()
                if message is None or not self._claim(worker, message):
                    self._release(key)
                    continue
                delivery: AckableDelivery = message._info  # type: ignore[assignment]
            else:
                if (self._queued or self.retries.count) and not self.has_room:
                    return None
                try:
                    worker.take_from_inbox()
                except IndexError:
                    if self._fill():
                        continue
                    return None
                message = inbox.last_taken = slot[0]
                delivery = message._info  # type: ignore[assignment]
                if not self._is_ordered:
                    key = delivery.entry_acks, message._index
                elif (extras := message._extras) is not None and extras.ordering_key is not None:
                    key = _key_with_ordering_key(message, extras.ordering_key)
                    if isinstance(key, _BothKeys):
                        self._queue_for_both(worker, message, key, delivery)
                        continue
                elif message._key is not None:
                    key = delivery.topic, message._key
                else:
                    key = delivery.entry_acks, message._index
                if key in queues:
                    self._queue(worker, message, key, delivery)
                    continue
                queues[key] = None
            if (
                delivery.generation == delivery.source.delivery_generation
                and delivery.entry_acks.states[message._index] != ACKED
                and (not self.retries.tried or self._may_retry(worker, message))
            ):
                worker.key = key
                self.starts += 1
                return message
            self._call_soon(self.retries.on_redelivery, message, key)
            slot.clear()
        return None

    def finish(self, worker: Worker, error: Exception | None, seconds: float) -> None:
        """Act on the outcome of the worker's handler, which has run for that long."""
        message, key = worker.slot[0], worker.key
        delivery: AckableDelivery = message._info  # type: ignore[assignment]
        source = delivery.source
        statistics = source.context.handlers
        statistics.count_time(seconds)
        if error is not None or worker.is_retry or worker.nacked is message or worker.transaction:
            self._finish_otherwise(worker, message, error)
        else:
            statistics.handled += 1
            self._ack(message)
            if delivery.generation != source.delivery_generation:
                # A later copy may be queued behind this one, and must wait for this ack.
                self._call_soon(self.retries.on_finished, message, key)
            elif type(key) is _BothKeys or self._queues[key]:
                self._release(key)
            else:
                del self._queues[key]
        worker.started = None
        worker.slot.clear()

    def _finish_otherwise(self, worker: Worker, message: Message, error: Exception | None) -> None:
        """Finish an attempt that has failed, was nacked, used a transaction or was a retry."""
        failure, statistics = None, delivery_of(message).source.context.handlers
        if (transaction := worker.transaction) is not None:
            error = error or why_not_committed(transaction)
        if error is None:
            statistics.handled += 1
        else:
            failure = judge(error, message, is_last_attempt=message.attempt == self._attempts)
            statistics.failures += failure.retry_after is None
        if failure is None and transaction is not None and worker.nacked is not message:
            self._call_soon(self.retries.on_left_to, transaction, message, worker.key)
        elif failure is None or worker.nacked is message:
            if worker.nacked is not message:
                self._ack(message)
            self._call_soon(self.retries.on_finished, message, worker.key)
        else:
            if failure.is_final and self._last_failure_ends:
                self.undecided.add(message)
            if worker.is_retry:
                self._inbox_leads_until = max(self._inbox_leads_until, self.starts) + 1
            started, worker.started = worker.started, None
            self._call_soon(self.retries.on_failure, message, worker.key, failure, started)
        worker.slot.clear()
        worker.is_retry, worker.nacked, worker.transaction = False, None, None

    def _has_new(self) -> bool:
        """Whether the inbox has a message to take. If not, it may have one by its next turn."""
        if not self.has_room:
            return False
        if not self._inbox.ready:
            self._fill_soon()
        return bool(self._inbox.ready)

    def _may_retry(self, worker: Worker, message: Message) -> bool:
        """False for a new copy of a message that has failed here, whose delay may not be over."""
        attempts = self.retries.tried.get(identity_of(message))
        worker.is_retry = attempts is not None and attempts.message is message
        return attempts is None or worker.is_retry

    def _claim(self, worker: Worker, message: Message) -> bool:
        worker.slot.append(message)
        if not (is_claimed := self.waiting.pop(message, False)):
            worker.slot.clear()
        return is_claimed

    def _queue(self, worker: Worker, message: Message, key: Key, delivery: AckableDelivery) -> None:
        if self._list_as_waiting(worker, message, delivery):
            self._join_queue(key, message, None)

    def _queue_for_both(
        self, worker: Worker, message: Message, both: _BothKeys, delivery: AckableDelivery
    ) -> None:
        """Take the keys that are free, and queue for the others. With none left, it is ready."""
        if not self._list_as_waiting(worker, message, delivery):
            return
        for key in both.keys:
            if key in self._queues:
                both.awaited.append(key)
                self._join_queue(key, message, both)
            else:
                self._queues[key] = None
        if not both.awaited:
            self.ready.append((both, message))
            self._inbox_leads_until = 0  # the inbox has had its turn

    def _list_as_waiting(self, worker: Worker, message: Message, delivery: AckableDelivery) -> bool:
        """Move the worker's message to `waiting`. False if it has gone back to the broker."""
        self.waiting[message] = True
        worker.slot.clear()
        # The loop may have withdrawn its segment's messages just before this one was listed.
        if delivery.is_current:
            return True
        if self._claim(worker, message):
            self._call_soon(self.retries.on_withdrawn, message)
            worker.slot.clear()
        return False

    def _join_queue(self, key: Key, message: Message, both: _BothKeys | None) -> None:
        queue = self._queues[key] = self._queues[key] or deque()
        # A message counts once, however many queues it is in.
        size = memory_of(message)
        queue.append((message, size, both))
        if both is None or len(both.awaited) == 1:
            self._queued += 1
            self._queued_bytes += size

    def _release(self, key: Key) -> None:
        """Pass the key to its next message, or free it if there is none."""
        if isinstance(key, _BothKeys):
            for each in key.keys:
                self._release(each)
        elif queue := self._queues[key]:
            message, size, both = queue.popleft()
            if both is not None:
                both.awaited.remove(key)
                if both.awaited:
                    return
            self._queued -= 1
            self._queued_bytes -= size
            self.ready.append((both or key, message))
        else:
            del self._queues[key]

    def _drop_withdrawn(self) -> None:
        self.has_withdrawals = False
        # One look at `waiting` decides for both queues of a message, though the loop changes it.
        waiting = self.waiting.copy()
        sizes: dict[Message, int] = {}
        dropped: dict[_BothKeys, None] = {}
        for queue in filter(None, self._queues.values()):
            dropped.update({both: None for each, _, both in queue if both and each not in waiting})
            kept = [each for each in queue if each[0] in waiting]
            queue.clear()
            queue += kept
            sizes.update({message: size for message, size, _ in kept})
        self._queued, self._queued_bytes = len(sizes), sum(sizes.values())
        for both in dropped:
            for key in both.keys:
                if key not in both.awaited:
                    self._release(key)
