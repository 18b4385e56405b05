"""`stalled_for` and `waiting_for`: each way to stall shows, and a healthy consumer shows none.

Each stall is left alone until the first call of `statistics()`, which must then be right.
"""

import logging
from contextlib import asynccontextmanager

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._consume.health import Health
from dagwatch._protocol import schema
from tests.support.traffic import send_to_all_keys
from tests.support.waiting import take, until

RESOLUTION = 1.01
NAMESPACE = "public/default"

every_kind = pytest.mark.parametrize("kind", ["queue", "stream", "checkpoint"])
both_subscribers = pytest.mark.parametrize("kind", ["queue", "stream"])


def open_consumer(client, kind, topic="orders", **options):
    if kind == "checkpoint":
        return client.open_checkpoint_consumer(topic, **options)
    return getattr(client, f"open_{kind}_consumer")(topic, "work", **options)


@pytest.fixture
def peer(sim, url):
    @asynccontextmanager
    async def open_peer(kind="stream", topic="orders", **options):
        async with (
            dagwatch.open_client(url, admin_url=sim.admin_url) as client,
            open_consumer(client, kind, topic, **options) as consumer,
        ):
            yield consumer

    return open_peer


def assert_stalled(consumer, seconds, *words, slack=0):
    now = consumer.statistics()
    assert seconds - RESOLUTION - slack <= now.stalled_for <= seconds + 0.01, now.waiting_for
    for each in words:
        assert each in now.waiting_for


async def assert_healthy_after(seconds, *consumers):
    await trio.sleep(seconds)
    assert [each.statistics().stalled_for for each in consumers] == [0] * len(consumers)


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


# The application is stuck.


@both_subscribers
async def test_a_message_without_an_ack_is_named_while_the_others_go_on(
    sim, client, producer, kind
):
    async with open_consumer(client, kind) as consumer:
        await producer.enqueue_many([b""] * 3, keys=["before", "hung", "after"])
        await trio.sleep(30)  # the age is from the hand-out, not from the arrival
        messages = await take(consumer, 3, ack=False)
        (hung,) = [each for each in messages if each.key == "hung"]
        consumer.ack_all([each for each in messages if each is not hung])
        for _ in range(20):
            await trio.sleep(1)
            sim.append("orders", 0, [b""])
            await take(consumer, 1)
        assert_stalled(consumer, 20, f"message {hung.id} with the key 'hung' has had no ack for ")
        assert client.statistics().stalled_for == consumer.statistics().stalled_for
        consumer.ack(hung)
        await assert_healthy_after(0.2, consumer)
        assert consumer.statistics().waiting_for is None


async def test_a_key_is_cut_and_escaped(producer, consumer):
    await producer.send(b"", key="\x1b[2J\n\u202e" + "k" * 10_000)
    await take(consumer, 1, ack=False)
    await trio.sleep(3)
    sentence = consumer.statistics().waiting_for
    assert r"'\x1b[2J\n\u202ekkk" in sentence
    assert sentence.isprintable()
    assert len(sentence) < 200


@every_kind
async def test_messages_that_nobody_asks_for_age_through_arrivals_and_reconnects(
    sim, tap, client, kind
):
    async with open_consumer(client, kind) as consumer:
        await trio.sleep(100)
        for _ in range(3):
            sim.append("orders", 0, [b""])
            await trio.sleep(5)
            with tap.outage():
                await trio.sleep(2)
            await trio.sleep(13)
        assert_stalled(consumer, 60, "with no receive")
        await take(consumer, 3, ack=kind != "checkpoint")
        await assert_healthy_after(0.2, consumer)


async def test_a_hung_handler_is_named_and_the_messages_behind_its_key_are_not(client, producer):
    async def handle(message):
        await trio.sleep(1000 if message.key == "hung" else 0.5)

    async with open_consumer(client, "stream") as consumer, trio.open_nursery() as nursery:
        await producer.enqueue_many([b""] * 103, keys=["hung"] * 3 + ["other"] * 100)
        await producer.flush()
        nursery.start_soon(lambda: consumer.process(handle, concurrency=4))
        await trio.sleep(20)
        assert_stalled(consumer, 20, "the handler of", "'hung'")
        assert "has had no ack" not in consumer.statistics().waiting_for
        nursery.cancel_scope.cancel()


async def test_a_stall_among_several_topics_is_that_topics_until_it_is_deleted(sim, client):
    sim.create("refunds")
    async with open_consumer(client, "stream", dagwatch.Namespace(NAMESPACE)) as consumer:
        sim.append("refunds", 0, [b""])
        (held,) = await take(consumer, 1, ack=False)
        await trio.sleep(10)
        assert_stalled(consumer, 10, f"in {held.topic}, message {held.id} has had no ack")
        stalled = {
            name for name, each in consumer._statistics_by_topic().items() if each.stalled_for
        }
        assert stalled == {held.topic, NAMESPACE}
        sim.delete("refunds")
        await assert_healthy_after(5, consumer)


