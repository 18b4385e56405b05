"""Acks in transactions, made on another thread than the one that applies them."""

import asyncio
import contextlib
import threading

import pytest

from dagwatch import Backoff, ClosedError, TransactionAbortedError, aio, blocking
from tests.support.faces import on_asyncio
from tests.support.waiting import values

SENT = [b"%d" % n for n in range(6)]


@pytest.fixture(autouse=True)
def _messages(sim):
    sim.append("orders", 0, SENT, keys=["k"] * 6)


def receive(consumer, count):
    return [consumer.receive(timeout=30) for _ in range(count)]


def test_acks_commit_and_abort_in_the_order_of_their_calls(sim, client):
    with client.open_stream_consumer("orders", "work") as consumer:
        messages = receive(consumer, 3)
        with client.open_transaction() as transaction:
            consumer.ack(messages[0], transaction=transaction)
            consumer.ack_all(iter(messages[1:]), transaction=transaction)
            consumer.ack(messages[1])  # which the transaction decides
            transaction.abort()
        consumer.ack(messages[0])
        messages = receive(consumer, 4)
        assert values(messages) == SENT[1:5]
        with client.open_transaction() as transaction:
            consumer.ack(messages[0], transaction=transaction)
            consumer.ack_through(messages[2], transaction=transaction)
        with pytest.raises(ClosedError, match="is over"):
            consumer.ack(messages[3], transaction=transaction)
        with pytest.raises(TypeError, match="must be a Transaction"):
            consumer.ack(messages[3], transaction=True)
        with pytest.raises(TransactionAbortedError, match="acknowledged already"):  # noqa: PT012
            with client.open_transaction() as transaction:
                consumer.ack(messages[3], transaction=transaction)
                consumer.ack(messages[2], transaction=transaction)
    assert sim.backlog("orders", "work") == 2


def test_an_abort_is_a_failed_attempt_of_a_handler_whatever_it_has_nacked(sim):
    attempts = []

    def handle(message):
        attempts.append((message.value, message.attempt))
        with client.open_transaction() as transaction:
            consumer.ack(message, transaction=transaction)
            if message.value == SENT[0] and message.attempt == 1:
                consumer.nack(message)
                transaction.abort()
        if len(attempts) == 7:
            consumer.stop()

    with (
        blocking.open_client(sim.pulsar_url) as client,
        client.open_queue_consumer("orders", "work") as consumer,
    ):
        consumer.process(handle, attempts=2, timeout=30)
    assert sorted(attempts) == sorted([(SENT[0], 2), *((value, 1) for value in SENT)])
    assert sim.backlog("orders", "work") == 0


def test_an_ack_that_races_the_commit_is_either_part_of_it_or_raises(sim):
    sim.append("orders", 0, [b""] * 1000)
    taken, has_begun = [], threading.Event()

    def acknowledge():
        for message in messages:
            try:
                consumer.ack(message, transaction=transaction)
            except ClosedError:
                continue
            taken.append(message)
            has_begun.set()
            consumer.statistics()  # which lets the other threads run

    with (
        blocking.open_client(sim.pulsar_url) as client,
        client.open_queue_consumer("orders", "work") as consumer,
    ):
        messages, thread = receive(consumer, 200), threading.Thread(target=acknowledge)
        with client.open_transaction() as transaction:
            thread.start()
            assert has_begun.wait(30)
        thread.join()
    assert sim.backlog("orders", "work") == 1006 - len(taken)


def test_retrying_a_batch_that_can_never_commit_fails_at_any_of_its_acks(client):
    def retry():
        for _ in range(4):
            with contextlib.suppress(TransactionAbortedError), client.open_transaction() as each:
                for message in batch:
                    consumer.ack(message, transaction=each)

    with client.open_queue_consumer("orders", "work") as consumer:
        batch = receive(consumer, 3)
        consumer.ack(batch[2])
        with pytest.raises(ValueError, match="can never commit"):
            retry()


class Copying:
    """Orders under three keys, and a fault for the first attempt at each of some of them."""

    def __init__(self, sim, kind):
        self.sim, self.kind = sim, kind
        self.sent = [*SENT, *(b"%d" % n for n in range(6, 30))]
        sim.append("orders", 0, self.sent[6:], keys=list("abc") * 8)
        sim.create("out")
        self.options = {"concurrency": 3, "attempts": None, "backoff": Backoff(initial=0.01)}
        self._faults = {
            b"1": lambda transaction: transaction.abort(),
            b"4": lambda _: 1 / 0,
            b"9": lambda _: sim.cut(),
            b"14": lambda _: sim.expire_transactions(),
            b"19": lambda _: sim.refuse_next("ack", "PersistenceError"),
            b"24": lambda _: sim.unload("orders"),
        }

    def strike(self, message, transaction):
        self._faults.pop(message.value, lambda _: None)(transaction)

    def stop_at_the_end(self, consumer):
        if len(self.sim.messages("out")) >= len(self.sent):
            consumer.stop()

    def check(self):
        def in_order(topic):
            key = (lambda each: each.key) if self.kind == "stream" else (lambda each: each.value)
            return values(sorted(self.sim.messages(topic), key=key))

        assert in_order("out") == in_order("orders")
        assert (self.sim.backlog("orders", "work"), self._faults) == (0, {})


@pytest.fixture(params=["queue", "stream"])
def copying(request, sim):
    return Copying(sim, request.param)


def test_threads_of_process_copy_each_message_once_through_faults(sim, copying):
    def handle(message):
        with client.open_transaction() as transaction:
            consumer.ack(message, transaction=transaction)
            producer.enqueue(message.value, key=message.key, transaction=transaction)
            copying.strike(message, transaction)
        copying.stop_at_the_end(consumer)

    with (
        blocking.open_client(sim.pulsar_url) as client,
        getattr(client, f"open_{copying.kind}_consumer")("orders", "work") as consumer,
        client.open_producer("out") as producer,
    ):
        consumer.process(handle, **copying.options, timeout=60)
    copying.check()


@on_asyncio
async def test_tasks_of_process_copy_each_message_once_through_faults(sim, copying):
    async def handle(message):
        async with client.open_transaction() as transaction:
            consumer.ack(message, transaction=transaction)
            await producer.enqueue(message.value, key=message.key, transaction=transaction)
            copying.strike(message, transaction)
            if message.value == b"28" and message.attempt == 1:
                async with asyncio.timeout(0):
                    await asyncio.Event().wait()
        copying.stop_at_the_end(consumer)

    async with (
        aio.open_client(sim.pulsar_url) as client,
        getattr(client, f"open_{copying.kind}_consumer")("orders", "work") as consumer,
        client.open_producer("out") as producer,
    ):
        await consumer.process(handle, **copying.options)
    copying.check()
