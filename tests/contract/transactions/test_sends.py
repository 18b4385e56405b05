"""Sends in transactions, and sequence ids, as the simulator and a real broker take them."""

import pytest

import dagwatch
from dagwatch._protocol import schema
from dagwatch.schemas import String
from tests.support.java import run_java
from tests.support.keys import key_pair
from tests.support.traffic import KEYS, assert_keys_in_order
from tests.support.waiting import take, until, values

ONLY_REAL = pytest.mark.parametrize(
    "backend_choice",
    [pytest.param("real", marks=[pytest.mark.pulsar, pytest.mark.xdist_group("transactions")])],
    indirect=True,
)


async def send_round(producer, number, transaction):
    await producer.enqueue_many([str(number)] * len(KEYS), keys=KEYS, transaction=transaction)
    await producer.flush()


async def commit_two_rounds_around_a_split(client, admin, producer, topic):
    """An aborted round comes before them."""
    async with client.open_transaction() as transaction:
        await send_round(producer, 9, transaction)
        transaction.abort()
    async with client.open_transaction() as transaction:
        await send_round(producer, 0, transaction)
        await admin.split(topic, 0)
        await send_round(producer, 1, transaction)


async def test_typed_compressed_and_encrypted_sends_commit_across_a_split(client, admin, topic):
    await admin.create(topic)
    pair, typed = key_pair(), {"schema": String()}
    async with client.open_producer(
        topic, compression="zstd", encrypt={"ops": pair.public}, **typed
    ) as producer:
        await commit_two_rounds_around_a_split(client, admin, producer, topic)
    async with client.open_checkpoint_consumer(
        topic, start="earliest", decrypt={"ops": pair.private}, **typed
    ) as consumer:
        assert_keys_in_order(await take(consumer, 2 * len(KEYS), ack=False))


@ONLY_REAL
async def test_java_reads_what_is_committed_and_nothing_that_is_aborted(
    backend, client, admin, topic
):
    await admin.create(topic)
    async with client.open_producer(topic, schema=String()) as producer:
        await commit_two_rounds_around_a_split(client, admin, producer, topic)
    java = await read_with_java(backend, topic, 2 * len(KEYS))
    assert sorted((each["key"], each["value"]) for each in java.lines) == sorted(
        (key, value) for key in KEYS for value in "01"
    )


async def read_with_java(backend, topic, count):
    options = ["--mode", "queue", "--subscription", "java", "--count", str(count)]
    return await run_java("consume", backend.url, topic, *options)


async def test_an_entry_whose_receipt_is_lost_is_aborted_and_holds_nothing_back(
    client, tap, admin, topic
):
    await admin.create(topic)
    async with client.open_producer(topic) as producer:
        with pytest.raises(dagwatch.TransactionAbortedError):  # noqa: PT012
            async with client.open_transaction() as transaction:
                with tap.on_reply(schema.SendReceipt):
                    await producer.enqueue(b"in doubt", transaction=transaction)
                    await until(lambda: tap.replies(schema.SendReceipt))
                    tap.cut()
        await producer.send(b"plain")
    async with client.open_queue_consumer(topic, "work") as consumer:
        assert values(await take(consumer, 1)) == [b"plain"]


async def replay_through_a_cut_and_an_unload(backend, client, tap, admin, namespace):
    """Sends the even ids below 200, each with its own number as its value. Returns the topic."""
    await backend.rest("POST", f"namespaces/{namespace}/deduplication", b"true")
    await admin.create(topic := f"{namespace}/orders")

    async def enqueue(producer, stop, start=0):
        ids = range(start, stop, 2)
        keys = [KEYS[number // 20] for number in ids]
        await producer.enqueue_many([b"%d" % n for n in ids], keys=keys, sequence_ids=ids)

    async with client.open_producer(topic, name="billing", sequence_ids=True) as producer:
        await enqueue(producer, 50)
        await producer.flush()
        receipts = len(tap.replies(schema.SendReceipt))
        with tap.on_reply(schema.SendReceipt):
            await enqueue(producer, 90, start=50)
            await until(lambda: len(tap.replies(schema.SendReceipt)) > receipts)
            tap.cut()
    await backend.unload(namespace)
    async with client.open_producer(topic, name="billing", sequence_ids=True) as producer:
        await enqueue(producer, 200)
    assert (producer.statistics().deduplicated, producer.statistics().sent) == (45, 55)
    return topic


async def test_a_replay_is_stored_once_and_each_message_has_its_id(
    backend, client, tap, admin, namespace
):
    topic = await replay_through_a_cut_and_an_unload(backend, client, tap, admin, namespace)
    expected = [(number, number) for number in range(0, 200, 2)]
    async with client.open_stream_consumer(topic, "work") as consumer:
        assert [(int(m.value), m.sequence_id) for m in await take(consumer, 100)] == expected
    if backend.sim is None:
        java = await read_with_java(backend, topic, 100)
        assert sorted((int(m["value"]), m["sequence_id"]) for m in java.lines) == expected
