"""The three consumers, for plain code."""

import inspect
import math
import queue
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Self

from .._checkpoint import consumer as checkpoints
from .._consume import subscription_consumers as subscribers
from .._consume.access import SubscriptionAccess
from .._consume.consumer import require_batch
from .._consume.process import Handler
from .._consume.subscription import Subscriber
from .._model.errors import ClosedError, EndOfStream
from .._model.message import Message
from .._threads.consumer import (
    Acking,
    Checkpointing,
    ConsumerT,
    Nacking,
    Receiving,
    SubscriberT,
    Turn,
    bridged_process,
)
from .._threads.future import Future
from ._waiting import Closable, Deadline, unless_idle, wait_for
from ._workers import workers


class _Consumer(Receiving[ConsumerT], Closable[ConsumerT]):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        if message := self._pop():
            return message
        self._portal.refuse_if_inherited()
        try:
            return self.receive()
        except (EndOfStream, ClosedError):
            raise StopIteration from None

    def receive(self, *, timeout: float | None = None) -> Message:
        """Wait for the next message. If this times out, no message is lost."""
        deadline = None if timeout is None else Deadline(timeout, "no message came")
        while (message := self._pop()) is None:
            deadline = deadline or Deadline(None, "no message came")
            wait_for(self._portal, self._supply(1, 0, deadline.left), deadline)
        return message

    def receive_batch(
        self, max_messages: int = 500, *, max_wait: float = 0, timeout: float | None = None
    ) -> list[Message]:
        """Wait for one message, and then up to `max_wait` seconds for more. At the end, [].

        At `timeout` it returns what there is, or raises if that is nothing.
        """
        require_batch(max_messages, max_wait)
        deadline = Deadline(timeout, "no message came")
        batch = self._take_if_full(max_messages)
        with suppress(EndOfStream):
            while not batch:
                supply = self._supply(max_messages, max_wait, deadline.left)
                with suppress(TimeoutError):
                    wait_for(self._portal, supply, deadline)
                batch = self._inbox.take(max_messages)
                if supply.timed_out and not batch:
                    raise deadline.error()
        return batch


class _Subscriber(_Consumer[SubscriberT], Acking[SubscriberT]):
    def commit(self, *, timeout: float | None = None) -> None:
        """Wait until the broker has confirmed every earlier ack, or raise CommitError."""
        core = self._core
        commit = partial(unless_idle, self._acks.has_nothing_to_commit, core.commit)
        self._run(commit, timeout, "the acks were not confirmed")

    def process(
        self,
        handler: Handler,
        *,
        concurrency: int = 1,
        attempts: int = 1,
        timeout: float | None = None,
    ) -> None:
        """As `dagwatch.StreamConsumer.process`, with a plain function as the handler.

        That runs on this thread, or with `concurrency` above 1 on a pool of threads. On Ctrl-C
        or a timeout, it first waits for those of the pool that are running.
        """
        if inspect.iscoroutinefunction(handler):
            raise TypeError("handler must be a plain function here; dagwatch.aio runs async ones")
        deadline = Deadline(timeout, "process() was not stopped")
        turns = queue.SimpleQueue[Turn | BaseException | None]()
        work = bridged_process(self._portal, self._core, handler, concurrency, attempts, turns.put)
        call: Future[bool] = Future()
        call.when_done(lambda: turns.put(None))
        try:
            with workers(concurrency) as run:
                self._portal.launch(call, partial(_process_for, self._core, work, deadline.left))
                for turn in iter(turns.get, None):
                    if isinstance(turn, BaseException):
                        raise turn
                    run(partial(_handle, handler, turn, turns.put))
        except BaseException:
            # Only now, since their messages may go to another consumer afterwards.
            self._portal.abandon(call)
            raise
        if not call.was_cut_short and call.result():
            raise deadline.error()


async def _process_for(
    consumer: Subscriber, work: Callable[[], Awaitable[None]], seconds: float
) -> bool:
    """Returns whether time ran out. That ends it as `stop` does, so no handler's error is lost."""

    def wind_down() -> None:
        SubscriptionAccess(consumer).end_process()

    if seconds == math.inf:
        await work()
        return False
    timer = consumer._pool.timers.call_later(seconds, wind_down)
    try:
        await work()
        return not timer.pending
    finally:
        timer.cancel()


def _handle(handler: Handler, turn: Turn, interrupt: Callable[[BaseException], None]) -> None:
    try:
        outcome = handler(turn.message)
    except Exception as error:
        turn.report(error)
    except BaseException as error:
        interrupt(error)
    else:
        if inspect.isawaitable(outcome):  # its work is not done, so it must not be acknowledged
            interrupt(TypeError("the handler returned an awaitable; dagwatch.aio awaits those"))
        else:
            turn.report(None)


class QueueConsumer(_Subscriber[subscribers.QueueConsumer], Nacking):
    """As `dagwatch.QueueConsumer`."""


class StreamConsumer(_Subscriber[subscribers.StreamConsumer]):
    """As `dagwatch.StreamConsumer`."""


class CheckpointConsumer(_Consumer[checkpoints.CheckpointConsumer], Checkpointing):
    """As `dagwatch.CheckpointConsumer`."""
