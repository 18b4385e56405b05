"""Sends in transactions, and sequence ids, from an application's threads."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest.mock import patch

import pytest

import broker_sim
import dagwatch
from dagwatch import aio, blocking
from dagwatch._produce.buffer import SendBuffer
from dagwatch._produce.staging import StagedMessages
from tests.support.faces import eventually
from tests.support.traffic import stored_values
from tests.support.waiting import PATIENCE


@pytest.fixture
def blocking_client(sim):
    with blocking.open_client(sim.pulsar_url) as client:
        yield client


@contextmanager
def open_transaction(client):
    with client.open_transaction() as transaction:
        yield getattr(transaction, "_target", transaction)


@pytest.mark.parametrize("max_buffer_bytes", [8000, 2**20])
def test_a_commit_covers_exactly_the_calls_of_other_threads_that_returned(
    sim, client, max_buffer_bytes
):
    numbers, returned = itertools.count(), []

    def send_until_refused(transaction):
        with suppress(dagwatch.ClosedError):
            for value in (b"%500d" % number for number in numbers):
                if int(value) % 3:
                    producer.enqueue(value, transaction=transaction)
                else:
                    producer.enqueue_many([value], transaction=transaction)
                returned.append(value)

    with (
        client.open_producer("orders", max_buffer_bytes=max_buffer_bytes) as producer,
        ThreadPoolExecutor(3) as threads,
    ):
        for _ in range(3):
            with open_transaction(client) as transaction:
                calls = [threads.submit(send_until_refused, transaction) for _ in range(3)]
                eventually(lambda enough=len(returned) + 20: len(returned) > enough)  # noqa: B008
            for call in calls:
                call.result()
    assert sorted(stored_values(sim)) == sorted(returned)


@pytest.mark.parametrize("call", ["enqueue", "enqueue_many"])
@pytest.mark.parametrize(
    ("owner", "step"), [(SendBuffer, "current_staging"), (StagedMessages, "add")]
)
def test_a_call_that_the_whole_commit_overtakes_raises(sim, blocking_client, call, owner, step):
    def commit_first(*arguments):
        hook.stop()
        block.__exit__(None, None, None)
        return getattr(owner, step)(*arguments)

    with blocking_client.open_producer("orders") as producer:
        transaction = (block := blocking_client.open_transaction()).__enter__()
        producer.send(b"in time", transaction=transaction)
        (hook := patch.object(owner, step, commit_first)).start()
        with pytest.raises(dagwatch.ClosedError):
            getattr(producer, call)(b"" if call == "enqueue" else [b""], transaction=transaction)
    assert stored_values(sim) == [b"in time"]


def test_a_refused_send_raises_the_abort_and_the_close_is_quiet(sim, client):
    with client.open_producer("orders") as producer:
        sim.refuse_next("send", "NotAllowedError")
        with pytest.raises(dagwatch.TransactionAbortedError):  # noqa: PT012
            with open_transaction(client) as transaction:
                receipt = producer.enqueue(b"", transaction=transaction)
                with pytest.raises(dagwatch.TransactionAbortedError, match="NotAllowed"):
                    receipt.wait()
                with pytest.raises(dagwatch.TransactionAbortedError, match="NotAllowed"):
                    producer.enqueue(b"", transaction=transaction)
        producer.flush()
    with pytest.raises(dagwatch.TransactionAbortedError):
        receipt.wait()


def test_a_send_that_times_out_aborts_even_if_its_caller_goes_on(sim, client):
    with client.open_producer("orders") as producer:
        with pytest.raises(dagwatch.TransactionAbortedError):  # noqa: PT012
            with open_transaction(client) as transaction, sim.delay("send_receipts"):
                with pytest.raises((TimeoutError, dagwatch.TransactionAbortedError)):
                    producer.send(b"", transaction=transaction, timeout=0.1)
        eventually(lambda: not sim.open_transactions)
    assert stored_values(sim) == []


@contextmanager
def stuck(producer):
    producer._portal.call_soon((unstuck := threading.Event()).wait, PATIENCE)
    producer._portal.call_soon((has_run := threading.Event()).set)
    try:
        yield
        assert not has_run.is_set()
    finally:
        unstuck.set()


def test_a_first_send_keeps_its_timeout_while_the_io_thread_is_stuck(
    sim, blocking_client, monkeypatch
):
    with blocking_client.open_producer("orders") as producer:
        for module in ("_waiting", "_producer"):
            monkeypatch.setattr(f"dagwatch.blocking.{module}.GRACE_SECONDS", 0)
        with blocking_client.open_transaction() as transaction:
            with stuck(producer):
                with pytest.raises(TimeoutError):
                    producer.enqueue(b"0", transaction=transaction, timeout=0)
                with pytest.raises(TimeoutError):
                    producer.enqueue_many([b"1"], transaction=transaction, timeout=0)
            producer.enqueue(b"2", transaction=transaction)
        with pytest.raises(dagwatch.TransactionAbortedError, match="timed out"):  # noqa: PT012
            with blocking_client.open_transaction() as transaction, stuck(producer):
                with pytest.raises(dagwatch.SendError, match="was not stored"):
                    producer.send(b"3", transaction=transaction, timeout=0)
        with blocking_client.open_transaction() as transaction:
            producer.enqueue_many([], transaction=transaction)
        eventually(lambda: not producer._bridge._buffer.transactions.sends)
    assert stored_values(sim) == [b"2"]


def test_a_first_send_leaves_the_event_loop_running_and_aborts_if_it_is_cancelled(sim):
    async def main():
        async with aio.open_client(sim.pulsar_url) as client:
            async with client.open_producer("orders") as producer:
                async with client.open_transaction() as transaction:
                    calls = [
                        producer.enqueue(b"%d" % n, key="k", transaction=transaction)
                        for n in range(20)
                    ]
                    await asyncio.gather(*calls)
                with pytest.raises(dagwatch.TransactionAbortedError, match="cancelled"):  # noqa: PT012
                    async with client.open_transaction() as transaction:
                        with stuck(producer), pytest.raises(TimeoutError):
                            await asyncio.wait_for(
                                producer.send(b"", transaction=transaction), 0.01
                            )

    asyncio.run(main())
    assert stored_values(sim) == [b"%d" % n for n in range(20)]


def test_a_first_send_that_the_whole_commit_overtakes_raises(sim, blocking_client):
    def commit_first(*arguments):
        hook.stop()
        block.__exit__(None, None, None)
        return SendBuffer.join_line(*arguments)

    with blocking_client.open_producer("orders") as producer:
        transaction = (block := blocking_client.open_transaction()).__enter__()
        (hook := patch.object(SendBuffer, "join_line", commit_first)).start()
        with pytest.raises(dagwatch.ClosedError):
            producer.enqueue(b"", transaction=transaction)
        assert not producer._bridge._buffer.transactions.sends
    assert stored_values(sim) == []


def test_a_replay_with_sequence_ids_is_left_out(face):
    with (
        broker_sim.blocking.open_simulator(deduplication=True) as sim,
        face.open_client(sim.pulsar_url) as client,
    ):
        options = {"name": "billing", "sequence_ids": True, "create": True}
        with client.open_producer("orders", **options) as producer:
            producer.enqueue_many([b"1", b"2", b"3"], sequence_ids=[1, 2, 3])
        with client.open_producer("orders", **options) as producer:
            assert producer.send(b"2", sequence_id=2) is None
            producer.enqueue(b"3", sequence_id=3)
            with pytest.raises(ValueError, match="not above"):
                producer.enqueue(b"3", sequence_id=3)
            with pytest.raises(ValueError, match="is needed"):
                producer.enqueue(b"4")
            assert producer.send(b"4", sequence_id=4) is not None
            assert producer.statistics().deduplicated == 2
        assert stored_values(sim) == [b"1", b"2", b"3", b"4"]
