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


async def test_a_lost_receipt_is_noticed_although_later_ones_keep_coming(sim, client):
    async with client.open_producer("orders", send_timeout=None) as producer:
        with sim.drop("send_receipts"):
            await producer.enqueue(b"unconfirmed")
            await trio.sleep(1)
        for _ in range(40):
            await producer.send(b"later")
            await trio.sleep(1)
        assert producer.statistics().sent == 41


async def test_a_send_stays_in_doubt_if_its_sealed_segment_has_an_unreadable_entry(sim, client):
    async with client.open_producer("orders", send_timeout=5) as producer:
        await producer.send(b"confirmed")
        with sim.drop("send_receipts"):
            receipt = await producer.enqueue(b"stored")
            await trio.sleep(1)
        sim.corrupt("orders", 0)
        sim.rebucket("orders", 0, 1)
        with sim.storage_failure("orders", 1), pytest.raises(dagwatch.SendError) as failure:
            await receipt.wait()
    assert failure.value.maybe_stored


async def test_a_resent_copy_does_not_prove_that_a_trimmed_send_was_never_stored(sim, client):
    async with client.open_producer("orders", send_timeout=10) as producer:
        with sim.drop("send_receipts"):
            for value in (b"first", b"second"):
                receipt = await producer.enqueue(value)
                await trio.sleep(1)
            sim.trim("orders", 0)
            sim.cut()
            while not sim._log("orders", 0).storage._under_way:  # noqa: ASYNC110
                await trio.sleep(0.0005)
            # Of the two resends, the broker stores only the first.
            del sim._log("orders", 0).storage._under_way[1:]
            await trio.sleep(1)
        assert values(sim.messages("orders")) == [b"first"]
        sim.rebucket("orders", 0, 1)
        with sim.storage_failure("orders", 1), pytest.raises(dagwatch.SendError) as failure:
            await receipt.wait()
    assert failure.value.maybe_stored
