"""Seeks that meet an outage, a slow segment or a change of members."""

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.waiting import take, until

ALL = [b"parent", b"child"]


async def read(consumer, count=2):
    received = [(await take(consumer, 1))[0].value for _ in range(count)]
    await consumer.commit()
    return received


@pytest.fixture
async def member(sim, client):
    """It has read a parent and its only child, and the controller has seen the parent drained."""
    async with client.open_stream_consumer("orders", "s", name="b") as member:
        sim.append("orders", 0, [b"parent"], keys=["k"])
        sim.rebucket("orders", 0, 1)
        sim.append("orders", 1, [b"child"], keys=["k"])
        assert await read(member) == ALL
        await trio.sleep(60)
        yield member


async def test_a_seek_while_the_member_is_cut_off_is_replayed_in_order(sim, tap, member):
    with tap.outage():
        await trio.sleep(1)
        sim.seek("orders", "s", "earliest")
    assert await read(member) == ALL


@pytest.mark.parametrize(("lag", "order"), [(0.5, ALL), (10, ALL[::-1])])
async def test_a_seek_that_reaches_the_parent_late_is_noticed(sim, member, lag, order):
    async def rewind_the_parent():
        await trio.sleep(lag)
        sim._log("orders", 0).seek("s", 0)

    sim._log("orders", 1).seek("s", 0)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rewind_the_parent)
        await until(lambda: not member._topics[0].segment_consumers[1].is_attached)
        assert await read(member) == order


async def test_a_member_that_joins_during_a_replay_waits_for_the_parent(sim, client, member):
    sim.seek("orders", "s", "earliest")
    (in_hand,) = await take(member, 1, ack=False)
    assert "waits for its parent 0, which was rewound" in member.statistics().waiting_for
    async with client.open_stream_consumer("orders", "s", name="a") as newcomer:
        await trio.sleep(60)
        assert newcomer.receive_nowait() is None
        assert "parent 0, which may have been rewound" in newcomer.statistics().waiting_for
        member.ack(in_hand)
        assert await read(newcomer, 1) == [b"child"]


async def test_an_ack_from_before_a_seek_into_the_parent_is_void(sim, member):
    sim.seek("orders", "s", "earliest")
    assert await read(member, 1) == [b"parent"]
    await take(member, 1)  # and its ack is not sent yet
    sim.seek("orders", "s", "earliest")
    assert [(await take(member, 1))[0].value for _ in ALL] == ALL
    with pytest.raises(dagwatch.CommitError, match="rewound"):
        await member.commit()


async def test_a_late_ack_of_its_first_entry_does_not_put_a_child_before_its_parent(
    sim, tap, member
):
    sim.append("orders", 1, [b"next"], keys=["k"])
    assert await read(member, 1) == [b"next"]
    sim.seek("orders", "s", "earliest")
    assert await read(member, 1) == [b"parent"]
    (child,) = await take(member, 1, ack=False)
    await trio.sleep(60)
    with tap.outage():
        await trio.sleep(1)
        member.ack(child)
        sim.seek("orders", "s", "earliest")
    assert await read(member) == [b"parent", b"next"]


async def test_a_trimmed_child_is_replayed_after_its_parent(sim, member):
    sim.rollover("orders", 1)
    sim.append("orders", 1, [b"next"], keys=["k"])
    assert await read(member, 1) == [b"next"]
    sim.trim("orders", 1, keep=1)
    sim.seek("orders", "s", "earliest")
    assert await read(member) == [b"parent", b"next"]


async def test_an_unload_is_not_taken_for_a_seek(sim, member, events):
    sim.append("orders", 1, [b"acked"], keys=["k"])
    sim.append("orders", 1, [b"next"], keys=["k"])
    await take(member, 1)
    events.clear()
    sim.unload("orders")
    began = trio.current_time()
    await until(lambda: not member._topics[0].segment_consumers[1].is_attached)
    assert await read(member, 1) == [b"next"]
    assert trio.current_time() - began < 0.5
    await trio.sleep(60)
    assert events == []


async def test_a_parent_that_cannot_be_checked_does_not_stop_a_child_that_is_under_way(
    sim, member, events
):
    with sim.storage_failure("orders", 0):
        sim.unload("orders", 1)
        sim.append("orders", 1, [b"next"], keys=["k"])
        assert await read(member, 1) == [b"next"]
        await trio.sleep(60)
        assert member.statistics().waiting_for is None
    assert not events.of(dagwatch.Disconnected)


async def test_an_active_segment_is_never_asked_for_its_last_message(sim, tap, member):
    """With transactions on, a broker would then give that answer to Java's readers for good."""
    sim.seek("orders", "s", "earliest")
    await read(member)
    sim.unload("orders")
    await trio.sleep(60)
    segments = {each.consumer_id: each.topic for each in tap.requests(schema.Subscribe)}
    asked = {segments[each.consumer_id] for each in tap.requests(schema.GetLastMessageId)}
    assert asked == {"segment://public/default/orders/0000-ffff-0"}


@pytest.mark.parametrize("is_cut_off", [False, True])
async def test_a_queue_comes_back_to_a_parent_that_it_has_left(sim, tap, consumer, is_cut_off):
    sim.append("orders", 0, [b"parent"])
    sim.rebucket("orders", 0, 1)
    sim.append("orders", 1, [b"child"])
    await read(consumer)
    await trio.sleep(60)
    if is_cut_off:
        tap.cut()
    sim.seek("orders", "work", "earliest")
    with trio.fail_after(2):
        assert set(await read(consumer)) == set(ALL)


