"""`process`: workers that take messages from the inbox, run the handler on them, and ack.

    Inbox --> KeyScheduler --> a worker runs the handler
                   ^                 |
                   |                 +--> it returns: ack
                   +--- backoff <----+--> it raises, and attempts are left
                                     +--> it raises at the last attempt: send a dead letter and
                                          ack; or else nack (a queue) or end (a stream)

A worker is a trio task that handles one message after another. There is one at first, and another
starts whenever all are busy, up to `concurrency`. A worker that finds nothing to do waits, unless
another is waiting already, in which case it ends. So an arrival wakes one task only. A message
that waits for its backoff occupies no worker.

No message is lost on any way out. When a segment is released or reconnects, those of its messages
that are not running go back to it, and the broker delivers them again. When `process` ends, all
that it has not finished returns to the front of the inbox.
"""

import inspect
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import trio

from .._model.errors import ClosedError, DagwatchError, EndOfStream, SendError, first_error
from .._model.log import log
from .._model.message import Message
from .._session.reconnect import Delays
from .._session.status import Wait
from .consumer import Consumer
from .inbox import MessageSource, source_of
from .key_scheduler import Job, KeyScheduler
from .process_options import Handler, ProcessOptions
from .subscribed_segment import delivery_of

if TYPE_CHECKING:
    from .subscription import Subscriber

# Sends a message to the dead-letter topic, with the text of what its handler last raised.
SendToDeadLetter: TypeAlias = Callable[[Message, str], Awaitable[None]]


async def process_on_trio(consumer: "Subscriber", options: ProcessOptions) -> None:
    consumer._status.check_open()
    if consumer._processing is not None:
        raise RuntimeError("process() is running already; raise its concurrency instead")
    consumer._processing = Processing(
        consumer,
        options.handler,
        options.concurrency,
        options.attempts or 2**62,
        send_to_dead_letter=consumer._send_to_dead_letter,
        nack=consumer._nack_for_process(),
    )
    try:
        await consumer._processing.run()
    finally:
        consumer._processing = None


