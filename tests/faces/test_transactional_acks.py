"""Acks in transactions, made on another thread than the one that applies them."""

import threading

import pytest

from dagwatch import ClosedError, TransactionAbortedError, blocking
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
