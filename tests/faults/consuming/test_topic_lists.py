"""One consumer of a list of topics."""

import pickle

import pytest
import trio

import dagwatch
from dagwatch import DeadLetter, Namespace
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.evidence.leftovers import assert_nothing_is_left
from tests.support.several_topics import full, intercepting_subscribes, origins, short
from tests.support.waiting import buffered, take, until

BOTH = ["orders", "refunds"]


@pytest.fixture
def sim(sim):
    sim.create("refunds")
    return sim


@pytest.fixture(params=["queue", "stream"])
def subscribe(request, client):
    return getattr(client, f"open_{request.param}_consumer")


def append_to_both(sim, value):
    for name in BOTH:
        sim.append(name, 0, [value], keys=["k"])


async def test_each_message_names_its_topic_and_its_ack_goes_there(sim, client, subscribe):
    append_to_both(sim, b"1")
    async with subscribe(BOTH, "work") as consumer:
        messages = await take(consumer, 2, ack=False)
        assert origins(messages) == [("orders", b"1"), ("refunds", b"1")]
        consumer.ack_all([each for each in messages if each.topic == full("refunds")])
        with trio.fail_after(1):  # the receipt wakes it
            await consumer.commit()
        assert [sim.backlog(name, "work") for name in BOTH] == [1, 0]
        statistics = consumer.statistics()
        assert (statistics.received, statistics.unacked, statistics.connected) == (2, 1, True)
        apart = consumer._statistics_by_topic()
        assert {short(name): (each.received, each.unacked) for name, each in apart.items()} == {
            "orders": (1, 1),
            "refunds": (1, 0),
        }
        assert all(each.last_publish_time for each in apart.values())
        assert sum(each.bytes_read for each in apart.values()) == statistics.bytes_read > 0
        consumer.ack_all(messages)
    assert [sim.backlog(name, "work") for name in BOTH] == [0, 0]
    await assert_nothing_is_left(client, "the consumer")


@pytest.mark.parametrize("topics", [tuple(BOTH), set(BOTH), dict.fromkeys(BOTH).keys(), ["orders"]])
async def test_any_collection_of_names_will_do(client, topics):
    async with client.open_queue_consumer(topics, "work") as consumer:
        assert set(consumer._statistics_by_topic()) == set(map(full, topics))


@pytest.mark.parametrize(
    ("topics", "options", "error", "text"),
    [
        ([], {}, ValueError, "empty"),
        (["orders", "persistent://public/default/orders"], {}, ValueError, "orders 2 times"),
        (["orders", 7], {}, TypeError, "must be a str, not int"),
        (["orders", "a b"], {}, ValueError, "only ASCII"),
        (["orders", "a=b"], {"create": True}, ValueError, "cannot be created"),
        ([Namespace("a/b")], {}, TypeError, "not Namespace"),
        (b"orders", {}, TypeError, "a list of them or a Namespace, not bytes"),
        ({"orders": "work"}, {}, TypeError, "not dict"),
        (None, {}, TypeError, "not NoneType"),
        (BOTH, {"dead_letter": DeadLetter(full("refunds"))}, ValueError, "another topic"),
        (Namespace("a/b"), {"create": True}, ValueError, "create=True"),
    ],
)
async def test_wrong_topics_are_refused_at_the_call(client, topics, options, error, text):
    for subscribe in (client.open_queue_consumer, client.open_stream_consumer):
        with pytest.raises(error, match=text):
            subscribe(topics, "work", **options)


async def test_the_other_openers_take_one_topic(client):
    for opener in (client.open_checkpoint_consumer, client.open_producer, client.open_watch):
        for topics in (BOTH, Namespace("a/b")):
            with pytest.raises(TypeError, match="only queue and stream consumers read several"):
                opener(topics)


