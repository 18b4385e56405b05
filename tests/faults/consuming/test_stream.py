from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError, SubType
from tests.support.groups import Group
from tests.support.tap import open_tap
from tests.support.traffic import KEYS, assert_keys_in_order, segment_of, send_to_all_keys
from tests.support.waiting import Events, buffered, take, until, values


@pytest.fixture
async def consumer(client):
    async with client.open_stream_consumer("orders", "work", name="a") as consumer:
        yield consumer


@pytest.fixture
def peer(sim, url):
    """Another member, on a client that does not cross the tap."""

    @asynccontextmanager
    async def open_peer(topic="orders", name="b", **options):
        async with (
            dagwatch.open_client(url, admin_url=sim.admin_url) as client,
            client.open_stream_consumer(topic, "work", name=name, **options) as consumer,
        ):
            yield consumer

    return open_peer


def holdings(events):
    kinds = {dagwatch.Assigned: "+", dagwatch.Revoked: "-"}
    return [f"{kinds[type(e)]}{e.segment_id}" for e in events if type(e) in kinds]


def assignment(*segment_ids, epoch=0):
    segments = [
        schema.AssignedSegment(segment_id=n, hash_start=0, hash_end=0, segment_topic="")
        for n in segment_ids
    ]
    return schema.Assignment(layout_epoch=epoch, segments=segments)


def push(tap, *segment_ids):
    member = tap.requests(schema.ScalableTopicSubscribe)[-1].consumer_id
    tap.service.to_client(
        schema.ScalableTopicAssignmentUpdate(
            consumer_id=member, assignment=assignment(*segment_ids)
        )
    )


async def test_generations_and_both_parents_of_a_merge_are_read_in_order_with_no_pause(
    sim, client, producer
):
    changes = [("split", 0), ("split", 1), ("merge", 4, 2), ("rebucket", 5, 9), ("merge", 3, 6)]
    for number, (verb, *arguments) in enumerate(changes):
        await send_to_all_keys(producer, b"%d" % number)
        getattr(sim, verb)("orders", *arguments)
    await send_to_all_keys(producer, b"5")
    async with client.open_stream_consumer("orders", "work") as consumer:
        with trio.fail_after(1):  # the controller would take 2 s for each generation
            assert_keys_in_order([(await take(consumer, 1))[0] for _ in range(6 * len(KEYS))])


async def test_children_wait_for_one_unacknowledged_message_and_say_so(
    sim, producer, consumer, events
):
    await producer.send(b"parent", key="a")
    (held,) = await take(consumer, 1, ack=False)
    sim.split("orders", 0)
    await producer.send(b"child", key="a")
    await trio.sleep(100)
    assert consumer.receive_nowait() is None
    waiting_for = consumer.statistics().waiting_for
    assert waiting_for.startswith(f"message {held.id} with the key 'a' has had no ack")
    assert waiting_for.endswith("; segment 1 waits for its parent 0 (1 unacknowledged)")
    consumer.ack(held)
    with trio.fail_after(0.05):
        assert values(await take(consumer, 1)) == [b"child"]
    await trio.sleep(200)
    assert consumer.statistics().waiting_for is None
    assert sorted(holdings(events)) == ["+0", "+1", "+2", "-0"]


async def test_a_merged_segment_waits_for_the_parent_that_a_peer_holds(sim, client, peer):
    sim.create("two", 2)
    async with (
        client.open_producer("two") as producer,
        client.open_stream_consumer("two", "work", name="a") as consumer,
        peer("two") as other,
    ):
        await trio.sleep(1)
        await send_to_all_keys(producer, b"parent")
        await trio.sleep(1)
        consumer.ack_all(await consumer.receive_batch())
        held = await other.receive_batch()
        sim.merge("two", 0, 1)
        await send_to_all_keys(producer, b"child")
        await trio.sleep(1)
        waiting_for = consumer.statistics().waiting_for
        assert waiting_for == "segment 2 waits for its parent 1 (with another member)"
        await trio.sleep(20)
        assert consumer.receive_nowait() is other.receive_nowait() is None
        other.ack_all(held)
        await until(lambda: consumer.receive_nowait() or other.receive_nowait())


async def test_a_hand_over_waits_for_the_receipts_of_earlier_acks(sim, tap, consumer):
    sim.append("orders", 0, [b"a"])
    with tap.holding(schema.AckResponse):
        await take(consumer, 1)
        push(tap)
        await trio.sleep(1)
        assert not tap.requests(schema.CloseConsumer)
        assert "the receipts of its acks" in consumer.statistics().waiting_for
    await until(lambda: tap.requests(schema.CloseConsumer))


