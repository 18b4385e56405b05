"""One consumer of a namespace, whose topics come, go and fail."""

import gc
import logging
import pickle
import re
import sys
from collections import Counter

import pytest
import trio

import dagwatch
from dagwatch import DeadLetter, Namespace
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.evidence.leftovers import assert_nothing_is_left
from tests.support.several_topics import (
    comings_and_goings,
    full,
    intercepting_subscribes,
    origins,
    short,
)
from tests.support.waiting import buffered, take, until

ALL = Namespace("public/default")
DENIED = ServerError.AuthorizationError


@pytest.fixture(params=["queue", "stream"])
def subscribe(request, client):
    return getattr(client, f"open_{request.param}_consumer")


def create_with(sim, name, value, **options):
    sim.create(name, **options)
    sim.append(name, 0, [value], keys=["k"])


def added(events):
    return sorted(short(event.topic) for event in events.of(dagwatch.TopicAdded))


@pytest.mark.parametrize(
    ("name", "options", "error", "text"),
    [
        ("default", {}, ValueError, "tenant/namespace"),
        (7, {}, TypeError, "namespace must be a str"),
        ("a/b", {"pattern": "orders-("}, ValueError, "not a regular expression"),
        ("a/b", {"pattern": "a{99999999999}"}, ValueError, "not a regular expression"),
        ("a/b", {"pattern": b"orders"}, TypeError, "pattern must be a str"),
        ("a/b", {"pattern": re.compile(b"orders")}, TypeError, "pattern must be a str"),
        ("a/b", {"properties": {"team": 7}}, TypeError, "team"),
        ("a/b", {"properties": ["team"]}, TypeError, "mapping"),
    ],
)
def test_a_wrong_namespace_is_refused(name, options, error, text):
    with pytest.raises(error, match=text):
        Namespace(name, **options)


def test_a_namespace_is_a_value():
    properties = {"team": "pay"}
    namespace = Namespace("a/b", properties=properties, pattern="o.*")
    properties.clear()
    same = Namespace("a/b", properties={"team": "pay"}, pattern="o.*")
    assert len({namespace, same, pickle.loads(pickle.dumps(same))}) == 1


async def test_only_the_first_topics_start_at_the_latest(sim, subscribe, events):
    sim.append("orders", 0, [b"old"])
    async with subscribe(ALL, "work", start="latest") as consumer:
        sim.append("orders", 0, [b"new"])
        create_with(sim, "later", b"first")
        assert origins(await take(consumer, 2)) == [("later", b"first"), ("orders", b"new")]
    first_of_each = {event.topic: type(event) for event in reversed(events)}
    assert first_of_each == dict.fromkeys(map(full, ["orders", "later"]), dagwatch.TopicAdded)


async def test_each_topic_is_registered(sim, subscribe):
    async with subscribe(ALL, "work") as consumer:
        create_with(sim, "later", b"1")
        await take(consumer, 1)
    sim.append("later", 0, [b"2"])
    sim.split("later", 0)
    assert sim.prune_drained("later") == []


@pytest.mark.parametrize("pattern", ["o.*s|dead", re.compile("O.*S|DEAD", re.IGNORECASE)])
async def test_the_filters_and_the_dead_letter_topic_choose_the_topics(
    sim, client, events, pattern
):
    ours = {"properties": {"team": "pay"}}
    for name in ("offers", "offers-eu", "my-offers", "dead"):
        sim.create(name, **ours)
    namespace = Namespace("public/default", pattern=pattern, **ours)
    async with client.open_queue_consumer(namespace, "work", dead_letter=DeadLetter("dead")):
        sim.create("others")
        sim.create("outlets", **ours)
        await trio.sleep(5)
    assert added(events) == ["offers", "outlets"]


async def test_an_empty_namespace_waits_for_its_first_topic(sim, client, subscribe):
    sim.delete("orders")
    async with subscribe(ALL, "work") as consumer:
        assert consumer.receive_nowait() is None
        await consumer.commit()
        statistics = consumer.statistics()
        assert (statistics.connected, statistics.stalled_for, statistics.gaps) == (True, 0, 0)
        assert consumer._statistics_by_topic()["public/default"].connected
        create_with(sim, "first", b"1")
        assert origins(await take(consumer, 1)) == [("first", b"1")]
    await assert_nothing_is_left(client, "the consumer")


