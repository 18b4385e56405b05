"""Lets messages into a producer: in the order of their calls, and within `max_buffer_bytes`.

A message takes one of three ways to the router:

    at once    A trio caller's message is routed during its call, if there is memory for it.
    staged     A busy trio caller, and any caller on another thread, adds it to the current
               `StagedMessages`. Those are routed together a moment later.
    in line    If there is no memory, or others wait already, the call joins the line as a `Waiter`.
               It leaves when its messages are in, or at `send_timeout`, or when it is withdrawn.

What is not routed yet is therefore in one of these stages, from the newest to the oldest:

    arrivals  -->  line  -->  staged  -->  offers  -->  router

Arrivals are waiters that the I/O thread has not seen yet. Offers are asyncio waiters for which
memory is reserved, and whose tasks have yet to accept it. `advance` moves everything as far as it
can go. Two rules keep the calls in order:

- A stage is routed only once all older stages are empty.
- Nothing can be staged while there are arrivals or a line.

The I/O thread alone keeps the line and the memory accounts. A caller on another thread only appends
to a list or a deque, and then asks for an `advance` unless one is due anyway. If it is interrupted
in between, the next `advance` that anybody asks for does its work too.
"""

import math
from collections import OrderedDict, deque
from functools import partial
from itertools import chain, islice
from typing import NoReturn

import trio

from .._model.errors import DagwatchError, SendError, TopicNotFoundError
from .._model.message_id import MessageId
from .._net.timers import Timer
from .._session.pool import ConnectionPool
from .._session.status import Status
from .._transactions.transaction import Transaction
from .batch import Batch, Failure
from .checker import MessageChecker
from .context import ProducerContext
from .memory_limit import (
    BATCH_OVERHEAD_BYTES,
    EXTRAS_OVERHEAD_BYTES,
    MESSAGE_OVERHEAD_BYTES,
    MOST_OVERHEAD_BYTES,
    NEW_BATCH_BYTES,
)
from .messages import OPTIONS, SIZE, EntryOptions, MessageList, MessageRows, OutgoingMessage
from .router import Router
from .sequence_ids import SequenceIds, stop_at_a_gap
from .staging import LONGEST_STAGING_SECONDS, StagedMessages, Waiter
from .transactional import OpenTransactions, TransactionalSends

_NO_STAGING = -1  # a limit that nothing fits


