"""Brings a consumer's messages to the caller's thread, and its acks back.

The caller takes each message straight from the inbox, and crosses to the I/O thread only to have
that filled. Its acks collect in a queue, and one crossing applies all that have come.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from .._consume.access import ConsumerAccess, SubscriptionAccess
from .._consume.consumer import Consumer
from .._consume.process.options import ProcessOptions
from .._consume.subscription import Subscriber
from .._consume.subscription_consumers import QueueConsumer
from .._model.arguments import require_seconds_or_zero
from .._model.message import Message
from .future import Future, Wakeup
from .portal import Portal
from .process import ProcessBridge
from .transaction import core_of

_MESSAGES_PER_CROSSING = 2000
_QUEUE_MESSAGES_PER_CROSSING = 100  # more would keep work from the queue's other consumers
# Decoded messages take more room than their entries, so one crossing decodes only a little.
_CROSSINGS_PER_BUDGET = 32


class ConsumerBridge:
    """Receiving, for a caller on another thread."""

    def __init__(self, portal: Portal, consumer: Consumer) -> None:
        self._portal, self._consumer = portal, consumer
        self._access = ConsumerAccess(consumer)
        self.inbox = self._access.inbox
        is_queue = isinstance(consumer, QueueConsumer)
        self._messages = _QUEUE_MESSAGES_PER_CROSSING if is_queue else _MESSAGES_PER_CROSSING

    def pop(self) -> Message[Any] | None:
        """The next decoded message. A forked child gets none, since they are its parent's."""
        return None if self._portal.is_inherited else self.inbox.pop()

    def take_if_full(self, count: int) -> list[Message[Any]]:
        return [] if self._portal.is_inherited else self.inbox.take_if_full(count)

    def receive_nowait(self) -> Message[Any] | None:
        if (message := self.pop()) is None:
            self._portal.call(self.fill)
            message = self.pop()
        return message

    def fill_when_possible(
        self, count: int, max_wait: float, timeout: float = math.inf
    ) -> Future[None]:
        """Done once the inbox has something to take. It takes nothing, so it may be cancelled."""
        return self._portal.start(partial(self._wait_and_fill, count, max_wait), timeout)

    def stop(self) -> None:
        if not self._portal.is_inherited:
            self._access.stop_handing_out()
            self._portal.call_soon(self._consumer.stop)

    async def _wait_and_fill(self, count: int, max_wait: float) -> None:
        await self._access.wait_for_messages(count, max_wait)
        self.fill()

    def fill(self) -> None:
        """On the I/O thread: decode as many messages as one crossing may."""
        self._access.fill(self._messages, self.inbox.max_bytes // _CROSSINGS_PER_BUDGET)


class SubscriptionBridge:
    """Acks, nacks and `process`, for a caller on another thread."""

    def __init__(self, portal: Portal, consumer: Subscriber) -> None:
        self._portal, self._consumer = portal, consumer
        self.access = SubscriptionAccess(consumer)
        self.ack_wakeup = Wakeup(portal.call_soon, self.access.apply_queued_acks)

    def ack(self, message: Message) -> None:
        self.access.queue_ack(message)
        if not self.ack_wakeup.pending or self._portal.is_inherited:  # which raises
            self.ack_wakeup.request()

    def ack_all(self, messages: Iterable[Message]) -> None:
        if (runs := self.access.check_all(messages)) is None:
            for message in messages:
                self.ack(message)
        else:
            self._portal.call_soon(self.access.apply_acks, runs)

    def ack_through(self, message: Message, transaction: object) -> None:
        if transaction is None:
            self.access.check_ack_through(message)
            self._portal.call_soon(self.access.ack_through, message)
        else:
            self.ack_in(transaction, [message], is_through=True)

    def ack_in(
        self, transaction: object, messages: list[Message], *, is_through: bool = False
    ) -> None:
        """Only a transaction's first ack waits for the I/O thread, and one that comes too late."""
        self._portal.refuse_if_inherited()
        if is_through:
            self.access.check_ack_through(messages[0])
        core = core_of(transaction)
        if call := self.access.queue_in_transaction(core, messages, is_through=is_through):
            self._portal.call(self.access.conclude, call)
        elif not self.ack_wakeup.pending:
            self.ack_wakeup.request()

    def nack(self, message: Message, delay: float) -> None:
        self.access.check(message)
        self._portal.call_soon(self.access.nack, message, require_seconds_or_zero("delay", delay))
        self.access.note_nack(message)

    def prepare_process(self, options: ProcessOptions, receiving: ConsumerBridge) -> ProcessBridge:
        queue, wakeup = self.access.queue_unchecked_ack, self.ack_wakeup

        def ack(message: Message) -> None:
            queue(message)
            if not wakeup.pending:
                wakeup.request()

        return ProcessBridge(self._portal, self._consumer, options, receiving.fill, ack)