async def test_a_hand_over_waits_for_the_application_and_repeats_nothing(
    sim, tap, producer, consumer, peer, events
):
    await send_to_all_keys(producer, b"0")
    held = await take(consumer, 5, ack=False)
    async with peer() as other:
        await trio.sleep(60)
        assert consumer.receive_nowait() is other.receive_nowait() is None
        waiting_for = consumer.statistics().waiting_for
        assert waiting_for.endswith("; the hand-over of segment 0 waits for 5 acks")
        assert "waits for another consumer" in other.statistics().waiting_for
        assert other.statistics().connected
        with tap.holding(schema.AckResponse):
            consumer.ack_all(held)
            await trio.sleep(5)
            assert not tap.requests(schema.CloseConsumer)
        await trio.sleep(1)
        rest = [m for each in (consumer, other) for m in iter(each.receive_nowait, None)]
    assert sorted(message.key for message in held + rest) == sorted(KEYS)
    assert holdings(events)[:3] == ["+0", "-0", "+0"]
    assert [s.subType for s in tap.requests(schema.Subscribe)][:2] == [
        SubType.EXCLUSIVE,
        SubType.KEY_SHARED,
    ]


async def test_a_hand_over_that_gets_no_ack_evicts(client, producer, peer, events):
    async with client.open_stream_consumer("orders", "work", max_poll_interval=30) as forgetful:
        await producer.send(b"forgotten")
        await take(forgetful, 1, ack=False)
        await trio.sleep(100)
        assert not events.of(dagwatch.Evicted)
        async with peer() as other:
            assert values(await take(other, 1)) == [b"forgotten"]
    assert "the hand-over of segment 0" in events.of(dagwatch.Evicted)[0].reason


async def test_a_parent_whose_acks_are_slow_but_steady_does_not_evict(sim, client, events):
    sim.append("orders", 0, [b"0"])
    async with client.open_stream_consumer("orders", "work", max_poll_interval=30) as steady:
        held = await take(steady, 1, ack=False)
        for _ in range(3):
            sim.append("orders", 0, [b"1", b"2"])
        sim.split("orders", 0)
        held += await take(steady, 6, ack=False)
        for message in held:
            await trio.sleep(20)
            steady.ack(message)
    assert not events.of(dagwatch.Evicted)


async def test_a_parent_that_gets_no_ack_evicts_and_is_delivered_again(sim, client, producer):
    async with client.open_stream_consumer("orders", "work", max_poll_interval=30) as forgetful:
        await producer.send(b"parent", key="a")
        await take(forgetful, 1, ack=False)
        sim.split("orders", 0)
        await producer.send(b"child", key="a")
        assert [(await take(forgetful, 1))[0].value for _ in range(2)] == [b"parent", b"child"]


async def test_members_come_and_go_through_splits_and_no_key_is_with_two(sim, url, producer):
    async with trio.open_nursery() as nursery:
        group = Group(nursery, url, sim.admin_url, "orders", producer)
        await group.join("a")
        for step in (
            lambda: group.join("b"),
            lambda: group.leave("b"),
            lambda: group.join("b"),
            lambda: sim.split("orders", 0),
            lambda: group.join("c"),
            lambda: sim.merge("orders", 1, 2),
            lambda: group.leave("a"),
            lambda: sim.rebucket("orders", 3, 7),
        ):
            if (outcome := step()) is not None:
                await outcome
            await group.flows()
        await group.finish()
    assert group.audit() == {"lost": 0, "repeated": 0, "out_of_order": 0, "overlaps": 0}


async def test_a_clean_leave_hands_over_at_once_even_just_after_a_cut(
    tap, producer, consumer, peer
):
    async with peer() as other:
        await trio.sleep(1)
        await dagwatch.testing.force_close(consumer)
        await consumer.aclose()
        await send_to_all_keys(producer, b"")
        with trio.fail_after(1):
            await take(other, len(KEYS))
        # The grace period would have left it sharing the segment for 5 s.
        assert tap.requests(schema.ScalableTopicUnsubscribe)


async def test_a_leave_that_is_refused_or_unanswered_still_closes(tap, client):
    leave = schema.ScalableTopicUnsubscribe
    for fault in (tap.refusing_requests(leave, ServerError.UnknownError), tap.on_request(leave)):
        with fault, trio.fail_after(11):
            async with client.open_stream_consumer("orders", "work", name="a"):
                pass
    assert len(tap.requests(leave)) == 2


