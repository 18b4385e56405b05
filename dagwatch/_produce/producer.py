"""The public producer for trio, and its receipts.

Ctrl-C reaches these calls only where they wait. Anywhere else it could leave a batch half changed.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import partial
from typing import Any, Generic

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._model.errors import DagwatchError
from .._model.generics import ValueT
from .._model.layout import Layout
from .._model.message_id import MessageId
from .._model.names import TopicName
from .._model.statistics import ProducerStatistics
from .._protocol.frames import DEFAULT_MAX_MESSAGE_BYTES
from .._session.lifecycle import YIELD_INTERVAL_SECONDS, Resource
from .._session.pool import ConnectionPool
from .._session.status import EXPLAIN_AFTER_SECONDS, OPEN, Wait
from .._topic.dag_watch import DagWatch
from .._transactions.transaction import Transaction
from .batch import Batch, Failure
from .buffer import SendBuffer
from .context import ProducerContext
from .memory_limit import MemoryLimit
from .messages import OPTIONS, SIZE, EntryOptions, OutgoingMessage, with_options
from .options import ProducerOptions
from .pending import PendingSends
from .router import Router
from .schema_versions import warn_if_typed
from .segment_producer import MakeSegmentProducer, SegmentProducer
from .staging import StagedMessages
from .transactional import TransactionalSends, give_up_send

# Staging costs a timer, so it pays only for a caller who enqueues this many between two yields.
_BUSY_CALLS = 50


class Receipt:
    """The outcome of one message, as `Producer.enqueue` returns it.

    Waiting for it is optional: the message is sent anyway, and `Producer.flush` raises a failure
    that no receipt has raised.
    """

    __slots__ = ("_buffer", "_holder", "_index")

    def __init__(self, buffer: SendBuffer, holder: Batch | StagedMessages, index: int) -> None:
        self._buffer = buffer
        self._holder = holder
        self._index = index

    @trio.lowlevel.enable_ki_protection
    async def wait(self) -> MessageId | None:
        """Wait until the message is stored, and send it now if it still lingers.

        It may be repeated, also after the producer is closed. Cancelling it leaves the message on
        its way.

        Returns:
            The message's id, or None if the broker gave none, as for a resend that it had stored.

        Raises:
            SendError: It was refused, or not confirmed within `send_timeout` of the `enqueue`.
            TransactionAbortedError: Its transaction is aborted. This takes SendError's place.
            DagwatchError: The producer's fatal error, if that has ended the send.
        """
        batch, index = self._locate()
        if batch.done:
            await trio.lowlevel.checkpoint()
        return self._buffer.outcome(*await batch.wait_for_message(index))

    def _locate(self) -> tuple[Batch, int]:
        if isinstance(staged := self._holder, StagedMessages):
            if staged.runs is None:
                self._buffer.route_staged()
            location = staged.locate(self._index)
            assert location is not None
            self._holder, self._index = location
        assert isinstance(self._holder, Batch)
        return self._holder.follow(self._index)


class Producer(Resource, Generic[ValueT]):
    """Sends messages to a topic, through splits, merges and outages.

    Get one from `Client.open_producer`. The messages of one key are stored in the order of their
    calls, and any number of tasks may share a producer. Leaving its block waits for all sends, for
    at most `close_timeout`, and raises as `flush` does.

    Example:
        async with client.open_producer("orders") as producer:
            await producer.send(b"paid", key="customer-7")
    """

    _session: DagWatch

    def __init__(
        self, pool: ConnectionPool, topic: TopicName, options: ProducerOptions, *, create: bool
    ) -> None:
        super().__init__(pool, "producer", str(topic))
        self._session = DagWatch(pool, self._status, topic, create=create, on_layout=self._follow)
        timers, memory = pool.timers, MemoryLimit(options.max_buffer_bytes)
        self._pending_sends = PendingSends(self._status, timers, memory, options.send_timeout)
        self._context = ProducerContext(options, timers, memory, self._pending_sends)
        self._router = Router(self._session, self._context, self._segment_producer_factory())
        self._pending_sends.on_expiry = self._router.drop_done
        self._buffer = SendBuffer(pool, self._status, self._context, self._router)
        self._checker = self._buffer.checker
        self._has_ids = options.sequence_ids
        self._next_yield, self._calls_since_yield = 0.0, 0
        self._may_lack_a_schema = options.schema is None and not options.relays_schemas

    @trio.lowlevel.enable_ki_protection
    async def send(
        self,
        value: ValueT,
        *,
        key: str | bytes | None = None,
        ordering_key: str | bytes | None = None,
        properties: Mapping[str, str] | None = None,
        event_time: datetime | None = None,
        deliver_at: datetime | None = None,
        sequence_id: int | None = None,
        transaction: Transaction | None = None,
    ) -> MessageId | None:
        """Send one message at once, and wait until the broker has stored it.

        A send that is cancelled may still be stored. For high rates from one task, use `enqueue`.

        Args:
            value: A value of the producer's schema. Without one it is bytes, or None for a null.
            key: Chooses the segment. Messages with the same key keep their order, and those
                without a key go to the segments in turn. Bytes are sent as a binary key.
            ordering_key: Takes the key's place in choosing the segment and in keeping order. Text
                is sent as UTF-8.
            properties: Names and values that travel with the message.
            event_time: When the event happened, with a time zone.
            deliver_at: Holds the message back until then on a queue, and on a stream while members
                share its segment. Later messages of its key then overtake it. Other consumers get
                it at once.
            sequence_id: Needed if the producer has `sequence_ids=True`, and above the one before.
                If its segment has that id or a higher one, it is not sent, and gives None.
            transaction: The message is delivered only if that commits. If the message fails, or
                this call is given up, the transaction is aborted.

        Returns:
            The message's id, or None if the broker gave none, as for a resend that it had stored.

        Raises:
            SendError: It was refused, or not confirmed within `send_timeout` of this call.
                `maybe_stored` says whether it may be stored all the same.
            TransactionAbortedError: Its transaction is aborted. This takes SendError's place.
            TypeError, ValueError: An argument is wrong, the value does not fit the schema, or the
                message is too large.
            ClosedError: The producer is closed. After a fatal error, that is raised instead.
        """
        try:
            await checkpoint_if_cancelled()
            self._status.check_open()
            message = self._checker.check(
                value, key, properties, event_time, deliver_at, ordering_key
            )
            if sequence_id is not None or transaction is not None or self._has_ids:
                message = self._complete(message, sequence_id, transaction)
            if location := self._buffer.send_if_room(message):
                batch, index = location
                if batch.done:  # it was left out or refused, and a loop of those must yield too
                    await trio.lowlevel.cancel_shielded_checkpoint()
                return self._buffer.outcome(*await batch.wait_for_message(index))
            return await (await self._wait_for_room(message)).wait()
        except (trio.Cancelled, KeyboardInterrupt):
            if isinstance(transaction, Transaction):
                give_up_send(transaction)
            raise

    @trio.lowlevel.enable_ki_protection
    async def enqueue(
        self,
        value: ValueT,
        *,
        key: str | bytes | None = None,
        ordering_key: str | bytes | None = None,
        properties: Mapping[str, str] | None = None,
        event_time: datetime | None = None,
        deliver_at: datetime | None = None,
        sequence_id: int | None = None,
        transaction: Transaction | None = None,
    ) -> Receipt:
        """Queue one message, and wait only if the buffer is full. The arguments are as for `send`.

        The message waits up to `linger` for others to share its batch. A call that is cancelled
        has queued nothing. While there is room, it lets other tasks run once a millisecond, and
        not at every call.

        Returns:
            A receipt, whose `wait` gives the outcome. It may be ignored in favour of `flush`.

        Raises:
            SendError: There was no room within `send_timeout`, or before the producer closed.
            TransactionAbortedError: Its transaction is aborted. This takes SendError's place.
            TypeError, ValueError: An argument is wrong, the value does not fit the schema, or the
                message is too large.
            ClosedError: The producer is closed. After a fatal error, that is raised instead.

        Example:
            for order in orders:
                await producer.enqueue(order.payload, key=order.customer)
            await producer.flush()
        """
        await checkpoint_if_cancelled()
        if self._status.state is not OPEN:
            self._status.check_open()
        buffer = self._buffer
        message = self._checker.check(value, key, properties, event_time, deliver_at, ordering_key)
        if (
            (staged := buffer.staged) is not None
            and transaction is staged.transaction
            and sequence_id is None
            and message[OPTIONS] is None
            and time.perf_counter() < self._next_yield
            and (number := staged.add(message, message[SIZE])) is not None
        ):
            return Receipt(buffer, staged, number)
        if sequence_id is not None or transaction is not None or self._has_ids:
            message = self._complete(message, sequence_id, transaction)
        self._calls_since_yield += 1
        if batch := buffer.add_if_room(message):
            receipt = Receipt(buffer, batch, len(batch.values) - 1)
        else:
            receipt = await self._wait_for_room(message)
        if time.perf_counter() >= self._next_yield:
            await self._yield(message[OPTIONS])
        return receipt

    @trio.lowlevel.enable_ki_protection
    async def enqueue_many(
        self,
        values: Iterable[ValueT],
        *,
        keys: Iterable[str | bytes | None] | None = None,
        properties: Iterable[Mapping[str, str] | None] | None = None,
        sequence_ids: Iterable[int] | None = None,
        transaction: Transaction | None = None,
    ) -> None:
        """Queue many messages, which is the cheapest way to send. `flush` reports their failures.

        If one is bad, none is queued. A call that is cancelled or finds no room queues none either,
        unless they exceed the whole buffer: those go in parts, and earlier parts stay queued.

        Args:
            values: The values, in order.
            keys: A key or None for each value. By default none has a key.
            properties: A mapping or None for each value. By default none has properties.
            sequence_ids: A `sequence_id` for each value, if the producer has `sequence_ids=True`.
            transaction: As for `send`. A call that ends after only some parts aborts it.

        Raises:
            SendError: There was no room within `send_timeout`, or before the producer closed.
            TransactionAbortedError: Its transaction is aborted. This takes SendError's place.
            TypeError, ValueError: A message is wrong or too large. The error names its index.
            ClosedError: The producer is closed. After a fatal error, that is raised instead.
        """
        await checkpoint_if_cancelled()
        self._status.check_open()
        listed, sends = self._checker.check_all(values, keys, properties), None
        if sequence_ids is not None or self._has_ids:
            listed = self._buffer.ids.number_all(listed, sequence_ids, transaction)
        if transaction is not None:
            self._checker.check_all_for_transaction(listed)
            sends = self._join(transaction)
            listed = listed.with_options(sends.options)
        parts = self._buffer.parts_of(listed)
        if len(parts) > 1 or (parts and not self._buffer.add_part_if_room(parts[0])):
            self._buffer.join_line(waiter := self._buffer.waiter_for_parts(parts, sends))
            await self._buffer.wait_in_line(waiter)
        if time.perf_counter() >= self._next_yield:
            await self._yield()

    @trio.lowlevel.enable_ki_protection
    async def flush(self) -> None:
        """Send all that lingers, and wait for the outcome of every earlier message.

        Raises:
            SendError: The first failure that no other call has raised. It is raised once, and a
                note counts any others.
            ClosedError: The producer is closed. After a fatal error, that is raised instead.
        """
        await self._buffer.wait_for_earlier_sends()
        await checkpoint_if_cancelled()
        if error := self._pending_sends.take_unraised():
            raise error

    def statistics(self) -> ProducerStatistics:
        """A snapshot of the producer's state and counters. It never raises."""
        pending_sends, staged = self._pending_sends, self._buffer.staged
        basics = self._basic_statistics()
        if not self._status.is_closed:
            basics["waiting_for"] = (
                self._router.explain_recovery() or basics["waiting_for"] or self._explain_stall()
            )
        return ProducerStatistics(
            **basics,
            sent=pending_sends.sent,
            failed=pending_sends.failed,
            pending_bytes=self._context.memory.used + (staged.least_memory if staged else 0),
            possible_duplicates=pending_sends.possible_duplicates,
            deduplicated=pending_sends.deduplicated,
        )

    async def _send_checked(self, message: OutgoingMessage) -> None:
        """Like `send`, for a message that needs no check."""
        self._status.check_open()
        await (await self._wait_for_room(message)).wait()

    def _complete(
        self, message: OutgoingMessage, sequence_id: int | None, transaction: Transaction | None
    ) -> OutgoingMessage:
        """Give a checked message its sequence id or its transaction. It cannot have both."""
        if transaction is None or sequence_id is not None or self._has_ids:
            return self._buffer.ids.number(message, sequence_id, transaction)
        self._checker.check_for_transaction(message)
        return with_options(message, self._join(transaction).options)

    def _join(self, transaction: Transaction) -> TransactionalSends:
        sends = self._buffer.transactions.sends_in(transaction)
        sends.join()
        return sends

    def _oldest_send(self) -> Wait | None:
        """The wait of the oldest send that has no outcome."""
        batch, unrouted = self._pending_sends.oldest(), self._buffer.unrouted_since()
        if batch is not None and (unrouted is None or batch.since <= unrouted):
            since, what = batch.since, self._router.explain(batch)
        elif unrouted is not None:
            since, what = unrouted, "a send waits for the application's event loop to run"
        else:
            return None
        if batch is not None and self._buffer.has_waiters:
            what = f"the buffer is full, and {self._router.explain(batch)}"
        return Wait(since, self._status.topic, what)

    def _explain_stall(self) -> str | None:
        """The sentence for `waiting_for` while every session is attached."""
        if (wait := self._oldest_send()) is None:
            return None
        is_late = trio.current_time() - wait.since >= EXPLAIN_AFTER_SECONDS
        return wait.what if is_late or self._buffer.has_waiters else None

    async def _wait_for_room(self, message: OutgoingMessage) -> Receipt:
        self._buffer.join_line(waiter := self._buffer.waiter_for(message))
        await self._buffer.wait_in_line(waiter)
        return Receipt(self._buffer, waiter.parts[0], 0)

    async def _yield(self, options: EntryOptions | None = None) -> None:
        """Let other tasks run, and stage the next messages if the caller has been busy.

        This comes after queueing. Before it, a later call could overtake this one.
        """
        buffer = self._buffer
        calls = self._calls_since_yield + buffer.staged_count
        self._calls_since_yield = buffer.staged_count = 0
        # trio clears this whenever a task sleeps. One that has slept has let the others run.
        if (task := trio.lowlevel.current_task()).custom_sleep_data is not None:
            await trio.lowlevel.cancel_shielded_checkpoint()
        task.custom_sleep_data = True
        # Another task may have begun staging, with a deadline too early for the messages to come.
        buffer.route_staged()
        self._next_yield = time.perf_counter() + YIELD_INTERVAL_SECONDS
        if calls >= _BUSY_CALLS:
            if options is None:
                buffer.begin_staging()
            elif options.transaction is not None:
                options.transaction.begin_staging()

    def _segment_producer_factory(self) -> MakeSegmentProducer:
        return SegmentProducer

    def _follow(self, layout: Layout) -> None:
        connection = self._session.connection
        assert connection is not None
        if self._may_lack_a_schema:  # nothing waits for the answer
            self._may_lack_a_schema = False
            self._pool.start_soon(partial(warn_if_typed, self._status.topic or "", connection))
        self._learn_limit(connection.max_message_bytes, classic=layout.classic)
        self._router.follow(layout)

    def _learn_limit(self, max_message_bytes: int, *, classic: bool) -> None:
        self._checker.learn_limit(max_message_bytes, classic=classic)
        self._context.size_limit.learn_broker_limit(self._checker.broker_limit)

    # The hooks of `Resource`.

    async def _open_with_retries(self) -> None:
        self._learn_limit(DEFAULT_MAX_MESSAGE_BYTES, classic=False)
        self._router.collect_until_the_first_layout()
        await super()._open_with_retries()

    def _waits(self) -> Iterator[Wait]:
        yield from super()._waits()
        if wait := self._oldest_send():
            yield wait

    def _begin_close(self) -> None:
        self._buffer.transactions.abort_all(f"{self._status.name} was closed")
        super()._begin_close()

    async def _flush(self) -> None:
        self._buffer.advance()
        await self._status.wait_until(lambda: self._status.is_closed or self._buffer.is_empty)

    def _release(self, cause: DagwatchError) -> None:
        fatal = self._status.error
        obstacle = self._status.waiting_for or "it awaited a receipt"
        why = str(fatal or f"the producer was closed while {obstacle}")
        self._buffer.transactions.abort_all(why, fatal)
        self._buffer.close(Failure(why, fatal, retryable=False))
        self._router.stop()
        abandoned = list(self._pending_sends.pending)
        for batch in abandoned:
            self._pending_sends.fail(batch, Failure(why, fatal, retryable=False))
        if fatal is None:
            self._unreported = self._pending_sends.take_unraised_for_close()
        elif in_doubt := sum(len(batch.values) for batch in abandoned if batch.maybe_stored):
            fatal.add_note(
                f"{in_doubt:,} unconfirmed messages for {self._status.topic} may be stored"
            )


def send_buffer_of(producer: Producer[Any]) -> SendBuffer:
    """The buffer of a producer, for the faces that wrap it."""
    return producer._buffer
