"""What the queue and the stream consumer offer beyond receiving: acks, commits and `process`.

A message points to its delivery, and that to its segment consumer and to the ack states of its
entry. So an ack goes straight there, past the topic, and only marks the message; the segment
consumer sends the marks in the background. `commit` sends them now and waits for the receipts
(`commits.py`).
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, ClassVar, TypeAlias, TypeGuard, cast

import trio

from .._admin.client import Admin
from .._model.errors import CommitError, DagwatchError
from .._model.events import Evicted
from .._model.generics import AnyValueT_co
from .._model.log import log
from .._model.message import Message
from .._model.names import TopicName
from .._model.sources import Namespace, Sources
from .._model.statistics import ConsumerStatistics
from .._session.pool import ConnectionPool
from .._session.reconnect import Backoff
from .._session.status import OPEN, Status, Wait
from .._transactions.transaction import Transaction
from .ackable_delivery import AckableDelivery, by_delivery, is_only_copy
from .acks import ACKED, DELIVERED
from .assignment import Assignment
from .batch_index_acks import BatchIndexAcks
from .commits import Commits
from .consumer import Consumer
from .inbox import Delivery
from .membership import LEAVE_TIMEOUT_SECONDS
from .namespace_topics import NamespaceTopics
from .options import SubscriptionOptions
from .poll_watchdog import PollWatchdog, Stall
from .process import Processing
from .process.options import ProcessOptions
from .process.retries import SendToDeadLetter
from .process.trio_workers import TrioWorkers
from .subscribed_segment import SubscribedSegment
from .subscribed_topic import SubscribedTopic
from .subscribing import Mode, Registrar
from .topic_consumer import TopicConsumer
from .topic_counts import TopicCounts
from .topic_sets import OneTopic, TopicList, TopicSet
from .topic_statistics import explain_all_topics, statistics_by_topic
from .transactional.consumer_transactions import AckCall, ConsumerTransactions

# Checked acks: for each run of messages from one entry, its delivery and their indexes in it.
AckRuns: TypeAlias = list[tuple[AckableDelivery, list[int]]]


class Subscriber(Consumer[AnyValueT_co]):
    """The base of the queue and the stream consumer, whose position the broker keeps."""

    _mode: ClassVar[Mode]

    def __init__(
        self,
        pool: ConnectionPool,
        sources: Sources,
        options: SubscriptionOptions,
        *,
        create: bool,
        admin: Admin | None,
        dead_letter_topic: TopicName | None,
    ) -> None:
        if isinstance(sources, Namespace):
            super().__init__(pool, sources.name, options)
        else:
            super().__init__(pool, str(sources[0]) if len(sources) == 1 else None, options)
        self._options, self._creates = options, create
        self._registrar = Registrar(admin, options.subscription, self._mode)
        self._is_evicted = False  # its topics rejoin at the next receive
        self._evictions = 0
        self._poll_watchdog: PollWatchdog | None = None
        self._processing: Processing | None = None
        self._send_to_dead_letter: SendToDeadLetter | None = None
        # The messages whose dead letters are being sent, each since when. They outlast `process`.
        self._letters_under_way: dict[Message, float] = {}
        self._explain_dead_letters: Callable[[], str | None] = lambda: None  # what holds them up
        self._batch_index_acks = BatchIndexAcks()
        self._takes_acks = True  # even during a close, until that lets go of the segments
        # Those that were made on other threads, and are not yet applied.
        self._queued_acks: deque[Message | AckCall] = deque()
        self._transactions = ConsumerTransactions(self)
        # The segment that was last found to be ours. Its other messages need no check.
        self._last_source: SubscribedSegment | None = None
        self._commits = Commits(self._status, pool.settings, self._batch_index_acks)
        self._topic_set = self._new_topic_set(sources, dead_letter_topic)
        self._session = self._topic_set.session

    # Its topics.

    @property
    def _topics(self) -> Sequence[SubscribedTopic]:
        return self._topic_set.members

    def _new_topic_set(self, sources: Sources, dead_letter_topic: TopicName | None) -> TopicSet:
        if isinstance(sources, Namespace):
            return NamespaceTopics(self, sources, left_out=dead_letter_topic)
        if dead_letter_topic in sources:
            raise ValueError(f"dead_letter must name another topic than {dead_letter_topic}")
        return OneTopic(self, sources[0]) if len(sources) == 1 else TopicList(self, sources)

    def _new_topic(self, name: TopicName, status: Status, counts: TopicCounts) -> SubscribedTopic:
        topic = SubscribedTopic(
            self._shared,
            name,
            self._options,
            create=self._creates,
            status=status,
            counts=counts,
            registrar=self._registrar,
            new_assignment=self._new_assignment,
            commits=self._commits,
            transactions=self._transactions,
        )
        if self._is_evicted:  # an application that is stuck must not take on more
            topic.evict()
        return topic

    def _note_removal(self, topic: SubscribedTopic, *, for_good: bool) -> None:
        self._commits.forget(topic)
        if for_good:
            self._totals.keep(topic.counts)
            self._inbox.forget_topic(topic.name)

    # What the queue and the stream consumer each supply.

    @abstractmethod
    def _new_assignment(
        self, topic: TopicConsumer[SubscribedSegment]
    ) -> Assignment[SubscribedSegment]:
        """The object that chooses which segments of that topic are read."""

    def _nack_for_process(self) -> Callable[[Message], None] | None:
        """How `process` gives back a message that has failed. A stream has no way to."""
        return None

    # The public calls.

    @trio.lowlevel.enable_ki_protection
    def ack(self, message: Message[Any], *, transaction: Transaction | None = None) -> None:
        """Mark a message as done, so that it is not delivered again.

        It covers this message alone, so acks may come in any order, and a second one is harmless.
        The broker is told in the background; use `commit` to know that it has the ack.

        Args:
            message: One that this consumer has handed out.
            transaction: Makes the ack count only if that commits. If it aborts, the message comes
                again. Meanwhile a plain ack or a nack of the message does nothing.

        Raises:
            ValueError: If the message came from another consumer, or is a pickled or deep copy; or
                if the transaction is another client's, or the message is from a classic topic.
            ClosedError: If the consumer is closed, unless a fatal error has closed it; or if the
                transaction is over.
            TransactionAbortedError: If the transaction is aborted, be it by this very call: because
                the message is acknowledged already, is in another transaction, or comes again.
        """
        if transaction is not None:
            if not self._transactions.try_to_add(transaction, message):
                self._ack_in(transaction, [message])
            return
        if (
            type(message) is not Message
            or type(delivery := message._info) is not AckableDelivery
            or delivery.source is not self._last_source
            or self._status.state is not OPEN
        ):
            delivery = self._delivery_of(message)
        entry_acks, index, acks = delivery.entry_acks, message._index, delivery.source.acks
        # This is `acknowledge` in fewer calls, for an entry that already has an ack to send.
        if entry_acks in acks.unsent and entry_acks.states[index] == DELIVERED:
            entry_acks.states[index] = ACKED
            acks.outstanding -= 1
        else:
            delivery.source.acknowledge(entry_acks, index)

    def ack_all(
        self, messages: Iterable[Message[Any]], *, transaction: Transaction | None = None
    ) -> None:
        """Acknowledge each of the messages, as `ack` does. For a list, this is faster.

        Args:
            messages: Any that this consumer has handed out, such as a `receive_batch`.
            transaction: As for `ack`. Make this the first call in its block, so that any abort
                brings the messages again.

        Raises:
            ValueError: At a message from another consumer. Those before it are acknowledged,
                unless this is in a transaction.
            DagwatchError: As `ack` does.
        """
        if transaction is not None:
            self._ack_in(transaction, list(messages))
        elif (runs := self._runs_of(messages)) is None:
            for message in messages:
                self.ack(message)
        else:
            for delivery, indexes in runs:
                delivery.source.acknowledge_all(delivery.entry_acks, indexes)

    def _ack_in(
        self, transaction: Transaction, messages: list[Message], *, is_through: bool = False
    ) -> None:
        call = self._transactions.check(transaction, messages, is_through)
        self._transactions.apply(call)
        if call.error is not None:
            raise call.error

    @trio.lowlevel.enable_ki_protection
    async def commit(self) -> None:
        """Send every ack made so far, and wait until the broker has confirmed them.

        Raises:
            CommitError: After `request_timeout`; the acks are then still sent when that is
                possible. It is also raised, once, if acks were lost: because their segment had
                gone to another consumer or was rewound, because the broker keeps refusing them,
                or because it is set to drop the acks of part of a batch.
            ClosedError: If the consumer is closed.
            DagwatchError: The fatal error that has closed it.

        Example:
            consumer.ack(message)
            await consumer.commit()  # before the work, for at most once
            await handle(message)
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        self._status.check_open()
        self._apply_queued_acks()
        await self._commits.commit()

    async def process(
        self,
        handler: Callable[[Message[AnyValueT_co]], object],
        *,
        concurrency: int = 1,
        attempts: int | None = 1,
        backoff: Backoff | None = None,
        handler_timeout: float | None = None,
    ) -> None:
        """Call `handler` with each message and then ack that, until `stop` or a close.

        A handler that raises is run again after a backoff, while other keys go on. After its last
        attempt the message goes to the consumer's `dead_letter`. Without one, a queue consumer
        nacks it, and a stream consumer raises the exception from here. A handler may raise `Reject`
        to give up at once, or `RetryLater` to wait at the cost of no attempt. If this is cancelled
        or raises, the messages that it has not finished are the next to be received.

        Args:
            handler: An async function of one message. A plain one works too, but blocks the
                event loop while it runs. Each call has its own copy of the context variables.
            concurrency: The most handlers to run at once. On a stream, the messages of one key
                still run one at a time, in order.
            attempts: How often to run the handler on one message, counting the first time. None
                tries for ever.
            backoff: The delays between attempts. The default is the client's.
            handler_timeout: The seconds after which an async handler is cancelled, and its attempt
                has failed with TimeoutError. A plain one is only reported, and its outcome counts.

        Raises:
            Exception: On a stream without `dead_letter`, what the handler raised at its last
                attempt, once the other running handlers have finished.
            DagwatchError: What `receive` raises, except at a stop or a close; or the error of a
                dead letter that can never be sent.
            ClosedError: If the consumer is closed before the call.
            RuntimeError: If `process` is running already.

        Example:
            async def handle(message):
                await charge(message.key, message.value)

            await consumer.process(handle, concurrency=16, attempts=3, handler_timeout=30)
        """
        options = ProcessOptions(handler, concurrency, attempts, backoff, handler_timeout)
        await TrioWorkers(self, options).run()

    # Checking acks. Any thread may call these three, and an exception at any line does no harm:
    # all that they change is `_last_source`, in one step, to a segment that has passed.

    def _delivery_of(self, message: Message) -> AckableDelivery:
        """The message's delivery. Raises unless it is this consumer's, and acks are still taken."""
        if not isinstance(message, Message):
            raise TypeError(f"message must be a Message, not {type(message).__name__}")
        delivery = message._info
        if not isinstance(delivery, Delivery):
            raise ValueError(
                f"{message} has no consumer, since it is a pickled or deep copy or comes from "
                "fetch or make_message; acknowledge the original, as a consumer handed it out"
            )
        if not self._has_delivered(delivery):
            raise ValueError(f"{message} came from another consumer; acknowledge it there")
        # After a fatal error an ack passes quietly, so that a ClosedError does not hide the cause.
        if not self._takes_acks and self._status.error is None:
            raise self._status.closed_error()
        self._last_source = delivery.source
        return delivery

    def _runs_of(self, messages: Iterable[Message]) -> AckRuns | None:
        """Group a list of valid messages by entry.

        For anything else it returns None. The caller then acks one by one, which names any fault.
        """
        if type(messages) is list and self._takes_acks:
            with suppress(AttributeError):
                runs = list(by_delivery(messages))
                return runs if all(self._has_delivered(delivery) for delivery, _ in runs) else None
        return None

    def _has_delivered(self, delivery: object) -> TypeGuard[AckableDelivery]:
        return (
            isinstance(delivery, AckableDelivery) and delivery.source.context.inbox is self._inbox
        )

    # Applying, sending and counting acks.

    def _apply_queued_acks(self) -> None:
        # Other threads may append meanwhile, so this takes only as many as there are now.
        queued = self._queued_acks
        acks = [queued.popleft() for _ in range(len(queued))]
        if self._shared.handed_out.has_transactions:
            self._transactions.apply_queued(acks)
        else:
            self._apply_acks(by_delivery(cast(list[Message], acks)))

    def _apply_acks(self, runs: Iterable[tuple[AckableDelivery, list[int]]]) -> None:
        if not self._status.is_closed:
            for delivery, indexes in runs:
                delivery.source.acknowledge_all(delivery.entry_acks, indexes)

    def _are_acks_confirmed(self) -> bool:
        return self._commits.are_confirmed()

    def _consumer_statistics(self) -> dict[str, Any]:
        statistics = super()._consumer_statistics()
        if not (isinstance(self._topic_set, OneTopic) or self._status.is_closed):
            statistics["waiting_for"] = explain_all_topics(self, statistics["waiting_for"])
        return statistics | {
            "handlers_running": len(self._processing.running()) if self._processing else 0,
            "evictions": self._evictions,
        }

    def _statistics_by_topic(self) -> dict[str, ConsumerStatistics]:
        if isinstance(self._topic_set, OneTopic):
            return super()._statistics_by_topic()
        return statistics_by_topic(self)

    def _waits(self) -> Iterator[Wait]:
        yield from super()._waits()
        yield from self._topic_set.waits()

    def _count_unacked(self) -> int:
        # The segment consumers count a message from when it is decoded, but the application has
        # it only once it has left the inbox.
        in_inbox = sum(map(is_only_copy, self._inbox.waiting()))
        return max(sum(topic.unacked for topic in self._topics) - in_inbox, 0)

    # Eviction by `max_poll_interval`, whose model is in `poll_watchdog.py`.

    def _find_stalls(self) -> Iterator[Stall]:
        inbox, processing = self._inbox, self._processing
        if self._is_evicted or self._status.is_closing:
            return
        for topic in self._topics:
            for subscribed, stall in topic.assignment.hand_overs():
                if not (processing and processing.is_postponing(subscribed)):
                    yield stall
        messages_wait = bool(inbox)
        if processing:
            # While no handler runs, messages wait only for a backoff, which is no stall.
            messages_wait = processing.is_handling and (messages_wait or processing.has_waiting)
        if messages_wait and inbox.is_open and not self._batches_waiting:
            progress = processing.starts if processing else inbox.taken
            yield Stall("messages have waited, with no receive,", progress)

    def _evict(self, reason: str) -> None:
        log.warning(
            "%s gives up its messages: %s; raise max_poll_interval if that is expected",
            self._status.name,
            reason,
        )
        self._evictions += 1
        self._is_evicted = True
        self._health.note_eviction(reason)
        for topic in self._topics:
            if self._is_evicted:  # `on_event` may have received, as it heard of the topic before
                topic.counts.evictions += 1
                topic.evict()
        self._status.emit(Evicted, reason=reason)
        self._status.wake()

    def _on_demand(self) -> None:
        if self._is_evicted:
            self._is_evicted = False
            for topic in self._topics:
                topic.rejoin()

    # Opening and closing.

    async def _open(self) -> None:
        await super()._open()
        # In the background, some topics may be read for long before the last one has opened.
        if not self._status.fails_fast:
            self._start_poll_watchdog()
        await self._topic_set.open(self._wait_for_sessions)
        self._start_poll_watchdog()

    def _start_poll_watchdog(self) -> None:
        if (interval := self._options.max_poll_interval) is not None and not self._poll_watchdog:
            timers = self._pool.timers
            self._poll_watchdog = PollWatchdog(timers, interval, self._find_stalls, self._evict)
            self._poll_watchdog.start()

    def _explain_opening(self) -> str:
        reasons = (topic.registration.explain() for topic in self._topics)
        return next(filter(None, reasons), super()._explain_opening())

    def _begin_close(self) -> None:
        super()._begin_close()
        self._transactions.abort_all(f"{self._status.name} was closed")

    async def _flush(self) -> None:
        commits, lost_before = self._commits, self._commits.losses
        self._apply_queued_acks()
        if participants := self._transactions.participants:  # one that commits makes plain acks
            commits.send()
            await self._status.wait_until(lambda: not participants or self._status.is_closed)
        commits.send()
        if letters := self._letters_under_way:  # without its ack, each would be written again
            await self._status.wait_until(lambda: not letters or self._status.is_closed)
            commits.send()
        await self._status.wait_until(self._are_acks_confirmed)
        if commits.losses > lost_before and not self._status.is_closed:
            self._report_unconfirmed_acks(commits.why_lost)
        if not self._status.is_closed:
            self._status.forget_outage()
            self._stop_taking_acks()
            for topic in self._topics:
                topic.drop_segments()
            with trio.move_on_after(LEAVE_TIMEOUT_SECONDS):
                for topic in self._topics:
                    await topic.assignment.leave()

    def _release(self, cause: DagwatchError) -> None:
        self._transactions.abort_all(f"{self._status.name} has stopped: {cause}", cause)
        if not self._are_acks_confirmed():
            self._report_unconfirmed_acks(self._commits.explain() or "the broker sent no receipt")
        self._stop_taking_acks()
        self._topic_set.stop()
        super()._release(cause)
        if self._poll_watchdog:
            self._poll_watchdog.stop()

    def _stop_taking_acks(self) -> None:
        self._takes_acks = False
        self._batch_index_acks.stop()

    def _report_unconfirmed_acks(self, why: str) -> None:
        """Have the close raise CommitError, unless there is a fatal error to raise."""
        if self._status.error is None:
            self._unreported = CommitError(
                f"{self._status.name} closed with unconfirmed acks, whose messages may come again; "
                f"{why}"
            )
