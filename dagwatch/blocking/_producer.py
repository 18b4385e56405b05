"""The producer, for plain code."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Generic, TypeAlias

from .._model.errors import ClosedError
from .._model.generics import ValueT
from .._model.message_id import MessageId
from .._model.statistics import ProducerStatistics
from .._produce import producer
from .._produce.messages import send_error
from .._produce.staging import Queued, Waiter
from .._session.lifecycle import status_of
from .._threads.handle import Handle
from .._threads.host import Gate, is_interrupt
from .._threads.producer import Outcome, ProducerBridge, raise_if_untaken, return_or_raise
from ._transaction import Transaction
from ._waiting import GRACE_SECONDS, CallTimeout, Closable, wait_for

_Bridge: TypeAlias = ProducerBridge[Gate]

_NO_ROOM = "there was no room in the buffer"


class Receipt:
    """The outcome of one message, as `Producer.enqueue` returns it.

    Waiting for it is optional: the message is sent anyway, and `Producer.flush` raises a failure
    that no receipt has raised.
    """

    __slots__ = ("_bridge", "_queued")

    def __init__(self, bridge: _Bridge, queued: Queued) -> None:
        self._bridge, self._queued = bridge, queued

    def wait(self, *, timeout: float | None = None) -> MessageId | None:
        """Wait until the message is stored, and send it now if it still lingers.

        It may be repeated, also after the producer is closed.

        Args:
            timeout: The most seconds to wait. None leaves that to `send_timeout`.

        Returns:
            The message's id, or None if the broker gave none, as for a resend that it had stored.

        Raises:
            SendError: It was refused, or not confirmed within `send_timeout` of the `enqueue`.
            TimeoutError: `timeout` has passed. The message is still on its way.
            TransactionAbortedError: Its transaction is aborted. This takes SendError's place.
            DagwatchError: The producer's fatal error, if that has ended the send.
        """
        deadline = CallTimeout(timeout, "the message had no outcome")
        return return_or_raise(_wait_for_outcome(self._bridge, self._queued, deadline))


class Producer(Closable[producer.Producer[ValueT]], Generic[ValueT]):
    """Sends messages to a topic, through splits, merges and outages.

    Get one from `Client.open_producer`. The messages of one key are stored in the order of their
    calls. Closing it waits for all sends, for at most `close_timeout`, and raises as `flush` does.

    Any number of threads may share a producer, and a signal handler may make any of its calls. It
    stays usable after Ctrl-C. The messages of the interrupted call may or may not be queued.

    Example:
        with client.open_producer("orders") as producer:
            producer.send(b"paid", key="customer-7")
    """

    def __init__(self, handle: Handle[producer.Producer[ValueT]]) -> None:
        super().__init__(handle)
        self._bridge = ProducerBridge(self._portal, self._core, _open_all)
        self._checker = self._bridge.checker

    def send(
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
        timeout: float | None = None,
    ) -> MessageId | None:
        """Send one message at once, and wait until the broker has stored it.

        For high rates from one thread, use `enqueue`.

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
            timeout: The most seconds to wait. None leaves that to `send_timeout`.

        Returns:
            The message's id, or None if the broker gave none, as for a resend that it had stored.

        Raises:
            SendError: It was refused, or not confirmed within `send_timeout` or `timeout`.
                `maybe_stored` says whether it may be stored all the same.
            TransactionAbortedError: Its transaction is aborted. This takes SendError's place.
            TypeError, ValueError: An argument is wrong, the value does not fit the schema, or the
                message is too large.
            ClosedError: The producer is closed. After a fatal error, that is raised instead.
        """
        deadline = CallTimeout(timeout, "it was not confirmed")
        message = self._checker.check(value, key, properties, event_time, deliver_at, ordering_key)
        try:
            queued = self._bridge.enqueue(message, sequence_id, transaction, is_awaited=True)
            if isinstance(queued, Waiter):
                queued = self._wait_in_line(queued, deadline)
            outcome = _wait_for_outcome(self._bridge, queued, deadline)
        except TimeoutError as error:
            is_queued = not isinstance(queued, Waiter)
            no_room = f"was not stored: there was no room for it within {timeout:g} s"
            fate = f"may yet be stored: {error}" if is_queued else no_room
            text = f"a message for {status_of(self._core).topic} {fate}"
            abort = self._bridge.give_up_send(transaction)
            if abort and abort.wait(GRACE_SECONDS) and (aborted := abort.result()):
                raise aborted.with_traceback(None) from aborted.__cause__
            raise send_error(text, message, maybe_stored=is_queued, retryable=True) from None
        except BaseException as error:
            # A signal handler may raise anything, but only an interrupt aborts the transaction.
            self._bridge.give_up_send(transaction if is_interrupt(error) else None)
            raise
        return return_or_raise(outcome)

    def enqueue(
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
        timeout: float | None = None,
    ) -> Receipt:
        """Queue one message, and wait only if the buffer is full.

        The message waits up to `linger` for others to share its batch. The arguments are as for
        `send`, but `timeout` limits only the wait for room.

        Returns:
            A receipt, whose `wait` gives the outcome. It may be ignored in favour of `flush`.

        Raises:
            SendError: There was no room within `send_timeout`, or before the producer closed.
            TimeoutError: `timeout` has passed. Nothing was queued.
            TransactionAbortedError: Its transaction is aborted. This takes SendError's place.
            TypeError, ValueError: An argument is wrong, the value does not fit the schema, or the
                message is too large.
            ClosedError: The producer is closed. After a fatal error, that is raised instead.

        Example:
            for order in orders:
                producer.enqueue(order.payload, key=order.customer)
            producer.flush()
        """
        deadline = None if timeout is None else CallTimeout(timeout, _NO_ROOM)
        message = self._checker.check(value, key, properties, event_time, deliver_at, ordering_key)
        queued = self._bridge.enqueue(message, sequence_id, transaction)
        if isinstance(queued, Waiter):
            queued = self._wait_in_line(queued, deadline or CallTimeout(None, _NO_ROOM))
        return Receipt(self._bridge, queued)

    def enqueue_many(
        self,
        values: Iterable[ValueT],
        *,
        keys: Iterable[str | bytes | None] | None = None,
        properties: Iterable[Mapping[str, str] | None] | None = None,
        sequence_ids: Iterable[int] | None = None,
        transaction: Transaction | None = None,
        timeout: float | None = None,
    ) -> None:
        """Queue many messages, which is the cheapest way to send. `flush` reports their failures.

        If one is bad, none is queued. A call that times out or finds no room queues none either,
        unless they exceed the whole buffer: those go in parts, and earlier parts stay queued.

        Args:
            values: The values, in order.
            keys: A key or None for each value. By default none has a key.
            properties: A mapping or None for each value. By default none has properties.
            sequence_ids: A `sequence_id` for each value, if the producer has `sequence_ids=True`.
            transaction: As for `send`. A call that ends after only some parts aborts it.
            timeout: The most seconds to wait for room. None leaves that to `send_timeout`.

        Raises:
            SendError: There was no room within `send_timeout`, or before the producer closed.
            TimeoutError: `timeout` has passed. If parts stay queued, a note counts their messages.
            TransactionAbortedError: Its transaction is aborted. This takes SendError's place.
            TypeError, ValueError: A message is wrong or too large. The error names its index.
            ClosedError: The producer is closed. After a fatal error, that is raised instead.
        """
        deadline = CallTimeout(timeout, _NO_ROOM)
        if waiter := self._bridge.enqueue_many(values, keys, properties, sequence_ids, transaction):
            self._wait_in_line(waiter, deadline)

    def flush(self, *, timeout: float | None = None) -> None:
        """Send all that lingers, and wait for the outcome of every earlier message.

        Args:
            timeout: The most seconds to wait. None leaves that to `send_timeout`.

        Raises:
            SendError: The first failure that no other call has raised. It is raised once, and a
                note counts any others.
            TimeoutError: `timeout` has passed. The messages are still on their way.
            ClosedError: The producer is closed. After a fatal error, that is raised instead.
        """
        self._bridge.check_open()
        raise_if_untaken(self._run(self._bridge.flush, timeout, "earlier sends had no outcome"))

    def statistics(self) -> ProducerStatistics:
        """A snapshot of the producer's state and counters. It raises only in a forked child."""
        return self._portal.call(self._core.statistics)

    def _wait_in_line(self, waiter: Waiter, deadline: CallTimeout) -> Queued:
        try:
            wait_for(self._portal, self._bridge.wait_in_line(waiter, deadline.left), deadline)
        except BaseException as error:
            is_queued = self._bridge.give_up(waiter, error)
            # These two errors say that it is not queued, but it may have got in just before them.
            if not (is_queued and isinstance(error, TimeoutError | ClosedError)):
                raise
        return self._bridge.finish_waiting(waiter)


def _wait_for_outcome(bridge: _Bridge, queued: Queued, deadline: CallTimeout) -> Outcome:
    while (location := bridge.locate(queued)) is None:
        gate = Gate()
        try:
            bridge.waits.add(queued, gate)
            bridge.portal.refuse_on_its_thread()
            # A signal handler or a busy hub may have used the time up, with the outcome long there.
            if not gate.wait(deadline.left) and bridge.locate(queued) is None:
                raise deadline.error()
        except BaseException:
            bridge.waits.remove(queued, gate)
            raise
    batch, index = location
    if batch.failure is None:
        return batch.message_id(index)
    if not (failure := bridge.failure_of(batch, index)).is_done:
        bridge.portal.refuse_on_its_thread()
        if not failure.wait(deadline.left + GRACE_SECONDS):
            raise deadline.error()
    return failure.result()


def _open_all(gates: list[Gate]) -> None:
    for gate in gates:
        gate.open()