async def test_a_missing_topic_fails_the_open_and_leaves_no_subscription(client, tap, events):
    def answer_late(line, frame):
        client._pool.timers.call_later(1, lambda: line.to_client(frame))

    with (
        tap.on_reply(schema.PartitionedMetadataResponse, answer_late),
        pytest.raises(dagwatch.TopicNotFoundError, match="mistyped"),
    ):
        async with client.open_queue_consumer(["orders", "mistyped"], "work"):
            pass
    assert (tap.requests(schema.Subscribe), events) == ([], [])
    await assert_nothing_is_left(client, "the consumer")


async def test_a_silent_topic_times_the_open_out_by_its_name(client, tap):
    with (
        intercepting_subscribes(tap, "refunds"),
        pytest.raises(dagwatch.RequestTimeoutError, match="refunds"),
    ):
        async with client.open_queue_consumer(BOTH, "work"):
            pass
    await assert_nothing_is_left(client, "the consumer")


async def test_create_and_start_apply_to_every_topic(sim, subscribe):
    append_to_both(sim, b"old")
    async with subscribe([*BOTH, "new"], "work", create=True, start="latest") as consumer:
        for name in [*BOTH, "new"]:
            sim.append(name, 0, [b"new"])
        assert {message.value for message in await take(consumer, 3)} == {b"new"}


async def test_a_fatal_error_of_one_topic_is_the_consumers(sim, client, subscribe, events):
    async with subscribe(BOTH, "work") as consumer:
        sim.delete("refunds")
        with pytest.raises(dagwatch.TopicNotFoundError, match="refunds") as raised:
            await take(consumer, 1)
        assert consumer.statistics().error is raised.value
        await assert_nothing_is_left(client, "the consumer")
    assert [event.topic for event in events.of(dagwatch.Failed)] == [full("refunds")]


async def test_an_outage_of_one_topic_names_it_and_holds_up_no_other(sim, tap, subscribe, events):
    async with subscribe(BOTH, "work") as consumer:
        with intercepting_subscribes(tap, "refunds", ServerError.ServiceNotReady):
            sim.unload("refunds")
            await trio.sleep(20)
            append_to_both(sim, b"1")
            assert origins(await take(consumer, 1)) == [("orders", b"1")]
            await consumer.commit()
            statistics = consumer.statistics()
            assert full("refunds") in statistics.waiting_for
            assert (statistics.connected, round(statistics.stalled_for)) == (False, 20)
            apart = consumer._statistics_by_topic().values()
            assert [(each.connected, round(each.stalled_for)) for each in apart] == [
                (True, 0),
                (False, 20),
            ]
        assert origins(await take(consumer, 1)) == [("refunds", b"1")]
        assert consumer.statistics().reconnects == 1
    outage = events.of((dagwatch.Disconnected, dagwatch.Reconnecting, dagwatch.Reconnected))
    assert {event.topic for event in outage} == {full("refunds")}


async def test_a_forced_close_is_an_outage_of_each_topic(sim, subscribe, events):
    async with subscribe(BOTH, "work") as consumer:
        await dagwatch.testing.force_close(consumer)
        await events.wait_for(dagwatch.Reconnected, 2)
        append_to_both(sim, b"1")
        await take(consumer, 2)
    assert sorted(short(event.topic) for event in events.of(dagwatch.Disconnected)) == BOTH


async def test_without_fail_fast_a_topic_is_read_while_another_still_opens(sim, tap):
    append_to_both(sim, b"1")
    async with dagwatch.open_client(tap.url, fail_fast=False) as client:
        with intercepting_subscribes(tap, "orders"):
            opening = client.open_queue_consumer(BOTH, "work")
            consumer = await opening.__aenter__()
            assert origins(await take(consumer, 1)) == [("refunds", b"1")]
            assert not consumer.statistics().connected
            assert full("orders") in consumer.statistics().waiting_for
        assert origins(await take(consumer, 1)) == [("orders", b"1")]
        await until(lambda: consumer.statistics().connected)
        await opening.__aexit__(None, None, None)


