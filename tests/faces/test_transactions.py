"""Transactions on both faces: what commits, what aborts, and what the caller is told."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import dagwatch
from tests.support.faces import eventually
from tests.support.waiting import PATIENCE, lower_request_timeout, values


@pytest.fixture
def producer(client, sim):
    sim.create("invoices")
    with client.open_producer("invoices", linger=20) as producer:
        yield producer


@pytest.fixture(params=["queue", "stream"])
def consumer(client, sim, request):
    sim.append("orders", 0, [b"order"])
    with getattr(client, f"open_{request.param}_consumer")("orders", "work") as consumer:
        yield consumer


def copy(consumer, producer, transaction):
    consumer.ack(consumer.receive(timeout=PATIENCE), transaction=transaction)
    producer.enqueue(b"invoice", transaction=transaction)


def effects(sim):
    """The invoices that readers see, and how many orders are not acknowledged."""
    return values(sim.messages("invoices")), sim.backlog("orders", "work")


@contextmanager
def stuck_io_thread(client):
    release = threading.Event()
    client._portal.call_soon(release.wait, PATIENCE)
    try:
        yield
    finally:
        release.set()


def test_what_had_not_reached_the_io_thread_when_the_block_was_left_is_committed(
    client, sim, producer, consumer
):
    sim.append("orders", 0, [b"second order"])
    with client.open_transaction() as transaction:
        copy(consumer, producer, transaction)  # the first of each waits for the I/O thread
        message = consumer.receive(timeout=PATIENCE)
        # The I/O thread stands still until the commit too is in its mailbox.
        client._portal.call_soon(eventually, lambda: transaction._bridge._is_left)
        consumer.ack(message, transaction=transaction)
        producer.enqueue(b"a", transaction=transaction)
        producer.enqueue_many([b"b", b"c"], transaction=transaction)
    assert effects(sim) == ([b"invoice", b"a", b"b", b"c"], 0)


def test_an_exception_aborts_and_comes_out_as_itself(client, sim, producer, consumer):
    error = LookupError("no such customer")
    with pytest.raises(LookupError) as raised, client.open_transaction() as transaction:  # noqa: PT012
        copy(consumer, producer, transaction)
        raise error
    assert raised.value is error
    assert not hasattr(error, "__notes__")
    assert effects(sim) == ([], 1)
    with client.open_transaction() as transaction:
        copy(consumer, producer, transaction)
    assert effects(sim) == ([b"invoice"], 0)


def test_abort_ends_the_block_quietly_and_refuses_more_at_once(client, sim, producer, consumer):
    with client.open_transaction() as transaction:
        copy(consumer, producer, transaction)
        transaction.abort()
        transaction.abort()
        with stuck_io_thread(client), pytest.raises(dagwatch.ClosedError):
            producer.enqueue(b"late", transaction=transaction)
    assert effects(sim) == ([], 1)
    assert consumer.receive(timeout=PATIENCE).value == b"order"


def test_a_transaction_that_has_committed_takes_nothing_more(client, sim, producer):
    with client.open_transaction() as transaction:
        producer.enqueue(b"kept", transaction=transaction)
    for late in (transaction.abort, lambda: producer.enqueue(b"late", transaction=transaction)):
        with pytest.raises(dagwatch.ClosedError, match="is over"):
            late()
    assert values(sim.messages("invoices")) == [b"kept"]


@contextmanager
def leaving(transaction, fault):
    """Leaves its block on another thread during the fault, and yields the future of that."""
    with ThreadPoolExecutor(1) as pool, fault:
        yield pool.submit(transaction.__exit__, None, None, None)


def test_another_thread_can_abort_while_the_commit_waits_for_a_receipt(client, sim, producer):
    transaction = client.open_transaction().__enter__()
    producer.enqueue(b"undone", transaction=transaction)
    with leaving(transaction, sim.delay("send_receipts")) as left:
        eventually(lambda: "preparing" in repr(transaction._core))
        transaction.abort()
    left.result()
    assert sim.messages("invoices") == []


def test_an_abort_that_comes_too_late_says_so(client, sim, producer):
    transaction = client.open_transaction().__enter__()
    producer.enqueue(b"kept", transaction=transaction)
    with leaving(transaction, sim.delay("end_txn_receipts")) as left:
        eventually(lambda: sim.messages("invoices"))
        with pytest.raises(dagwatch.ClosedError):
            transaction.abort()
    left.result()


def test_a_block_whose_client_has_closed_does_not_pass_for_committed(client, sim, producer):
    with pytest.raises(dagwatch.TransactionAbortedError, match="closed"):  # noqa: PT012
        with client.open_transaction() as transaction:
            producer.send(b"undone", transaction=transaction)
            client.close()
    assert sim.messages("invoices") == []
    with pytest.raises(dagwatch.ClosedError):
        client.open_transaction()


def test_abort_still_ends_a_block_quietly_once_its_client_has_closed(client):
    with client.open_transaction() as transaction:
        client.close()
        transaction.abort()
    assert "aborted" in repr(transaction._core)


@pytest.mark.parametrize("cause", ["request_timeout", "a close"])
def test_an_unanswered_commit_is_unknown_and_never_aborted(face, sim, cause):
    with (
        face.open_client(sim.pulsar_url, close_timeout=0.1) as client,
        client.open_producer("orders") as producer,
    ):
        transaction = client.open_transaction().__enter__()
        producer.send(b"kept", transaction=transaction)
        if cause == "request_timeout":
            lower_request_timeout(client._core, 0.2)
        with leaving(transaction, sim.delay("end_txn_receipts")) as left:
            eventually(lambda: sim.messages("orders"))
            if cause == "a close":
                client.close()
            assert isinstance(left.exception(PATIENCE), dagwatch.TransactionUnknownError)


def test_the_end_of_its_lifetime_aborts(client):
    with pytest.raises(dagwatch.TransactionAbortedError, match="lifetime"):
        with client.open_transaction(lifetime=0.3) as transaction:
            eventually(lambda: "aborted" in repr(transaction._core))


def test_a_send_that_times_out_aborts_even_if_the_caller_carries_on(client, sim, producer):
    with pytest.raises(dagwatch.TransactionAbortedError):  # noqa: PT012
        with client.open_transaction() as transaction, sim.delay("send_receipts"):
            with pytest.raises((TimeoutError, dagwatch.SendError)):
                producer.send(b"in doubt", transaction=transaction, timeout=0.05)
    assert sim.messages("invoices") == []


def test_an_opening_that_times_out_leaves_the_client_usable(client, sim, producer):
    with sim.outage(), pytest.raises(TimeoutError):
        client.open_transaction(timeout=0.05)
    with client.open_transaction(timeout=PATIENCE) as transaction:
        producer.enqueue(b"kept", transaction=transaction)
    assert values(sim.messages("invoices")) == [b"kept"]


def test_wrong_arguments_are_refused_by_name(face, client, sim, producer, consumer):
    message = consumer.receive(timeout=PATIENCE)
    with pytest.raises(ValueError, match="lifetime"):
        client.open_transaction(lifetime=0)
    with face.open_client(sim.pulsar_url) as other, other.open_transaction() as foreign:
        for wrong, kind, text in [
            (True, TypeError, "a Transaction, not bool"),
            (foreign._core, TypeError, "trio"),
            (foreign, ValueError, "another client"),
        ]:
            with pytest.raises(kind, match=text):
                producer.enqueue(b"", transaction=wrong)
            with pytest.raises(kind, match=text):
                consumer.ack(message, transaction=wrong)
    producer.flush()
    assert effects(sim) == ([], 1)


@pytest.mark.parametrize("face", ["blocking"], indirect=True)
def test_process_counts_an_abort_as_a_failed_attempt_and_acks_only_the_commit(
    client, sim, producer, consumer
):
    def handle(message):
        with client.open_transaction() as transaction:
            consumer.ack(message, transaction=transaction)
            producer.enqueue(b"invoice", transaction=transaction)
            calls.append(message.value)
            if len(calls) == 1:
                transaction.abort()
        if len(calls) == 2:
            consumer.stop()

    calls = []
    consumer.process(handle, attempts=2, concurrency=2, timeout=PATIENCE)
    assert (calls, consumer.statistics().handler_failures) == ([b"order"] * 2, 1)
    assert effects(sim) == ([b"invoice"], 0)
