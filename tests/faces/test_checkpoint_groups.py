"""Checkpoint groups on both faces: where and when the store is called, and what it may do."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

import dagwatch
from dagwatch import aio, blocking
from tests.support import checkpoint_groups
from tests.support.faces import eventually, on_asyncio, until
from tests.support.interrupts import at_every_line
from tests.support.waiting import PATIENCE, values

on_blocking = pytest.mark.parametrize("face", ["blocking"], indirect=True)


class Store(checkpoint_groups.Store):
    """Notes the thread of each call, and first runs `on_call`."""

    def __init__(self):
        super().__init__()
        self.threads, self.on_call = [], lambda: None

    def load(self, segment_id):
        self._note()
        return super().load(segment_id)

    def save(self, positions):
        self._note()
        super().save(positions)

    def _note(self):
        self.threads.append(threading.current_thread().name)
        self.on_call()


@pytest.fixture
def store():
    return Store()


def join(client, store):
    return client.open_checkpoint_consumer("orders", group="mirror", store=store)


def poll(consumer):
    found = []
    eventually(lambda: found.append(consumer.receive_nowait()) or found[-1])
    return found[-1]


RECEIVES = {
    "receive": lambda consumer: consumer.receive(timeout=PATIENCE),
    "receive_batch": lambda consumer: consumer.receive_batch(1, timeout=PATIENCE)[0],
    "receive_nowait": poll,
    "iteration": lambda consumer: next(iter(consumer)),
}


@pytest.mark.parametrize("how", RECEIVES)
def test_each_receive_calls_the_store_on_the_callers_side_and_a_successor_goes_on(
    face, client, sim, store, how
):
    sim.append("orders", 0, [b"parent"])
    sim.split("orders", 0)
    sim.append("orders", 1, [b"saved", b"unsaved"])
    with join(client, store) as consumer:
        assert store.threads == []
        for expected in (b"parent", b"saved"):
            assert RECEIVES[how](consumer).value == expected
            consumer.save()
        assert RECEIVES[how](consumer).value == b"unsaved"
    with join(client, store) as consumer:
        assert RECEIVES[how](consumer).value == b"unsaved"
    assert set(store.threads) == {"MainThread" if face is blocking else "the-loop"}


@pytest.mark.parametrize("how", [*RECEIVES, "save"])
def test_an_exception_of_the_store_comes_out_as_itself_and_loses_nothing(client, sim, store, how):
    def fail():
        raise error

    error = TimeoutError("the database is locked")
    sim.append("orders", 0, [b"first", b"second"])
    with join(client, store) as consumer:
        first = [consumer.receive(timeout=PATIENCE)] if how == "save" else []
        store.on_call = fail
        with pytest.raises(TimeoutError, match="database is locked"):
            consumer.save() if first else RECEIVES[how](consumer)
        store.on_call = lambda: None
        assert values(first or [consumer.receive(timeout=PATIENCE)]) == [b"first"]
        consumer.save()
    with join(client, store) as consumer:
        assert consumer.receive(timeout=PATIENCE).value == b"second"


def test_a_close_ends_iteration_and_saves_nothing(client, sim, store):
    sim.append("orders", 0, [b"first"])
    with join(client, store) as consumer:
        consumer.receive(timeout=PATIENCE)
        consumer.close()
        assert list(consumer) == []
        with pytest.raises(dagwatch.ClosedError):
            consumer.save()
    assert store == {}


def test_a_receive_after_a_stop_does_not_count_a_save_as_committed(client, sim, store):
    sim.append("orders", 0, [b"first"])
    sim.split("orders", 0)
    with join(client, store) as consumer:
        consumer.receive(timeout=PATIENCE)
        eventually(lambda: "waits for save()" in (consumer.statistics().waiting_for or ""))
        consumer.save()
        consumer.stop()
        assert consumer.receive_batch() == []
        assert "the receive after save()" in consumer.statistics().waiting_for


def test_save_is_for_groups_and_checkpoint_is_not(client, store):
    with client.open_checkpoint_consumer("orders") as alone, join(client, store) as member:
        for call in (alone.save, member.checkpoint):
            with pytest.raises(RuntimeError, match="group"):
                call()


class AsyncStore(Store):
    async def load(self, segment_id):
        await asyncio.sleep(0)
        return super().load(segment_id)

    async def save(self, positions):
        self.began += 1
        await self.may_save.wait()
        super().save(positions)


@on_blocking
def test_plain_code_refuses_an_async_store(client):
    with pytest.raises(TypeError, match=r"dagwatch\.aio"):
        join(client, AsyncStore())
    disguised = SimpleNamespace(load=lambda _: asyncio.sleep(0), save=id)
    with join(client, disguised) as consumer, pytest.raises(TypeError, match=r"dagwatch\.aio"):
        consumer.receive(timeout=PATIENCE)


@on_asyncio
async def test_a_cancelled_save_is_made_up_for_and_two_saves_do_not_overlap(sim):
    sim.append("orders", 0, [b"0", b"1"])
    store = AsyncStore()
    store.began, store.may_save = 0, asyncio.Event()

    async with aio.open_client(sim.pulsar_url) as client:
        async with join(client, store) as consumer:
            await consumer.receive()
            first, second = (asyncio.create_task(consumer.save()) for _ in range(2))
            await until(lambda: store.began)
            await asyncio.sleep(0)
            assert store.began == 1
            first.cancel()
            store.may_save.set()
            await second
        async with join(client, store) as consumer:
            assert (await consumer.receive()).value == b"1"


@on_blocking
def test_a_store_that_calls_its_consumer_is_refused_instead_of_hanging(client, sim, store):
    sim.append("orders", 0, [b"first"])
    with join(client, store) as consumer:
        consumer.receive(timeout=PATIENCE)
        store.on_call = consumer.save
        with pytest.raises(RuntimeError, match="during a save"):
            consumer.save()


@on_blocking
def test_a_timeout_of_zero_still_makes_the_calls_that_are_due(client, sim, store):
    def receive():
        with suppress(TimeoutError):
            return consumer.receive(timeout=0)

    sim.append("orders", 0, [b"first"])
    with join(client, store) as consumer:
        eventually(receive)
        consumer.save(timeout=0)
    assert list(store) == [0]


@on_blocking
def test_after_ctrl_c_at_any_line_of_a_save_another_thread_can_save(client, sim, store):
    sim.append("orders", 0, [b"%d" % number for number in range(1000)])
    with join(client, store) as consumer, ThreadPoolExecutor(1) as elsewhere:
        for interrupt in at_every_line():
            last, before = consumer.receive(timeout=PATIENCE), dict(store)
            with interrupt.armed():
                consumer.save()
            elsewhere.submit(consumer.save).result(PATIENCE)
            assert store != before, interrupt.where
    with join(client, store) as consumer:
        assert int(consumer.receive(timeout=PATIENCE).value) == int(last.value) + 1