class SendBuffer:
    """A producer's way in, and its way to wait for outcomes. All three faces go through it.

    Any thread may use the following, and nothing else:

        checker                             Its checks only read.
        ids                                 Calls that race are caught when they are routed.
        status.state, status.check_open     To refuse a call on a closed producer.
        part_of, parts_of, waiter_for...    They only read, and a stale layout does no harm.
        current_staging                     Reads two attributes. The caller adds to the result.
        transactions                        What it lists for any thread.
        join_line                           One atomic `deque.append`.

    staging.py says how `StagedMessages` and a `Waiter` are shared.
    """

    def __init__(
        self, pool: ConnectionPool, status: Status, context: ProducerContext, router: Router
    ) -> None:
        self.status = status
        self.checker = MessageChecker(context.options)
        self.ids = SequenceIds(are_required=context.options.sequence_ids)
        self.pending_sends = context.pending_sends
        self.pending_sends.on_gap = stop_at_a_gap(status, context)
        self.staged: StagedMessages | None = None
        self.staged_count = 0  # of the calls that were staged and routed; a trio producer resets it
        self.transactions = OpenTransactions(pool, self, context, router)
        self.context, self._router, self._memory = context, router, context.memory
        self._arrivals: deque[Waiter] = deque()
        self._line: OrderedDict[Waiter, None] = OrderedDict()
        self._offers: deque[Waiter] = deque()
        self._serves_threads = False
        self._is_closed = False
        self._now = trio.lowlevel.current_clock().current_time  # cheaper than trio.current_time
        self._staging_timer, self._deadline_timer = Timer(), Timer()
        self._memory.admit_waiters = self._on_memory_released

    # Any thread may call these.

    def current_staging(self) -> StagedMessages | None:
        """Where a message can be staged now without overtaking a waiter."""
        return None if self._arrivals else self.staged

    def join_line(self, waiter: Waiter) -> None:
        """Give a waiter its position in the order of calls. An `advance` must follow."""
        self._arrivals.append(waiter)

    def part_of(self, message: OutgoingMessage) -> StagedMessages:
        """A single message, as a part for a `Waiter`."""
        return StagedMessages.of(message, message[SIZE] + MOST_OVERHEAD_BYTES)

    def waiter_for(self, message: OutgoingMessage) -> Waiter:
        options = message[OPTIONS]
        transaction = None if options is None else options.transaction
        return self.waiter_for_parts([self.part_of(message)], transaction)

    def waiter_for_parts(
        self, parts: list[StagedMessages], transaction: TransactionalSends | None
    ) -> Waiter:
        self.ids.note_waiter(waiter := Waiter(parts, transaction))
        return waiter

    def parts_of(self, listed: MessageList) -> list[StagedMessages]:
        """A list as parts for a `Waiter`. It is halved until each part fits an empty buffer."""
        if (count := len(listed.sizes)) <= 1:
            return list(map(self.part_of, listed.messages()))
        size = sum(listed.sizes) + count * MESSAGE_OVERHEAD_BYTES
        if isinstance(listed, MessageRows):
            size += count * EXTRAS_OVERHEAD_BYTES
        keys = listed.count_keys() if self._router.may_batch_by_key else 0
        if self.ids.are_required:  # then any message may begin a batch
            keys = count
        batches, budget = min(self._most_batches(size) + keys, count), self._memory.budget
        if size + batches * BATCH_OVERHEAD_BYTES <= budget:
            return [StagedMessages.of(listed, min(size + batches * NEW_BATCH_BYTES, budget))]
        first, second = listed.between(0, count // 2), listed.between(count // 2, count)
        return self.parts_of(first) + self.parts_of(second)

    # All the rest is for the I/O thread. First, the ways in.

    def add_if_room(self, message: OutgoingMessage) -> Batch | None:
        """Route a trio caller's message at once, unless it must wait. Returns its batch."""
        if self.staged is not None:
            self.route_staged()
        if self._line or not self._memory.has(message[SIZE] + MOST_OVERHEAD_BYTES):
            return None
        return self._router.add(message, self._now())

    def send_if_room(self, message: OutgoingMessage) -> tuple[Batch, int] | None:
        """Like `add_if_room`, for a message that is not to linger. Returns its index too."""

        def route() -> tuple[Batch, int] | None:
            if (batch := self.add_if_room(message)) is None:
                return None
            batch.flush()
            return batch, len(batch.values) - 1

        return self.context.without_delay(route)

    def send_staged(self, staged: StagedMessages, number: int) -> tuple[Batch, int] | None:
        """Route a message that is not to linger, and say where, unless it is behind an offer."""

        def route() -> tuple[Batch, int] | None:
            self.advance()
            if location := staged.locate(number):
                location[0].flush()
            return location

        return self.context.without_delay(route) if staged.runs is None else staged.locate(number)

    def add_part_if_room(self, part: StagedMessages) -> bool:
        """Like `add_if_room`, for a list in one part. Returns whether it was routed."""
        if self.staged is not None:
            self.route_staged()
        if self._line or not self._memory.has(part.size):
            return False
        self._router.add_staged(part, self._now())
        return True

    def begin_staging(
        self, transaction: Transaction | None = None, options: EntryOptions | None = None
    ) -> None:
        """Stage a busy trio caller's messages, at the longest until that caller waits.

        They must all be in this transaction, or all in none, and have no options of their own.
        Any other message would begin a batch.
        """
        if self.staged or self._line or self._is_closed or self.ids.are_required:
            return
        free = self._memory.free
        limit = free - self._most_batches(free) * NEW_BATCH_BYTES
        overhead = MESSAGE_OVERHEAD_BYTES + EXTRAS_OVERHEAD_BYTES
        if self._router.may_batch_by_key:  # then any message may begin a batch
            overhead += NEW_BATCH_BYTES
        self.staged = StagedMessages(limit, overhead, self._now())
        self.staged.transaction, self.staged.options = transaction, options
        if not self._staging_timer.pending:
            self._staging_timer = self.context.timers.call_later(0, self.route_staged)

    def stop_staging_for(self, transaction: Transaction) -> None:
        if self.staged is not None and self.staged.transaction is transaction:
            self.staged.limit = _NO_STAGING

    def serve_threads(self) -> None:
        """From now until the close, always keep `StagedMessages` for other threads to add to."""
        self._serves_threads = True
        self._renew_staging(unrouted_bytes=0)

    async def wait_in_line(self, waiter: Waiter) -> None:
        """Wait until a waiter that has joined the line has left it. Raises if it was refused.

        Whoever releases memory routes the waiter's messages, and this task is only told. So many
        callers enter in one pass of the scheduler, and a cancelled one has certainly not entered.
        """

        def abort(_: object) -> trio.lowlevel.Abort:
            waiter.withdraw()
            del self._line[waiter]
            return trio.lowlevel.Abort.SUCCEEDED

        self.advance()
        if waiter in self._line:
            waiter.wake = partial(trio.lowlevel.reschedule, trio.lowlevel.current_task())
            try:
                await trio.lowlevel.wait_task_rescheduled(abort)
            except BaseException:
                _abort_if_cut_short(waiter)
                self.advance()  # the next in line may need less
                raise
        if waiter.error is not None:
            self.raise_failure(waiter.error)

    def is_in_line(self, waiter: Waiter) -> bool:
        return waiter in self._line

    def leave_line(self, waiter: Waiter) -> None:
        """Drop a withdrawn waiter now, so that its messages are not kept until its turn."""
        if not self._is_closed:
            self._take_arrivals(self._now())
            self._dismiss(waiter)
            self.advance()

    def refuse_waiters_of(self, transaction: TransactionalSends, error: DagwatchError) -> None:
        """End the calls of an aborted transaction that wait for room, and route what is staged."""
        for waiter in [*self._offers, *self._line]:
            if waiter.transaction is transaction:
                _turn_away(waiter, error)
                self._dismiss(waiter)
        self.advance()

    # Waiting for outcomes.

    @property
    def has_waiters(self) -> bool:
        return bool(self._arrivals or self._line or self._offers)

    def unrouted_since(self) -> float | None:
        """The time of the oldest call that is staged, is in line or has an offer, if any."""
        waiters = (each for each in chain(self._offers, self._line) if not each.is_withdrawn)
        times = [waiter.since for waiter in islice(waiters, 1)]
        if (staged := self.staged) and staged.since is not None and staged.count:
            times.append(staged.since)
        return min(times, default=None)

    @property
    def is_empty(self) -> bool:
        """During a close, whether all that came before the last `advance` has its outcome."""
        return not (self._line or self._offers or self.pending_sends.pending)

    async def wait_for_earlier_sends(self) -> None:
        """Wait for the outcome of all earlier calls, including those that are still in line."""
        self.status.check_open()
        self.join_line(waiter := Waiter([]))
        await self.wait_in_line(waiter)
        earlier = waiter.earlier_batches
        while earlier:
            batch = earlier.pop()
            await batch.wait()
            earlier += dict.fromkeys(target for target, _ in batch.moved_to or ())
        # Senders that were woken with this task get to raise their own failures first. The shield
        # lets a flush with nothing to wait for beat any timeout, even 0.
        await trio.lowlevel.cancel_shielded_checkpoint()
        if self.status.error is not None:
            self.status.check_open()

    def outcome(self, batch: Batch, index: int) -> MessageId | None:
        """Return the id of a message whose batch is done, or raise its failure."""
        if batch.failure is not None:
            self.raise_failure_of(batch, index)
        return batch.message_id(index)

    def raise_failure_of(self, batch: Batch, index: int) -> NoReturn:
        assert batch.failure is not None
        if batch.failure.aborted is not None:
            raise batch.failure.aborted.with_traceback(None)
        self.raise_failure(self.pending_sends.error_to_raise(batch, index))

    def raise_failure(self, error: DagwatchError) -> NoReturn:
        """Raise a message's failure, or the producer's fatal error if that has caused it.

        A message that may be stored keeps its own error, which says so, unless the topic is gone.
        """
        if not isinstance(error, SendError):
            raise error.with_traceback(None)
        fatal = self.status.error
        doubt_matters = error.maybe_stored and not isinstance(fatal, TopicNotFoundError)
        if fatal and error.__cause__ is fatal and not doubt_matters:
            self.status.check_open()
        raise error

    # Moving messages on.

    def advance(self) -> None:
        """Route all that can be routed now, oldest first. It is always safe to call."""
        if self._is_closed:  # this may then run on any thread, since the I/O thread can be gone
            return
        now = self._now()
        self._take_arrivals(now)
        if self._settle_offers(now):
            self.route_staged()
            while self._line and self._serve(waiter := next(iter(self._line)), now):
                self._dismiss(waiter)
        self._update_staging_limit()
        if self._line or self._offers:
            self._watch_deadline(now)
        if self.status.is_closing:
            self.context.flush_all()
        self.status.wake()

    def route_staged(self) -> None:
        """Route the staged messages. No offer may be open, and under trio none ever is."""
        staged = self.staged
        if staged is None or (self._serves_threads and not (staged.size or self.status.is_closing)):
            return
        staged.limit = _NO_STAGING  # so that its size is final
        self.staged_count += staged.count
        self._renew_staging(unrouted_bytes=staged.size)  # callers can go on during the routing
        if (since := staged.since) is None:
            since = self._now()
        elif self._serves_threads:
            # Callers go on adding while this thread or an offer is stuck, and those messages must
            # not inherit that wait, or they could time out at once.
            since = max(since, self._now() - LONGEST_STAGING_SECONDS)
        self._router.add_staged(staged, since)

    def retire_staging(self) -> None:
        """Advance, and see to it that the staged messages are replaced even if there are none."""
        if self.staged is not None:
            self.staged.size += 1
        self.advance()

    def close(self, failure: Failure) -> None:
        """Route what was accepted, so that it gets an outcome, and refuse every waiter."""
        self._is_closed = True
        self._deadline_timer.cancel()
        self._take_arrivals(self._now())
        for waiter in [*self._offers, *self._line]:
            self._refuse(waiter, failure)
        self._settle_offers(self._now())
        self.route_staged()
        for waiter in list(self._line):
            self._dismiss(waiter)
        self.status.wake()

    def _take_arrivals(self, now: float) -> None:
        while self._arrivals:
            waiter = self._arrivals[0]
            waiter.since = now
            if waiter.transaction and (refusal := waiter.transaction.admit()):
                _turn_away(waiter, refusal)
            else:
                self._line[waiter] = None
            # Staging must be shut before the last arrival is gone, or a later call could overtake.
            self._update_staging_limit()
            self._arrivals.popleft()

    def _settle_offers(self, now: float) -> bool:
        """Route the accepted offers and drop the others, in order. Returns whether none is left."""
        while self._offers:
            waiter = self._offers[0]
            if not waiter.has_answered:
                if now < self._deadline_of(waiter):
                    return False
                self._refuse(waiter, self._no_room())
            (part,) = self._offers.popleft().parts
            self._memory.reserved -= part.size + BATCH_OVERHEAD_BYTES
            if waiter.accept(0):  # which now only repeats the answer
                self._router.add_staged(part, waiter.since)
        return True

    def _serve(self, waiter: Waiter, now: float) -> bool:
        """Let in what fits of the first waiter. Returns whether it can leave the line."""
        if self._offers and not waiter.needs_offer:
            return False
        if not waiter.parts:
            self.context.flush_all()
            waiter.earlier_batches = list(self.pending_sends.pending)
        elif now >= self._deadline_of(waiter):
            self._refuse(waiter, self._no_room())
        while waiter.routed_parts < len(waiter.parts) and not waiter.is_withdrawn:
            part = waiter.parts[waiter.routed_parts]
            if not self._memory.has(part.size):
                self.context.flush_all()  # only receipts release memory, so nothing may linger
                return False
            if waiter.needs_offer:
                self._memory.reserved += part.size + BATCH_OVERHEAD_BYTES
                self._offers.append(waiter)
                break
            if waiter.accept(waiter.routed_parts):
                self._router.add_staged(part, waiter.since)
                waiter.routed_parts += 1
        return True

    def _refuse(self, waiter: Waiter, failure: Failure) -> None:
        """Fail a waiter's messages that are not in yet, unless its caller has given up already."""
        if (transaction := waiter.transaction) and transaction.error:
            _turn_away(waiter, transaction.error)
        if not waiter.is_withdrawn and (left_out := waiter.parts[waiter.withdraw() :]):
            messages = [message for part in left_out for message in part.messages()]
            waiter.error = self.pending_sends.refuse(messages, failure)
            if transaction is not None:
                transaction.abort(str(waiter.error), waiter.error)
                waiter.error = transaction.error

    def _dismiss(self, waiter: Waiter) -> None:
        if waiter in self._line:  # it may have left already, even during its own refusal
            del self._line[waiter]
            _abort_if_cut_short(waiter)
            waiter.wake()

    def _no_room(self) -> Failure:
        return self.pending_sends.timed_out("there was no room for it")

    def _deadline_of(self, waiter: Waiter) -> float:
        return waiter.since + self.pending_sends.timeout

    def _watch_deadline(self, now: float) -> None:
        """All waiters have the same timeout, so one timer for the oldest serves them all."""
        oldest = self._offers[0] if self._offers else next(iter(self._line))
        if not self._deadline_timer.pending and self._deadline_of(oldest) < math.inf:
            delay = self._deadline_of(oldest) - now
            self._deadline_timer = self.context.timers.call_later(delay, self.advance)

    def _on_memory_released(self) -> None:
        if self._line:
            self.advance()
        elif self._serves_threads:
            self._update_staging_limit()

    def _renew_staging(self, unrouted_bytes: int) -> None:
        if self._serves_threads and not self.status.is_closing:
            # The layout may change before they are routed, so each counts as beginning a batch.
            overhead = MOST_OVERHEAD_BYTES + BATCH_OVERHEAD_BYTES
            self.staged = StagedMessages(self._staging_limit() - unrouted_bytes, overhead)
        else:
            self.staged = None

    def _update_staging_limit(self) -> None:
        if self._serves_threads and self.staged is not None:
            self.staged.limit = self._staging_limit()

    def _staging_limit(self) -> int:
        # As in `add_if_room`, the reserve of the last batch need not fit. Otherwise the largest
        # message could never enter.
        return _NO_STAGING if self._line else self._memory.free + BATCH_OVERHEAD_BYTES

    def _most_batches(self, size: int) -> int:
        """The most batches that so many bytes can begin: one a bucket, and more as those fill."""
        return self._router.buckets + 2 * size // self.context.size_limit.max_batch_bytes + 1


def _turn_away(waiter: Waiter, error: DagwatchError) -> None:
    if not waiter.is_withdrawn and waiter.withdraw() < len(waiter.parts):
        waiter.error = error


def _abort_if_cut_short(waiter: Waiter) -> None:
    """A part of a list must not commit, even if its caller goes on."""
    if waiter.transaction and len(waiter.parts) > waiter.routed_parts > 0:
        waiter.transaction.abort("an enqueue_many was given up after some of its messages")