async def test_a_deleted_topic_is_dropped_and_its_acks_are_harmless(sim, client, subscribe, events):
    sim.create("doomed")
    sim.append("doomed", 0, [b"1", b"2", b"3", b"4"])
    sim.append("doomed", 0, [b"5"])
    async with subscribe(ALL, "work") as consumer:
        early, late, nacked = await take(consumer, 3, ack=False)
        await trio.sleep(1)
        before = consumer.statistics()
        consumer.ack(early)
        sim.delete("doomed")
        await consumer.commit()
        await events.wait_for(dagwatch.TopicRemoved)
        consumer.ack(late)
        getattr(consumer, "nack", consumer.ack)(nacked)
        await consumer.commit()
        await trio.sleep(100)
        assert consumer.receive_nowait() is None
        after = consumer.statistics()
        assert (after.received, after.bytes_read) == (3, before.bytes_read)
        assert (after.buffered_bytes, after.unacked, after.stalled_for) == (0, 0, 0)
        assert (after.connected, after.error) == (True, None)
        sim.append("orders", 0, [b"1"])
        assert origins(await take(consumer, 1)) == [("orders", b"1")]
    assert comings_and_goings(events, "doomed") == "+-"
    await assert_nothing_is_left(client, "the consumer")


async def test_no_count_falls_while_a_topic_is_being_removed(sim, url):
    def on_event(event):
        if isinstance(event, dagwatch.Revoked | dagwatch.TopicRemoved):
            bytes_read.append(consumer.statistics().bytes_read)

    sim.append("orders", 0, [b"1"])
    bytes_read = []
    async with (
        dagwatch.open_client(url, on_event=on_event) as client,
        client.open_stream_consumer(ALL, "work") as consumer,
    ):
        await take(consumer, 1)
        before = consumer.statistics().bytes_read
        sim.delete("orders")
        await until(lambda: len(bytes_read) == 2)
        assert bytes_read == [before, before]


async def test_a_handler_that_outlasts_its_topic_is_counted(sim, subscribe, events):
    async def handle(message):
        for name in ("orders", "other"):
            sim.delete(name)
            await until(lambda name=name: comings_and_goings(events, name) == "+-")
            gc.collect(1)
        consumer.stop()

    sim.create("other")
    sim.append("orders", 0, [b"1"])
    async with subscribe(ALL, "work") as consumer:
        await consumer.process(handle)
        await consumer.commit()
        assert consumer.statistics().handled == 1


@pytest.mark.parametrize("is_cut_off", [False, True])
async def test_a_topic_that_is_created_again_is_read_from_its_start(
    sim, tap, subscribe, events, is_cut_off
):
    async with subscribe(ALL, "work", start="latest") as consumer:
        sim.append("orders", 0, [b"old"])
        [old] = await take(consumer, 1, ack=False)
        await trio.sleep(1)
        if is_cut_off:  # the name is then in both snapshots
            tap.cut()
        sim.delete("orders")
        create_with(sim, "orders", b"new")
        await until(lambda: comings_and_goings(events, "orders") == "+-+")
        consumer.ack(old)
        await consumer.commit()
        assert origins(await take(consumer, 1)) == [("orders", b"new")]
        await consumer.commit()
        assert (sim.backlog("orders", "work"), consumer.statistics().stalled_for) == (0, 0)


async def test_one_diff_may_remove_and_add_a_name(client, tap, events):
    async with client.open_queue_consumer(ALL, "work"):
        update = schema.WatchScalableTopicsUpdate()
        update.watch_id = tap.requests(schema.WatchScalableTopics)[0].watch_id
        update.diff.removed.append(full("orders"))
        update.diff.added.append(full("orders"))
        tap.service.to_client(update)
        await until(lambda: comings_and_goings(events, "orders") == "+-+")


async def test_a_refused_topic_is_reported_and_tried_again_while_the_others_go_on(
    sim, tap, subscribe, events, caplog
):
    create_with(sim, "secret", b"1")
    sim.append("orders", 0, [b"1"])
    with intercepting_subscribes(tap, "secret", DENIED):
        opening = subscribe(ALL, "work")
        consumer = await opening.__aenter__()
        assert origins(await take(consumer, 1)) == [("orders", b"1")]
        await trio.sleep(300)
        statistics = consumer.statistics()
        assert f"{full('secret')} has failed" in statistics.waiting_for
        assert (statistics.error, round(statistics.stalled_for)) == (None, 300)
        apart = consumer._statistics_by_topic()
        assert isinstance(apart[full("secret")].error, dagwatch.AuthError)
        assert apart[full("orders")].stalled_for == 0
    assert origins(await take(consumer, 1)) == [("secret", b"1")]
    await consumer.commit()
    assert (consumer.statistics().waiting_for, consumer.statistics().stalled_for) == (None, 0)
    await opening.__aexit__(None, None, None)
    assert re.fullmatch(r"(\+!){15,28}\+", comings_and_goings(events, "secret"))
    assert isinstance(events.of(dagwatch.TopicRemoved)[0].error, dagwatch.AuthError)
    assert events.of(dagwatch.Failed) == []
    [warning] = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert full("secret") in warning.getMessage()