async def test_a_process_that_has_ended_leaves_a_stall(sim, client):
    def fail(_):
        raise KeyError

    sim.append("orders", 0, [b""])
    async with open_consumer(client, "stream") as consumer:
        with pytest.raises(KeyError):
            await consumer.process(fail)
        await trio.sleep(10)
        assert_stalled(consumer, 10, "with no receive")


@pytest.mark.parametrize("call", ["pause", "stop"])
async def test_a_pause_or_a_stop_does_not_hide_a_missing_ack(sim, consumer, call):
    sim.append("orders", 0, [b""] * 2)
    await take(consumer, 1, ack=False)
    getattr(consumer, call)()
    await trio.sleep(10)
    assert_stalled(consumer, 10, "has had no ack")


async def test_a_nacked_message_counts_only_once_it_is_handed_out_again(sim, consumer):
    sim.append("orders", 0, [b"nacked", b"slow"])
    nacked, slow = await take(consumer, 2, ack=False)
    consumer.nack(nacked, delay=0.1)
    (again,) = await take(consumer, 1, ack=False)  # from the inbox, since its batch is in use
    consumer.ack(slow)
    await trio.sleep(10)
    assert_stalled(consumer, 10, str(nacked.id))
    consumer.nack(again, delay=100)
    await assert_healthy_after(90, consumer)


@both_subscribers
async def test_the_age_goes_on_through_evictions_until_there_is_an_ack(sim, client, events, kind):
    async with open_consumer(client, kind, max_poll_interval=20) as consumer:
        sim.append("orders", 0, [b""] * 2)
        (first,) = await take(consumer, 1, ack=False)
        await trio.sleep(30)
        assert_stalled(consumer, 30, "evicted", str(first.id))
        await take(consumer, 1, ack=False)
        await trio.sleep(30)
        assert len(events.of(dagwatch.Evicted)) == 2
        assert_stalled(consumer, 60, "evicted")
        await take(consumer, 2)
        await assert_healthy_after(0.2, consumer)


@both_subscribers
async def test_an_evicted_consumer_whose_work_others_did_is_healthy_once_it_asks(
    sim, client, peer, kind
):
    async with open_consumer(client, kind, max_poll_interval=5) as consumer:
        sim.append("orders", 0, [b""] * 2)
        await take(consumer, 1, ack=False)
        await trio.sleep(10)
        async with peer(kind) as other:
            await take(other, 2)
        await trio.sleep(10)
        assert_stalled(consumer, 20, "evicted")
        assert consumer.receive_nowait() is None
        await assert_healthy_after(5, consumer)


# The broker or another consumer is in the way.


@both_subscribers
async def test_acks_without_a_receipt(sim, tap, client, kind):
    async with open_consumer(client, kind) as consumer:
        with tap.on_reply(schema.AckResponse):
            sim.append("orders", 0, [b""])
            await take(consumer, 1)
            await trio.sleep(1)
        for _ in range(19):  # later receipts do not hide the one that was lost
            sim.append("orders", 0, [b""])
            await take(consumer, 1)
            await trio.sleep(1)
        assert_stalled(consumer, 20, "the acks of segment 0 wait for their receipts")
        await assert_healthy_after(15, consumer)


@every_kind
async def test_a_held_entry_stays_a_stall_through_a_reconnect(sim, tap, client, kind, caplog):
    sim.append("orders", 0, [b""])
    sim.corrupt("orders", 0, -1, kind="checksum")
    async with open_consumer(client, kind) as consumer:
        for _ in range(2):
            tap.cut()
            with trio.move_on_after(40):
                await consumer.receive()
        assert_stalled(consumer, 80, "is held", slack=1)
    assert "is stalled" not in caplog.text  # the entry has its own warning


async def test_both_sides_of_a_hand_over_that_waits(producer, client, peer):
    async with open_consumer(client, "stream", name="a") as consumer:
        await send_to_all_keys(producer, b"")
        held = await consumer.receive_batch(max_wait=1)
        await trio.sleep(10)
        async with peer(name="b") as other:
            await trio.sleep(20)
            assert_stalled(consumer, 30, str(held[0].id), "the hand-over of segment 0 waits for")
            assert_stalled(other, 20, "waits for another consumer to release it")
            consumer.ack_all(held)
            await assert_healthy_after(10, consumer, other)


@pytest.mark.parametrize("kind", ["stream", "checkpoint"])
async def test_a_parent_whose_end_does_not_come(sim, tap, client, kind):
    async with open_consumer(client, kind) as consumer:
        await trio.sleep(5)
        with tap.on_reply(schema.ReachedEndOfTopic), tap.on_reply(schema.Message):
            sim.append("orders", 0, [b"never sent"])
            sim.split("orders", 0)
            await trio.sleep(4)
            assert_stalled(consumer, 4, "segment 0", "its last entries")


