"""Takes messages from an application's threads to a producer, and brings their outcomes back.

While there is room, a call adds its message to the send buffer's `StagedMessages` and returns
without waiting. The I/O thread comes for those a moment later (collector.py). When the buffer is
full, the call joins the buffer's line as a `Waiter`, and the I/O thread lets it in. outcomes.py
wakes a caller that waits for its message.

On the caller's thread, this module uses only what `SendBuffer` lists for any thread. It keeps no
state there, so an interrupted call leaves nothing here to repair.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, NoReturn, TypeAlias

from .._model.errors import DagwatchError, SendError
from .._model.message_id import MessageId
from .._produce.batch import Batch
from .._produce.messages import SIZE, OutgoingMessage, send_error, with_options
from .._produce.pending import DeferredError
from .._produce.producer import Producer, send_buffer_of
from .._produce.staging import Queued, StagedMessages, Waiter
from .._produce.transactional import give_up_send
from .._session.status import OPEN
from .collector import Collector
from .future import Future
from .outcomes import CallerT, OutcomeWaits
from .portal import Portal
from .transaction import core_of

# What `send` returns, or what it is to raise.
Outcome: TypeAlias = MessageId | DeferredError | None


def return_or_raise(outcome: Outcome) -> MessageId | None:
    """End a `send` or a `Receipt.wait`. No line of ours may follow it: see `DeferredError`."""
    if isinstance(outcome, DeferredError):
        raise outcome.take()
    return outcome


def raise_if_untaken(deferred: DeferredError | None) -> None:
    """End a `flush`, which raises only what no other flush has. No line may run after it either."""
    if deferred is not None and not deferred.is_taken:
        raise deferred.take()


class ProducerBridge(Generic[CallerT]):
    """The part of a producer that `aio` and `blocking` share. They add only their ways to wait."""

    def __init__(
        self, portal: Portal, producer: Producer[Any], wake: Callable[[list[CallerT]], None]
    ) -> None:
        self.portal, self._buffer = portal, send_buffer_of(producer)
        self._status, self.checker = self._buffer.status, self._buffer.checker
        self._has_ids = self._buffer.ids.are_required
        self._collector = Collector(self._buffer)
        self.waits = OutcomeWaits(portal, self._buffer, wake)
        portal.call(self._buffer.serve_threads)

    # On the caller's thread: queueing. None of these waits for room.

    def check_open(self) -> None:
        self.portal.refuse_if_inherited()
        self._status.check_open()

    def enqueue(
        self,
        message: OutgoingMessage,
        sequence_id: object = None,
        transaction: object = None,
        is_awaited: bool = False,
    ) -> Queued | Waiter:
        """Queue a message if there is room. Otherwise return a waiter that is not yet in line.

        One that `is_awaited` is not announced, since `waits.add` is about to have it routed.
        """
        if self._status.state is not OPEN or self.portal.is_inherited:
            self.check_open()
        if sequence_id is not None or self._has_ids:
            message = self._buffer.ids.number(message, sequence_id, transaction)
        tried = sends = None
        if transaction is not None:
            self.checker.check_for_transaction(message)
            core, transactions = core_of(transaction), self._buffer.transactions
            sends = transactions.sends.get(core) or transactions.sends_in(core)
            message = with_options(message, sends.options)
            if not sends.has_joined:
                return self._buffer.waiter_for(message)
        # The I/O thread may replace the staged messages just now, which calls for another try.
        while (staged := self._buffer.current_staging()) is not None and staged is not tried:
            if sends is not None:
                sends.check_open()  # it must come between these two steps: see transactional.py
            if (number := staged.add(message, message[SIZE])) is not None:
                if not (staged.is_announced or is_awaited):
                    self._announce(staged)
                return staged, number
            tried = staged
        return self._buffer.waiter_for(message)

    def enqueue_many(
        self,
        values: Iterable[object],
        keys: Iterable[object] | None,
        properties: Iterable[object] | None,
        sequence_ids: Iterable[object] | None = None,
        transaction: object = None,
    ) -> Waiter | None:
        """Like `enqueue`, for a list. Returns None if it is queued."""
        self.check_open()
        listed, sends = self.checker.check_all(values, keys, properties), None
        if sequence_ids is not None or self._has_ids:
            listed = self._buffer.ids.number_all(listed, sequence_ids, transaction)
        if transaction is not None:
            self.checker.check_all_for_transaction(listed)
            core = self._buffer.transactions.require_open(core_of(transaction))
            if not listed.sizes:
                return None
            sends = self._buffer.transactions.sends_in(core)
            listed = listed.with_options(sends.options)
        parts = self._buffer.parts_of(listed)
        staged = self._buffer.current_staging() if sends is None or sends.has_joined else None
        if staged is not None and sends is not None:
            sends.check_open()
        if staged is not None and len(parts) == 1 and staged.add_part(parts[0]):
            if not staged.is_announced:
                self._announce(staged)
            return None
        return self._buffer.waiter_for_parts(parts, sends) if parts else None

    def give_up_send(self, transaction: object) -> Future[DagwatchError | None] | None:
        """A `send` ends without its outcome, which aborts its transaction if it has one.

        The future gives the transaction's error, or None if its commit came first.
        """
        if self.portal.is_inherited:
            return None
        self.portal.call_soon(self._collector.note_staging)  # it may not have got to `waits.add`
        if transaction is None:
            return None
        return self.portal.ask(give_up_send, core_of(transaction))

    def _announce(self, staged: StagedMessages) -> None:
        # The flag comes last. If this is interrupted, the next call announces them instead.
        self.portal.call_soon(self._collector.note_staging)
        staged.is_announced = True

    # On the caller's thread: waiting in line. Call one of the first two and wait for its future.
    # Then call `finish_waiting`, or after any exception `give_up`.

    def wait_in_line(self, waiter: Waiter, timeout: float) -> Future[None]:
        """For a thread. The future is a task's, which ends as the waiter leaves the line."""
        self._buffer.join_line(waiter)
        return self.portal.start(partial(self._buffer.wait_in_line, waiter), timeout)

    def wait_for_offer(self, waiter: Waiter) -> Future[None]:
        """For an asyncio task, which must have queued nothing if it is cancelled before it runs.

        A list in several parts gets no offers, since its earlier parts stay queued anyway.
        """
        waiter.needs_offer = len(waiter.parts) == 1
        self._buffer.join_line(waiter)
        future: Future[None] = Future()
        self.portal.call_soon(self._finish_when_served, waiter, future)
        return future

    def finish_waiting(self, waiter: Waiter) -> Queued:
        """Accept any offer, and return the first message. Raises if the waiter was refused."""
        if waiter.needs_offer and waiter.accept(0):
            self.portal.call_soon(self._buffer.advance)
        elif waiter.withdraw() < len(waiter.parts):
            self.portal.call(self._raise_refusal, waiter)
        return waiter.parts[0], 0

    def give_up(self, waiter: Waiter, error: BaseException) -> bool:
        """Withdraw a waiter, and note on the error what stays queued. Returns whether all does."""
        queued_parts = waiter.withdraw()
        if not self.portal.is_inherited:
            self.portal.call_soon(self._buffer.leave_line, waiter)
        if queued_parts and len(waiter.parts) > 1:
            count = sum(waiter.message_counts[:queued_parts])
            error.add_note(f"its first {count:,} messages stay queued")
        return queued_parts == len(waiter.parts)

    # On the caller's thread: outcomes.

    def locate(self, queued: Queued) -> tuple[Batch, int] | None:
        """A message's batch and its index there, if that batch is stored or has failed."""
        staged, number = queued
        if location := staged.locate(number):
            batch, index = location[0].follow(location[1])
            if batch.done and batch.moved_to is None:
                return batch, index
        return None

    def failure_of(self, batch: Batch, index: int) -> Future[DeferredError]:
        """What a message of a failed batch is to raise. Only the I/O thread can mark it raised."""
        return self.portal.ask(self._defer_failure, batch, index)

    # On the I/O thread.

    async def flush(self) -> DeferredError | None:
        await self._buffer.wait_for_earlier_sends()
        return self._buffer.pending_sends.defer_unraised()

    def _finish_when_served(self, waiter: Waiter, future: Future[None]) -> None:
        if self._status.is_closed:
            waiter.withdraw()
        self._buffer.advance()
        if self._buffer.is_in_line(waiter):
            waiter.wake = future.finish
        else:
            future.finish()

    def _raise_refusal(self, waiter: Waiter) -> NoReturn:
        if waiter.error is not None:
            self._buffer.raise_failure(waiter.error)
        # Its call found the producer open, but it closed before the waiter had arrived.
        if waiter.transaction is not None:
            waiter.transaction.check_open()
        if self._status.error is not None:
            self._status.check_open()
        first = next(waiter.parts[0].messages())
        text = f"a message was not stored: {self._status.name} has stopped"
        raise send_error(text, first, maybe_stored=False, retryable=False)

    def _defer_failure(self, batch: Batch, index: int) -> DeferredError:
        try:
            self._buffer.raise_failure_of(batch, index)
        except SendError as error:
            return self._buffer.pending_sends.defer(error)
