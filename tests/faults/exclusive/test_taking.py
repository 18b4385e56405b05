"""How a producer comes to hold a topic."""

import itertools
from contextlib import nullcontext

import pytest
import trio

import dagwatch
from dagwatch import ProducerFencedError
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ProducerAccessMode, ServerError
from tests.support.raw import open_raw
from tests.support.rivals import assert_fenced, assert_taken, attach_foreign, open_rival
from tests.support.traffic import KEYS, stored_values
from tests.support.waiting import until


def takes(tap):
    return [request for request in tap.requests(schema.Producer) if request.topic_epoch]


async def test_segments_are_taken_in_ring_order_under_one_epoch(sim, tap, client):
    sim.split("orders", 0)
    sim.split("orders", 1)
    async with client.open_producer("orders", access="exclusive"):
        assert [request.producer_name[-1] for request in takes(tap)] == ["3", "4", "2"]
        assert len({request.topic_epoch for request in takes(tap)}) == 1


def refuse_segment_2(line, frame):
    """As if a rival had attached to it just after the survey."""
    command = frame.command
    if command.topic_epoch and command.producer_name.endswith("-seg-2"):
        reason, code = "Topic has existing shared producers", ServerError.ProducerFenced
        line.to_client(schema.Error(request_id=command.request_id, error=code, message=reason))
    else:
        line.to_broker(frame)


async def test_a_refusal_of_the_last_segment_gives_all_back(sim, url, tap, client):
    async def wait():
        async with client.open_producer("orders", access="wait"):
            pass

    sim.split("orders", 0)
    async with trio.open_nursery() as nursery:
        with tap.on_request(schema.Producer, refuse_segment_2):
            nursery.start_soon(wait)
            await until(lambda: len(takes(tap)) == 2)
            await trio.sleep(0.1)
            async with open_rival(url, access="exclusive"):
                pass


async def test_a_refused_rival_raises_no_epoch_of_a_segment_that_the_holder_is_away_from(
    sim, url, tap, client
):
    sim.split("orders", 0)
    async with client.open_producer("orders", access="exclusive") as holder:
        with tap.holding(schema.LookupResponse):
            sim.unload("orders", 1)
            await assert_taken(url)
        await holder.send(b"", key="a")


async def test_shared_producers_refuse_exclusive_hold_up_wait_and_yield_to_fence(
    sim, url, client, events
):
    async with client.open_producer("orders") as shared:
        await assert_taken(url)
        with trio.move_on_after(5) as waiting:
            async with open_rival(url, access="wait"):
                pass
        assert waiting.cancelled_caught
        async with open_rival(url, name="holder", access="fence"):
            with pytest.raises(dagwatch.SendError, match=r"holder.*no shared producer"):
                await shared.send(b"refused")
            assert "existing exclusive producer: holder" in shared.statistics().waiting_for
            assert events.of(dagwatch.Disconnected)
            assert not shared.statistics().connected
        await until(lambda: shared.statistics().connected)
        await shared.send(b"admitted")
    assert stored_values(sim) == [b"admitted"]


@pytest.mark.parametrize("access", ["exclusive", "fence"])
@pytest.mark.parametrize("change", ["none", "split"])
async def test_a_successor_wins_although_its_clock_is_behind(
    sim, url, tap, client, set_clock, access, change
):
    set_clock(+24)
    async with client.open_producer("orders", access="exclusive") as old:
        set_clock(-24)
        with tap.outage():
            if change == "split":
                sim.split("orders", 0)
            async with open_rival(url, access=access) as new:
                await new.send(b"new")
        await assert_fenced(old)
    assert stored_values(sim) == [b"new"]


async def test_a_fence_learns_the_epoch_of_a_holder_whose_clock_is_ahead(url, client, set_clock):
    set_clock(+24)
    async with client.open_producer("orders", access="exclusive") as old:
        set_clock(0)
        async with open_rival(url, access="fence") as new:
            await assert_fenced(old)
            await new.send(b"")


@pytest.mark.parametrize("access", ["exclusive", "fence"])
async def test_of_producers_that_open_together_exactly_one_keeps_the_topic(sim, url, access):
    async def contend():
        try:
            async with open_rival(url, "wide", access=access) as rival:
                await trio.sleep(30)
                await rival.enqueue_many([b""] * len(KEYS), keys=KEYS)
        except ProducerFencedError:
            pass

    sim.create("wide", 4)
    with sim.latency(0.02):
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(contend)
    assert len(sim.messages("wide")) == len(KEYS)


async def test_waiters_take_their_turns_with_all_segments(sim, url):
    async def take_a_turn(name):
        async with open_rival(url, "wide", access="wait") as waiter:
            for key in KEYS:
                await waiter.send(name, key=key)

    sim.create("wide", 4)
    with sim.latency(0.02), trio.fail_after(120):
        async with trio.open_nursery() as nursery:
            for name in (b"a", b"b", b"c"):
                nursery.start_soon(take_a_turn, name)
    assert len(sim.messages("wide")) == 3 * len(KEYS)


@pytest.mark.parametrize("fail_fast", [True, False])
async def test_a_waiter_waits_through_outages_and_layout_changes_and_says_for_whom(
    sim, url, fail_fast
):
    async def wait():
        async with client.open_producer("orders", access="wait") as waiter:
            await waiter.send(b"waiter", key="a")

    async with (
        dagwatch.open_client(url, fail_fast=fail_fast) as client,
        trio.open_nursery() as nursery,
        open_rival(url, name="holder", access="exclusive") as holder,
    ):
        nursery.start_soon(wait)
        await trio.sleep(41)  # longer than any other open may take
        for fault in (sim.cut, lambda: sim.split("orders", 0), lambda: sim.unload("orders")):
            fault()
            await trio.sleep(5)
        state = client.statistics()
        assert "it waits for the exclusive producer 'holder-" in state.waiting_for
        assert state.stalled_for < 1  # a standby is healthy
        await holder.send(b"holder", key="a")
    assert stored_values(sim) == [b"holder", b"waiter"]