async def test_a_child_that_waits_for_a_rewound_parent(sim, client, peer):
    sim.append("orders", 0, [b"parent"])
    async with open_consumer(client, "stream", name="b") as member:
        sim.rebucket("orders", 0, 1)
        sim.append("orders", 1, [b"child"])
        for _ in range(2):
            await take(member, 1)
        await trio.sleep(60)
        sim.seek("orders", "work", "earliest")
        await take(member, 1, ack=False)
        async with peer(name="a") as newcomer:
            with trio.move_on_after(30):
                await newcomer.receive()
            assert_stalled(newcomer, 30, "waits for its parent 0", slack=1)


async def test_a_segment_that_is_assigned_and_in_no_layout(tap, client):
    async with open_consumer(client, "stream") as consumer:
        await trio.sleep(5)
        unknown = schema.AssignedSegment(segment_id=9, hash_start=0, hash_end=0, segment_topic="")
        update = schema.ScalableTopicAssignmentUpdate(
            consumer_id=tap.requests(schema.ScalableTopicSubscribe)[-1].consumer_id,
            assignment=schema.Assignment(layout_epoch=9, segments=[unknown]),
        )
        with tap.holding(schema.ScalableTopicSubscribeResponse):  # which would mend it
            tap.service.to_client(update)
            await trio.sleep(20)
            assert_stalled(consumer, 20, "segment 9 is assigned, and waits for a layout")


async def test_a_dispatch_rate_that_holds_back_a_members_own_segment(sim, client):
    sim.set_policies(NAMESPACE, dispatch_rate=(1, 600))
    async with open_consumer(client, "stream") as consumer:
        for _ in range(3):
            sim.append("orders", 0, [b""])
        await take(consumer, 1)
        await trio.sleep(100)
        assert_stalled(consumer, 100, "dispatch rate", slack=62)  # a silent segment is asked late


async def test_the_limit_of_unacknowledged_messages_filled_by_nacks(sim, client):
    sim.set_policies(NAMESPACE, max_unacked_messages_per_consumer=2)
    async with open_consumer(client, "queue") as consumer:
        sim.append("orders", 0, [b""] * 2)
        for message in await take(consumer, 2, ack=False):
            consumer.nack(message, delay=100)
        sim.append("orders", 0, [b"next"])
        await trio.sleep(20)
        assert_stalled(consumer, 20, "maxUnackedMessagesPerConsumer", slack=2)


async def test_a_lost_controller(tap, client):
    async with open_consumer(client, "stream") as consumer:
        with tap.on_request(schema.ScalableTopicSubscribe):
            tap.cut()
            await trio.sleep(100)
            assert_stalled(consumer, 100, "the membership of 'work'")


async def test_a_broker_that_closes_each_attachment_at_once(tap, consumer):
    def close_it(line, frame):
        line.to_client(schema.CloseConsumer(consumer_id=frame.command.consumer_id, request_id=0))

    with tap.on_request(schema.Flow, close_it):
        tap.cut()
        await trio.sleep(100)
        assert_stalled(consumer, 100, "segment 0", slack=5)


@pytest.mark.parametrize("kind", ["queue", "stream", "checkpoint"])
async def test_a_connection_that_always_ends_before_an_entry_has_got_through(sim, url, kind):
    async with dagwatch.open_client(url) as client, open_consumer(client, kind) as consumer:
        await trio.sleep(5)
        with sim.bandwidth(down=2000):
            sim.append("orders", 0, [bytes(200_000)])
            await trio.sleep(0.5)
            consumer.statistics()  # the first bytes wake nobody
            for _ in range(3):
                await trio.sleep(40)
                sim.cut()
            await trio.sleep(10)
            assert_stalled(consumer, 130.5, "segment 0", "is still arriving")
            with sim.outage():
                await trio.sleep(10)
                assert_stalled(consumer, 140.5)
        [message] = await take(consumer, 1, ack=False)
        getattr(consumer, "ack", id)(message)
        await assert_healthy_after(5, consumer)


async def test_a_slow_link_that_brings_entry_after_entry_is_healthy(sim, url):
    async with dagwatch.open_client(url) as client, open_consumer(client, "queue") as consumer:
        with sim.bandwidth(down=20_000):
            for _ in range(30):
                sim.append("orders", 0, [bytes(10_000)])
            for _ in range(30):
                await take(consumer, 1)
                assert "arriving" not in str(consumer.statistics().waiting_for)


