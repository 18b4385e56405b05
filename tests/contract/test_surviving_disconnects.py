import pytest

import dagwatch
from dagwatch._protocol import schema
from dagwatch.testing import force_close
from tests.support.traffic import KEYS, segment_of, send_to_all_keys, traffic_between
from tests.support.waiting import epoch, first, ranges, take, until


async def test_a_producer_keeps_working_after_a_forced_close_and_sees_a_split_in_the_gap(
    client, tap, admin, topic, events
):
    async with client.open_producer(topic, create=True) as producer:
        await send_to_all_keys(producer, b"before")
        with tap.refusing():
            await force_close(producer)
            layout = await admin.split(topic, 0)
            assert not producer.statistics().connected
        await send_to_all_keys(producer, b"after")
        statistics = producer.statistics()

    assert (statistics.sent, statistics.failed, statistics.reconnects) == (2 * len(KEYS), 0, 1)
    async with client.open_queue_consumer(topic, "audit") as consumer:
        stored = await take(consumer, 2 * len(KEYS))
    assert {(m.key, m.value, segment_of(m.id)) for m in stored} == {
        *((key, b"before", 0) for key in KEYS),
        *((key, b"after", layout.segment_for(key).id) for key in KEYS),
    }


async def test_a_consumer_keeps_working_after_a_forced_close_and_sees_a_split_in_the_gap(
    backend, client, tap, admin, topic
):
    async with (
        client.open_queue_consumer(topic, "work", create=True) as consumer,
        dagwatch.open_client(backend.url) as other_client,
        other_client.open_producer(topic) as producer,
    ):
        await send_to_all_keys(producer, b"before")
        assert {message.key for message in await take(consumer, len(KEYS))} == set(KEYS)
        with tap.refusing():
            await force_close(consumer)
            await admin.split(topic, 0)
            await send_to_all_keys(producer, b"after")
            assert not consumer.statistics().connected
        received = await take(consumer, len(KEYS))
        assert consumer.statistics().reconnects == 1

    assert {(m.key, m.value) for m in received} == {(key, b"after") for key in KEYS}
    assert await admin.backlog(topic) == {"work": 0}


async def test_a_watch_attaches_again_under_the_same_session_id_within_the_backoff_window(
    client, tap, topic, events
):
    async with client.open_watch(topic, create=True) as watch:
        session_id, first_line = watch.session_id, tap.service
        await force_close(watch)
        assert [type(event) for event in events] == [dagwatch.Disconnected]
        assert not watch.statistics().connected
        await events.wait_for(dagwatch.Reconnected)
        assert watch.statistics() == dagwatch.Statistics(True, 1, None, None)

        # The first attempt succeeded, and it waited as long as the first window allows.
        disconnected, reconnecting, _ = events
        assert reconnecting.attempt == 1
        assert 0.1 <= reconnecting.delay <= 0.2
        assert len(tap.dial_times) == 2
        assert tap.dial_times[1] - events.time_of(disconnected) >= reconnecting.delay

        assert tap.service is not first_line
        _, lookup = tap.service.requests
        assert lookup == schema.ScalableTopicLookup(
            session_id=session_id, topic=f"topic://public/default/{topic}", create_if_missing=False
        )
        assert tap.service.replies[1].session_id == session_id == watch.session_id


async def test_a_watch_catches_up_with_several_changes_made_in_an_outage(client, tap, admin, topic):
    async with client.open_watch(topic, create=True) as watch:
        before = watch.layout
        with tap.outage():
            await admin.split(topic, 0)
            await admin.split(topic, 2)
            await admin.merge(topic, 3, 1)
            assert watch.layout is before
        layout = await epoch(watch, 3)
    assert ranges(layout) == [(0x0000, 0xBFFF), (0xC000, 0xFFFF)]
    assert [segment.id for segment in layout.changes_since(before).sealed] == [0, 1, 2, 3]


async def test_a_namespace_watch_catches_up_after_an_outage(client, tap, admin, topic, events):
    ours = {"test": topic}
    a, b, c = (f"topic://public/default/{topic}-{letter}" for letter in "abc")
    await admin.create(a, properties=ours)
    await admin.create(topic)
    async with client.open_namespace_watch("public/default", properties=ours) as watch:
        assert watch.names == {a}
        await admin.create(b, properties=ours)
        await first(watch, lambda names: names == {a, b})
        with tap.refusing():
            await force_close(watch)
            await admin.delete(a)
            await admin.create(c, properties=ours)
        await first(watch, lambda names: names == {b, c})
        await admin.delete(b)
        await first(watch, lambda names: names == {c})
    assert len({watch.watch_id for watch in tap.requests(schema.WatchScalableTopics)}) == 1
    assert {(event.source, event.topic) for event in events} == {
        ("namespace_watch", "public/default")
    }


async def test_keepalive_finds_a_silent_connection(tap, admin, topic, events):
    async with (
        dagwatch.open_client(tap.url, keepalive=1, on_event=events) as client,
        client.open_watch(topic, create=True) as watch,
    ):
        await until(lambda: tap.replies(schema.Pong))
        tap.service.silent = True
        await admin.split(topic, 0)
        await epoch(watch, 1)
    assert "answered no ping" in str(events[0].cause)


@pytest.mark.unloads
async def test_traffic_loses_nothing_through_changes_cuts_and_an_unload(
    backend, client, tap, admin, topic
):
    async with (
        client.open_producer(topic, create=True) as producer,
        client.open_queue_consumer(topic, "work") as consumer,
        traffic_between(producer, consumer) as traffic,
    ):
        await admin.split(topic, 0)
        await traffic.flows()
        with tap.outage():
            await admin.split(topic, 1)
        await traffic.flows()
        await admin.merge(topic, 4, 2)
        tap.data.cut()
        await traffic.flows()
        await backend.unload()
        await traffic.flows()
        await admin.rebucket(topic, 5, 7)
    assert producer.statistics().failed == 0