async def test_a_queue_notices_a_seek_between_a_parents_end_and_the_layout(sim, consumer):
    sim.append("orders", 0, [b"parent"])
    await read(consumer, 1)
    with sim.delay("layouts"):
        sim.rebucket("orders", 0, 1)
        await until(lambda: consumer._topics[0].segment_consumers[0].is_finished)
        sim.seek("orders", "work", "earliest")
    with trio.fail_after(2):
        assert await read(consumer, 1) == [b"parent"]


async def test_a_later_consumer_of_a_drained_segment_sees_no_gap_when_it_is_pruned(
    sim, client, events
):
    sim.split("orders", 0)
    for _ in range(2):  # the broker tells only the first of the end
        async with client.open_queue_consumer("orders", "work"):
            await trio.sleep(1)
    async with client.open_queue_consumer("orders", "work"):
        await trio.sleep(1)
        sim.prune("orders", 0)
        await trio.sleep(1)
    assert not events.of(dagwatch.Gap)


async def test_a_seek_that_reaches_a_parent_late_is_noticed_while_the_member_still_holds_that(
    sim, client
):
    async with client.open_stream_consumer("orders", "s") as member:
        sim.append("orders", 0, [b"parent"])
        sim.rebucket("orders", 0, 1)
        sim.append("orders", 1, [b"child"])
        await read(member)
        sim._log("orders", 1).seek("s", 0)
        await trio.sleep(0.5)
        assert member.receive_nowait() is None
        sim._log("orders", 0).seek("s", 0)
        assert await read(member) == ALL


async def test_a_limit_on_consumers_does_not_hide_that_a_peer_replays_the_parent(
    sim, client, member
):
    sim.set_policies("public/default", max_consumers_per_topic=1)
    sim.seek("orders", "s", "earliest")
    (in_hand,) = await take(member, 1, ack=False)
    async with client.open_stream_consumer("orders", "s", name="a") as newcomer:
        await trio.sleep(30)
        assert newcomer.receive_nowait() is None
        member.ack(in_hand)
        assert await read(newcomer, 1) == [b"child"]


async def test_a_parent_whose_storage_is_lost_does_not_stop_a_new_member_for_good(
    sim, client, member, caplog
):
    await member.aclose()
    async with client.open_stream_consumer("orders", "s", name="z"):  # so the controller remembers
        await trio.sleep(10)
        with sim.storage_failure("orders", 0):
            sim.unload("orders", 1)
            sim.append("orders", 1, [b"next"])
            async with client.open_stream_consumer("orders", "s", name="a") as newcomer:
                await trio.sleep(30)
                assert "waits for its parent 0" in newcomer.statistics().waiting_for
                assert await read(newcomer, 1) == [b"next"]
    assert "could not be checked" in caplog.text


async def test_the_unsent_ack_of_a_skipped_entry_does_not_make_an_unload_look_like_a_seek(
    sim, client
):
    sim.append("orders", 0, [b"corrupt"])
    sim.append("orders", 0, [b"sound"])
    sim.corrupt("orders", 0, 0)
    async with client.open_stream_consumer("orders", "s", on_corrupt="skip") as member:
        await take(member, 1)
        sim.unload("orders")
        await trio.sleep(5)
        await member.commit()
        assert (member.receive_nowait(), sim.backlog("orders", "s")) == (None, 0)


async def test_a_parent_that_other_members_share_is_not_taken_to_be_drained(sim, tap, member):
    words = "Subscription is of different type"

    def refuse_the_parent(line, frame):
        if frame.command.topic.endswith("-0"):
            request_id, code = frame.command.request_id, ServerError.ConsumerBusy
            line.to_client(schema.Error(request_id=request_id, error=code, message=words))
        else:
            line.to_broker(frame)

    with tap.on_request(schema.Subscribe, refuse_the_parent):
        sim.seek("orders", "s", "earliest")
        await trio.sleep(60)
        assert member.receive_nowait() is None
    assert await read(member) == ALL


async def test_a_partition_that_an_operator_peeks_at_is_not_taken_to_be_drained(sim, tap, client):
    def refuse_the_first_check(line, frame):
        if frame.command.topic.startswith("persistent:") and frame.command.durable and not refused:
            refused.append(request_id := frame.command.request_id)
            code, words = ServerError.ConsumerBusy, "Subscription is of different type"
            line.to_client(schema.Error(request_id=request_id, error=code, message=words))
        else:
            line.to_broker(frame)

    refused = []
    sim.create_classic("old")
    async with client.open_stream_consumer("old", "s") as member:
        sim.append("old", 0, [b"parent"], keys=["k"])
        sim.migrate("old")
        sim.append("old", 1, [b"child"], keys=["k"])
        assert await read(member) == ALL
        await trio.sleep(60)
        with tap.on_request(schema.Subscribe, refuse_the_first_check):
            sim.seek("old", "s", "earliest")
            assert await read(member) == ALL
    assert refused


async def test_a_parent_that_a_late_ack_drains_again_does_not_hide_its_own_rewound_parent(
    sim, member
):
    sim.rebucket("orders", 1, 2)
    sim.append("orders", 2, [b"late"], keys=["k"])
    (late,) = await take(member, 1, ack=False)
    await trio.sleep(60)
    with sim.outage():  # after which the controller assigns the oldest segment, not the one held
        await trio.sleep(1)
        member.ack(late)
        sim.rebucket("orders", 2, 3)
        sim.append("orders", 3, [b"newest"], keys=["k"])
        sim.seek("orders", "s", "earliest")
    assert (await read(member, 3))[-2:] == [b"child", b"newest"]
