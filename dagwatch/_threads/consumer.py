"""The calls of a consumer that are the same on both faces, because none of them waits."""

import math
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TypeVar

import trio

from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.consumer import CheckpointConsumer
from .._consume.access import ConsumerAccess, SubscriptionAccess
from .._consume.consumer import Consumer
from .._consume.subscription import Subscriber, require_processing
from .._consume.subscription_consumers import NACK_DELAY_SECONDS, QueueConsumer
from .._model.arguments import require_seconds_or_zero
from .._model.message import Message
from .._model.statistics import ConsumerStatistics
from .future import Future
from .handle import Face, Handle
from .portal import Portal

ConsumerT = TypeVar("ConsumerT", bound=Consumer, covariant=True)
SubscriberT = TypeVar("SubscriberT", bound=Subscriber, covariant=True)

# Messages that are cut lie outside the budget, so one crossing may cut only a small part of it.
_CROSSINGS_PER_BUDGET = 32


class Receiving(Face[ConsumerT]):
    """It takes messages straight from the core's inbox, and crosses only to have that filled."""

    _messages_per_crossing = 2000

    def __init__(self, handle: Handle[ConsumerT]) -> None:
        super().__init__(handle)
        self._access = ConsumerAccess(self._core)
        self._inbox = self._access.inbox

    def receive_nowait(self) -> Message | None:
        """The next message, or None if none is buffered."""
        if (message := self._pop()) is None:
            self._portal.call(self._fill)
            message = self._pop()
        return message

    def pause(self) -> None:
        """Hand out nothing until `resume`. The consumer keeps its segments, and acks go on."""
        self._portal.call(self._core.pause)

    def resume(self) -> None:
        self._portal.call(self._core.resume)

    def stop(self) -> None:
        """End iteration, and let `process` finish. It is safe in any thread or signal handler."""
        if not self._portal.is_inherited:
            self._core.stop()

    def statistics(self) -> ConsumerStatistics:
        return self._portal.call(self._core.statistics)

    def _pop(self) -> Message | None:
        return None if self._portal.is_inherited else self._inbox.pop()

    def _take_if_full(self, count: int) -> list[Message]:
        return [] if self._portal.is_inherited else self._inbox.take_if_full(count)

    def _supply(self, count: int, max_wait: float, timeout: float = math.inf) -> Future[None]:
        return self._portal.start(partial(self._await_supply, count, max_wait), timeout)

    async def _await_supply(self, count: int, max_wait: float) -> None:
        await self._access.wait_for_messages(count, max_wait)
        self._fill()

    def _fill(self) -> None:
        self._access.fill(
            self._messages_per_crossing, self._inbox.max_bytes // _CROSSINGS_PER_BUDGET
        )


class Acking(Receiving[SubscriberT]):
    def __init__(self, handle: Handle[SubscriberT]) -> None:
        super().__init__(handle)
        self._acks = SubscriptionAccess(self._core)
        # Until it is done, this note is in the mailbox and will take all of them along.
        self._note: Future[None] = Future()
        self._note.finish()

    def ack(self, message: Message) -> None:
        """Mark this message alone as done. The broker is told in the background."""
        self._acks.queue_ack(message)
        if self._note.is_done or self._portal.is_inherited:
            self._send_a_note()

    def ack_all(self, messages: Iterable[Message]) -> None:
        if (runs := self._acks.check_all(messages)) is None:
            for message in messages:
                self.ack(message)
        else:
            self._portal.call_soon(self._acks.apply_acks, runs)

    def _send_a_note(self) -> None:
        note: Future[None] = Future()
        self._portal.call_soon(self._acknowledge, note)
        self._note = note

    def _acknowledge(self, note: Future[None]) -> None:
        note.finish()
        self._acks.apply_queued_acks()


class Nacking(Acking[QueueConsumer]):
    _messages_per_crossing = 100  # more would keep work from other consumers

    def nack(self, message: Message, *, delay: float = NACK_DELAY_SECONDS) -> None:
        """Have the message delivered again after `delay` seconds, with a higher count."""
        self._acks.check(message)
        self._portal.call_soon(self._acks.nack, message, require_seconds_or_zero("delay", delay))


class Checkpointing(Receiving[CheckpointConsumer]):
    def checkpoint(self) -> Checkpoint:
        """Covers every message returned so far, so take it after processing."""
        return self._portal.call(self._core.checkpoint)


# Runs the core's `process` with a handler that lives on the caller's side.


class Turn:
    """One run of the handler. One that is never reported leaves its message to be taken again."""

    def __init__(self, portal: Portal, message: Message) -> None:
        self.message = message
        self._portal, self._done = portal, trio.Event()
        self._error: Exception | None = None
        self._is_awaited = True

    def report(self, error: Exception | None) -> None:
        self._error = error
        self._portal.call_soon(lambda: self._is_awaited and self._done.set())

    async def wait(self) -> None:
        try:
            await self._done.wait()
        except trio.Cancelled:
            self._is_awaited = False
            if not self._done.is_set():
                raise
        if self._error is not None:
            raise self._error


def bridged_process(
    portal: Portal,
    consumer: Subscriber,
    handler: object,
    concurrency: int,
    attempts: int,
    offer: Callable[[Turn], object],
) -> Callable[[], Awaitable[None]]:
    """`offer` is called on the portal's thread, and must pass the turn on."""

    async def bridge(message: Message) -> None:
        offer(turn := Turn(portal, message))
        await turn.wait()

    require_processing(handler, concurrency, attempts)
    consumer._status.check_open()
    return lambda: consumer.process(bridge, concurrency=concurrency, attempts=attempts)
