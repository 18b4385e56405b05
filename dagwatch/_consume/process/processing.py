"""`process`, as the client's loop sees it: it feeds the workers, and clears up after them.

No message is lost on any way out. When a segment is released or reconnects, those of its messages
that are not running go back to it, and the broker delivers them again. When `process` ends, all
that it has not finished returns to the front of the inbox.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import trio

from ..._model.errors import ClosedError, DagwatchError, EndOfStream
from ..._model.log import log
from ..._model.message import Message
from ..._session.status import Wait
from ..._transactions.participant import Outcome
from ..._transactions.transaction import Transaction, outcome_of
from ..ackable_delivery import is_in_transaction
from ..inbox import MessageSource, place_of, source_of
from ..subscribed_segment import SubscribedSegment
from .key_scheduler import CoreCalls, KeyScheduler, Worker
from .options import ProcessOptions
from .retries import Retries, is_acked, put_back
from .watchdog import HandlerWatchdog, Run, runs_of

if TYPE_CHECKING:
    from ..subscription import Subscriber


class Processing:
    """One call of `process`. Any thread may make it."""

    clock: Callable[[], float]  # the client's, for any thread to read once this is `claimed`

    def __init__(self, consumer: "Subscriber", options: ProcessOptions, core: CoreCalls) -> None:
        consumer._status.check_open()
        pool, is_ordered = consumer._pool, consumer._mode == "stream"
        self.options, self.decrypts = options, consumer._options.decryptor is not None
        self.scheduler = KeyScheduler(
            consumer._inbox,
            consumer._shared.budget,
            core,
            attempts=options.attempts,
            is_ordered=is_ordered,
            last_failure_ends=is_ordered and consumer._send_to_dead_letter is None,
        )
        backoff = options.backoff or pool.settings.backoff
        self._retries = Retries(consumer, self.scheduler, backoff, self.end)
        self.scheduler.retries = self._retries
        self._watchdog = HandlerWatchdog(
            consumer, self.scheduler, self._retries, options.handler_timeout
        )
        self._consumer, self._inbox, self._status = consumer, consumer._inbox, consumer._status
        self.overdue_seconds, self.observers = self._watchdog.overdue_seconds, pool.on_attempt
        self._core = core
        self._failure: Exception | None = None

    # For the workers, on the application's side.

    def note_attempt(self, worker: Worker, seconds: float) -> None:
        """Tell of a handler's time. It is needed only if that is overdue, or has an observer."""
        message = worker.slot[0]
        if seconds > self.overdue_seconds:
            run = Run(message, cast(float, worker.started))
            self._core.call_soon(self._watchdog.note_late_return, run, seconds)
        for observe in self.observers:
            observe(message.topic, self._consumer._options.subscription, seconds)

    def note_nack(self, message: Message) -> None:
        """Keep a nacked message from being acked when its handler returns. Any thread may call."""
        for worker in self.scheduler.workers.copy():
            if (transaction := worker.transaction) and outcome_of(
                transaction
            ) is not Outcome.ABORTED:
                continue  # the nack of a message that is in a transaction does nothing
            for each in worker.slot.copy():
                if each._info is message._info and each._index == message._index:
                    worker.nacked = each

    def note_transaction(self, messages: list[Message], transaction: Transaction) -> list[Message]:
        """Leave the ack of running handlers' messages to a transaction. Any thread may call it.

        Returns those of the messages that are such.
        """
        places, running = set(map(place_of, messages)), []
        for worker in self.scheduler.workers.copy():
            for each in worker.slot.copy():
                if place_of(each) in places:
                    worker.transaction, worker.nacked = transaction, None
                    running.append(each)
        return running

    # The rest is for the client's loop alone. First its own life.

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the consumer's `process` during a block, which must outlast the workers."""
        consumer = self._consumer
        self._status.check_open()
        if consumer._processing is not None:
            raise RuntimeError("process() is running already; raise its concurrency instead")
        consumer._processing, self._inbox.on_withdrawal = self, self._withdraw
        self.clock = trio.lowlevel.current_clock().current_time
        self._watchdog.start()
        try:
            yield
        finally:
            self.scheduler.is_ending = True
            self._watchdog.stop()
            consumer._processing = self._inbox.on_withdrawal = None
            self._put_back()

    def feed(self, fill: Callable[[], object] | None) -> bool:
        """Have `fill` decode messages if the workers could take some, and say whether they can.

        If the consumer has ended or failed, this ends `process`. With None it does only that.
        """
        inbox, scheduler = self._inbox, self.scheduler
        try:
            if not inbox.is_open:
                self._consumer._fill(0)  # raises, unless it is only paused
            elif fill and not scheduler.is_ending and scheduler.has_room:
                fill()
                if not inbox.ready:
                    inbox.pop()  # raises a gap or a corrupt entry, if that is next
        except (EndOfStream, ClosedError):
            self.end(None)
        except DagwatchError as error:
            self.end(error)
        return scheduler.has_work

    def end(self, failure: Exception | None) -> None:
        """Start no more handlers. Once the running ones finish, `conclude` raises the failure."""
        self.scheduler.is_ending = True
        self._failure = self._failure or failure
        self._status.wake()

    async def conclude(self) -> None:
        """After the workers have ended, wait for the dead letters, and raise the first failure."""
        sending = self._retries.sending
        if sending:
            with trio.move_on_after(self._consumer._pool.settings.request_timeout):
                await self._status.wait_until(lambda: not sending or self._status.is_closed)
        if sending:
            log.warning("process() ends while %d dead letters wait to be stored", len(sending))
        if self._failure is not None:
            raise self._failure

    def _withdraw(self, source: MessageSource) -> None:
        """Give a segment consumer back those of its messages that are not running."""
        waiting = self.scheduler.waiting
        self._consumer._apply_queued_acks()
        self._retries.withdraw(cast(SubscribedSegment, source))
        for message in waiting.copy():
            if source_of(message) is source and waiting.pop(message, False):
                self._retries.on_withdrawn(message)
                self.scheduler.has_withdrawals = True
        self._status.wake()

    def _put_back(self) -> None:
        retries, scheduler = self._retries, self.scheduler
        retries.close()
        self._consumer._apply_queued_acks()
        self._consumer._transactions.note_end_of_process()
        in_hand = [
            m for each in scheduler.workers for m in each.slot.copy() if m is not each.nacked
        ]
        waiting = [m for m in scheduler.waiting.copy() if scheduler.waiting.pop(m, False)]
        # A message that has ended `process` was the first of its key, and is the next received.
        unfinished = sorted([*retries.held, *in_hand, *waiting], key=place_of)
        messages = dict.fromkeys([*retries.failed, *unfinished])
        left = [m for m in messages if not (m in retries.sending or is_acked(m))]
        put_back(self._consumer, [m for m in left if not is_in_transaction(m)])

    # What the statistics and the poll watchdog ask.

    @property
    def starts(self) -> int:
        """How many attempts have begun, which is the sign of progress."""
        return self.scheduler.starts

    @property
    def is_handling(self) -> bool:
        return bool(runs_of(self.scheduler))

    @property
    def has_waiting(self) -> bool:
        """Whether messages wait for a running handler: for its key, or for its worker."""
        scheduler = self.scheduler
        running = [each for each in scheduler.workers.copy() if each.started is not None]
        return bool(scheduler.ready) or any(scheduler.has_queue(each.key) for each in running)

    def running(self) -> list[Message]:
        """The messages whose handlers are running."""
        return [run.message for run in runs_of(self.scheduler)]

    def messages(self) -> list[Message]:
        """All that it has taken from the inbox and not finished."""
        in_hand = [m for worker in self.scheduler.workers.copy() for m in worker.slot.copy()]
        return [*in_hand, *self._retries.held, *self.scheduler.waiting.copy()]

    def waits(self) -> Iterator[Wait]:
        """For each topic, the wait of the unfinished message that was started first."""
        return self._watchdog.waits()

    def is_postponing(self, source: MessageSource) -> bool:
        """Whether a segment's acks wait here for a delay, a `resume` or their turn.

        A hand-over that lacks them is then no sign of a stuck handler.
        """
        retries = self._retries
        runs = [*runs_of(self.scheduler), *retries.sending.items()]
        starts = [started for message, started in runs if source_of(message) is source]
        tried = filter(None, (each.message for each in retries.tried.values()))
        if any(source_of(m) is source and m not in retries.sending for m in tried):
            # Handlers that keep asking for a delay make no ack, however busy they are.
            now = trio.current_time()
            return now - min(starts, default=now) < (self._consumer._options.max_poll_interval or 0)
        return not starts and any(source_of(m) is source for m in self.messages())
