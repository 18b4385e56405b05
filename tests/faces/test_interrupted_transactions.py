"""Ctrl-C at every line of a blocking transaction, and cancellation at every turn on asyncio."""

import asyncio
import gc
import itertools
import time

import pytest

import dagwatch
from dagwatch import aio, blocking
from tests.support.faces import eventually, on_asyncio, until
from tests.support.interrupts import at_every_line, ctrl_c
from tests.support.waiting import PATIENCE, values


@pytest.fixture
def face():
    return blocking


def says_it_may_have_committed(error):
    return "committed" in "".join(getattr(error, "__notes__", []))


def before_and_after_the_commit(handler, current):
    def has_committed():
        return "committed" in repr(current())

    return itertools.chain(at_every_line(handler), at_every_line(handler, once=has_committed))


def test_ctrl_c_at_any_line_leaves_all_or_nothing_and_says_if_it_was_too_late(client, sim):
    sim.create("invoices")
    producer = client.open_producer("invoices")
    consumer = client.open_queue_consumer("orders", "work")
    ends, transaction = set(), None
    interrupts = before_and_after_the_commit(ctrl_c, lambda: transaction)
    for count, interrupt in enumerate(interrupts):
        sim.append("orders", 0, [b"%d" % count])
        message, was_told = consumer.receive(timeout=PATIENCE), True
        with interrupt.armed():
            try:
                with client.open_transaction() as transaction:
                    consumer.ack(message, transaction=transaction)
                    producer.enqueue(message.value, transaction=transaction)
            except KeyboardInterrupt as error:
                was_told = says_it_may_have_committed(error)
        transaction = None  # which aborts one that the interrupt has kept from being left
        eventually(lambda: not client._core._transactions._unended)
        has_committed = message.value in values(sim.messages("invoices"))
        assert (has_committed, sim.backlog("orders", "work")) == (was_told, not was_told), (
            interrupt.where
        )
        ends.add((has_committed, interrupt.where is None))
        consumer.ack(message)
        consumer.commit()
    assert ends == {(False, False), (True, False), (True, True)}


def test_a_signal_handler_may_abort_at_any_line_and_is_told_the_truth(client, sim):
    def abort():
        try:
            transaction.abort()
        except dagwatch.ClosedError:
            too_late.append(count)

    producer, too_late, undisturbed = client.open_producer("orders"), [], []
    interrupts = before_and_after_the_commit(abort, lambda: transaction)
    for count, interrupt in enumerate(interrupts):
        transaction = client.open_transaction().__enter__()
        producer.enqueue(b"%d" % count, transaction=transaction)
        with interrupt.armed():
            transaction.__exit__(None, None, None)
        if interrupt.where is None:
            undisturbed.append(count)
    assert 0 < len(too_late) < count - 1
    assert list(map(int, values(sim.messages("orders")))) == sorted(too_late + undisturbed)


def test_a_transaction_that_is_never_entered_aborts_and_warns(client, sim, caplog):
    producer = client.open_producer("orders")
    producer.send(b"undone", transaction=client.open_transaction())
    gc.collect()
    eventually(lambda: "never used in `with`" in caplog.text)
    producer.send(b"after")
    assert values(sim.messages("orders")) == [b"after"]


def test_an_inner_block_cannot_commit_what_the_outer_one_may_abort(client, sim):
    producer = client.open_producer("orders")
    with pytest.raises(RuntimeError, match="one `with` block"):  # noqa: PT012
        with client.open_transaction() as transaction:
            producer.send(b"undone", transaction=transaction)
            with transaction:
                pass
    assert sim.messages("orders") == []


@on_asyncio
async def test_a_cancellation_at_any_turn_aborts_or_says_that_it_was_too_late(sim):
    async def send(value):
        async with client.open_transaction() as transaction:
            await producer.enqueue(value, transaction=transaction)
            body_has_ended.set()

    async with (
        aio.open_client(sim.pulsar_url) as client,
        client.open_producer("orders") as producer,
    ):
        for step in itertools.count():
            body_has_ended = asyncio.Event()
            task = asyncio.create_task(send(value := b"%d" % step))
            await body_has_ended.wait()
            for _ in range(step * step):
                await asyncio.sleep(0)
            task.cancel()
            try:
                await task
                break
            except asyncio.CancelledError as error:
                was_told = says_it_may_have_committed(error)
            assert was_told == (value in values(sim.messages("orders")))
    assert step > 1
    assert values(sim.messages("orders"))[-1] == value


@on_asyncio
async def test_a_timeout_that_expires_while_the_body_keeps_the_loop_busy_aborts(sim):
    async with aio.open_client(sim.pulsar_url) as client:
        with pytest.raises(TimeoutError):  # noqa: PT012
            async with asyncio.timeout(None) as timeout, client.open_transaction() as transaction:
                loop = asyncio.get_running_loop()
                loop.call_later(0.001, time.sleep, 0.05)  # time enough for a commit that has begun
                timeout.reschedule(loop.time() + 0.002)
                time.sleep(0.003)  # noqa: ASYNC251
    assert "aborted" in repr(transaction)


@on_asyncio
async def test_a_cancellation_during_the_commit_comes_out_as_itself_with_a_note(sim):
    async def send():
        async with client.open_transaction() as transaction:
            await producer.enqueue(b"kept", transaction=transaction)

    async with (
        aio.open_client(sim.pulsar_url) as client,
        client.open_producer("orders") as producer,
    ):
        with sim.delay("end_txn_receipts"):
            task = asyncio.create_task(send())
            await until(lambda: sim.messages("orders"))
            task.cancel()
            with pytest.raises(asyncio.CancelledError, match="may have committed"):
                await task