async def test_a_commit_tells_once_of_acks_that_a_failed_topic_has_lost(
    sim, tap, subscribe, events
):
    sim.append("orders", 0, [b"1"])
    async with subscribe(ALL, "work") as consumer:
        [message] = await take(consumer, 1, ack=False)
        with intercepting_subscribes(tap, "orders", DENIED):
            sim.unload("orders")
            await events.wait_for(dagwatch.TopicRemoved)
            consumer.ack(message)
        assert (await take(consumer, 1))[0].id == message.id
        with pytest.raises(dagwatch.CommitError, match=full("orders")):
            await consumer.commit()
        await consumer.commit()
        assert consumer._statistics_by_topic()[full("orders")].received == 2


async def test_a_failed_topic_that_is_deleted_is_forgotten(sim, client, tap, events):
    with intercepting_subscribes(tap, "orders", DENIED):
        async with client.open_queue_consumer(ALL, "work") as consumer:
            await trio.sleep(10)
            sim.delete("orders")
            await trio.sleep(1)
            so_far = comings_and_goings(events, "orders")
            await trio.sleep(100)
            assert re.fullmatch(r"(\+!)+", so_far)
            assert comings_and_goings(events, "orders") == so_far
            assert consumer.statistics().waiting_for is None


async def test_a_silent_topic_holds_up_neither_the_open_nor_the_close(sim, client, tap):
    sim.create("silent")
    sim.append("orders", 0, [b"1"])
    with intercepting_subscribes(tap, "silent"), trio.fail_after(12):
        async with client.open_queue_consumer(ALL, "work") as consumer:
            assert origins(await take(consumer, 1)) == [("orders", b"1")]
            await trio.sleep(9)
            assert full("silent") in consumer.statistics().waiting_for
            assert round(consumer.statistics().stalled_for) == 10
    await assert_nothing_is_left(client, "the consumer")


async def test_a_topic_that_is_out_does_not_hide_what_holds_up_another(sim, client, tap):
    sim.create("away")
    sim.append("orders", 0, [b"1"])
    with intercepting_subscribes(tap, "away", ServerError.ServiceNotReady):
        async with client.open_queue_consumer(ALL, "work") as consumer:
            [message] = await take(consumer, 1, ack=False)
            await trio.sleep(10)
            waiting_for = consumer.statistics().waiting_for
            assert (full("away") in waiting_for, str(message.id) in waiting_for) == (True, True)


async def test_a_topic_that_is_listed_before_it_is_found_is_waited_for(sim, client, tap, events):
    async with client.open_queue_consumer(ALL, "work") as consumer:
        with tap.answering_watches(error=ServerError.TopicNotFound, message="not yet"):
            create_with(sim, "later", b"1")
            await trio.sleep(200)
        assert origins(await take(consumer, 1)) == [("later", b"1")]
    assert re.fullmatch(r"(\+!)+\+", comings_and_goings(events, "later"))


async def test_a_deletion_whose_news_is_lost_is_found_out(sim, client, tap, events):
    async with client.open_queue_consumer(ALL, "work") as consumer:
        with tap.on_reply(schema.WatchScalableTopicsUpdate):
            sim.delete("orders")
            await trio.sleep(1)
        await trio.sleep(200)
        assert comings_and_goings(events, "orders") in ("+!", "+!+-")
        assert (consumer.statistics().waiting_for, consumer.statistics().stalled_for) == (None, 0)


@pytest.mark.parametrize("name", ["bücher", "two\nlines"])
async def test_a_listed_name_that_cannot_be_used_is_reported(client, tap, events, caplog, name):
    async with client.open_queue_consumer(ALL, "work") as consumer:
        update = schema.WatchScalableTopicsUpdate()
        update.watch_id = tap.requests(schema.WatchScalableTopics)[0].watch_id
        update.diff.added.append(full(name))
        tap.service.to_client(update)
        await until(lambda: comings_and_goings(events, name) == "+!")
        for text in (consumer.statistics().waiting_for, caplog.messages[-1]):
            assert f"{full(name)!r} cannot be read" in text
            assert text.isprintable()


async def test_a_refused_namespace_fails_the_open(client, tap):
    def refuse(line, frame):
        line.to_client(
            schema.WatchScalableTopicsUpdate(watch_id=frame.command.watch_id, error=DENIED)
        )

    with tap.on_request(schema.WatchScalableTopics, refuse), pytest.raises(dagwatch.AuthError):
        async with client.open_queue_consumer(ALL, "work"):
            pass


async def test_an_evicted_consumer_takes_no_new_topic_until_it_rejoins(sim, subscribe, events):
    create_with(sim, "doomed", b"1")
    async with subscribe(ALL, "work", max_poll_interval=5) as consumer:
        await buffered(consumer)
        assert (await events.wait_for(dagwatch.Evicted)).topic == "public/default"
        sim.delete("doomed")
        sim.delete("orders")
        await events.wait_for(dagwatch.TopicRemoved, 2)
        create_with(sim, "later", b"1")
        await trio.sleep(3)
        assert consumer.statistics().buffered_bytes == 0
        assert origins(await take(consumer, 1)) == [("later", b"1")]
        assert consumer.statistics().evictions == 1


