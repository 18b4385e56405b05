"""A lone send is written from its caller's task, and an `enqueue` yields only when it must."""

import itertools
import time

import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from tests.support.busy import begin_staging
from tests.support.replay import SEED
from tests.support.traffic import KEYS, stored_values


async def test_a_lone_send_sets_no_linger_timer(client):
    async with client.open_producer("orders", linger=5) as producer:
        await producer.send(b"")
        assert not producer._context._linger_timer.pending


async def test_what_a_send_routes_besides_its_own_message_lingers_no_longer_for_it(sim, client):
    async with client.open_producer("orders", linger=5) as producer:
        begin_staging(producer)
        for key in KEYS:
            await producer.enqueue(b"staged", key=key)
        await producer.send(b"sent", key=KEYS[0])
        await trio.sleep(4.9)
        assert len(sim.messages("orders")) < len(KEYS)
        await trio.sleep(0.2)
        assert len(sim.messages("orders")) == len(KEYS) + 1


async def test_a_send_that_needs_no_write_still_lets_other_tasks_run():
    async with broker_sim.open_simulator(in_memory=True, seed=SEED, deduplication=True) as sim:
        sim.create("orders")
        async with dagwatch.open_client(sim.pulsar_url) as client:
            for is_replay in (False, True):
                async with client.open_producer("orders", name="a", sequence_ids=True) as producer:
                    await wait_all_tasks_blocked()
                    with assert_checkpoints():
                        assert (await producer.send(b"", sequence_id=1) is None) == is_replay


async def test_the_largest_message_is_not_joined_to_another_in_one_websocket_message(sim, events):
    async with (
        dagwatch.open_client(sim.url, on_event=events) as client,
        client.open_producer("orders") as producer,
    ):
        await producer.send(small := bytes(20_000))  # so that the next of its size needs no trial
        await wait_all_tasks_blocked()
        begin_staging(producer)
        await producer.enqueue(small)
        await producer.send(largest := bytes(producer._checker.broker_limit))
    assert events.of(dagwatch.Disconnected) == []
    assert stored_values(sim) == [small, small, largest]


async def test_a_cancelled_wait_leaves_nothing_on_its_batch_and_others_are_woken(tap, producer):
    async with trio.open_nursery() as nursery:
        with tap.holding(schema.SendReceipt):
            receipt = await producer.enqueue(b"")
            nursery.start_soon(receipt.wait)
            for _ in range(3):
                with trio.move_on_after(0.1):
                    await receipt.wait()
            assert len(receipt._locate()[0].waiters) == 1


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("call", ["enqueue", "enqueue_many"])
async def test_a_busy_loop_lets_other_tasks_run_every_millisecond_or_two(
    client, monkeypatch, count, call
):
    async def note_turns():
        while True:
            turns.append(now)
            await trio.lowlevel.checkpoint()

    turns, now = [], time.perf_counter()
    async with (
        client.open_producer("orders") as first,
        client.open_producer("orders") as second,
        trio.open_nursery() as nursery,
    ):
        with monkeypatch.context() as patch:
            patch.setattr(time, "perf_counter", lambda: now)
            nursery.start_soon(note_turns)
            await trio.lowlevel.checkpoint()
            start = now
            for producer in itertools.islice(itertools.cycle([first, second][:count]), 200):
                now += 0.0001
                await getattr(producer, call)(b"" if call == "enqueue" else [b""])
        nursery.cancel_scope.cancel()
    assert max(b - a for a, b in itertools.pairwise([start, *turns, now])) < 0.0025


async def test_a_task_that_sleeps_between_its_calls_is_spared_the_yield(producer):
    for _ in range(3):
        await trio.sleep(1)
        turns = trio.lowlevel.current_task()._schedule_points
        await producer.enqueue(b"")
        assert trio.lowlevel.current_task()._schedule_points == turns
