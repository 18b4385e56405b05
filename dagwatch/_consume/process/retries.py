"""What becomes of a message whose handler has failed. This runs on the client's loop.

    RetryLater, or attempts are left   it waits, and then goes back to the workers
    the last attempt, or Reject        it is sent as a dead letter, and then acknowledged;
                                       or else it is nacked (a queue), or `process` ends (a stream)

Its key stays busy all that time, but it occupies no worker.

A reconnect or a hand-over takes a waiting message back, and the broker delivers it again. Its
`Attempts` are kept for that copy. Otherwise each reconnect would reset the count and cut the delay
short, and the last attempt might never come, or come too soon.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import trio

from ..._model.errors import ClosedError, SendError
from ..._model.events import DeadLettered
from ..._model.log import log
from ..._model.message import Message
from ..._model.retries import RetryLater
from ..._net.timers import Timer
from ..._session.reconnect import Backoff, Delays
from ..._transactions.transaction import Transaction
from ..ackable_delivery import delivery_of
from ..acks import ACKED
from ..inbox import memory_of
from ..subscribed_segment import SubscribedSegment
from .failures import Failure, fit_for_the_log
from .key_scheduler import MAX_WAITING_MESSAGES, Identity, Key, KeyScheduler, identity_of

if TYPE_CHECKING:
    from ..subscription import Subscriber

# Sends a message to the dead-letter topic, with the text of what its handler last raised.
SendToDeadLetter: TypeAlias = Callable[[Message, str], Awaitable[None]]


@dataclass(slots=True, eq=False)
class Attempts:
    """What the attempts at one message have come to so far."""

    since: float  # when the first began
    delays: Delays
    number: int = 1  # of the next one
    due: float = 0
    error_name: str = ""  # the class of the latest exception
    final_failure: Failure | None = None  # if there is one, only the dead letter is left to do
    # These are for the copy that is here now, if one is.
    message: Message | None = None
    key: Key = None
    size: int = 0
    timer: Timer = field(default_factory=Timer)


def take_back(message: Message) -> None:
    delivery_of(message).source.take_back(message)


def is_acked(message: Message) -> bool:
    return delivery_of(message).entry_acks.states[message._index] == ACKED


class Retries:
    """The messages of one `process` that have failed and are not finished.

    `end` ends that `process`, with the error for it to raise.
    """

    def __init__(
        self,
        consumer: "Subscriber",
        scheduler: KeyScheduler,
        backoff: Backoff,
        end: Callable[[Exception | None], None],
    ) -> None:
        self.tried: dict[Identity, Attempts] = {}
        self.held: dict[Message, Attempts] = {}  # those that the workers do not have now
        self.count = self.bytes = 0  # of those
        self.sending = consumer._letters_under_way
        self.failed: list[Message] = []  # those that have ended `process`
        self.is_closed = False
        self._consumer, self._scheduler = consumer, scheduler
        self._backoff, self._end = backoff, end

    # What the workers report. After the close, their messages have been put back already.

    def on_failure(self, message: Message, key: Key, failure: Failure, started: float) -> None:
        if self.is_closed:
            return
        self._consumer._apply_queued_acks()
        if participant := self._consumer._transactions.deciding(message):
            participant.transaction._abort("the handler of one of its messages has failed")
            if participant.is_undecided:  # its commit is under way
                participant.when_ended.append(
                    partial(self.on_failure, message, key, failure, started)
                )
                return
        if is_acked(message):  # by the handler itself
            self.on_finished(message, key)
        else:
            self._count_failure(message, key, failure, started)
        # Last, so that no worker starts another message before `process` has been ended.
        self._scheduler.undecided.discard(message)

    def _count_failure(self, message: Message, key: Key, failure: Failure, started: float) -> None:
        attempts = self.tried.get(identity := identity_of(message))
        if attempts is None:
            attempts = self.tried[identity] = Attempts(started, Delays(self._backoff))
        raised = type(failure.error) if failure.retry_after is None else RetryLater
        attempts.error_name = raised.__name__
        self._hold(message, key, attempts)
        if failure.is_final:
            attempts.final_failure = failure
            self._give_up(message, attempts, failure)
        else:
            attempts.number += failure.retry_after is None
            delay = attempts.delays.take() if failure.retry_after is None else failure.retry_after
            text = "the handler of %r will be run again in %.1f s: %r"
            log.info(text, message, delay, fit_for_the_log(failure.error, message))
            self._wait(message, attempts, delay)

    def on_redelivery(self, message: Message, key: Key) -> None:
        """Deal with a message that has not started, since it is or has another copy."""
        if self.is_closed:
            return
        attempts = self.tried.get(identity_of(message))
        if is_acked(message):
            self.on_finished(message, key)
        elif attempts is not None:
            self._hold(message, key, attempts)
            self._wait(message, attempts, attempts.due - trio.current_time())
        elif delivery_of(message).is_current:  # its attempts have just been forgotten
            self._make_ready(message, key)
        else:
            take_back(message)
            self._make_ready(None, key)

    def on_finished(self, message: Message, key: Key) -> None:
        if not self.is_closed:
            self._consumer._apply_queued_acks()
            self.tried.pop(identity_of(message), None)
            self._make_ready(None, key)

    def on_left_to(self, transaction: Transaction, message: Message, key: Key) -> None:
        """Finish a message whose handler has returned, after an ack in a transaction.

        That has committed, or else it outlasts the handler. An abort then brings the message again.
        If the transaction was over and has refused the ack, the handler's return counts as usual.
        """
        self._consumer._apply_queued_acks()
        take_over = self._consumer._transactions.take_over
        if not (self.is_closed or is_acked(message) or take_over(transaction, message)):
            delivery = delivery_of(message)
            delivery.source.acknowledge(delivery.entry_acks, message._index)
        self.on_finished(message, key)

    def on_withdrawn(self, message: Message) -> None:
        """Give back a message that was queued or ready."""
        take_back(message)
        attempts = self.tried.get(identity_of(message)) if self.tried else None
        if attempts is not None and attempts.message is message:
            attempts.message = None

    # What `Processing` calls.

    def withdraw(self, source: SubscribedSegment) -> None:
        """Give a segment consumer back those of its messages that wait for their next attempt."""
        for message, attempts in list(self.held.items()):
            if delivery_of(message).source is source and attempts.timer.pending:
                if source.is_releasing:
                    attempts.due = 0
                self._return_to_broker(message, attempts)

    def close(self) -> None:
        """End every wait. The dead letters that are under way go on."""
        self.is_closed = True
        for attempts in self.held.values():
            attempts.timer.cancel()

    # Waiting for the next attempt.

    def _hold(self, message: Message, key: Key, attempts: Attempts) -> None:
        attempts.message, attempts.key, attempts.size = message, key, memory_of(message)
        self.held[message] = attempts
        self.count += 1
        self.bytes += attempts.size

    def _let_go(self, message: Message, attempts: Attempts) -> None:
        attempts.timer.cancel()
        del self.held[message]
        self.count -= 1
        self.bytes -= attempts.size

    def _wait(self, message: Message, attempts: Attempts, delay: float) -> None:
        attempts.due = trio.current_time() + delay
        if delivery_of(message).is_current:
            resume = partial(self._resume, message, attempts)
            attempts.timer = self._consumer._pool.timers.call_later(delay, resume)
        else:
            self._return_to_broker(message, attempts)

    def _resume(self, message: Message, attempts: Attempts) -> None:
        if attempts.final_failure is not None:
            self._give_up(message, attempts, attempts.final_failure)
        else:
            self._let_go(message, attempts)
            message._attempt = attempts.number
            message._forget_decoded_value()
            self._make_ready(message, attempts.key)

    def _return_to_broker(self, message: Message, attempts: Attempts) -> None:
        self._let_go(message, attempts)
        self.on_withdrawn(message)
        self._make_ready(None, attempts.key)
        source = delivery_of(message).source
        if source.is_releasing or source.status.is_closed:
            # It is unlikely to come back, and the traceback would keep it outside the budget.
            attempts.final_failure = None
        # A message that has gone to another consumer never comes back, so the oldest are dropped.
        if len(self.tried) > 2 * MAX_WAITING_MESSAGES:
            absent = [identity for identity, each in self.tried.items() if each.message is None]
            for identity in absent[: -MAX_WAITING_MESSAGES // 2]:
                del self.tried[identity]

    def _make_ready(self, message: Message | None, key: Key) -> None:
        """Give a key back to the workers, with the message that they are to start, if any."""
        if message is not None:
            self._scheduler.waiting[message] = True
        self._scheduler.ready.append((key, message))
        self._consumer._status.wake()

    # After the last attempt.

    def _give_up(self, message: Message, attempts: Attempts, failure: Failure) -> None:
        consumer = self._consumer
        has_left = delivery_of(message).source.status.is_closed and not consumer._status.is_closed
        if has_left:  # its topic has left the namespace, so no ack could follow
            self._return_to_broker(message, attempts)
        elif (send := consumer._send_to_dead_letter) is not None:
            # A consumer that is closing could not acknowledge it either, so it comes again.
            if not consumer._status.is_closing:
                self.sending[message] = trio.current_time()
                consumer._pool.start_soon(partial(self._send, send, message, attempts, failure))
        elif (nack := consumer._nack_for_process()) is not None:
            log.warning(
                "the handler of %r failed, so it is nacked",
                message,
                exc_info=fit_for_the_log(failure.error, message),
            )
            nack(message)
            self._let_go(message, attempts)
            self.on_finished(message, attempts.key)
        else:
            log.error(
                "the handler of %r failed, so process() ends; a dead_letter would let it go on",
                message,
                exc_info=fit_for_the_log(failure.error, message),
            )
            self.failed.append(message)
            self._end(failure.error)

    @trio.lowlevel.enable_ki_protection
    async def _send(
        self, send: SendToDeadLetter, message: Message, attempts: Attempts, failure: Failure
    ) -> None:
        """Send a dead letter, in a task of the client's.

        If it ended with a cancelled `process`, the letter could be stored all the same, and its
        message would be handled again and become a second one.
        """
        try:
            await send(message, failure.text)
        except Exception as error:
            error.add_note(f"while sending {message} to the dead letters, after {failure.text}")
            self._on_refusal(message, attempts, error)
        else:
            self._on_stored(message, attempts, failure)
        finally:
            del self.sending[message]
            self._consumer._status.wake()

    def _on_stored(self, message: Message, attempts: Attempts, failure: Failure) -> None:
        delivery, error = delivery_of(message), failure.error
        # A later `process` may have failed on another copy meanwhile. The two share one letter.
        is_new = not is_acked(message)
        delivery.source.acknowledge(delivery.entry_acks, message._index)
        self._let_go(message, attempts)
        self.on_finished(message, attempts.key)
        if is_new:
            delivery.source.context.handlers.dead_letters += 1
            shown = fit_for_the_log(error, message)  # events are often printed, too
            log.warning("the handler of %r failed, so it is a dead letter", message, exc_info=shown)
            delivery.source.status.emit(DeadLettered, message_id=message.id, error=shown)

    def _on_refusal(self, message: Message, attempts: Attempts, error: Exception) -> None:
        if not isinstance(error, ClosedError):
            log.warning("%r stays unacknowledged, with no dead letter yet: %s", message, error)
        if self.is_closed:
            put_back(self._consumer, [message])
        elif isinstance(error, SendError) and error.retryable:
            self._wait(message, attempts, attempts.delays.take())
        else:
            self.failed.append(message)
            self._end(None if isinstance(error, ClosedError) else error)


def put_back(consumer: "Subscriber", messages: list[Message]) -> None:
    """Return messages to the inbox, except those that the broker delivers again anyway."""
    current = []
    for message in messages:
        if delivery_of(message).is_current:
            message._attempt = 1
            message._forget_decoded_value()
            current.append(message)
        else:
            take_back(message)
    consumer._shared.handed_out.note_put_back(current)
    consumer._inbox.put_back(current)
