"""When a checkpoint group calls its store, and what a store's faults and wrong arguments do."""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import trio

import dagwatch
from dagwatch._checkpoint.position import ReadPosition, SegmentState
from dagwatch._checkpoint.records import Origin, Record, encode_record
from dagwatch.schemas import String
from tests.support.checkpoint_groups import (
    AsyncStore,
    Store,
    append,
    idle,
    open_member,
    receive,
)
from tests.support.waiting import take, until, values


@pytest.fixture(params=[Store, AsyncStore])
def store(request):
    return request.param()


async def test_a_save_is_one_call_with_all_that_has_changed(sim, client, store):
    sim.create("three", 3)
    append(sim, 0, "a", topic="three")
    append(sim, 2, "a", topic="three")
    async with open_member(client, store, "a", "three") as a:
        await a.save()
        await receive(a, 2)
        await idle(a)
        a.stop()
        await a.save()
        await a.save()
    assert store.saves == [[0, 2]]


async def test_the_store_is_called_only_by_the_task_that_receives_or_saves(sim, client):
    callers = set()

    def note_caller(_):
        callers.add(trio.lowlevel.current_task())

    sim.split("orders", 0)
    append(sim, 1, "a")
    async with open_member(client, SimpleNamespace(load=note_caller, save=note_caller), "a") as a:
        await trio.sleep(10)
        assert not callers
        assert "waits for the store, which only a receive calls" in a.statistics().waiting_for
        assert (await anext(a)).value == b"a"
        await a.save()
    assert callers == {trio.lowlevel.current_task()}


async def test_a_save_covers_what_was_handed_out_when_it_was_called(sim, client):
    append(sim, 0, "abc")
    store = AsyncStore()
    async with open_member(client, store, "a") as a, trio.open_nursery() as nursery:
        await receive(a, 1)
        await trio.sleep(2)
        store.seconds = 5
        nursery.start_soon(a.save)
        await trio.sleep(1)
        assert a.receive_nowait().value == b"b"
    async with open_member(client, store, "a") as a:
        assert await receive(a, 2) == "bc"


async def test_a_slow_save_is_not_overtaken_by_the_next(sim, client):
    append(sim, 0, "abc")
    store = AsyncStore()
    async with open_member(client, store, "a") as a, trio.open_nursery() as nursery:
        await receive(a, 1)
        store.seconds = 5
        nursery.start_soon(a.save)
        await trio.sleep(0.1)
        store.seconds = 0
        a.receive_nowait()
        await a.save()
    async with open_member(client, store, "a") as a:
        assert await receive(a, 1) == "c"


class Database(Store):
    """Its saves count at once, except within a `transaction`, which is always rolled back."""

    @contextmanager
    def transaction(self):
        committed = dict(self)
        yield
        self.clear()
        self.update(committed)


@pytest.mark.parametrize("count", range(1, 6))
async def test_a_member_that_rolls_back_and_closes_loses_nothing(sim, client, count):
    append(sim, 0, "ab", "c")
    sim.rebucket("orders", 0, 8)
    sim.rebucket("orders", 1, 16)  # so that a receive could save the end of the empty segment 1
    append(sim, 2, "de")
    store, committed = Database(), ""
    async with open_member(client, store, "b") as b:
        for _ in range(count - 1):
            committed += await receive(b, 1)
            await b.save()
        await receive(b, 1)
        await trio.sleep(1)
        with store.transaction():
            await b.save()
            await trio.sleep(10)
    async with open_member(client, store, "a") as a:
        for _ in range(6 - count):
            committed += await receive(a, 1)
            await a.save()
        await idle(a)
    assert committed == "abcde"


class FailingStore(AsyncStore):
    """Its next call of `failing` raises, or hangs."""

    failing, hangs = None, False

    async def _fail(self, method):
        if self.failing == method:
            self.failing = None
            await trio.sleep(3600 if self.hangs else 0)
            raise OSError("the database is down")

    async def load(self, segment_id):
        await self._fail("load")
        return await super().load(segment_id)

    async def save(self, positions):
        await self._fail("save")
        await super().save(positions)


@pytest.mark.parametrize("hangs", [False, True])
async def test_a_call_that_raises_or_is_cancelled_is_due_again(sim, client, hangs):
    async def fails(method, call):
        store.failing = method
        with pytest.raises(trio.TooSlowError if hangs else OSError), trio.fail_after(10):
            await call()

    store = FailingStore()
    store.hangs = hangs
    append(sim, 0, "a")
    async with open_member(client, store, "a") as a:
        await fails("load", a.receive)
        await receive(a, 1)
        sim.rebucket("orders", 0, 8)
        sim.rebucket("orders", 1, 16)
        append(sim, 2, "b")
        await idle(a)
        await fails("save", a.save)
        await idle(a)
        await fails("load", a.save)
        await a.save()
        await fails("save", a.receive_batch)  # of the empty segment's end
        assert await receive(a, 1) == "b"
    assert store.saves == [[0], [1]]