async def test_a_refused_first_join_fails_the_open(tap, client):
    with tap.refusing_requests(schema.ScalableTopicSubscribe, ServerError.UnknownError, "no way"):
        with pytest.raises(dagwatch.BrokerError, match="no way"):
            async with client.open_stream_consumer("orders", "work"):
                pass


async def test_a_queue_consumer_cannot_join_a_stream_subscription(client, consumer):
    with pytest.raises(dagwatch.BrokerError, match="ConsumerBusy"):
        async with client.open_queue_consumer("orders", "work"):
            pass


async def test_the_close_of_a_half_open_connection_does_not_cost_the_membership(
    sim, tap, producer, consumer, peer
):
    # The tap's own silence would pass the client's close on, so that nothing stayed half open.
    stale = tap.service
    sim.silence()
    await trio.sleep(50)
    # The member has joined over a new connection, and the broker keeps the old one for a minute.
    assert tap.service is not stale
    assert any(isinstance(r, schema.ScalableTopicSubscribeResponse) for r in tap.service.replies)
    await trio.sleep(60)
    # An evicted member would not hear of the newcomer, and would keep the segment from it.
    async with peer() as other:
        await send_to_all_keys(producer, b"")
        await buffered(other)
        await buffered(consumer)


async def test_assignments_of_one_epoch_apply_in_order_and_a_push_outranks_a_late_reply(
    tap, consumer, events
):
    with tap.holding(schema.ScalableTopicSubscribeResponse) as held:
        await until(lambda: held)
        for segment_ids in ((), (0,), ()):
            push(tap, *segment_ids)
            await trio.sleep(0.1)
    await trio.sleep(1)
    assert holdings(events) == ["+0", "-0", "+0", "-0"]
    assert "no segment is assigned" in consumer.statistics().waiting_for


async def test_the_failure_of_an_abandoned_subscribe_leaves_the_next_alone(
    sim, tap, producer, consumer
):
    push(tap)
    await trio.sleep(0.1)
    with tap.on_request(schema.Subscribe):
        push(tap, 0)
        await trio.sleep(0.1)
    abandoned = tap.requests(schema.Subscribe)[-1]
    push(tap)
    push(tap, 0)
    await trio.sleep(0.1)
    tap.data.to_client(schema.Error(request_id=abandoned.request_id, error=22, message="late"))
    await producer.send(b"")
    await take(consumer, 1)
    await consumer.commit()
    assert sim.backlog("orders", "work") == 0


async def test_a_member_that_cannot_reach_its_controller_lets_go_after_a_minute(
    tap, producer, consumer, peer
):
    with tap.on_request(schema.ScalableTopicSubscribe):
        await dagwatch.testing.force_close(consumer)
        await trio.sleep(10)
        async with peer() as other:
            await trio.sleep(45)
            assert "waits for another consumer" in other.statistics().waiting_for
            await trio.sleep(10)
            await producer.send(b"")
            await take(other, 1)


async def test_an_ack_for_a_segment_that_went_to_a_peer_during_an_outage_is_reported(
    sim, tap, producer, consumer, peer
):
    sim.rebucket("orders", 0, 1)
    await trio.sleep(10)
    await producer.send(b"v")
    held = await take(consumer, 1, ack=False)
    async with AsyncExitStack() as stack:
        with tap.outage():
            other = await stack.enter_async_context(peer(name="0"))
            await take(other, 1, ack=False)
            consumer.ack_all(held)
        with pytest.raises(dagwatch.CommitError, match="no longer holds"):
            await consumer.commit()
        assert "no segment is assigned" in consumer.statistics().waiting_for


async def test_a_crashed_broker_that_assigns_a_finished_parent_again_does_no_harm(
    sim, producer, consumer
):
    await producer.send(b"0", key="a")
    sim.split("orders", 0)
    await take(consumer, 1)
    await trio.sleep(10)
    with sim.outage():
        await trio.sleep(1)
    await producer.send(b"1", key="a")
    assert values(await take(consumer, 1)) == [b"1"]