async def test_an_open_in_the_background_that_waits_for_the_admin_service(sim, url):
    async with (
        broker_sim.open_simulator(in_memory=True) as admin_side,
        dagwatch.open_client(url, admin_url=admin_side.admin_url, fail_fast=False) as client,
    ):
        with admin_side.outage():
            async with open_consumer(client, "queue") as consumer:
                await trio.sleep(50)
                assert_stalled(consumer, 50, admin_side.admin_url)


# Healthy consumers.


@every_kind
async def test_an_idle_consumer_is_healthy_and_is_not_looked_at(sim, client, monkeypatch, kind):
    async with open_consumer(client, kind) as consumer:
        sim.append("orders", 0, [b""])
        await take(consumer, 1, ack=kind != "checkpoint")
        await trio.sleep(10)
        looks = []
        with monkeypatch.context() as patch:
            patch.setattr(Health, "_look", looks.append)
            await trio.sleep(100)
        assert not looks
        await assert_healthy_after(0, consumer)


@every_kind
async def test_a_pause_does_not_count_even_after_the_resume(sim, client, kind):
    async with open_consumer(client, kind) as consumer:
        sim.append("orders", 0, [b""])
        sim.split("orders", 0)
        await trio.sleep(10)
        consumer.pause()
        await assert_healthy_after(100, consumer)
        assert consumer.statistics().waiting_for == "it is paused"
        consumer.resume()
        await trio.sleep(5)
        assert_stalled(consumer, 5, "with no receive")
        consumer.stop()
        await assert_healthy_after(100, consumer)


async def test_messages_that_process_holds_behind_a_key_do_not_count_in_a_pause(client, producer):
    async def handle(_):
        await trio.sleep(1)
        consumer.pause()

    async with open_consumer(client, "stream") as consumer, trio.open_nursery() as nursery:
        await producer.enqueue_many([b""] * 3, keys=["k"] * 3)
        await producer.flush()
        nursery.start_soon(lambda: consumer.process(handle, concurrency=4))
        await assert_healthy_after(20, consumer)
        assert consumer.statistics().unacked == 2
        consumer.stop()


@every_kind
async def test_a_long_wait_for_a_full_batch_is_healthy(sim, client, kind):
    async with open_consumer(client, kind) as consumer, trio.open_nursery() as nursery:
        sim.append("orders", 0, [b""])
        sim.split("orders", 0)
        nursery.start_soon(lambda: consumer.receive_batch(10, max_wait=100))
        await assert_healthy_after(99, consumer)


@pytest.mark.parametrize(
    ("kind", "how"),
    [("queue", "batch"), ("stream", "batch"), ("stream", "process"), ("checkpoint", "receive")],
)
async def test_steady_work_through_a_backlog_is_healthy(sim, client, caplog, kind, how):
    async def work_on(_):
        await trio.sleep(1)
        ages.append(consumer.statistics().stalled_for)
        if len(ages) == 70:
            consumer.stop()

    ages = []
    sim.create("two", 2)
    for segment_id in (0, 1, 0, 1):
        sim.append("two", segment_id, [b""] * 1000)
    async with open_consumer(client, kind, "two") as consumer:
        if how == "process":
            await consumer.process(work_on)
        elif how == "receive":
            async for message in consumer:
                await work_on(message)
        else:
            for message in (await consumer.receive_batch(2000, max_wait=1))[:70]:
                await work_on(message)
                consumer.ack(message)
    assert max(ages) < 2
    assert not warnings(caplog)


@pytest.mark.parametrize("mode", ["exclusive", "failover"])
async def test_a_standby_is_healthy(sim, peer, mode):
    sim.create_classic("old", 1)
    async with (
        peer(topic="old", name="a", classic_mode=mode),
        peer(topic="old", name="b", classic_mode=mode) as standby,
    ):
        sim.append("old", 0, [b""])
        await assert_healthy_after(70, standby)


async def test_a_member_with_no_segment_is_healthy(sim, peer):
    sim.rebucket("orders", 0, 1)
    async with peer(name="a"):
        await trio.sleep(10)
        async with peer(name="b") as idle:
            sim.append("orders", 1, [b""])
            await assert_healthy_after(70, idle)


async def test_a_queue_consumer_is_healthy_while_another_has_the_only_job(sim, consumer, peer):
    sim.append("orders", 0, [b""])
    await take(consumer, 1, ack=False)
    async with peer("queue") as idle:
        await until(lambda: idle.statistics().waiting_for)
        await assert_healthy_after(10, idle)


# The log.


async def test_a_lasting_stall_is_logged_once_and_the_next_one_again(sim, consumer, caplog):
    for count in (1, 2):
        sim.append("orders", 0, [b""])
        (message,) = await take(consumer, 1, ack=False)
        await trio.sleep(58)
        assert len(warnings(caplog)) == count - 1
        await trio.sleep(100)
        assert len(warnings(caplog)) == count
        assert f"is stalled: message {message.id} has had no ack for 6" in warnings(caplog)[-1]
        consumer.ack(message)
