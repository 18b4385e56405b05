"""The simulator shares a schema with our client, so only Pulsar's own client can vouch for it."""

from contextlib import suppress

import pytest
import trio

import broker_sim
from tests.support.java import open_java, run_java
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.pulsar

TOPIC = "topic://public/default/orders"
KEYS = 16


def open_consumer(sim, mode, *options):
    usual = ["--mode", mode, "--subscription", mode, "--idle", PATIENCE]
    return open_java("consume", sim.pulsar_url, TOPIC, *usual, *options)


def open_producer(sim):
    options = ["--count", 100_000, "--keys", KEYS, "--rate", 200, "--size", 0, "--send-timeout", 0]
    return open_java("produce", sim.pulsar_url, TOPIC, *options)


def stored(sim):
    return {int(message.value) for message in sim.messages("orders")}


def received(consumer):
    """In the order in which each first came."""
    return list(dict.fromkeys(map(int, consumer.values)))


async def flows(sim, *consumers):
    """Wait until each key has a newly stored message, and each consumer has all up to there."""
    before = stored(sim)
    await until(lambda: len({n % KEYS for n in stored(sim) - before}) == KEYS)
    due = stored(sim)
    for consumer in consumers:
        await has_all(consumer, due)


async def has_all(consumer, due):
    with suppress(trio.TooSlowError):
        await consumer.wait_until(lambda: due.issubset(received(consumer)))
    assert due.difference(received(consumer)) == set(), consumer.arguments


def is_in_key_order(numbers):
    return sorted(numbers, key=lambda n: n % KEYS) == sorted(numbers, key=lambda n: (n % KEYS, n))


async def test_java_produces_and_consumes_in_each_mode_through_changes_and_cuts():
    def crash(broker=None):
        with sim.outage(broker):
            pass

    async with broker_sim.open_simulator(brokers=3, deduplication=True, drain_poll=0.1) as sim:
        sim.create("orders")
        async with open_consumer(sim, "queue") as queue:
            async with open_producer(sim) as producer:
                async with (
                    open_consumer(sim, "stream") as stream,
                    open_consumer(sim, "checkpoint") as checkpoint,
                ):
                    await flows(sim, queue, stream, checkpoint)
                    for event in [
                        lambda: sim.split("orders", 0),
                        lambda: crash(1),
                        lambda: sim.merge("orders", 1, 2),
                        lambda: sim.unload("orders"),
                        crash,
                    ]:
                        event()
                        await flows(sim, queue, stream, checkpoint)
                # Those two cannot take a seal together with a cut, on Pulsar either. The stream
                # never repeats a lost last ack, so its parent never drains; and the checkpoint
                # consumer skips the rest of a segment that is sealed on an empty ledger.
                with sim.outage():
                    sim.split("orders", 3)
                await flows(sim, queue)
            await has_all(queue, stored(sim))
            await until(lambda: sim.backlog("orders", "queue") == 0)

        assert stored(sim) == set(range(producer.summary["sent"]))
        assert {message.segment_id for message in sim.messages("orders")} == set(range(6))
    assert is_in_key_order(received(stream))
    assert is_in_key_order(received(checkpoint))


@pytest.mark.parametrize("compression", ["lz4", "zlib", "zstd", "snappy"])
async def test_the_simulator_reads_each_of_javas_compressions(compression):
    async with broker_sim.open_simulator() as sim:
        options = ["--count", 4, "--size", 6000, "--compression", compression]
        await run_java("produce", sim.pulsar_url, TOPIC, *options)
        stored = {(message.key, message.value) for message in sim.messages("orders")}
    assert stored == {(f"k{n}", (b"%d " % n).ljust(6000, b"x")) for n in range(4)}


async def test_java_commits_and_aborts_transactions():
    async with broker_sim.open_simulator() as sim:
        sim.create("orders", segments=2)
        # One send at a time, since Java drops its connection if receipts come out of order.
        options = ["--count", 6, "--txn", 3, "--window", 1, "--size", 0]
        await run_java("produce", sim.pulsar_url, TOPIC, *options, "--prefix", "9", "--abort")
        await run_java("produce", sim.pulsar_url, TOPIC, *options)
        assert sorted(int(message.value) for message in sim.messages("orders")) == list(range(6))
        assert sim.open_transactions == 0
