"""A producer on a classic topic: entries that name their key, and the hashes of other clients."""

from datetime import UTC, datetime

import pytest
import trio

import dagwatch
from dagwatch._model.routing import CLASSIC_HASHES, classic_partition
from dagwatch._protocol import schema
from dagwatch._protocol.entries import decode_batch, unpack_entry
from tests.support.busy import always_busy, begin_staging
from tests.support.traffic import KEYS, assert_keys_in_order, segment_of
from tests.support.waiting import until

BUDGET = 256 * 1024


@pytest.fixture
def entries(sim, tap):
    """Each entry that is sent, as the key that it names and the keys that it holds."""

    def record(line, frame):
        metadata, payload = unpack_entry(frame.entry)
        named = metadata.partition_key if metadata.HasField("partition_key") else None
        seen.append((named, decode_batch(metadata, payload).keys))
        line.to_broker(frame)

    seen = []
    sim.create_classic("old", 3)
    with tap.on_request(schema.Send, record):
        yield seen


async def by_enqueue(producer, values, keys, **options):
    for value, key in zip(values, keys, strict=True):
        await producer.enqueue(value, key=key, **options)


async def staged(producer, values, keys):
    begin_staging(producer)
    await by_enqueue(producer, values, keys)


async def by_enqueue_many(producer, values, keys):
    await producer.enqueue_many(values, keys=keys)


async def delayed(producer, values, keys):
    await by_enqueue(producer, values, keys, deliver_at=datetime(2020, 1, 1, tzinfo=UTC))


def rounds(start, stop, keys=KEYS):
    return [b"%d" % n for n in range(start, stop) for _ in keys], keys * (stop - start)


@pytest.mark.parametrize("send", [by_enqueue, staged, by_enqueue_many, delayed])
async def test_each_entry_holds_one_key_and_names_it(sim, client, entries, send):
    values, keys = rounds(0, 10, [*KEYS, "", "clé", None])
    async with client.open_producer("old") as producer:
        await send(producer, values, keys)
    assert all(set(held) == {named} for named, held in entries)
    assert sum(len(held) for _, held in entries) == len(values)
    assert (len(entries) == len(values)) is (send is delayed)
    assert_keys_in_order(message for message in sim.messages("old") if message.key is not None)


async def test_without_batching_by_key_only_an_entry_of_one_key_names_it(client, entries):
    async with client.open_producer("old", classic_batch_by_key=False) as producer:
        await by_enqueue_many(producer, *rounds(0, 10))
        await producer.flush()
        assert [named for named, _ in entries] == [None] * 3
        await by_enqueue_many(producer, *rounds(0, 2, ["k"]))
    assert entries[3:] == [("k", ["k", "k"])]


async def test_a_scalable_topic_ignores_both_options(client, split_layout, entries):
    async with client.open_producer("orders", classic_hashing="boost") as producer:
        await by_enqueue_many(producer, *rounds(0, 1))
        await producer.flush()
        assert len(entries) < len(KEYS) / 2
        for key in KEYS:
            assert segment_of(await producer.send(b"", key=key)) == split_layout.segment_for(key).id
    assert {named for named, _ in entries} == {None}


@pytest.fixture
async def split_layout(sim, client):
    sim.split("orders", 0)
    async with client.open_watch("orders") as watch:
        return watch.layout


@pytest.mark.parametrize("hashing", CLASSIC_HASHES)
@pytest.mark.parametrize("send", [by_enqueue, by_enqueue_many])
async def test_a_key_goes_to_the_partition_of_its_hashing(sim, client, entries, hashing, send):
    async with client.open_producer("old", classic_hashing=hashing) as producer:
        await send(producer, *rounds(0, 5))
    assert {(message.key, message.segment_id) for message in sim.messages("old")} == {
        (key, classic_partition(CLASSIC_HASHES[hashing](key.encode()), 3)) for key in KEYS
    }


@pytest.mark.parametrize("hashing", CLASSIC_HASHES)
@pytest.mark.parametrize("by_key", [True, False])
async def test_each_key_stays_in_order_through_a_migration(sim, client, tap, hashing, by_key):
    sim.create_classic("old", 3)
    options = {"classic_hashing": hashing, "classic_batch_by_key": by_key}
    async with client.open_producer("old", **options) as producer:
        await by_enqueue(producer, *rounds(0, 2))
        await producer.flush()
        with tap.on_request(schema.Send):
            await by_enqueue(producer, *rounds(2, 4))
            await trio.sleep(0.1)
        # The partitions hand over one at a time, with new sends between.
        with tap.holding(schema.ReachedEndOfTopic) as held:
            sim.migrate("old")
            await until(lambda: len(held) == 3)
            for number in range(4, 7):
                line, frame = held.pop()
                line.to_client(frame)
                await trio.sleep(0.1)
                await by_enqueue(producer, *rounds(number, number + 1))
                await trio.sleep(0.1)
    assert len(sim.messages("old")) == 7 * len(KEYS)
    assert_keys_in_order(sim.messages("old"))


@pytest.mark.parametrize("send", [by_enqueue, by_enqueue_many])
@pytest.mark.parametrize("before_the_layout", [False, True])
async def test_many_keys_stay_within_the_budget(sim, tap, send, before_the_layout):
    sim.create_classic("old", 3)
    keys = [f"key-{n}" for n in range(2000)]

    async def watch_memory():
        while True:
            assert producer.statistics().pending_bytes <= BUDGET
            await trio.sleep(0.02)

    async with (
        dagwatch.open_client(tap.url, fail_fast=not before_the_layout) as client,
        trio.open_nursery() as watching,
    ):
        async with client.open_producer("old", max_buffer_bytes=BUDGET) as producer:
            watching.start_soon(watch_memory)
            async with trio.open_nursery() as sending:
                with always_busy(), tap.holding(schema.SendReceipt):
                    with tap.holding(schema.ScalableTopicUpdate):
                        sending.start_soon(send, producer, [b"0"] * len(keys), keys)
                        await trio.sleep(1)
                    await trio.sleep(1)
                    assert producer.statistics().pending_bytes > BUDGET / 4
        watching.cancel_scope.cancel()
    assert sorted(message.key for message in sim.messages("old")) == sorted(keys)


async def test_a_long_key_counts_twice_against_the_brokers_limit(sim, client, entries):
    key, too_large = "k" * 1_000_000, bytes(4_000_000)
    async with client.open_producer("old") as producer:
        await producer.send(bytes(3_000_000), key=key)
        with pytest.raises(ValueError, match="stores its key twice"):
            await producer.send(too_large, key=key)
        with pytest.raises(ValueError, match=r"at index 1: .* stores its key twice"):
            await producer.enqueue_many([b"", too_large], keys=[key, key])
        await producer.send(too_large, key="k")
    assert [named for named, _ in entries] == [key, "k"]
