"""How a producer keeps its topic, and how it loses it."""

from contextlib import AsyncExitStack, nullcontext

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch import ProducerFencedError
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ProducerAccessMode
from tests.support.raw import open_raw
from tests.support.rivals import assert_fenced, assert_taken, attach_foreign, open_rival, read_all
from tests.support.traffic import send_to_all_keys, stored_values
from tests.support.waiting import until

SHARED, EXCLUSIVE, WAIT, FENCE = ProducerAccessMode


@pytest.fixture
async def holder(client):
    async with client.open_producer("orders", name="billing", access="exclusive") as holder:
        yield holder


def fences(tap):
    """Those that could evict somebody, which a survey of a sealed segment cannot."""
    requests = tap.requests(schema.Producer)
    return [each for each in requests if each.producer_access_mode == FENCE and each.topic_epoch]


async def test_a_fence_fails_each_pending_send_with_what_is_known_of_it(sim, url, tap, client):
    async with client.open_producer("orders", access="exclusive", linger=20) as holder:
        with tap.on_reply(schema.SendReceipt):
            stored = await holder.enqueue(b"stored")
            with trio.move_on_after(0.1):
                await stored.wait()
        unwritten = await holder.enqueue(b"unwritten")
        async with open_rival(url, access="fence"):
            tap.cut()
            await until(lambda: holder.statistics().error)
        with pytest.raises(dagwatch.SendError) as doubt:
            await stored.wait()
        assert (doubt.value.maybe_stored, doubt.value.retryable) == (True, False)
        assert isinstance(doubt.value.__cause__, ProducerFencedError)
        with pytest.raises(ProducerFencedError):
            await unwritten.wait()
    assert stored_values(sim) == [b"stored"]


async def test_an_idle_producer_learns_of_a_fence_within_a_keepalive(url, holder, events):
    async with open_rival(url, access="fence"):
        with trio.fail_after(10.1):
            failed = await events.wait_for(dagwatch.Failed)
    assert isinstance(failed.error, ProducerFencedError)
    await assert_fenced(holder)


async def test_the_loss_of_one_segment_frees_the_others(sim, url, client):
    sim.split("orders", 0)
    async with client.open_producer("orders", access="exclusive") as holder, open_raw(url) as raw:
        await attach_foreign(raw, sim, 1, FENCE)
        await assert_fenced(holder)
        await trio.sleep(0.1)
        assert (await attach_foreign(raw, sim, 2, SHARED)).producer_ready


@pytest.mark.parametrize("access", ["exclusive", "fence"])
async def test_a_reconnect_never_evicts_a_successor(url, tap, client, access):
    async with client.open_producer("orders", name="billing", access=access) as old:
        at_the_open = fences(tap)
        async with open_rival(url, name="billing", access="fence"):
            tap.cut()
            await assert_fenced(old)
    assert fences(tap) == at_the_open


async def test_an_idle_holder_comes_back_after_an_old_one_has_evicted_it_in_vain(sim, url, holder):
    async with open_raw(url) as raw:
        assert "already moved" in (await attach_foreign(raw, sim, 0, FENCE, epoch=1)).message
    await trio.sleep(10.1)
    await assert_taken(url)
    await holder.send(b"")


async def test_a_holder_does_not_wait_for_the_broker_to_drop_its_silent_connection(sim, holder):
    sim.silence()
    await holder.send(b"")  # within `send_timeout`, which is half of that wait


async def test_a_shared_producer_that_got_in_during_an_outage_ends_the_holder(url, tap, holder):
    async with AsyncExitStack() as stack:
        with tap.outage():
            shared = await stack.enter_async_context(open_rival(url))
        await assert_fenced(holder)
        assert "existing shared producers" in holder.statistics().error.reason
        await shared.send(b"")


@pytest.mark.parametrize("mode", [SHARED, EXCLUSIVE])
async def test_a_holder_evicts_another_client_that_was_first_at_a_child(
    sim, url, tap, holder, mode, caplog
):
    async with open_raw(url) as raw:
        with tap.holding(schema.ScalableTopicUpdate):
            sim.split("orders", 0)
            assert (await attach_foreign(raw, sim, 1, mode)).producer_ready
        await holder.send(b"", key="a")
    assert "evicting a producer that was first at a new segment" in caplog.text


async def test_a_holder_that_was_long_away_evicts_nobody_from_a_child(sim, url, tap, holder):
    async with open_raw(url, answer_pings=True) as raw:
        with tap.outage():
            sim.split("orders", 0)
            await attach_foreign(raw, sim, 1, EXCLUSIVE)
            await trio.sleep(11)
        await until(lambda: holder.statistics().error)
        await assert_fenced(holder)
    assert fences(tap) == []


