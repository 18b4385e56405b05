"""What a broker does with entries that no client can read, in single frames."""

import google_crc32c
import pytest

from dagwatch._protocol import schema
from dagwatch._protocol.codes import Compression, ServerError, SubType
from dagwatch._protocol.entries import pack_entry
from tests.support.raw_consuming import EARLIEST, batch_of, open_line

CHECKSUM_BYTES = 6


@pytest.fixture
async def line(backend):
    async with open_line(backend.url) as line:
        yield line
    backend.violations.clear()


def entry_of_two(**claims):
    usual = {"producer_name": "p", "sequence_id": 0, "publish_time": 1, "num_messages_in_batch": 2}
    return pack_entry(schema.MessageMetadata(**usual | claims), batch_of(2))


async def test_a_broker_stores_and_delivers_whatever_has_no_wrong_checksum(line, segment):
    entries = [
        entry_of_two(num_messages_in_batch=0),  # Pulsar would not send this one on its own
        entry_of_two(num_messages_in_batch=1),
        entry_of_two(num_messages_in_batch=3),
        entry_of_two(compression=Compression.ZLIB, uncompressed_size=10),
        entry_of_two(compression=Compression.ZLIB, uncompressed_size=2**30),
        entry_of_two()[CHECKSUM_BYTES:],
    ]
    for entry in entries:
        assert isinstance(await line.publish_bytes(segment, entry), schema.SendReceipt)
    reader = await line.read(segment, EARLIEST, permits=100)
    assert [await reader.next_entry() for _ in entries] == entries


async def test_a_wrong_checksum_is_refused(line, segment):
    refusal = await line.publish_bytes(segment, entry_of_two() + b"!")
    assert refusal.error == ServerError.ChecksumError


async def test_unparsable_metadata_gets_a_receipt_and_is_dropped_at_no_cost(line, segment):
    garbage = b"\0\0\0\4\xff\xff\xff\xff"
    entry = b"\x0e\x01" + google_crc32c.value(garbage).to_bytes(4) + garbage
    stored = (await line.publish_bytes(segment, entry)).message_id
    sound = await line.publish(segment, 1)
    reader = await line.read(segment, EARLIEST, permits=1)
    assert await reader.entries(1) == sound
    assert await reader.mark() == (stored.ledgerId, stored.entryId)


@pytest.mark.parametrize("kind", [SubType.SHARED, SubType.EXCLUSIVE], ids=["shared", "exclusive"])
async def test_permits_are_charged_by_the_claimed_count(line, segment, kind):
    liar = await line.publish(segment, 1000, payload=batch_of(2))
    consumer = await line.subscribe(segment, permits=1, subType=kind)
    assert await consumer.entries(1) == liar
    assert await consumer.last_message_id() == (*liar[0], 999)
    sound = await line.publish(segment, 1)
    await consumer.flow(999)
    assert await consumer.entries(0) == []
    await consumer.flow(1)
    assert await consumer.entries(1) == sound


async def test_a_damaged_entry_withholds_the_end_until_it_is_acknowledged(
    admin, line, topic, segment
):
    await line.publish_bytes(segment, entry_of_two(num_messages_in_batch=3))
    consumer = await line.subscribe(segment, permits=10)
    (damaged,) = await consumer.entries(1)
    await admin.split(topic, 0)
    assert await consumer.unread(schema.ReachedEndOfTopic) == []
    await consumer.ack(damaged)
    assert await consumer.next(schema.ReachedEndOfTopic)
