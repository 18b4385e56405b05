"""Consumers on a classic topic."""

from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import trio

import dagwatch
from dagwatch._topic import dag_watch as partitions
from tests.support.traffic import KEYS, assert_keys_in_order, send_to_all_keys
from tests.support.waiting import take, until, values


@asynccontextmanager
async def members_of(client, topic, count, mode):
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(
                client.open_stream_consumer(topic, "s", name=f"member-{n}", classic_mode=mode)
            )
            for n in range(count)
        ]


def waiting_for(consumer):
    return consumer.statistics().waiting_for or ""


@pytest.mark.parametrize("mode", ["failover", "key_shared"])
async def test_members_share_a_classic_topic_and_take_over_from_each_other(
    backend, client, topic, mode
):
    await backend.create_classic(topic, 4)
    handled = []
    async with (
        client.open_producer(topic) as producer,
        members_of(client, topic, 3, mode) as members,
        trio.open_nursery() as nursery,
    ):
        if mode == "failover":  # until each partition has its final active consumer
            held = [member._topics[0].segment_consumers for member in members]
            await until(lambda: all(held[n % 3][n].is_delivering for n in range(4)))
        for number, member in enumerate(members):
            nursery.start_soon(member.process, lambda m, n=number: handled.append((n, m)))
        for value in (b"0", b"1"):
            await send_to_all_keys(producer, value)
        await until(lambda: len(handled) == 2 * len(KEYS))
        assert {number for number, _ in handled} == {0, 1, 2}
        assert len({(number, message.key) for number, message in handled}) == len(KEYS)

        await members[0].aclose()
        await send_to_all_keys(producer, b"2")
        await until(lambda: sum(m.value == b"2" for _, m in handled) >= len(KEYS))
        nursery.cancel_scope.cancel()
    assert_keys_in_order([message for _, message in handled])


async def test_a_member_that_stops_being_active_hands_out_no_more(backend, client, topic, events):
    await backend.create_classic(topic, 1)
    options = {"classic_mode": "failover"}
    async with (
        client.open_producer(topic) as producer,
        client.open_stream_consumer(topic, "s", name="later", **options) as old,
    ):
        for value in (b"0", b"1", b"2"):
            await producer.send(value, key="k")
        await take(old, 1)
        await old.commit()
        async with client.open_stream_consumer(topic, "s", name="earlier", **options) as new:
            await events.wait_for(dagwatch.Revoked)
            assert old.receive_nowait() is None
            assert "stands by" in waiting_for(old)
            assert values(await take(new, 1)) == [b"1"]
        assert values(await take(old, 1)) == [b"2"]


@pytest.mark.parametrize("mode", ["exclusive", "failover"])
async def test_a_member_that_idles_or_is_refused_names_the_option(backend, client, topic, mode):
    await backend.create_classic(topic, 2)
    async with (
        client.open_stream_consumer(topic, "s", classic_mode=mode),
        client.open_stream_consumer(topic, "s") as second,
    ):
        assert "classic_mode=" in waiting_for(second)
        assert ("matches" in waiting_for(second)) == (mode != "exclusive")


@pytest.mark.parametrize("mode", ["exclusive", "failover", "key_shared"])
async def test_members_keep_each_key_in_order_through_a_migration(
    backend, client, admin, topic, mode
):
    await backend.create_classic(topic, 2)
    handled = []
    async with (
        client.open_producer(topic) as producer,
        members_of(client, topic, 2, mode) as members,
        trio.open_nursery() as nursery,
    ):
        await send_to_all_keys(producer, b"0")
        await admin.migrate(topic)
        await send_to_all_keys(producer, b"1")
        for member in members:
            nursery.start_soon(member.process, handled.append)
        await until(lambda: len({(m.key, m.value) for m in handled}) == 2 * len(KEYS))
        nursery.cancel_scope.cancel()
    assert_keys_in_order(handled)


async def test_a_reader_at_latest_goes_past_a_migrated_topics_partitions(
    backend, client, admin, namespace
):
    topic = f"{namespace}/t"
    await backend.rest("PUT", f"persistent/{topic}/partitions", b"2")
    async with client.open_producer(topic) as producer:
        await producer.send(b"history", key="k")  # the other partition stays empty
    await admin.migrate(topic)
    for is_loaded_anew in (False, False, True):
        if is_loaded_anew:
            await backend.unload(namespace)
        async with (
            client.open_checkpoint_consumer(topic, start="latest") as reader,
            client.open_producer(topic) as producer,
        ):
            await producer.send(b"new", key="k")
            assert values(await take(reader, 1, ack=False)) == [b"new"]


@pytest.mark.parametrize("kind", ["queue", "stream", "checkpoint"])
async def test_added_partitions_are_read_with_no_reconnect(
    backend, client, topic, events, monkeypatch, kind
):
    monkeypatch.setattr(partitions, "_POLL_SECONDS", 0.1)
    await backend.create_classic(topic, 2)
    arguments = [topic] if kind == "checkpoint" else [topic, "s"]
    async with getattr(client, f"open_{kind}_consumer")(*arguments) as consumer:
        await backend.rest("POST", f"persistent/public/default/{topic}/partitions", b"4")
        async with client.open_producer(topic) as producer:
            await send_to_all_keys(producer, b"")
        messages = await take(consumer, len(KEYS), ack=kind != "checkpoint")
        assert {str(message.id)[0] for message in messages} == set("0123")
    assert not events.of(dagwatch.Disconnected)


@pytest.mark.parametrize("fail_fast", [True, False])
@pytest.mark.parametrize("is_classic", [True, False])
async def test_a_missing_dead_letter_topic_is_of_its_sources_kind(
    backend, admin, topic, fail_fast, is_classic
):
    def fail(message):
        raise KeyError

    await (backend.create_classic(topic, 2) if is_classic else admin.create(topic))
    dead_letter = dagwatch.DeadLetter(f"{topic}-dead", subscription="review")
    async with (
        dagwatch.open_client(backend.url, fail_fast=fail_fast) as client,
        client.open_queue_consumer(topic, "s", dead_letter=dead_letter) as consumer,
        client.open_producer(topic) as producer,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(consumer.process, fail)
        await producer.send(b"poison")
        await until(lambda: consumer.statistics().received and not consumer.statistics().unacked)
        consumer.stop()
        async with (
            client.open_watch(dead_letter.topic) as watch,
            client.open_queue_consumer(dead_letter.topic, "review") as review,
        ):
            assert watch.layout.classic == is_classic
            assert values(await take(review, 1)) == [b"poison"]
