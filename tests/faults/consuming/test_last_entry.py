"""A broker can leave a read waiting for an entry that it stored in the moment of the seal."""

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from tests.support.tap import open_tap
from tests.support.waiting import take, until, values


@pytest.mark.parametrize("kind", ["queue", "stream", "checkpoint"])
async def test_a_last_entry_that_is_never_sent_is_fetched(sim, tap, client, kind):
    arguments = ["orders"] if kind == "checkpoint" else ["orders", "s"]
    async with getattr(client, f"open_{kind}_consumer")(*arguments) as consumer:
        with tap.on_reply(schema.Message):
            sim.append("orders", 0, [b"last"])
            sim.rebucket("orders", 0, 1)
            await trio.sleep(1)
        with trio.fail_after(11):
            assert values(await take(consumer, 1, ack=kind != "checkpoint")) == [b"last"]


def subscriptions_to_the_parent(tap):
    return [
        each for each in tap.requests(schema.Subscribe) if each.durable and each.topic[-2:] == "-0"
    ]


async def test_a_segment_that_waits_for_the_application_is_left_alone(sim, tap, consumer):
    sim.append("orders", 0, [b"slow"])
    await take(consumer, 1, ack=False)
    sim.rebucket("orders", 0, 1)
    await trio.sleep(60)
    assert len(subscriptions_to_the_parent(tap)) == 1


async def test_a_segment_that_waits_for_a_peer_is_attached_only_once_more(
    sim, tap, client, consumer
):
    sim.append("orders", 0, [b"slow"])
    await take(consumer, 1, ack=False)
    async with client.open_queue_consumer("orders", "work"):
        sim.rebucket("orders", 0, 1)
        await until(lambda: len(subscriptions_to_the_parent(tap)) == 3)
        await trio.sleep(60)
        assert len(subscriptions_to_the_parent(tap)) == 3


@pytest.mark.parametrize("kind", ["queue", "stream", "checkpoint"])
async def test_a_partitions_last_entry_is_fetched_if_its_seal_follows_the_layout(kind):
    arguments = ["old"] if kind == "checkpoint" else ["old", "s"]
    async with (
        broker_sim.open_simulator(in_memory=True, push_delay=2) as sim,
        open_tap(sim.pulsar_url) as tap,
        dagwatch.open_client(tap.url) as client,
    ):
        sim.create_classic("old", 1)
        sim.migrate("old")
        async with getattr(client, f"open_{kind}_consumer")(*arguments) as consumer:
            with tap.on_reply(schema.Message):
                sim.append("old", 0, [b"last"])
                await trio.sleep(3)
            with trio.fail_after(11):
                assert values(await take(consumer, 1, ack=kind != "checkpoint")) == [b"last"]


async def test_a_migrated_partition_that_waits_for_a_peer_is_attached_only_once_more(
    sim, tap, client
):
    sim.create_classic("old", 1)
    sim.append("old", 0, [b"slow"])
    sim.migrate("old")
    async with client.open_queue_consumer("old", "work") as consumer:
        await take(consumer, 1, ack=False)
        async with client.open_queue_consumer("old", "work"):
            await trio.sleep(60)
            to_the_partition = subscriptions_to_the_parent(tap)
    assert len([each for each in to_the_partition if each.topic.startswith("persistent:")]) == 3