async def test_gaps_and_corrupt_entries_name_their_topic(sim, client, events):
    sim.append("refunds", 0, [b"1"])
    sim.corrupt("refunds", 0)
    options = {"on_gap": "raise", "on_corrupt": "raise"}
    async with client.open_queue_consumer(BOTH, "work", **options) as consumer:
        with pytest.raises(dagwatch.CorruptError) as corrupt:
            await take(consumer, 1)
        assert consumer.statistics().waiting_for.count(full("refunds")) == 1
        sim.append("orders", 0, [b"1"])
        sim.split("orders", 0)
        sim.prune("orders", 0)
        await events.wait_for(dagwatch.Gap)
        with pytest.raises(dagwatch.GapError) as gap:
            await take(consumer, 1)
        assert (consumer.statistics().gaps, consumer.statistics().corrupt_entries) == (1, 1)
    errors = pickle.loads(pickle.dumps([corrupt.value, gap.value]))
    for each in (errors, events.of((dagwatch.Corrupt, dagwatch.Gap))):
        assert [short(one.topic) for one in each] == ["refunds", "orders"]


async def test_one_eviction_gives_up_all_topics_and_a_receive_rejoins(sim, subscribe, events):
    async with subscribe(BOTH, "work", max_poll_interval=5) as consumer:
        sim.append("orders", 0, [b"1"])
        await buffered(consumer)
        assert (await events.wait_for(dagwatch.Evicted)).topic is None
        sim.append("refunds", 0, [b"1"])
        await trio.sleep(20)
        assert (consumer.statistics().buffered_bytes, consumer.statistics().evictions) == (0, 1)
        assert origins(await take(consumer, 2)) == [("orders", b"1"), ("refunds", b"1")]


async def test_a_key_waits_only_within_its_topic(sim, client):
    async def handle(message):
        running.append(message)
        await until(lambda: len(running) == 2)
        consumer.stop()

    running = []
    append_to_both(sim, b"1")
    async with client.open_stream_consumer(BOTH, "work") as consumer:
        await consumer.process(handle, concurrency=2)
    assert [sim.backlog(name, "work") for name in BOTH] == [0, 0]


@pytest.mark.parametrize(("other", "is_classic"), [("classic-too", True), ("orders", False)])
async def test_the_dead_letter_topic_is_classic_if_every_source_is(sim, client, other, is_classic):
    sim.create_classic("classic")
    sim.create_classic("classic-too")
    async with (
        client.open_queue_consumer(["classic", other], "work", dead_letter=DeadLetter("dead")),
        client.open_watch("dead") as watch,
    ):
        assert watch.layout.classic is is_classic


async def test_a_topic_that_is_created_again_while_it_opens_is_registered_again(
    sim, client, monkeypatch
):
    async def register_and_replace(admin, topic, *arguments, **options):
        await register(admin, topic, *arguments, **options)
        registered.append(short(topic))
        if registered == ["orders"]:
            await trio.sleep(1)
            sim.delete("orders")
            sim.create("orders")
            await trio.sleep(1)

    register, registered = dagwatch.Admin.create_subscription, []
    monkeypatch.setattr(dagwatch.Admin, "create_subscription", register_and_replace)
    async with client.open_queue_consumer("orders", "work"):
        assert registered == ["orders", "orders"]


async def test_a_session_that_fails_again_at_once_keeps_the_age_of_its_wait(client, tap):
    def accept_and_close(line, frame):
        line.to_broker(frame)
        line.to_client(schema.CloseConsumer(consumer_id=frame.command.consumer_id, request_id=0))

    async with client.open_queue_consumer("orders", "work") as consumer:
        with tap.on_request(schema.Flow, accept_and_close):
            tap.cut()
            await trio.sleep(100)
            await until(lambda: consumer.statistics().stalled_for)
            assert consumer.statistics().stalled_for >= 99
        await trio.sleep(100)
        with tap.outage():
            await trio.sleep(5)
            assert round(consumer.statistics().stalled_for) == 5
