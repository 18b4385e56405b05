"""The producer, for asyncio."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Generic, TypeAlias

from .._model.generics import ValueT
from .._model.message_id import MessageId
from .._model.statistics import ProducerStatistics
from .._produce import producer
from .._produce.staging import Queued, Waiter
from .._session.lifecycle import YIELD_INTERVAL_SECONDS
from .._threads.handle import Handle
from .._threads.producer import Outcome, ProducerBridge, raise_if_untaken, return_or_raise
from ._transaction import Transaction
from ._waiting import Closable, done, wake_all

_Bridge: TypeAlias = "ProducerBridge[asyncio.Future[None]]"


class Receipt:
    """The outcome of one message, as `Producer.enqueue` returns it.

    Waiting for it is optional: the message is sent anyway, and `Producer.flush` raises a failure
    that no receipt has raised.
    """

    __slots__ = ("_bridge", "_queued")

    def __init__(self, bridge: _Bridge, queued: Queued) -> None:
        self._bridge, self._queued = bridge, queued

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
        return return_or_raise(await _wait_for_outcome(self._bridge, self._queued))


class Producer(Closable[producer.Producer[ValueT]], Generic[ValueT]):
    """Sends messages to a topic, through splits, merges and outages.

    Get one from `Client.open_producer`. The messages of one key are stored in the order of their
    calls, and any number of tasks may share a producer. Leaving its block waits for all sends, for
    at most `close_timeout`, and raises as `flush` does.

    Example:
        async with client.open_producer("orders") as producer:
            await producer.send(b"paid", key="customer-7")
    """

    def __init__(self, handle: Handle[producer.Producer[ValueT]]) -> None:
        super().__init__(handle)
        self._bridge = ProducerBridge(self._portal, self._core, wake_all)
        self._checker = self._bridge.checker
        self._next_yield = 0.0
        self._yielding_calls = 0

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
            if self._yielding_calls:
                await self._yield()
            message = self._checker.check(
                value, key, properties, event_time, deliver_at, ordering_key
            )
            queued = self._bridge.enqueue(message, sequence_id, transaction, is_awaited=True)
            if isinstance(queued, Waiter):
                queued = await self._wait_in_line(queued)
            outcome = await _wait_for_outcome(self._bridge, queued)
        except (asyncio.CancelledError, KeyboardInterrupt):
            self._bridge.give_up_send(transaction)
            raise
        return return_or_raise(outcome)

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
        if self._yielding_calls or time.perf_counter() >= self._next_yield:
            await self._yield()
        message = self._checker.check(value, key, properties, event_time, deliver_at, ordering_key)
        queued = self._bridge.enqueue(message, sequence_id, transaction)
        if isinstance(queued, Waiter):
            queued = await self._wait_in_line(queued)
        return Receipt(self._bridge, queued)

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
        if self._yielding_calls or time.perf_counter() >= self._next_yield:
            await self._yield()
        if waiter := self._bridge.enqueue_many(values, keys, properties, sequence_ids, transaction):
            await self._wait_in_line(waiter)

    async def flush(self) -> None:
        """Send all that lingers, and wait for the outcome of every earlier message.

        Raises:
            SendError: The first failure that no other call has raised. It is raised once, and a
                note counts any others.
            ClosedError: The producer is closed. After a fatal error, that is raised instead.
        """
        if self._yielding_calls:
            await self._yield()
        self._bridge.check_open()
        raise_if_untaken(await self._run(self._bridge.flush))

    def statistics(self) -> ProducerStatistics:
        """A snapshot of the producer's state and counters. It raises only in a forked child."""
        return self._portal.call(self._core.statistics)

    async def _wait_in_line(self, waiter: Waiter) -> Queued:
        try:
            await done(self._bridge.wait_for_offer(waiter))
            return self._bridge.finish_waiting(waiter)
        except BaseException as error:
            self._bridge.give_up(waiter, error)
            raise

    async def _yield(self) -> None:
        """Let other tasks run. Calls that they make meanwhile yield too, and so keep their order.

        This comes before queueing, since asyncio cannot shield it from a cancellation.
        """
        self._yielding_calls += 1
        try:
            await asyncio.sleep(0)
        finally:
            self._yielding_calls -= 1
        self._next_yield = time.perf_counter() + YIELD_INTERVAL_SECONDS


async def _wait_for_outcome(bridge: _Bridge, queued: Queued) -> Outcome:
    while (location := bridge.locate(queued)) is None:
        woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        bridge.waits.add(queued, woken)
        try:
            await woken
        except asyncio.CancelledError:
            bridge.waits.remove(queued, woken)
            raise
    batch, index = location
    if batch.failure is None:
        return batch.message_id(index)
    await done(failure := bridge.failure_of(batch, index))
    return failure.result()