async def test_a_slow_store_does_not_keep_a_receive_from_its_messages(sim, client):
    sim.create("three", 3)
    append(sim, 0, "a", topic="three")
    append(sim, 1, "a", topic="three")
    sim.merge("three", 0, 1)
    store = AsyncStore()
    store.seconds = 2
    async with open_member(client, store, "a", "three") as a:
        await receive(a, 2)  # It keeps 0 and 1 and never saves, so b polls both for ever.
        async with open_member(client, store, "b", "three") as b:
            await idle(b)
            append(sim, 2, "b", topic="three")
            assert await receive(b, 1) == "b"


@pytest.mark.parametrize("is_disguised", [False, True])
async def test_receive_nowait_leaves_an_async_store_to_the_other_receives(
    sim, client, is_disguised
):
    append(sim, 0, "ab")
    store = inner = AsyncStore()
    if is_disguised:
        store = SimpleNamespace(load=lambda n: inner.load(n), save=lambda p: inner.save(p))
    async with open_member(client, store, "a") as a:
        assert a.receive_nowait() is None
        assert not inner.loads
        await receive(a, 1)
        assert a.receive_nowait().value == b"b"


async def test_receive_nowait_alone_will_do_with_a_plain_store(sim, client):
    sim.split("orders", 0)
    append(sim, 1, "a")
    async with open_member(client, Store(), "a") as a:
        await until(a.receive_nowait)


async def test_values_have_their_schema(client, store):
    async with client.open_producer("orders", schema=String()) as producer:
        await producer.send("text")
    async with open_member(client, store, "a", schema=String()) as a:
        assert values(await take(a, 1, ack=False)) == ["text"]


@pytest.mark.parametrize("kind", [bytearray, memoryview])
async def test_a_record_may_come_back_as_a_database_returns_it(sim, client, kind):
    append(sim, 0, "ab")
    store = Store()
    for expected in "ab":
        async with open_member(client, store, "a") as a:
            assert await receive(a, 1) == expected
            await a.save()
        store[0] = kind(store[0])


async def test_a_refused_record_stops_the_member_and_frees_its_segments(sim, client, events):
    store = Store()
    store[0] = b"DWGR and no more"
    async with open_member(client, store, "a") as a:
        with pytest.raises(dagwatch.CheckpointError, match=r"segment 0 of .*orders is damaged"):
            await a.receive()
        assert events.of(dagwatch.Failed)
        append(sim, 0, "a")
        async with open_member(client, Store(), "b") as b:
            with trio.fail_after(2):
                await b.receive()
    assert not store.saves


async def test_a_partitions_record_from_another_cluster_is_refused(sim, client):
    sim.create_classic("old")
    store, state = Store(), SegmentState(ReadPosition((10**9, 5)))
    async with client.open_watch("old") as watch:
        store[0] = encode_record(Record("mirror", watch.layout.topic, 0, state, Origin(0, (0,))))
    async with open_member(client, store, "a", "old") as a:
        with pytest.raises(dagwatch.CheckpointError, match="names the entry 1000000000:5"):
            await receive(a, 1)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"store": None}, ValueError, "needs a store"),
        ({"store": {}}, TypeError, "dict has no load"),
        ({"store": Store}, TypeError, "an instance"),
        ({"group": None}, ValueError, "pass group="),
        ({"group": None, "store": None, "name": "a"}, ValueError, "pass group="),
        ({"group": None, "store": None, "max_poll_interval": 5}, ValueError, "pass group="),
        ({"group": ""}, ValueError, "group '' must be a printable name"),
        ({"group": "a;b"}, ValueError, "must not hold"),
        ({"group": 7}, TypeError, "group"),
        ({"start": "latest"}, ValueError, "start must be 'earliest', a datetime"),
        ({"start": dagwatch.BeforeNewest(5)}, ValueError, "start must be 'earliest', a datetime"),
        ({"start": dagwatch.Checkpoint.from_java(b"\x01")}, ValueError, "start must be"),
        ({"start": timedelta(-1)}, ValueError, "negative"),
        ({"stop_at_end": True}, ValueError, "no stop_at_end"),
        ({"until": datetime(2030, 1, 1, tzinfo=UTC)}, ValueError, "no until"),
        ({"max_poll_interval": 0}, ValueError, "max_poll_interval"),
    ],
)
async def test_a_wrong_argument_is_refused_at_the_call(client, options, error, words):
    with pytest.raises(error, match=words):
        client.open_checkpoint_consumer("orders", **{"group": "g", "store": Store()} | options)


async def test_save_is_for_a_group_and_checkpoint_is_not(client):
    async with client.open_checkpoint_consumer("orders") as alone:
        with pytest.raises(RuntimeError, match="needs group="):
            await alone.save()
    async with open_member(client, Store(), "a") as member:
        assert isinstance(member, dagwatch.CheckpointConsumer)
        with pytest.raises(RuntimeError, match=r"use save\(\)"):
            member.checkpoint()


async def test_a_member_that_opens_in_the_background_can_be_used_at_once(sim, tap, store):
    append(sim, 0, "a")
    async with dagwatch.open_client(tap.url, fail_fast=False) as client:
        with tap.outage():
            async with open_member(client, store, "a") as a:
                await a.save()
                await idle(a)
                assert a.statistics().waiting_for
        async with open_member(client, store, "a") as a:
            assert await receive(a, 1) == "a"
