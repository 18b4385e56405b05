"""Pushes that never come, and acks that are never accepted, on connections that stay alive."""

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.waiting import take, values


@pytest.mark.parametrize("kind", ["queue", "stream", "checkpoint"])
@pytest.mark.parametrize("before", [[], [b"before"]], ids=["empty", "read"])
async def test_a_consumer_reads_the_children_of_a_split_whose_layout_is_lost(
    sim, client, kind, before
):
    subscription = [] if kind == "checkpoint" else ["work"]
    async with getattr(client, f"open_{kind}_consumer")("orders", *subscription) as consumer:
        if before:
            sim.append("orders", 0, before)
            await take(consumer, 1, ack=bool(subscription))
        with sim.drop("layouts"):
            sim.split("orders", 0)
            sim.append("orders", 2, [b"after"])
            assert values(await take(consumer, 1, ack=False)) == [b"after"]


async def test_an_idle_member_reads_a_segment_that_only_its_assignment_names(sim, client):
    sim.rebucket("orders", 0, 1)
    async with (
        client.open_stream_consumer("orders", "work", name="a"),
        client.open_stream_consumer("orders", "work", name="b") as idle,
    ):
        await trio.sleep(10)
        with sim.drop("layouts"):
            sim.split("orders", 1)
            sim.append("orders", 3, [b"after"])
            assert values(await take(idle, 1)) == [b"after"]


async def test_an_end_that_no_layout_ever_explains_causes_ever_fewer_lookups(sim, tap, client):
    async with client.open_stream_consumer("orders", "work"):
        consumer_id = tap.requests(schema.Subscribe)[-1].consumer_id
        tap.data.to_client(schema.ReachedEndOfTopic(consumer_id=consumer_id))
        await trio.sleep(300)
    await trio.sleep(3000)
    assert len(tap.requests(schema.ScalableTopicLookup)) == 1 + 8


@pytest.mark.parametrize("kind", ["queue", "stream"])
async def test_an_ack_that_is_always_refused_is_given_up_and_blocks_nothing(sim, tap, client, kind):
    sim.append("orders", 0, [b"first"])
    async with getattr(client, f"open_{kind}_consumer")("orders", "work") as consumer:
        await take(consumer, 1)
        with tap.refusing_requests(schema.Ack, ServerError.UnknownError):
            with pytest.raises(dagwatch.CommitError, match="keeps refusing"):
                await consumer.commit()
            await trio.sleep(100)
        assert len(tap.requests(schema.Ack)) == 5
        sim.append("orders", 0, [b"second"])
        assert values(await take(consumer, 2)) == [b"first", b"second"]
        await consumer.commit()
    assert sim.backlog("orders", "work") == 0


async def test_an_ack_that_is_refused_a_few_times_is_sent_again(sim, consumer):
    sim.append("orders", 0, [b"first"])
    await take(consumer, 1)
    for _ in range(4):
        sim.refuse_next("ack")
    await consumer.commit()
    assert (sim.backlog("orders", "work"), consumer.receive_nowait()) == (0, None)
