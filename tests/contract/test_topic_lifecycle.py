"""Names, creation, classic topics, migration, deletion and re-creation."""

import pytest

import dagwatch
from dagwatch.testing import force_close
from tests.support.traffic import KEYS, segment_of, send_to_all_keys, traffic_between
from tests.support.waiting import epoch, first, lower_request_timeout, take


@pytest.mark.parametrize("prefix", ["", "topic://public/default/", "persistent://public/default/"])
async def test_a_topic_is_created_only_on_request(client, admin, topic, prefix):
    with pytest.raises(dagwatch.TopicNotFoundError, match=topic):
        async with client.open_watch(prefix + topic):
            pass
    assert f"topic://public/default/{topic}" not in await admin.topics("public/default")

    async with client.open_watch(prefix + topic, create=True) as watch:
        assert watch.layout == await admin.layout(topic)
        assert not watch.layout.classic


async def test_a_repeated_epoch_is_invisible(client, admin, topic, events):
    async with client.open_watch(topic, create=True) as watch:
        layouts = aiter(watch)
        assert (await anext(layouts)).epoch == 0
        await admin.create_subscription(topic, "makes-the-broker-push-again")
        await admin.split(topic, 0)
        assert (await anext(layouts)).epoch == 1
    assert events == []


@pytest.mark.parametrize("partitions", [0, 3])
async def test_creation_never_hides_a_classic_topic(backend, client, admin, topic, partitions):
    await backend.create_classic(topic, partitions)
    with pytest.raises(dagwatch.TopicExistsError, match="migrate"):
        await admin.create(topic)
    async with client.open_watch(f"topic://public/default/{topic}", create=True) as watch:
        assert watch.layout.classic
        assert len(watch.layout.active) == max(partitions, 1)
    with pytest.raises(dagwatch.TopicNotFoundError):
        await admin.layout(topic)


@pytest.mark.parametrize("in_an_outage", [False, True])
async def test_a_watch_sees_a_migration_although_the_epoch_stays(
    backend, client, tap, admin, topic, in_an_outage
):
    await backend.create_classic(topic, 2)
    async with client.open_watch(topic) as watch:
        classic = watch.layout
        with tap.refusing():
            if in_an_outage:
                await force_close(watch)
            await admin.migrate(topic)
        migrated = await first(watch, lambda layout: not layout.classic)
        await force_close(watch)
        await admin.split(topic, 2)
        await epoch(watch, 1)

    change = migrated.changes_since(classic)
    assert (migrated.epoch, change.replaced) == (0, False)
    assert [segment.id for segment in change.sealed] == [0, 1]
    assert [(segment.id, segment.parents) for segment in change.added] == [(2, (0, 1)), (3, (0, 1))]


@pytest.mark.parametrize("partitions", [0, 3])
async def test_traffic_loses_nothing_through_a_migration(backend, client, admin, topic, partitions):
    await backend.create_classic(topic, partitions)
    async with (
        client.open_producer(topic) as producer,
        client.open_queue_consumer(topic, "work") as consumer,
        traffic_between(producer, consumer) as traffic,
    ):
        await admin.migrate(topic)
    assert {segment_of(message.id) for message in traffic.received} == set(
        range(2 * max(partitions, 1))
    )


async def test_a_deleted_topic_stays_deleted_and_fails_its_watch(client, admin, topic, events):
    async with client.open_watch(topic, create=True) as watch:
        lower_request_timeout(watch, 2)
        await admin.delete(topic)
        await force_close(watch)
        with pytest.raises(dagwatch.TopicNotFoundError):
            await epoch(watch, 1)
        assert watch.layout.epoch == 0
        assert watch.statistics().error is events.of(dagwatch.Failed)[0].error
    with pytest.raises(dagwatch.TopicNotFoundError):
        await admin.layout(topic)


async def test_a_producer_and_a_consumer_find_a_deletion_without_a_disconnect(client, admin, topic):
    async with (
        client.open_producer(topic, create=True) as producer,
        client.open_queue_consumer(topic, "work") as consumer,
    ):
        lower_request_timeout(producer, 2)
        await admin.delete(topic)
        with pytest.raises(dagwatch.TopicNotFoundError):
            await producer.send(b"too late")
        with pytest.raises(dagwatch.TopicNotFoundError):
            await take(consumer, 1)


async def test_a_producer_does_not_revive_a_deleted_classic_topic(
    backend, client, tap, admin, topic
):
    await backend.create_classic(topic, 0)
    async with client.open_producer(topic) as producer:
        lower_request_timeout(producer, 2)
        with tap.outage():
            await backend.rest("DELETE", f"persistent/public/default/{topic}?force=true")
        with pytest.raises(dagwatch.TopicNotFoundError):
            await producer.send(b"too late")
    assert not (await admin.create(topic)).classic


@pytest.mark.parametrize("in_an_outage", [False, True])
async def test_a_recreated_topic_is_adopted_by_watches_and_producers_but_not_consumers(
    client, tap, admin, topic, in_an_outage
):
    await admin.create(topic)
    old = await admin.split(topic, 0)
    async with (
        client.open_watch(topic) as watch,
        client.open_producer(topic) as producer,
        client.open_queue_consumer(topic, "work") as consumer,
    ):
        with tap.refusing():
            if in_an_outage:
                tap.cut()
            await admin.delete(topic)
            await admin.create(topic)
        assert (await epoch(watch, 0)).changes_since(old).replaced
        with pytest.raises(dagwatch.TopicReplacedError):
            await take(consumer, 1)
        await send_to_all_keys(producer, b"new")
    async with client.open_queue_consumer(topic, "work") as consumer:
        assert {message.key for message in await take(consumer, len(KEYS))} == set(KEYS)
