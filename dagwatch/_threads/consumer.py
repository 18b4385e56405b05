"""Brings a consumer's messages to the caller's thread, and its acks back.

The caller takes each message straight from the inbox, and crosses to the I/O thread only to have
that filled. Its acks collect in a queue, and one crossing applies all that have come.
"""

import math
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

import trio

from .._consume.access import ConsumerAccess, SubscriptionAccess
from .._consume.consumer import Consumer
from .._consume.process_options import Handler, ProcessOptions
from .._consume.subscription import Subscriber
from .._consume.subscription_consumers import QueueConsumer
from .._model.arguments import require_seconds_or_zero
from .._model.message import Message
from .._session.lifecycle import status_of
from .future import Future, Wakeup
from .portal import Portal

_MESSAGES_PER_CROSSING = 2000
_QUEUE_MESSAGES_PER_CROSSING = 100  # more would keep work from the queue's other consumers
# Decoded messages lie outside the budget, so one crossing may decode only a small part of it.
_CROSSINGS_PER_BUDGET = 32


class ConsumerBridge:
    """Receiving, for a caller on another thread."""

    def __init__(self, portal: Portal, consumer: Consumer) -> None:
        self._portal, self._consumer = portal, consumer
        self._access = ConsumerAccess(consumer)
        self.inbox = self._access.inbox
        is_queue = isinstance(consumer, QueueConsumer)
        self._messages = _QUEUE_MESSAGES_PER_CROSSING if is_queue else _MESSAGES_PER_CROSSING

    def pop(self) -> Message | None:
        """The next decoded message. A forked child gets none, since they are its parent's."""
        return None if self._portal.is_inherited else self.inbox.pop()

    def take_if_full(self, count: int) -> list[Message]:
        return [] if self._portal.is_inherited else self.inbox.take_if_full(count)

    def receive_nowait(self) -> Message | None:
        if (message := self.pop()) is None:
            self._portal.call(self._fill)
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
        self._fill()

    def _fill(self) -> None:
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

    def nack(self, message: Message, delay: float) -> None:
        self.access.check(message)
        self._portal.call_soon(self.access.nack, message, require_seconds_or_zero("delay", delay))

    def prepare_process(
        self,
        handler: Handler,
        concurrency: int,
        attempts: int,
        run_elsewhere: Callable[["HandlerRun"], object],
    ) -> Callable[[], Awaitable[None]]:
        """The core's `process`, with a handler that waits for the true one on the caller's side.

        `run_elsewhere` is called on the I/O thread, and must pass the run on.
        """

        async def stand_in(message: Message) -> None:
            run_elsewhere(run := HandlerRun(self._portal, message))
            await run.wait()

        ProcessOptions(handler, concurrency, attempts, None, None)
        status_of(self._consumer).check_open()
        return partial(self._consumer.process, stand_in, concurrency=concurrency, attempts=attempts)


class HandlerRun:
    """One run of a handler. If it is never reported, its message is left to be taken again."""

    def __init__(self, portal: Portal, message: Message) -> None:
        self.message = message
        self._portal, self._done = portal, trio.Event()
        self._error: Exception | None = None
        self._is_awaited = True

    def report(self, error: Exception | None) -> None:
        """On the caller's side: the handler has returned, or has raised `error`."""
        self._error = error
        self._portal.call_soon(lambda: self._is_awaited and self._done.set())

    async def wait(self) -> None:
        """On the I/O thread: return or raise as the handler did."""
        try:
            await self._done.wait()
        except trio.Cancelled:
            self._is_awaited = False
            if not self._done.is_set():
                raise
        if self._error is not None:
            raise self._error