class Processing:
    """One call of `process`.

    `nack` is how a queue consumer gives back a message that has failed. A stream has none, and so
    its keys are kept in order.
    """

    def __init__(
        self,
        consumer: Consumer,
        handler: Handler,
        concurrency: int,
        attempts: int,
        *,
        send_to_dead_letter: SendToDeadLetter | None,
        nack: Callable[[Message], None] | None,
    ) -> None:
        self.starts = 0  # of jobs, which the poll watchdog takes as progress
        self._consumer, self._handler = consumer, handler
        self._concurrency, self._attempts = concurrency, attempts
        self._send_to_dead_letter, self._nack = send_to_dead_letter, nack
        self._is_ordered = nack is None
        self._inbox, self._status = consumer._inbox, consumer._status
        self._scheduler = KeyScheduler(self._inbox.max_bytes // 2)
        self._running: dict[Job, None] = {}
        self._workers = 0
        self._has_idle_worker = self._is_ending = False
        self._failure: Exception | None = None

    @property
    def has_waiting(self) -> bool:
        """Whether messages wait for their key or for a worker."""
        return bool(self._scheduler.queued or self._scheduler.ready)

    @property
    def is_handling(self) -> bool:
        return bool(self._running)

    def running(self) -> list[Message]:
        """The messages whose handlers are running."""
        return [job.message for job in self._running]

    def messages(self) -> list[Message]:
        """All that it has taken from the inbox and not finished."""
        scheduler = self._scheduler
        jobs = [*self._running, *scheduler.ready, *scheduler.delayed]
        return [job.message for job in jobs] + [m for q in scheduler._queues.values() for m in q]

    def waits(self) -> Iterator[Wait]:
        """A wait for each message that has been started and is not finished."""
        return iter(())

    def is_postponing(self, source: MessageSource) -> bool:
        """Whether some of a segment's messages wait here, and no handler is running on any.

        They then wait for a backoff, a `resume` or their turn, so a hand-over that lacks their
        acks is no sign of a stuck handler.
        """
        is_running = any(source_of(job.message) is source for job in self._running)
        return not is_running and self._scheduler.has_some_of(source)

    def note_nack(self, message: Message) -> None:
        """Keep a message that was nacked from being acked when its handler returns."""
        for job in self._running:
            job.is_nacked |= job.message is message

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        """Work until the end. An error comes out as itself, and never in an exception group."""
        self._inbox.on_withdrawal = self._withdraw
        interruption: BaseException | None = None
        try:
            async with trio.open_nursery() as self._nursery:
                self._add_worker()
        except BaseExceptionGroup as group:
            interruption = first_error(group.split(trio.Cancelled)[1] or group)
        finally:
            self._inbox.on_withdrawal = None
            interrupted = [job.message for job in self._running if not job.is_nacked]
            self._put_back(interrupted + self._scheduler.remove(None))
        if error := interruption or self._failure:
            raise error

    def _add_worker(self) -> None:
        self._workers += 1
        self._nursery.start_soon(self._work)

    @trio.lowlevel.enable_ki_protection
    async def _work(self) -> None:
        consumer = self._consumer
        while not self._is_ending:
            if time.perf_counter() < consumer._next_yield:
                await trio.lowlevel.checkpoint_if_cancelled()
            else:
                await consumer._yield()
            if job := self._next_job():
                self._running[job] = None
                if self._workers == len(self._running) < self._concurrency:
                    self._add_worker()
                await self._run(job)
            elif self._has_idle_worker or self._is_ending:
                break
            else:
                self._has_idle_worker = True
                await self._status.wait_for_change()
                self._has_idle_worker = False
        self._workers -= 1

    def _next_job(self) -> Job | None:
        """A job that may run now. If the consumer has ended or failed, this ends the workers."""
        consumer, scheduler = self._consumer, self._scheduler
        if self._is_ending:
            return None
        try:
            if not self._inbox.is_open:
                consumer._fill(0)  # raises, unless it is only paused
                return None
            if scheduler.ready:
                return scheduler.ready.popleft()
            while scheduler.has_room and (message := consumer.receive_nowait()):
                if job := scheduler.admit(message, message.key if self._is_ordered else None):
                    return job
        except (EndOfStream, ClosedError):
            self.end(None)
        except DagwatchError as error:
            self.end(error)
        return None

    async def _run(self, job: Job) -> None:
        """Make one attempt, and act on its outcome."""
        message, delivery = job.message, delivery_of(job.message)
        self.starts += 1
        self._scheduler.restore_attempts(job)
        # A false state is ACKED: after a reconnect, another copy may have been handled just now.
        # And a job whose attempts are used up is here only to retry its dead letter.
        if delivery.entry_acks.states[message._index] and job.attempts < self._attempts:
            job.attempts += 1
            job.error = await self._call_handler(message)
        if job.is_nacked:
            self._finish(job)
        elif job.error is None or not delivery.entry_acks.states[message._index]:
            self._acknowledge(job)
        elif job.attempts < self._attempts:
            log.info("the handler of %r will be run again: %r", message, job.error)
            self._retry(job)
        elif self._send_to_dead_letter is not None:
            await self._send_to_dead_letters(job, job.error, self._send_to_dead_letter)
        elif self._nack is not None:
            log.warning("the handler of %r failed, so it is nacked", message, exc_info=job.error)
            self._nack(message)
            self._finish(job)
        else:
            self.end(job.error)

    @trio.lowlevel.disable_ki_protection
    async def _call_handler(self, message: Message) -> Exception | None:
        try:
            outcome = self._handler(message)
            if outcome is not None and inspect.isawaitable(outcome):
                await outcome
        except Exception as error:
            return error
        return None

    async def _send_to_dead_letters(
        self, job: Job, error: Exception, send_to_dead_letter: SendToDeadLetter
    ) -> None:
        try:
            await send_to_dead_letter(job.message, ascii(error))
        except ClosedError:
            self.end(None)
        except (DagwatchError, ValueError) as failure:
            failure.add_note(f"while sending {job.message} to the dead letters, after {error!r}")
            if isinstance(failure, SendError) and failure.retryable:
                log.warning("%r stays unacknowledged for now: %s", job.message, failure)
                self._retry(job)
            else:
                self.end(failure)
        else:
            log.warning(
                "the handler of %r failed, so it is a dead letter", job.message, exc_info=error
            )
            self._acknowledge(job)

    def _acknowledge(self, job: Job) -> None:
        delivery = delivery_of(job.message)
        delivery.source.acknowledge(delivery.entry_acks, job.message._index)
        self._finish(job)

    def _retry(self, job: Job) -> None:
        delivery, pool = delivery_of(job.message), self._consumer._pool
        if not delivery.is_current:  # the broker delivers it again, and that copy is the retry
            self._scheduler.remember_attempts(job)
            delivery.source.take_back(job.message)
            self._finish(job)
            return
        del self._running[job]
        self._scheduler.delay(job)
        job.delays = job.delays or Delays(pool.settings.backoff)
        job.timer = pool.timers.call_later(job.delays.take(), partial(self._end_delay, job))

    def _end_delay(self, job: Job) -> None:
        self._scheduler.end_delay(job)
        self._status.wake()

    def _finish(self, job: Job) -> None:
        del self._running[job]
        self._scheduler.finish(job)
        if self._has_idle_worker and self._inbox:  # it may have been waiting for room
            self._status.wake()

    def end(self, failure: Exception | None) -> None:
        """Start no more jobs. Once the running ones finish, `run` raises the first failure."""
        self._is_ending = True
        self._failure = self._failure or failure
        self._status.wake()

    def _withdraw(self, source: MessageSource) -> None:
        """Give a segment consumer back those of its messages that are not running."""
        for message in self._scheduler.remove(source):
            delivery_of(message).source.take_back(message)
        self._status.wake()

    def _put_back(self, messages: list[Message]) -> None:
        """Return messages to the inbox, except those that the broker delivers again anyway."""
        for message in messages:
            if not delivery_of(message).is_current:
                delivery_of(message).source.take_back(message)
        self._inbox.put_back([message for message in messages if delivery_of(message).is_current])