async def test_an_idle_member_reports_no_gap_for_what_its_peers_have_read(
    sim, client, producer, peer, events
):
    sim.rebucket("orders", 0, 1)
    async with peer(name="a") as other:
        await trio.sleep(10)
        async with client.open_stream_consumer("orders", "work", name="b") as idle:
            assert "no segment is assigned" in idle.statistics().waiting_for
            await producer.send(b"")
            sim.rebucket("orders", 1, 2)
            await take(other, 1)
            await trio.sleep(10)
            assert sim.prune_drained("orders") + sim.prune_drained("orders") == [0, 1]
            await trio.sleep(1)
    assert not events.of(dagwatch.Gap)


async def test_a_classic_topic_has_one_reader_and_keeps_order_across_its_migration(
    sim, client, peer
):
    sim.create_classic("old", 2)
    async with (
        client.open_producer("old") as producer,
        client.open_stream_consumer("old", "work", name="a") as consumer,
    ):
        await send_to_all_keys(producer, b"0")
        async with peer("old") as standby:
            assert "waits for another consumer" in standby.statistics().waiting_for
        sim.migrate("old")
        await trio.sleep(1)
        await send_to_all_keys(producer, b"1")
        received = [(await take(consumer, 1))[0] for _ in range(2 * len(KEYS))]
    assert_keys_in_order(received)
    assert {segment_of(message.id) for message in received} > {0, 1}


@pytest.mark.parametrize("first", range(3))
@pytest.mark.parametrize("wire", ["ws", "pulsar"])
async def test_a_member_finds_its_controller_among_several_brokers_and_follows_it(wire, first):
    events = Events()
    async with broker_sim.open_simulator(in_memory=True, brokers=3) as sim:
        sim.create("orders")
        scheme, _, addresses = (sim.url if wire == "ws" else sim.pulsar_url).partition("://")
        addresses = addresses.split(",")
        url = f"{scheme}://" + ",".join(addresses[first:] + addresses[:first])
        async with (
            dagwatch.open_client(url, admin_url=sim.admin_url, on_event=events) as client,
            client.open_producer("orders") as producer,
            client.open_stream_consumer("orders", "work") as consumer,
        ):
            for broker in range(3):
                with sim.outage(broker):
                    sim.rebucket("orders", broker, broker + 5)
                    await producer.send(b"%d" % broker)
                    assert values(await take(consumer, 1)) == [b"%d" % broker]
                    await until(lambda broker=broker: f"-{broker}" in holdings(events))


async def test_a_deleted_topic_ends_a_member(sim, url):
    async with (
        open_tap(url) as tap,
        dagwatch.open_client(tap.url) as client,
        client.open_stream_consumer("orders", "work") as consumer,
    ):
        await wait_all_tasks_blocked()
        sim.delete("orders")
        with trio.fail_after(300), pytest.raises(dagwatch.TopicNotFoundError):
            await consumer.receive()


async def test_a_message_that_is_never_acknowledged_does_not_hold_a_bucket_for_ever(
    client, producer, events
):
    async def join(name):
        opening = client.open_stream_consumer("orders", "work", name=name)
        members.append(await stack.enter_async_context(opening))
        await trio.sleep(5)

    async def drain(member):
        async for message in member:
            handled.add((message.key, message.value))
            member.ack(message)

    members, handled = [], set()
    async with AsyncExitStack() as stack, trio.open_nursery() as nursery:
        await join("a")
        await join("b")
        await send_to_all_keys(producer, b"1")
        await trio.sleep(1)
        for member in members:
            await member.receive_batch()
        await join("c")
        await send_to_all_keys(producer, b"2")
        for member in members:
            nursery.start_soon(drain, member)
        await trio.sleep(400)
        nursery.cancel_scope.cancel()
    assert {key for key, value in handled if value == b"2"} == set(KEYS)
    assert "shared segment 0 has had no ack" in events.of(dagwatch.Evicted)[0].reason


async def test_an_evicted_member_reports_every_segment_that_is_pruned_unread(sim, url, events):
    """Without admin_url. It is the only member, so nobody has read either segment."""
    sim.append("orders", 0, [b"a"])
    async with (
        dagwatch.open_client(url, on_event=events) as client,
        client.open_stream_consumer("orders", "work", max_poll_interval=10) as consumer,
    ):
        await events.wait_for(dagwatch.Evicted)
        await trio.sleep(1)
        sim.split("orders", 0)
        sim.append("orders", 1, [b"lost"])
        sim.split("orders", 1)
        await trio.sleep(1)
        for number in (0, 1):
            sim.prune("orders", number)
        await trio.sleep(1)
        assert consumer.receive_nowait() is None
        await trio.sleep(10)
    assert [gap.segment_id for gap in events.of(dagwatch.Gap)] == [0, 1]