async def test_changes_during_an_outage_are_found_after_it(sim, tap, subscribe, events):
    async with subscribe(ALL, "work") as consumer:
        with tap.refusing():
            await dagwatch.testing.force_close(consumer)
            sim.delete("orders")
            create_with(sim, "later", b"1")
            await trio.sleep(10)
            assert not consumer.statistics().connected
        assert origins(await take(consumer, 1)) == [("later", b"1")]
        assert consumer.statistics().connected
    assert comings_and_goings(events, "orders") == "+-"
    assert [event.topic for event in events.of(dagwatch.Reconnected)] == ["public/default"]


async def test_without_fail_fast_it_opens_during_an_outage(sim, tap):
    sim.append("orders", 0, [b"1"])
    async with dagwatch.open_client(tap.url, fail_fast=False) as client:
        with tap.outage():
            async with client.open_stream_consumer(ALL, "work"):
                await trio.sleep(1)
            opening = client.open_stream_consumer(ALL, "work")
            consumer = await opening.__aenter__()
            await trio.sleep(5)
            assert "public/default" in consumer.statistics().waiting_for
        assert origins(await take(consumer, 1)) == [("orders", b"1")]
        await opening.__aexit__(None, None, None)
        await assert_nothing_is_left(client, "the consumer")


async def test_a_close_takes_no_new_topic_and_does_not_wait_for_a_deleted_one(
    sim, client, tap, events
):
    async def change_the_namespace():
        await trio.sleep(1)
        sim.create("later")
        await trio.sleep(1)
        sim.delete("orders")

    sim.append("orders", 0, [b"1"])
    with tap.on_request(schema.Ack), trio.fail_after(3):
        async with trio.open_nursery() as nursery, client.open_queue_consumer(ALL, "work") as one:
            await take(one, 1)
            nursery.start_soon(change_the_namespace)
    assert added(events) == ["orders"]
    await assert_nothing_is_left(client, "the consumer")


async def count_calls_for_each_message(sim, consumer):
    """How many of dagwatch's functions are called to fetch, receive, ack and commit a message."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        calls += event == "call" and frame.f_globals["__name__"].startswith("dagwatch._")

    async def pass_a_message():
        sim.append("orders", 0, [b"1"])
        await take(consumer, 1)
        await consumer.commit()

    await pass_a_message()  # the first wakes the health check, which then looks once a second
    sys.setprofile(count)
    try:
        for _ in range(20):
            await pass_a_message()
    finally:
        sys.setprofile(None)
    return calls / 20


async def test_200_topics_open_side_by_side_and_make_no_message_dearer(sim, url):
    async with dagwatch.open_client(url, admin_url=sim.admin_url) as client:
        async with client.open_queue_consumer(Namespace(ALL.name, pattern="orders"), "a") as one:
            await trio.sleep(2)
            alone = await count_calls_for_each_message(sim, one)
        for number in range(199):
            sim.create(f"topic-{number}")
        began = trio.current_time()
        with sim.latency(0.05):
            opening = client.open_queue_consumer(ALL, "a")
            many = await opening.__aenter__()
        assert trio.current_time() - began < 3
        assert all(each.connected for each in many._statistics_by_topic().values())
        await trio.sleep(2)
        assert await count_calls_for_each_message(sim, many) < 1.15 * alone
        await opening.__aexit__(None, None, None)


async def test_endless_churn_leaves_nothing_behind(sim, url):
    async def churn(numbers):
        for number in numbers:
            create_with(sim, f"topic-{number}", b"1")
            await until(lambda number=number: consumer.statistics().handled > number)
            sim.delete(f"topic-{number}")
        await trio.sleep(60)
        gc.collect()
        sim.delete("orders")  # which has the consumer settle the counts of those that are gone
        await trio.sleep(1)
        sim.create("orders")
        await trio.sleep(1)
        gc.collect()
        kinds = Counter(map(type, gc.get_objects()))
        return {kind: n for kind, n in kinds.items() if str(kind.__module__)[:10] == "dagwatch._"}

    async with (
        dagwatch.open_client(url, admin_url=sim.admin_url) as client,
        client.open_stream_consumer(ALL, "work") as consumer,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(consumer.process, lambda message: None)
        before, after = await churn(range(5)), await churn(range(5, 25))
        assert {kind: n for kind, n in after.items() if n > before.get(kind, 0) + 5} == {}
        assert set(consumer._inbox.counts_by_topic()) <= {full("orders")}
        assert (consumer.statistics().handled, consumer.statistics().received) == (25, 25)
        consumer.stop()
