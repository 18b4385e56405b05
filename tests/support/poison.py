"""Messages that a topic takes, and that are hard to make dead letters of."""

from random import Random
from typing import NamedTuple

import trio

from dagwatch._model.routing import BUCKET_POINT_MASK, hash_key
from dagwatch._protocol import schema
from dagwatch._protocol.batches import encode_extras
from dagwatch._protocol.codes import Compression
from dagwatch._protocol.compression import compress
from dagwatch._protocol.entries import encode_batch, key_values, pack_entry
from dagwatch._protocol.frames import DEFAULT_MAX_MESSAGE_BYTES as LIMIT
from tests.support.waiting import PATIENCE, until


class Poison(NamedTuple):
    value: bytes | None
    key: str | None = None
    properties: dict = {}  # noqa: RUF012
    event_ms: int = 0
    compression: Compression = Compression.NONE
    is_batch: bool = False

    async def publish(self, line, segment):
        producer, opened = await line.try_to_produce(segment)
        entry = self._entry(opened.producer_name)
        await line.send(schema.Send(producer_id=producer.id, sequence_id=0), entry)
        assert isinstance(await producer.next_reply(), schema.SendReceipt)

    def _entry(self, name):
        metadata = schema.MessageMetadata(producer_name=name, sequence_id=0, publish_time=1)
        if self.is_batch:
            extras = encode_extras(self.properties, self.event_ms or None)
            payload = encode_batch([self.key], [self.value], {0: extras})
            metadata.num_messages_in_batch = 1
            point = hash_key(self.key.encode()) & BUCKET_POINT_MASK
            metadata.entry_hash_min = metadata.entry_hash_max = point
        else:
            payload = self.value or b""
            about = schema.MessageMetadata(
                partition_key=self.key,
                properties=key_values(self.properties),
                event_time=self.event_ms or None,
                null_value=self.value is None or None,
            )
            metadata.MergeFrom(about)
        metadata.compression, metadata.uncompressed_size = self.compression, len(payload)
        return pack_entry(metadata, compress(self.compression, payload))


def noise(size):
    return Random(0).randbytes(size)


def noisy_text(size):
    """ASCII that hardly shrinks."""
    return noise(size).translate(bytes(33 + byte % 94 for byte in range(256))).decode()


POISONS = {
    "2 KiB under": lambda: Poison(noise(LIMIT - 2048), "k"),
    "at the limit": lambda: Poison(noise(LIMIT), "k", {"a": "b"}),
    "at the limit, compressible": lambda: Poison(bytes(LIMIT), "k"),
    "in the padding": lambda: Poison(noise(LIMIT + 4096)),
    "6 MB": lambda: Poison(b"0123456789" * 600_000, "k", compression=Compression.LZ4),
    "64 MiB": lambda: Poison(bytes(64 * 2**20), "k", {"a": "b" * 2000}, 0, Compression.ZSTD),
    "huge key": lambda: Poison(b"v", noisy_text(LIMIT - 100)),
    "huge properties": lambda: Poison(None, "k", {"a": noisy_text(LIMIT - 100)}),
    "compressed properties": lambda: Poison(
        b"v", "k" * 500_000, {"a": "b" * 5_500_000}, 5, Compression.ZLIB, is_batch=True
    ),
    "odd fields": lambda: Poison(b"", "", {"": ""}, event_ms=2**63 + 1),
    "null": lambda: Poison(None, event_ms=1),
}


async def make_dead_letters(client, topic, dead_letter, count=1):
    """Fail that many messages with a long error, until their letters are stored."""

    async def handle(message):
        # A queue's letters are sent side by side, and would be stored in any order.
        await until(lambda: consumer.statistics().dead_letters == len(failed))
        failed.append(message)
        if len(failed) == count:
            consumer.stop()
        raise ValueError("why " * 1000)

    failed = []
    with trio.fail_after(PATIENCE):
        async with client.open_queue_consumer(topic, "work", dead_letter=dead_letter) as consumer:
            await consumer.process(handle)
    return failed
