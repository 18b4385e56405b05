"""How segments, topics and consumers share what is fetched ahead."""

from collections import Counter

import pytest
import trio

from dagwatch._protocol import schema
from tests.support.retained import KIB, retained_bytes
from tests.support.waiting import take


@pytest.fixture(params=["queue", "stream"])
def subscribe(request, client):
    opener = getattr(client, f"open_{request.param}_consumer")
    return lambda topics, **options: opener(topics, "work", **options)


def fill(sim, topic, segments, entries, batch=1, size=1):
    for segment_id in range(segments):
        for _ in range(entries):
            sim.append(topic, segment_id, [bytes(size)] * batch)


def by_topic(messages):
    return Counter(message.topic.rsplit("/")[-1] for message in messages)


@pytest.mark.parametrize(
    ("segments", "batch", "least", "most"),
    [(1, 1, 5, 10), (4, 1, 5, 14), (1, 4, 4, 12), (2, 50, 50, 100)],
)
async def test_max_prefetch_is_exceeded_by_at_most_an_entry_of_each_segment(
    sim, subscribe, segments, batch, least, most
):
    sim.create("jobs", segments)
    fill(sim, "jobs", segments, 40, batch)
    async with subscribe("jobs", max_prefetch=10) as consumer:
        for taken in range(0, 4 * batch, batch):
            await trio.sleep(1)
            fetched = sum(consumer.statistics().read_sizes.values()) * batch
            assert least <= fetched - taken <= most
            await take(consumer, batch)


async def test_workers_with_a_small_prefetch_share_slow_jobs(sim, client):
    done = Counter()

    async def work(name):
        async with client.open_queue_consumer("orders", "work", max_prefetch=1) as consumer:
            async for message in consumer:
                await trio.sleep(10)
                consumer.ack(message)
                done[name] += 1

    fill(sim, "orders", 1, 20)
    with trio.move_on_after(115):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work, "early")
            await trio.sleep(1)
            nursery.start_soon(work, "late")
    assert done == {"early": 10, "late": 10}


@pytest.mark.parametrize(("segments", "batch"), [(16, 1), (1, 50)], ids=["segments", "batches"])
async def test_topics_get_equal_turns(sim, subscribe, segments, batch):
    sim.create("big", segments)
    fill(sim, "big", segments, 20, batch)
    fill(sim, "orders", 1, 200)
    async with subscribe(["big", "orders"]) as consumer:
        await trio.sleep(5)
        assert by_topic(await take(consumer, 200)) == {"big": 100, "orders": 100}


async def test_a_topic_that_wakes_is_next_although_the_budget_is_full(sim, subscribe):
    sim.create("big", 4)
    fill(sim, "big", 4, 50, size=10 * KIB)
    async with subscribe(["big", "orders"], max_buffer_bytes=100 * KIB) as consumer:
        await take(consumer, 100)
        await trio.sleep(5)
        fill(sim, "orders", 1, 50, size=KIB)
        await trio.sleep(5)
        assert by_topic(await take(consumer, 2))["orders"] == 1
        # It has saved up no turns while it was idle.
        assert by_topic(await take(consumer, 4))["big"] == 2


async def test_one_busy_segment_among_many_borrows_from_the_idle_ones(sim, tap, subscribe):
    sim.create("wide", 64)
    fill(sim, "wide", 1, 200, size=15 * KIB)
    async with subscribe("wide", max_buffer_bytes=2048 * KIB) as consumer:
        await trio.sleep(5)
        before = len(tap.requests(schema.Flow))
        await take(consumer, 200)
        assert len(tap.requests(schema.Flow)) - before < 70


async def test_many_topics_share_one_budget(sim, subscribe):
    topics = [f"topic-{number}" for number in range(20)]
    for topic in topics:
        sim.create(topic)
        fill(sim, topic, 1, 1)
    async with subscribe(topics, max_buffer_bytes=512 * KIB) as consumer:
        await trio.sleep(5)
        empty = retained_bytes(consumer)
        for topic in topics:
            fill(sim, topic, 1, 20, size=16 * KIB)
        await trio.sleep(5)
        assert retained_bytes(consumer) - empty <= (2 * 512 + 20 * 16) * KIB
        assert set(by_topic(await take(consumer, 420)).values()) == {21}
