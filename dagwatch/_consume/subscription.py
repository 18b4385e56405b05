"""What the queue and the stream consumer offer beyond receiving: acks, commits and `process`."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import ClassVar, TypeGuard

import trio

from .._admin.client import Admin
from .._model.arguments import require_int
from .._model.errors import CommitError, DagwatchError
from .._model.events import Evicted
from .._model.layout import Layout
from .._model.log import log
from .._model.message import Message
from .._model.names import TopicName
from .._session.pool import ConnectionPool
from .._session.status import OPEN
from .._topic.segment import SegmentJobs
from .acking_segment import AckableDelivery, by_delivery
from .acks import ACKED, DELIVERED
from .consumer import Consumer
from .latest import skip_history_if_new
from .options import SubscriptionOptions
from .poll_watchdog import PollWatchdog, Stall
from .process import Handler, Processing, SendToDeadLetter
from .registration import Registration
from .subscription_engine import SubscriptionEngine

_COMMIT_STEPS = 4


def require_processing(handler: object, concurrency: object, attempts: object) -> None:
    if not callable(handler):
        raise TypeError(f"handler must be a function, not {type(handler).__name__}")
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise TypeError("handler must not yield, since calling it would then run nothing")
    require_int("concurrency", concurrency, 1)
    require_int("attempts", attempts, 1)


class Subscriber(Consumer):
    _engine_type: ClassVar[type[SubscriptionEngine]]
    _engine: SubscriptionEngine

    def __init__(
        self,
        pool: ConnectionPool,
        topic: TopicName,
        options: SubscriptionOptions,
        *,
        create: bool,
        admin: Admin | None,
    ) -> None:
        super().__init__(pool, topic, create=create)
        self._engine = self._engine_type(self._session, options)
        self._registration = Registration(pool, admin, options.subscription, self._engine.mode)
        self._liveness: PollWatchdog | None = None
        self._processing: Processing | None = None
        self._send_to_dead_letter: SendToDeadLetter | None = None
        self._reported_lost_acks = 0
        self._queued_acks: deque[Message] = deque()  # made on other threads, and not yet applied
        self._last_delivery: AckableDelivery | None = (
            None  # checked already, and good for its other messages
        )

    @trio.lowlevel.enable_ki_protection
    def ack(self, message: Message) -> None:
        """Mark this message alone as done. The broker is told in the background."""
        delivery = self._last_delivery
        if (
            type(message) is not Message
            or message._info is not delivery
            or self._status.state is not OPEN
        ):
            delivery = self._delivery_of(message)
        record, index, acks = delivery.record, message._index, delivery.supplier.acks
        # What `acknowledge` does for all but the first message of an entry, in fewer calls.
        if record in acks.unsent and record.states[index] == DELIVERED:
            record.states[index] = ACKED
            acks.out -= 1
        else:
            delivery.supplier.acknowledge(record, index)

    def ack_all(self, messages: Iterable[Message]) -> None:
        if (runs := self._runs_of(messages)) is None:
            for message in messages:
                self.ack(message)
        for delivery, indexes in runs or ():
            delivery.supplier.acknowledge_all(delivery.record, indexes)

    @trio.lowlevel.enable_ki_protection
    async def commit(self) -> None:
        """Wait until the broker has confirmed every earlier ack.

        Raises CommitError after `request_timeout`, in which case the acks are still sent when that
        is possible; and once if an ack came after its segment had gone to another consumer, or if
        the broker keeps refusing it, or if the broker is set to drop the acks of part of a batch.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        self._status.check_open()
        engine, status = self._engine, self._status
        self._apply_queued_acks()
        reported, is_settled = self._reported_lost_acks, engine.send_acks()
        timeout = self._pool.settings.request_timeout
        await trio.lowlevel.checkpoint()
        steps_left = _COMMIT_STEPS
        while steps_left and not is_settled():
            with trio.move_on_after(timeout / _COMMIT_STEPS):
                await status.wait_until(is_settled)
            # On a slow link a receipt is queued behind prefetched messages, and that is no silence.
            steps_left -= not engine.awaits_a_backed_up_link
        if is_settled():
            await engine.check_partial_acks()
        if status.error is not None:
            self._status.check_open()
        if engine.lost_acks > reported:
            self._reported_lost_acks = engine.lost_acks
            why = "it was closed" if self._status.is_closed else engine.why_acks_were_lost
        elif not is_settled():
            why = f"after {timeout:g} s, {status.waiting_for or 'the broker has sent no receipt'}"
        else:
            return
        raise CommitError(
            f"{status.name} has unconfirmed acks, whose messages may come again: {why}"
        )

    async def process(self, handler: Handler, *, concurrency: int = 1, attempts: int = 1) -> None:
        """Run `await handler(message)` for each message and ack it, until `stop` or a close.

        Up to `concurrency` handlers run at once; on a stream, one at a time for each key. A handler
        that raises is run again after a backoff, while other keys go on. After `attempts` in all,
        the message goes to the consumer's `dead_letter`. Without one, a queue consumer nacks it;
        on a stream, the running handlers finish and the exception comes out here.
        """
        require_processing(handler, concurrency, attempts)
        self._status.check_open()
        if self._processing is not None:
            raise RuntimeError("process() is running already; raise its concurrency instead")
        self._processing = self._new_processing(handler, concurrency, attempts)
        try:
            await self._processing.run()
        finally:
            self._processing = None

    def _new_processing(self, handler: Handler, concurrency: int, attempts: int) -> Processing:
        return Processing(
            self,
            handler,
            concurrency,
            attempts,
            send_to_dead_letter=self._send_to_dead_letter,
            nack=None,
        )

    def _delivery_of(self, message: Message) -> AckableDelivery:
        if not isinstance(message, Message):
            raise TypeError(f"message must be a Message, not {type(message).__name__}")
        delivery = message._info
        if not self._has_lent(delivery):
            raise ValueError(f"{message} came from another consumer; acknowledge it there")
        if self._engine.is_leaving and self._status.error is None:
            raise self._status.closed_error()
        self._last_delivery = delivery
        return delivery

    def _runs_of(
        self, messages: Iterable[Message]
    ) -> list[tuple[AckableDelivery, list[int]]] | None:
        """Only for a list that is all good. Others go one by one, which names any fault."""
        if type(messages) is list and not self._engine.is_leaving:
            with suppress(AttributeError):
                runs = list(by_delivery(messages))
                return runs if all(self._has_lent(delivery) for delivery, _ in runs) else None
        return None

    def _apply_queued_acks(self) -> None:
        queued = self._queued_acks
        self._apply_acks(by_delivery([queued.popleft() for _ in range(len(queued))]))

    def _apply_acks(self, runs: Iterable[tuple[AckableDelivery, list[int]]]) -> None:
        if not self._status.is_closed:
            for delivery, indexes in runs:
                delivery.supplier.acknowledge_all(delivery.record, indexes)

    def _has_lent(self, delivery: object) -> TypeGuard[AckableDelivery]:
        return (
            isinstance(delivery, AckableDelivery)
            and delivery.supplier.context.inbox is self._engine.inbox
        )

    async def _open(self) -> None:
        await super()._open()
        engine, watch = self._engine, self._session
        options = engine.options
        assert watch.layout is not None
        if options.start == "latest":
            jobs = SegmentJobs(watch, self._settle)
            claim = engine.first_claim(watch.layout)
            await skip_history_if_new(jobs, watch.layout, options, claim)
        # After that, since it makes missing cursors at the earliest message.
        await self._registration.open(watch.layout)
        await self._abort_open_if_stopped()
        self._registration.follow(watch.layout)
        engine.begin()
        await self._settle()
        if (interval := options.max_poll_interval) is not None:
            self._liveness = PollWatchdog(self._pool.timers, interval, self._stalls, self._evict)
            self._liveness.start()

    def _explain_opening(self) -> str:
        if obstacle := self._registration.obstacle:
            return f"the subscription waits for the admin service: {obstacle}"
        return super()._explain_opening()

    def _follow(self, layout: Layout) -> None:
        super()._follow(layout)
        self._registration.follow(layout)

    def _stalls(self) -> Iterator[Stall]:
        engine, processing = self._engine, self._processing
        if engine.is_evicted or self._status.is_closing:
            return
        for feed, stall in engine.hand_overs():
            if not (processing and processing.defers(feed)):
                yield stall
        messages_wait = bool(engine.inbox)
        if processing:
            messages_wait = processing.is_handling and (messages_wait or processing.has_waiting)
        if messages_wait and engine.inbox.is_open and not self._gathering:
            progress = processing.starts if processing else engine.inbox.taken
            yield Stall("messages have waited, with no receive,", progress)

    def _evict(self, reason: str) -> None:
        log.warning(
            "%s gives up its messages: %s; raise max_poll_interval if that is expected",
            self._status.name,
            reason,
        )
        self._engine.evict()
        self._status.emit(Evicted, reason=reason)
        self._status.wake()

    def _on_demand(self) -> None:
        if self._engine.is_evicted:
            self._engine.rejoin()

    async def _flush(self) -> None:
        engine, lost_before = self._engine, self._engine.lost_acks
        self._apply_queued_acks()
        engine.send_acks()
        await self._status.wait_until(lambda: engine.acks_confirmed)
        if engine.lost_acks > lost_before and not self._status.is_closed:
            self._leave_unconfirmed(engine.why_acks_were_lost)
        if not self._status.is_closed:
            self._status.forget_outage()
            await engine.leave()

    def _release(self, cause: DagwatchError) -> None:
        if not self._engine.acks_confirmed:
            self._leave_unconfirmed(self._status.waiting_for or "the broker sent no receipt")
        super()._release(cause)
        self._registration.stop()
        if self._liveness:
            self._liveness.stop()

    def _leave_unconfirmed(self, why: str) -> None:
        if self._status.error is None:
            self._unreported = CommitError(
                f"{self._status.name} closed with unconfirmed acks, whose messages may come again; "
                f"{why}"
            )
