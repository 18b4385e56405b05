"""The checkpoint consumer, through the public API."""

from datetime import UTC, datetime, timedelta

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.entries import pack_entry, unpack_entry
from tests.support.reading import next_item, next_items, read_to_end, stored
from tests.support.traffic import KEYS, assert_keys_in_order
from tests.support.waiting import take, until


@pytest.fixture
async def producer(client, topic):
    async with client.open_producer(topic, create=True) as producer:
        yield producer


async def send_round(producer, number):
    await producer.enqueue_many([b"%d" % number] * len(KEYS), keys=KEYS)
    await producer.flush()


@pytest.mark.unloads
async def test_checkpoints_inside_batches_survive_splits_merges_and_reloads(
    backend, client, admin, topic, producer
):
    received, start = [], "earliest"
    changes = [lambda: admin.split(topic, 0), lambda: admin.merge(topic, 1, 2), backend.unload]
    for number, change in enumerate([*changes, lambda: admin.split(topic, 3)]):
        await send_round(producer, number)
        await change()
        async with client.open_checkpoint_consumer(topic, start=start) as consumer:
            received += await take(consumer, 21, ack=False)
        start = stored(consumer.checkpoint())
    async with client.open_checkpoint_consumer(topic, start=start, stop_at_end=True) as consumer:
        received += [message async for message in consumer]
    assert_keys_in_order(received)
    assert len(received) == 4 * len(KEYS)


@pytest.mark.unloads
async def test_a_segment_sealed_just_after_a_reload_is_not_taken_for_empty(
    backend, client, admin, topic, producer
):
    await producer.send(b"old")
    await producer.aclose()
    await backend.unload()
    await admin.split(topic, 0)
    await admin.split(topic, 1)
    await backend.unload()
    assert (await read_to_end(client, topic))[0] == [b"old"]
    assert (await read_to_end(client, topic, start=dagwatch.BeforeNewest(60)))[0] == [b"old"]
    assert (await read_to_end(client, topic, start=datetime.now(UTC)))[0] == []
    assert (await read_to_end(client, topic, start="latest"))[0] == []


@pytest.mark.unloads
@pytest.mark.parametrize("history", [[], [b"history"]])
async def test_a_checkpoint_at_latest_gets_exactly_the_later_messages(
    backend, client, topic, producer, history
):
    for value in history:
        await producer.send(value)
    await backend.unload()
    async with client.open_checkpoint_consumer(topic, start="latest") as consumer:
        start = stored(consumer.checkpoint())
    await backend.unload()
    await producer.enqueue_many([b"new"] * 5)
    await producer.flush()
    assert (await read_to_end(client, topic, start=start))[0] == [b"new"] * 5


@pytest.mark.unloads
async def test_a_live_reader_follows_splits_and_rollovers_with_no_gap(
    backend, client, admin, topic, producer
):
    received = []
    async with client.open_checkpoint_consumer(topic, on_gap="raise") as consumer:
        for number, change in enumerate([backend.unload, lambda: admin.split(topic, 0)]):
            await send_round(producer, number)
            await change()
            received += await take(consumer, len(KEYS), ack=False)
        await send_round(producer, 2)
        received += await take(consumer, len(KEYS), ack=False)
    assert_keys_in_order(received)


@pytest.mark.unloads
async def test_a_time_and_a_window_start_at_the_right_message(
    backend, client, admin, topic, producer
):
    for value in (b"0", b"1", b"2", b"3", b"4"):
        sent = datetime.now(UTC)
        await until(lambda sent=sent: (datetime.now(UTC) - sent).total_seconds() > 0.002)
        await producer.send(value, key="k")
        if value == b"2":
            await admin.split(topic, 0)
    await backend.unload()
    async with client.open_checkpoint_consumer(topic) as consumer:
        times = [message.publish_time for message in await take(consumer, 5, ack=False)]
    for first, time in enumerate(times):
        expected = [b"%d" % n for n in range(first, 5)]
        window = dagwatch.BeforeNewest((times[-1] - time).total_seconds())
        with trio.fail_after(30):
            assert (await read_to_end(client, topic, start=time))[0] == expected
            assert (await read_to_end(client, topic, start=window))[0] == expected


@pytest.mark.parametrize("kind", ["queue", "stream", "checkpoint"])
async def test_a_batch_with_a_false_count_is_held_and_can_be_skipped(
    backend, tap, client, topic, producer, kind, events
):
    def overstate(line, frame):
        metadata, payload = unpack_entry(frame.entry)
        metadata.num_messages_in_batch = 1000
        line.to_broker(frame._replace(entry=pack_entry(metadata, payload)))

    await producer.send(b"before")
    with tap.on_request(schema.Send, overstate):
        await producer.send(b"bad")
    backend.violations.clear()
    await producer.send(b"after")
    opener = getattr(client, f"open_{kind}_consumer")
    arguments = [topic] if kind == "checkpoint" else [topic, "work"]
    async with opener(*arguments, on_corrupt="raise", max_buffer_bytes=1) as consumer:
        assert await next_item(consumer) == b"before"
        with pytest.raises(dagwatch.CorruptError, match="1,000 messages"):
            await next_item(consumer)
    async with opener(*arguments, on_corrupt="skip", max_buffer_bytes=1) as consumer:
        assert await next_items(consumer, 2) == [b"before", b"after"]
    assert len({event.position for event in events.of(dagwatch.Corrupt)}) == 1


async def test_a_consumer_ends_at_a_time_to_come_and_the_next_goes_on_from_there(
    client, admin, topic, producer
):
    await producer.send(b"0", key="k")
    await admin.split(topic, 0)
    await producer.send(b"1", key="k")
    time = datetime.now(UTC) + timedelta(seconds=0.3)
    async with client.open_checkpoint_consumer(topic, until=time) as consumer:
        assert await next_items(consumer, 3) == [b"0", b"1", None]
    assert datetime.now(UTC) >= time
    await producer.send(b"2", key="k")
    assert (await read_to_end(client, topic, start=consumer.checkpoint()))[0] == [b"2"]
    assert (await read_to_end(client, topic, until=time))[0] == [b"0", b"1"]
