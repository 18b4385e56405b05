"""Compression, delays and deduplication on the wire."""

from datetime import UTC, datetime, timedelta

import pytest

from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from dagwatch._protocol.entries import pack_entry
from tests.support.busy import begin_staging
from tests.support.raw import open_raw
from tests.support.traffic import KEYS
from tests.support.waiting import take, until


@pytest.fixture
async def deduplicated(backend, admin, namespace):
    """A topic with deduplication on."""
    await backend.rest("POST", f"namespaces/{namespace}/deduplication", b"true")
    await admin.create(f"{namespace}/t")
    return f"{namespace}/t"


@pytest.mark.parametrize("compression", ["lz4", "zstd", "snappy", "zlib"])
async def test_each_compression_shrinks_batches_in_children_too(
    client, tap, admin, topic, compression
):
    def measure(line, frame):
        sizes.append(len(frame.entry))
        line.to_broker(frame)

    sizes, value = [], b"again and " * 1000
    with tap.on_request(schema.Send, measure):
        async with client.open_producer(topic, create=True, compression=compression) as producer:
            await producer.send(value)
            await admin.split(topic, 0)
            await producer.send(value)
    assert max(sizes) < 1000
    async with client.open_queue_consumer(topic, "work") as consumer:
        assert [message.value for message in await take(consumer, 2)] == [value] * 2


async def test_receipts_of_staged_messages_have_the_ids_a_consumer_sees(client, admin, topic):
    await admin.create(topic, 2)
    values = [b"%d" % number for number in range(3000)]
    async with client.open_producer(topic) as producer:
        begin_staging(producer)
        receipts = [
            await producer.enqueue(value, key=KEYS[number % len(KEYS)])
            for number, value in enumerate(values)
        ]
    async with client.open_queue_consumer(topic, "work") as consumer:
        seen = {message.id: message.value for message in await take(consumer, len(values))}
    assert [seen[await receipt.wait()] for receipt in receipts] == values


async def test_a_delayed_message_is_withheld_while_later_ones_are_delivered(client, topic):
    async with (
        client.open_producer(topic, create=True) as producer,
        client.open_queue_consumer(topic, "work") as consumer,
    ):
        await producer.send(b"tomorrow", deliver_at=datetime.now(UTC) + timedelta(days=1))
        await producer.send(b"soon", deliver_at=datetime.now(UTC) + timedelta(seconds=1.5))
        await producer.send(b"now")
        assert {message.value for message in await take(consumer, 2)} == {b"now", b"soon"}


@pytest.mark.parametrize("sealed", [False, True])
async def test_batches_whose_receipts_are_lost_are_stored_once(
    client, tap, admin, deduplicated, sealed
):
    async with client.open_producer(deduplicated) as producer:
        with tap.on_reply(schema.SendReceipt):
            receipts = [await producer.enqueue(b"1", key=key) for key in KEYS]
            await until(
                lambda: (
                    sum(send.num_messages for send in tap.requests(schema.Send)) == len(KEYS)
                    and len(tap.replies(schema.SendReceipt)) == len(tap.requests(schema.Send))
                )
            )
        with tap.outage():
            if sealed:
                await admin.split(deduplicated, 0)
        await producer.enqueue_many([b"2"] * len(KEYS), keys=KEYS)
    assert producer.statistics().possible_duplicates == 0

    async with client.open_queue_consumer(deduplicated, "work") as consumer:
        received = await take(consumer, 2 * len(KEYS))
    assert await admin.backlog(deduplicated) == {"work": 0}
    assert {(m.key, m.value) for m in received} == {(key, v) for key in KEYS for v in (b"1", b"2")}
    ids = {message.key: message.id for message in received if message.value == b"1"}
    assert [await receipt.wait() for receipt in receipts] == [
        ids[k] if sealed else None for k in KEYS
    ]


async def test_deduplication_drops_a_lower_id_that_it_never_stored_and_ends_at_a_seal(
    backend, admin, deduplicated
):
    async def attach(segment, producer_id):
        name = f"segment://{deduplicated}/{segment}"
        return await raw.attach(
            schema.Producer(topic=name, producer_name="p", producer_id=producer_id, request_id=1)
        )

    async def send(sequence_id):
        metadata = schema.MessageMetadata(
            producer_name="p", sequence_id=sequence_id, publish_time=1
        )
        command = schema.Send(producer_id=1, sequence_id=sequence_id)
        return (await raw.ask(command, pack_entry(metadata, b""))).message_id.entryId

    async with open_raw(backend.url) as raw:
        assert (await attach("0000-ffff-0", 1)).last_sequence_id == -1
        assert [await send(5), await send(3), await send(6)] == [0, -1, 1]
        await raw.ask(schema.CloseProducer(producer_id=1, request_id=2))
        assert (await attach("0000-ffff-0", 2)).last_sequence_id == 6
        await raw.ask(schema.CloseProducer(producer_id=2, request_id=3))
        await admin.split(deduplicated, 0)
        assert (await attach("0000-ffff-0", 3)).error == ServerError.TopicTerminatedError
        assert (await attach("0000-7fff-1", 4)).last_sequence_id == -1
