"""A worker, which copies each input in a transaction, and tells the books what it is told."""

import itertools
import math
import weakref
from contextlib import asynccontextmanager, suppress

import trio

import dagwatch
from dagwatch._protocol import schema

from ..fleet.feed import INPUT
from ..fleet.process import Process
from ..receivers import PlannedError
from .books import OUTPUT

SUBSCRIPTION = "copier"
_MOST_SLOW_SENDS = 4
_MOST_FAILURES_IN_CALM = 10
_OUTLASTING_A_LINGER_SECONDS = 0.06
# After each of these the application just goes on to its next receive.
_SURVIVED = (
    dagwatch.TransactionAbortedError,
    dagwatch.TransactionUnknownError,
    PlannedError,
    trio.TooSlowError,
)


class Worker(Process):
    def __init__(self, run, name):
        super().__init__(run, name)
        self.kind, self.next_mishaps = run.plan.kind, []
        self.producer = self._client = None
        self.transactions = weakref.WeakSet()
        self._lifetime = self.rng.choice([5, 20, 60])
        self._plain_numbers = itertools.count() if self.rng.random() < 0.2 else None

    @property
    def awaits_the_coordinator(self):
        """Whether a request is unanswered, or would have to wait for a connection."""
        client = self._client
        return client._transactions._coordinator.unanswered or not client._pool.service.connection

    @asynccontextmanager
    async def open(self, client):
        rng, self._client = self.rng, client
        producer = client.open_producer(
            OUTPUT,
            max_buffer_bytes=rng.choice([4096, 2**25, 2**25]),
            send_timeout=rng.choice([None, 30, 30, 3]),
            linger=rng.choice([0, 0, 0.01]),
        )
        opener = client.open_queue_consumer if self.kind == "queue" else client.open_stream_consumer
        max_prefetch = rng.choice([None, None, 1, 5])
        consumer = opener(INPUT, SUBSCRIPTION, max_prefetch=max_prefetch, **self._options())
        with suppress(dagwatch.SendError):  # of a plain send, which the books do not count on
            async with producer as self.producer, consumer as opened:
                yield opened

    async def work(self):
        await (self._in_a_loop if self.run.plan.way == "loop" else self._under_process)()

    def _on_command(self, command):
        super()._on_command(command)
        is_step = isinstance(command, schema.Send | schema.Ack | schema.EndTxn)
        if is_step and command.HasField("txnid_most_bits"):
            self.run.ambush(self)

    async def _in_a_loop(self):
        rng, size = self.rng, self.rng.choice([1, 3, 3, 7, 7, 500])
        failures = 0
        while not self.is_finishing:
            if batch := await self.object.receive_batch(size, max_wait=rng.choice([0, 0, 0.05])):
                failures += self.run.is_calm
                with suppress(*_SURVIVED):
                    await self._copy(batch)
                    failures = 0
            # With a small buffer and slow storage, a large batch never fits in its time limits.
            if failures >= _MOST_FAILURES_IN_CALM:
                size = min(size, _MOST_SLOW_SENDS)

    async def _under_process(self):
        async def handle(message):
            await self._copy([message])

        rng = self.rng
        while not self.is_finishing:
            with suppress(*_SURVIVED, TimeoutError):
                await self.object.process(
                    handle,
                    concurrency=self.run.plan.concurrency,
                    attempts=rng.choice([1, 2, None, None]),
                    backoff=rng.choice([None, dagwatch.Backoff(initial=0.5, maximum=2)]),
                    handler_timeout=rng.choice([None, None, 3]),
                )

    async def _copy(self, batch):
        """Run one transaction, and note its outcome as the manual says to tell it."""
        attempt = self.run.books.begin(batch)
        mishap = self.next_mishaps.pop() if self.next_mishaps and not self.run.is_calm else None
        lifetime = self._moment() if mishap == "overrun" else self._lifetime
        self.run.trace(self.name, "begins", attempt, mishap)
        outcome = "aborted"
        with trio.CancelScope() as timeout:
            try:
                async with self._client.open_transaction(lifetime=lifetime) as transaction:
                    self.transactions.add(transaction)
                    self.run.trace(self.name, attempt.number, "is", transaction)
                    timeout.relative_deadline = self._moment() if mishap == "timeout" else math.inf
                    has_aborted = await self._fill(transaction, batch, attempt, mishap)
                outcome = "aborted" if has_aborted else "committed"
            except BaseException as error:
                outcome = _outcome_told_by(error)
                raise
            finally:
                if not self.host.is_dead:
                    attempt.outcome = outcome
                    self.run.trace(self.name, "ends", attempt)
        if timeout.cancelled_caught:
            raise trio.TooSlowError

    async def _fill(self, transaction, batch, attempt, mishap):
        """Do the work of its block. Returns whether that has called `abort`."""
        self._acknowledge(batch, transaction)
        done = self.rng.randint(0, len(batch)) if mishap in ("abort", "exception") else len(batch)
        values, keys = [attempt.output_for(m) for m in batch[:done]], [m.key for m in batch[:done]]
        await self._send(values, keys, transaction)
        await self._send_plainly()
        await self._labour()
        if mishap == "exception":
            raise PlannedError
        if mishap == "abort":
            transaction.abort()
        return mishap == "abort"

    def _acknowledge(self, batch, transaction):
        consumer, way = self.object, self.rng.choice(["ack_all", "ack_all", "ack", "ack_through"])
        if way == "ack_through" and self.kind == "stream" and self.run.plan.way == "loop":
            consumer.ack_through(batch[-1], transaction=transaction)
        elif way == "ack":
            for message in batch:
                consumer.ack(message, transaction=transaction)
        else:
            consumer.ack_all(batch, transaction=transaction)

    async def _send(self, values, keys, transaction):
        producer, way = self.producer, self.rng.choice(["enqueue", "many", "send", "trickle"])
        if way == "many":
            await producer.enqueue_many(values, keys=keys, transaction=transaction)
            return
        for index, (value, key) in enumerate(zip(values, keys, strict=True)):
            # If all were slow, a large batch would take longer than a lifetime.
            is_slow = index < _MOST_SLOW_SENDS
            if is_slow and index and way == "trickle":
                await trio.sleep(_OUTLASTING_A_LINGER_SECONDS)
            send = producer.send if is_slow and way == "send" else producer.enqueue
            await send(value, key=key, transaction=transaction)

    async def _send_plainly(self):
        """A message beside the transaction, which must stay whatever becomes of that."""
        if self._plain_numbers and self.rng.random() < 0.5:
            value = f"{self.name}:{next(self._plain_numbers)}".encode()
            with suppress(dagwatch.SendError):
                await self.producer.send(value, key="plain")
                self.run.books.plain.add(value)

    def _moment(self):
        """A time after which a transaction may be at any of its steps."""
        plan = self.run.plan
        usual = 3 * plan.simulator["storage_delay"] + 6 * plan.latency + self._pace
        return 0.001 + self.rng.random() * usual


def _outcome_told_by(error):
    notes = " ".join(getattr(error, "__notes__", ()))
    if isinstance(error, dagwatch.TransactionUnknownError) or "may have committed" in notes:
        return "unknown"
    return "committed" if "has committed" in notes else "aborted"