async def test_a_holder_does_not_evict_a_successor_that_was_first_at_the_children(
    sim, url, tap, holder
):
    async with dagwatch.open_client(url) as other, trio.open_nursery() as nursery:

        async def succeed(task_status):
            async with other.open_producer("orders", access="fence") as new:
                task_status.started()
                await assert_fenced(holder)
                await new.send(b"")

        with tap.holding(schema.ScalableTopicUpdate):
            sim.split("orders", 0)
            await nursery.start(succeed)
    assert fences(tap) == []


@pytest.mark.parametrize("changes", [0, 1], ids=["its parent", "a later ancestor"])
async def test_a_producer_that_missed_its_successor_finds_it_on_a_sealed_segment(
    sim, url, tap, holder, changes
):
    with tap.outage():
        if changes:
            sim.split("orders", 0)
        async with open_rival(url, access="fence"):
            pass
        if changes:
            sim.merge("orders", 1, 2)
        else:
            sim.split("orders", 0)
    await assert_fenced(holder)
    assert stored_values(sim) == []


async def test_a_fence_by_another_client_is_found_on_the_sealed_segment(sim, url, holder):
    async with open_raw(url) as raw:
        await attach_foreign(raw, sim, 0, FENCE)  # which raises the epoch by only 1
        sim.split("orders", 0)
        await trio.sleep(0.1)
        await assert_fenced(holder)


@pytest.mark.parametrize("is_pushed", [True, False])
async def test_a_waiter_of_another_client_that_fails_at_the_seal_does_not_end_the_holder(
    sim, url, holder, is_pushed
):
    async with open_raw(url) as raw:
        assert not (await attach_foreign(raw, sim, 0, WAIT)).producer_ready
        with nullcontext() if is_pushed else sim.drop("layouts"):
            sim.split("orders", 0)
            await trio.sleep(0.1)
        await send_to_all_keys(holder, b"")


async def test_a_shared_producer_finds_the_children_of_a_segment_that_is_marked_as_held(
    sim, url, producer
):
    async with open_raw(url) as raw:
        with sim.drop("layouts"):
            sim.split("orders", 0)
            await attach_foreign(raw, sim, 0, EXCLUSIVE)
            await trio.sleep(0.1)
        await producer.send(b"")


async def test_a_holder_takes_an_added_partition_although_an_old_one_was_first(
    sim, url, tap, client
):
    sim.create_classic("events", 1)
    async with (
        dagwatch.open_client(url, keepalive=9.4) as other,
        other.open_producer("events", access="exclusive") as old,
    ):
        await trio.sleep(28.5)  # it counts the partitions at 30 s, and probes at 28.2 and 37.6
        async with client.open_producer("events", access="fence") as new:
            sim.add_partitions("events", 2)
            await trio.sleep(2)
            tap.service.cut()
            await until(lambda: old.statistics().error)
            await send_to_all_keys(new, b"")
            await assert_fenced(old)
    assert {message.segment_id for message in sim.messages("events")} == {0, 1}


async def test_a_holder_takes_a_topic_that_is_created_again(sim, url, holder):
    sim.delete("orders")
    sim.create("orders", 2)
    await send_to_all_keys(holder, b"")
    await assert_taken(url)


async def test_a_fence_during_a_write_keeps_shared_producers_out():
    async with broker_sim.open_simulator(in_memory=True, storage_delay=0.05) as sim:
        sim.create("orders")
        async with open_rival(sim.url, access="exclusive", linger=0) as old:
            receipt = await old.enqueue(b"under way")
            await trio.sleep(0.01)
            with sim.latency(0.002):
                async with open_rival(sim.url, access="fence"):
                    await receipt.wait()
                    with pytest.raises(dagwatch.BrokerError, match="no shared producer"):
                        async with open_rival(sim.url):
                            pass


async def test_a_fence_aborts_the_transaction_of_the_old_holder(sim, url, client, holder):
    with pytest.raises(dagwatch.TransactionAbortedError):  # noqa: PT012
        async with client.open_transaction() as transaction:
            await holder.send(b"old", transaction=transaction)
            async with open_rival(url, access="fence") as new:
                await new.send(b"new")
            await until(lambda: holder.statistics().error)
    await assert_fenced(holder)
    assert await read_all(client, "orders") == [b"new"]
