"""The simulator shares a schema with our client, so only Pulsar's own client can vouch for it."""

from contextlib import AsyncExitStack

import pytest

import broker_sim
from tests.support.java import open_java, run_java
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.pulsar

TOPIC = "topic://public/default/orders"
KEYS = 16
MODES = ["queue", "stream", "checkpoint"]


def open_consumer(sim, mode, *options):
    usual = ["--mode", mode, "--subscription", mode, "--idle", PATIENCE]
    return open_java("consume", sim.pulsar_url, TOPIC, *usual, *options)


def open_producer(sim, *options):
    usual = ["--count", 100_000, "--keys", KEYS, "--rate", 200, "--size", 0, "--send-timeout", 0]
    return open_java("produce", sim.pulsar_url, TOPIC, *usual, "--receipts", *options)


def numbers(*consumers):
    """In the order in which each first came."""
    return list(dict.fromkeys(int(value) for each in consumers for value in each.values))


async def flows(producer, *consumers):
    """Wait until a round of messages sent after this call has reached every consumer."""
    first = len(producer.lines) + KEYS
    await producer.wait_until(lambda: len(producer.lines) >= first + KEYS)
    for consumer in consumers:
        await has_all(consumer, first + KEYS)


async def has_all(consumer, count):
    await consumer.wait_until(lambda: set(numbers(consumer)).issuperset(range(count)))


def is_in_key_order(sequence):
    return sorted(sequence, key=lambda n: n % KEYS) == sorted(sequence, key=lambda n: (n % KEYS, n))


async def test_java_produces_and_consumes_in_each_mode_through_changes_and_cuts():
    async with (
        broker_sim.open_simulator(brokers=3, deduplication=True, drain_poll=0.1) as sim,
        AsyncExitStack() as stack,
    ):
        sim.create("orders")
        consumers = [await stack.enter_async_context(open_consumer(sim, mode)) for mode in MODES]
        async with open_producer(sim) as producer:
            await flows(producer, *consumers)
            sim.split("orders", 0)
            await flows(producer, *consumers)
            with sim.outage(1):
                pass
            await flows(producer, *consumers)
            sim.merge("orders", 1, 2)
            await flows(producer, *consumers)
            sim.unload("orders")
            await flows(producer, *consumers)
            with sim.outage():
                sim.split("orders", 3)
            await flows(producer, *consumers)
        sent = producer.summary["sent"]
        for consumer in consumers:
            await has_all(consumer, sent)
        await until(lambda: sim.backlog("orders", "queue") == sim.backlog("orders", "stream") == 0)
        stored = sim.messages("orders")

    assert {int(message.value) for message in stored} == set(range(sent))
    assert {message.segment_id for message in stored} == set(range(6))
    _, stream, checkpoint = consumers
    assert is_in_key_order(numbers(stream))
    assert is_in_key_order(numbers(checkpoint))


@pytest.mark.parametrize("compression", ["lz4", "zlib", "zstd", "snappy"])
async def test_the_simulator_reads_each_of_javas_compressions(compression):
    async with broker_sim.open_simulator() as sim:
        options = ["--count", 4, "--size", 6000, "--compression", compression]
        await run_java("produce", sim.pulsar_url, TOPIC, *options)
        stored = {(message.key, message.value) for message in sim.messages("orders")}
    assert stored == {(f"k{n}", (b"%d " % n).ljust(6000, b"x")) for n in range(4)}
