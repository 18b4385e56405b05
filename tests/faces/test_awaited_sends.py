"""A send that waits for its outcome has no task on the I/O thread, and leaves nothing there."""

import asyncio
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import trio

import dagwatch
from dagwatch import aio, blocking
from dagwatch._produce.encoding import EntryEncoder
from dagwatch._threads.host import Gate
from tests.support.faces import Awaited, eventually, on_asyncio, until
from tests.support.interrupts import at_every_line
from tests.support.waiting import PATIENCE, values


def face_of(producer):
    return producer._target if isinstance(producer, Awaited) else producer


def waiting_callers(producer):
    bridge = face_of(producer)._bridge
    return bridge.portal.call(lambda: sum(map(len, bridge.waits._callers.values())))


def test_no_task_is_started_for_a_send_that_is_stored_or_fails(sim, client):
    class Spawns(trio.abc.Instrument):
        def task_spawned(self, task):
            spawned.append(task)

    spawned = []
    sim.set_policies("orders", max_message_size=1000)
    with client.open_producer("orders", linger=20) as producer:
        face_of(producer)._portal.call(trio.lowlevel.add_instrument, Spawns())
        assert producer.send(b"sent")
        assert producer.enqueue(b"waited for").wait()
        with pytest.raises(dagwatch.SendError):
            producer.send(bytes(2000))
        assert spawned == []


def test_a_wait_that_times_out_has_sent_its_message_and_leaves_nothing_behind(sim, client):
    with client.open_producer("orders", linger=20) as producer:
        with sim.delay("send_receipts"):
            receipt = producer.enqueue(b"lingers")
            for timeout in (0, 0.001, 0):
                with pytest.raises(TimeoutError):
                    receipt.wait(timeout=timeout)
            eventually(lambda: sim.messages("orders"))
            assert waiting_callers(producer) == 0
        assert receipt.wait() == receipt.wait(timeout=0)


def test_a_caller_is_woken_when_the_client_ends(face, sim):
    with ThreadPoolExecutor(1) as pool, sim.drop("send_receipts"):
        with (
            suppress(dagwatch.SendError),
            face.open_client(sim.pulsar_url, close_timeout=0.01) as client,
        ):
            producer = client.open_producer("orders", send_timeout=None)
            sending = pool.submit(producer.send, b"in doubt")
            eventually(lambda: waiting_callers(producer))
        with pytest.raises(dagwatch.SendError, match="may have been stored"):
            sending.result(PATIENCE)


@on_asyncio
async def test_each_loop_is_woken_although_another_has_closed(sim):
    def abandon_a_wait():
        loop = asyncio.new_event_loop()
        loop.run_until_complete(step(waiting := receipt.wait()))
        loop.close()
        return waiting

    async def step(coroutine):
        coroutine.send(None)

    async with (
        aio.open_client(sim.pulsar_url) as client,
        client.open_producer("orders") as producer,
    ):
        with sim.delay("send_receipts"):
            receipt = await producer.enqueue(b"")
            abandoned = await asyncio.to_thread(abandon_a_wait)
            waits = asyncio.gather(receipt.wait(), asyncio.to_thread(asyncio.run, receipt.wait()))
            await until(lambda: waiting_callers(producer) == 3)
        assert await waits == [await receipt.wait()] * 2
        abandoned.close()


@on_asyncio
async def test_a_receipt_keeps_neither_its_value_nor_its_future_alive(sim):
    async with (
        aio.open_client(sim.pulsar_url) as client,
        client.open_producer("orders") as producer,
    ):
        with sim.delay("send_receipts"):
            receipt = await producer.enqueue(b"value")
            waiting = asyncio.create_task(receipt.wait())
            await until(lambda: waiting_callers(producer))
            ((batch, (future,)),) = producer._bridge.waits._callers.items()
            future = weakref.ref(future)
        await waiting
        await until(lambda: future() is None)
        assert (batch.values, batch.waiters) == ([], None)


@pytest.fixture
def producer(sim):
    with blocking.open_client(sim.pulsar_url) as client:
        yield client.open_producer("orders", linger=0.001)


def test_a_finalizer_on_the_io_thread_cannot_wait_but_its_message_is_sent(sim, producer):
    with pytest.raises(RuntimeError, match="cannot wait"):
        producer._portal.call(producer.send, b"last words")
    eventually(lambda: values(sim.messages("orders")) == [b"last words"])


def test_a_finalizer_on_the_io_thread_does_not_wait_for_itself_to_fetch_a_failure(sim, producer):
    sim.set_policies("orders", max_message_size=1000)
    receipt = producer.enqueue(bytes(2000))
    eventually(lambda: producer.statistics().failed)
    with pytest.raises(RuntimeError, match="cannot wait"):
        producer._portal.call(lambda: receipt.wait(timeout=0))
    with pytest.raises(dagwatch.SendError):
        producer.flush()


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_a_send_that_a_handler_ends_leaves_no_message_staged_and_no_caller(
    sim, producer, monkeypatch, error
):
    def handler():
        raise error

    def wait(gate, timeout):
        """A call that gets this far is ended here, and its later lines do not count."""
        has_waited.append(True)
        handler()

    has_waited = []
    with sim.delay("send_receipts"):
        for interrupt in at_every_line(handler, once=lambda: not has_waited):
            has_waited.clear()
            with monkeypatch.context() as patch, suppress(SystemExit):
                patch.setattr(Gate, "wait", wait)
                with interrupt.armed():
                    producer.send(b"")
            eventually(lambda: not producer._core._buffer.staged.count)
            assert waiting_callers(producer) == 0, interrupt.where


def test_a_send_that_is_stored_while_a_handler_uses_up_its_time_returns(producer, monkeypatch):
    def wait(gate, timeout, wait=Gate.wait):
        """A wait that a signal has interrupted does not try its lock again if the time is over."""
        wait(gate, PATIENCE)
        return False

    with monkeypatch.context() as patch:
        patch.setattr(Gate, "wait", wait)
        assert producer.send(b"", timeout=1)


def test_a_bug_in_a_write_at_once_stops_the_client_and_fails_the_send(sim, monkeypatch, caplog):
    def fail_once(*_):
        monkeypatch.undo()
        raise ZeroDivisionError

    client = blocking.open_client(sim.pulsar_url)
    producer = client.open_producer("orders", send_timeout=2)
    producer.send(b"first")
    monkeypatch.setattr(EntryEncoder, "encode", fail_once)
    with pytest.raises(dagwatch.DagwatchError, match="ZeroDivisionError"):
        producer.send(b"second")
    with suppress(dagwatch.DagwatchError):
        client.close()
    assert "a bug in dagwatch has stopped the client" in caplog.text
    caplog.clear()  # since any other test fails on that record