async def test_a_waiter_leaves_the_topic_to_a_holder_that_is_away_for_a_second(
    sim, url, tap, client
):
    async def wait():
        async with open_rival(url, access="wait"):
            pass

    async with (
        trio.open_nursery() as nursery,
        client.open_producer("orders", access="exclusive") as holder,
    ):
        nursery.start_soon(wait)
        for _ in range(2):
            await trio.sleep(3)
            with tap.holding(schema.LookupResponse):
                sim.unload("orders")
                await trio.sleep(1.2)
            await holder.send(b"")


async def test_a_new_waiter_leaves_the_topic_to_a_holder_that_is_reconnecting(
    sim, url, tap, client
):
    async def wait():
        async with open_rival(url, access="wait"):
            pass

    async with (
        trio.open_nursery() as nursery,
        client.open_producer("orders", access="exclusive") as holder,
    ):
        with tap.holding(schema.LookupResponse):
            sim.unload("orders")
            nursery.start_soon(wait)
            await trio.sleep(1.2)
        await holder.send(b"")


async def test_a_newcomer_leaves_fresh_children_to_the_holder_of_their_parent(
    sim, url, tap, client
):
    async with (
        client.open_producer("orders", access="exclusive") as holder,
        trio.open_nursery() as nursery,
    ):
        with tap.holding(schema.ScalableTopicUpdate):
            sim.split("orders", 0)
            nursery.start_soon(assert_taken, url)
            await trio.sleep(0.9)
        await holder.send(b"")


async def test_closing_the_client_ends_a_wait(url):
    async def wait():
        with pytest.raises(dagwatch.ClosedError):
            async with client.open_producer("orders", access="wait"):
                pass

    async with open_rival(url, access="exclusive"), trio.open_nursery() as nursery:
        async with dagwatch.open_client(url) as client:
            nursery.start_soon(wait)
            await trio.sleep(1)


async def test_a_waiter_fails_if_its_topic_is_missing_or_is_deleted(sim, url):
    async def wait(topic):
        with pytest.raises(dagwatch.TopicNotFoundError):
            async with open_rival(url, topic, access="wait"):
                pass

    await wait("missing")
    async with open_raw(url) as raw, trio.open_nursery() as nursery:
        await attach_foreign(raw, sim, 0, ProducerAccessMode.EXCLUSIVE)
        nursery.start_soon(wait, "orders")
        await trio.sleep(5)
        sim.delete("orders")


@pytest.mark.parametrize("is_taken", [True, False])
async def test_without_fail_fast_nothing_is_written_until_the_topic_is_held(sim, tap, is_taken):
    sim.split("orders", 0)
    with tap.on_request(schema.Producer, refuse_segment_2) if is_taken else nullcontext():
        async with (
            dagwatch.open_client(tap.url, fail_fast=False) as client,
            client.open_producer("orders", access="exclusive") as producer,
        ):
            with pytest.raises(ProducerFencedError) if is_taken else nullcontext():
                await producer.send(b"early", key="a")
    assert stored_values(sim) == ([] if is_taken else [b"early"])


@pytest.mark.parametrize("access", ["shared", "exclusive", "wait", "fence"])
async def test_an_open_does_not_believe_a_sealed_segment_that_is_still_marked_as_held(
    sim, url, tap, client, access
):
    async def open_and_send():
        with trio.fail_after(40):
            async with client.open_producer("orders", access=access) as producer:
                await producer.send(b"")

    async with open_raw(url) as raw, trio.open_nursery() as nursery:
        with tap.holding(schema.LookupResponse) as held:
            nursery.start_soon(open_and_send)
            await until(lambda: held)
            with sim.drop("layouts"):
                sim.split("orders", 0)
                await trio.sleep(0.1)
            await attach_foreign(raw, sim, 0, ProducerAccessMode.EXCLUSIVE)
    assert sim.messages("orders")[0].segment_id != 0


async def test_refused_opens_share_one_connection(url, tap, client):
    async with open_rival(url, access="exclusive"):
        for _ in range(3):
            with pytest.raises(ProducerFencedError):
                async with client.open_producer("orders", access="exclusive"):
                    pass
    assert sum(line.carries_data for line in tap.lines) == 1


async def test_producers_that_follow_each_other_use_one_connection(tap, client):
    for _ in range(5):
        async with client.open_producer("orders", access="exclusive") as producer:
            await producer.send(b"")
    assert sum(line.carries_data for line in tap.lines) == 2  # the other is for surveys


async def test_the_first_segment_does_not_time_out_while_the_others_are_taken(sim, url):
    sim.create("wide", 8)
    with sim.latency(0.2):
        async with (
            dagwatch.open_client(url, request_timeout=2) as client,
            client.open_producer("wide", access="exclusive") as producer,
        ):
            await producer.send(b"")


@pytest.mark.parametrize("access", ["exclusive", "fence"])
async def test_an_open_that_is_cancelled_leaves_no_segment_held(sim, url, client, access):
    sim.split("orders", 0)
    for trips in itertools.count(1):
        async with open_rival(url) if access == "fence" else nullcontext():
            with sim.latency(0.05), trio.move_on_after(trips * 0.1 - 0.02) as scope:
                async with client.open_producer("orders", access=access):
                    scope.deadline += 60
        await until(lambda: not any(log.producers for log in sim._cluster.logs.values()))
        if not scope.cancelled_caught:
            break
    assert trips > 5
