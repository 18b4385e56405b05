"""The public producer.

Its calls take Ctrl-C only where they wait, since elsewhere it could tear a batch.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import NoReturn

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._model.errors import DagwatchError, SendError, TopicNotFoundError
from .._model.layout import Layout
from .._model.message import MessageId, time_to_ms
from .._model.names import TopicName
from .._model.statistics import ProducerStatistics
from .._protocol.frames import DEFAULT_MAX_MESSAGE_BYTES
from .._session.lifecycle import YIELD_INTERVAL_SECONDS, Resource
from .._session.pool import ConnectionPool
from .._session.status import OPEN
from .._topic.dag_watch import DagWatch
from .batch import Batch, Failure, OutgoingMessage
from .batching import ProducerContext
from .buffer import SendBuffer
from .burst import Burst
from .memory_limit import MemoryLimit
from .options import ProducerOptions
from .pending import PendingSends
from .router import Router

# A caller who enqueues this many between two yields is busy enough for a burst to pay.
_BUSY_CALLS = 50


class Receipt:
    """The outcome of an `enqueue`. Waiting for it is optional."""

    __slots__ = ("_holder", "_index", "_producer")

    def __init__(self, producer: "Producer", holder: Batch | Burst, index: int) -> None:
        self._producer, self._holder, self._index = producer, holder, index

    @trio.lowlevel.enable_ki_protection
    async def wait(self) -> MessageId | None:
        """Return or raise as `Producer.send` would have. It may be repeated, after a close too."""
        if self._place()[0].done:
            await trio.lowlevel.checkpoint()
        await self._await_outcome()
        return self._outcome()

    @property
    def _is_stored(self) -> bool:
        batch = self._place()[0]
        return batch.done and batch.failure is None and batch.moved_to is None

    def _place(self) -> tuple[Batch, int]:
        if isinstance(self._holder, Burst):
            self._holder, self._index = self._producer._buffer.place_in(self._holder, self._index)
        batch, index = self._holder, self._index
        while batch.moved_to is not None:
            batch, index = batch.moved_to[index]
        return batch, index

    async def _await_outcome(self) -> None:
        while not (batch := self._place()[0]).done:
            await batch.wait()

    def _outcome(self) -> MessageId | None:
        batch, index = self._place()
        if batch.failure is not None:
            self._producer._raise(self._producer._pending_sends.error_to_raise(batch, index))
        return MessageId(*batch.position, index) if batch.position else None


class Producer(Resource):
    """Sends to a topic through splits, merges and outages. Get one from `Client.open_producer`.

    The messages of one key are stored in the order of their calls.
    """

    _session: DagWatch

    def __init__(
        self, pool: ConnectionPool, topic: TopicName, options: ProducerOptions, *, create: bool
    ) -> None:
        super().__init__(pool, "producer", str(topic))
        timers = pool.timers
        self._session = DagWatch(pool, self._status, topic, create=create, on_layout=self._follow)
        self._memory = MemoryLimit(options.max_buffer_bytes)
        self._pending_sends = PendingSends(self._status, timers, self._memory, options.send_timeout)
        self._context = ProducerContext(options, timers, self._memory, self._pending_sends)
        self._router = Router(self._session, self._context)
        self._pending_sends.on_expiry = self._router.drop_expired
        self._buffer = SendBuffer(self._context, self._router)
        self._next_yield, self._calls_since_yield = 0.0, 0
        self._has_more_coming: Callable[[], bool] = lambda: False  # from another thread
        self._raised_by_close: SendError | None = None  # for a flush in another task

    @trio.lowlevel.enable_ki_protection
    async def send(
        self,
        value: bytes | None,
        *,
        key: str | None = None,
        properties: Mapping[str, str] | None = None,
        event_time: datetime | None = None,
        deliver_at: datetime | None = None,
    ) -> MessageId | None:
        """Return once the message is stored, with its id or None if the broker gave none.

        Raises SendError if that is not confirmed within `send_timeout` of the call. A send that is
        cancelled may still be stored.

        `deliver_at` holds the message back on a queue, and on a stream while members share its
        segment. Later messages of its key then overtake it. Other consumers get it at once.
        """
        await checkpoint_if_cancelled()
        self._status.check_open()
        draft = self._buffer.draft(value, key, properties, event_time)
        return await (await self._queue(draft, deliver_at)).wait()

    @trio.lowlevel.enable_ki_protection
    async def enqueue(
        self,
        value: bytes | None,
        *,
        key: str | None = None,
        properties: Mapping[str, str] | None = None,
        event_time: datetime | None = None,
        deliver_at: datetime | None = None,
    ) -> Receipt:
        """Like `send`, but wait only for room in the buffer. If cancelled, it queued nothing.

        While there is room it lets other tasks run once a millisecond, not on every call.
        """
        await checkpoint_if_cancelled()
        if self._status.state is not OPEN:
            self._status.check_open()
        draft = self._buffer.draft(value, key, properties, event_time)
        if (burst := self._buffer.burst) is not None:
            if (
                deliver_at is None
                and time.perf_counter() < self._next_yield
                and burst.try_add(draft)
            ):
                return Receipt(self, burst, len(burst.drafts) - 1)
            self._calls_since_yield += len(burst.drafts)
        self._calls_since_yield += 1
        if deliver_at is None and (batch := self._buffer.add_if_memory(draft, None)):
            receipt = Receipt(self, batch, len(batch.values) - 1)
        else:
            receipt = await self._queue(draft, deliver_at)
        if time.perf_counter() >= self._next_yield:
            await self._yield()
        return receipt

    @trio.lowlevel.enable_ki_protection
    async def enqueue_many(
        self, values: Iterable[bytes | None], *, keys: Iterable[str | None] | None = None
    ) -> None:
        """Queue many messages, which is the cheapest way. `flush` reports their failures.

        If one is bad, none is queued. A call that is cancelled or finds no room queues none either,
        unless they exceed the whole buffer: those go in parts, and earlier parts stay queued.
        """
        await checkpoint_if_cancelled()
        self._status.check_open()
        if (messages := self._buffer.draft_all(values, keys)).sizes:
            try:
                await self._buffer.add_all(messages)
            except SendError as error:
                self._raise(error)
        if time.perf_counter() >= self._next_yield:
            await self._yield()

    @trio.lowlevel.enable_ki_protection
    async def flush(self) -> None:
        """Wait for the outcome of every earlier send.

        Raises, once, the first failure that nothing else has raised.
        """
        self._status.check_open()
        earlier = await self._flush_earlier_sends()
        while earlier:
            batch = earlier.pop()
            await batch.wait()
            earlier += dict.fromkeys(target for target, _ in batch.moved_to or ())
        await trio.lowlevel.checkpoint()  # senders who were woken with us raise their own failures
        if self._status.error is not None:
            self._status.check_open()
        if error := self._pending_sends.take_unraised() or self._raised_by_close:
            raise error

    def statistics(self) -> ProducerStatistics:
        pending_sends, burst = self._pending_sends, self._buffer.burst
        basics = self._basic_statistics()
        if self._memory.line and not basics["waiting_for"]:
            basics["waiting_for"] = "the buffer is full, and waits for the broker's receipts"
        return ProducerStatistics(
            **basics,
            sent=pending_sends.sent,
            failed=pending_sends.failed,
            pending_bytes=self._memory.used + (burst.least_memory if burst else 0),
            possible_duplicates=pending_sends.possible_duplicates,
        )

    async def _queue(self, draft: OutgoingMessage, deliver_at: object) -> Receipt:
        deliver_at_ms = None if deliver_at is None else time_to_ms("deliver_at", deliver_at)
        if batch := self._buffer.add_if_memory(draft, deliver_at_ms):
            return Receipt(self, batch, len(batch.values) - 1)
        try:
            return Receipt(self, *await self._buffer.add(draft, deliver_at_ms))
        except SendError as error:
            self._raise(error)

    async def _yield(self) -> None:
        calls, self._calls_since_yield = self._calls_since_yield, 0
        # After queueing and not before, where a later call could overtake this one.
        await trio.lowlevel.cancel_shielded_checkpoint()
        self._buffer.end_burst()  # another task's, whose deadline would be too early from now on
        self._next_yield = time.perf_counter() + YIELD_INTERVAL_SECONDS
        if calls >= _BUSY_CALLS:
            self._buffer.begin_burst()

    def _raise(self, error: SendError) -> NoReturn:
        """Raise the producer's fatal error instead, unless that would hide a doubt that matters."""
        fatal = self._status.error
        doubt_matters = error.maybe_stored and not isinstance(fatal, TopicNotFoundError)
        if fatal and error.__cause__ is fatal and not doubt_matters:
            self._status.check_open()
        raise error

    async def _open_patiently(self) -> None:
        self._buffer.learn_limit(DEFAULT_MAX_MESSAGE_BYTES, classic=False)
        self._router.collect_until_the_first_layout()
        await super()._open_patiently()

    def _follow(self, layout: Layout) -> None:
        assert self._session.connection is not None
        self._buffer.learn_limit(self._session.connection.max_message_bytes, classic=layout.classic)
        self._router.follow(layout)

    async def _flush_earlier_sends(self) -> list[Batch]:
        """Returns their batches, once those who wait for room have had their turn."""
        earlier: list[Batch] = []

        def take_note() -> bool:
            self._context.flush_all()
            earlier.extend(self._pending_sends.pending)
            return True

        self._buffer.end_burst()
        await self._memory.wait_in_line(take_note)
        return earlier

    async def _flush(self) -> None:
        await self._status.wait_until(lambda: self._status.is_closed or not self._has_more_coming())
        await self._flush_earlier_sends()
        await self._status.wait_until(lambda: not self._pending_sends.pending)

    def _release(self, cause: DagwatchError) -> None:
        fatal = self._status.error
        obstacle = self._status.waiting_for or "it awaited a receipt"
        why = str(fatal or f"the producer was closed while {obstacle}")
        self._buffer.close(Failure(why, fatal, retryable=False))
        self._router.stop()
        abandoned = list(self._pending_sends.pending)
        for batch in abandoned:
            self._pending_sends.fail(batch, Failure(why, fatal, retryable=False))
        if fatal is None:
            self._unreported = self._raised_by_close = self._pending_sends.take_unraised()
        elif in_doubt := sum(len(batch.values) for batch in abandoned if batch.maybe_stored):
            fatal.add_note(
                f"{in_doubt:,} unconfirmed messages for {self._status.topic} may be stored"
            )
