"""Stores and members for the tests of checkpoint groups."""

from contextlib import asynccontextmanager

import trio

from dagwatch._checkpoint.records import decode_record
from tests.support.waiting import take, until, values


class Store(dict):
    """A plain store in memory. `saves` has the segment ids of each call."""

    def __init__(self):
        super().__init__()
        self.saves, self.loads = [], []

    def load(self, segment_id):
        self.loads.append(segment_id)
        return self.get(segment_id)

    def save(self, positions):
        self.saves.append(sorted(positions))
        self.update(positions)

    def state(self, segment_id, topic="orders"):
        record = self[segment_id]
        return decode_record(record, "mirror", f"topic://public/default/{topic}", segment_id).state


class AsyncStore(Store):
    """Each call takes `seconds`. A load reads at its beginning, and a save writes at its end."""

    seconds = 0.001

    async def load(self, segment_id):
        record = super().load(segment_id)
        await trio.sleep(self.seconds)
        return record

    async def save(self, positions):
        await trio.sleep(self.seconds)
        super().save(positions)


def open_member(client, store, name, topic="orders", **options):
    return client.open_checkpoint_consumer(topic, group="mirror", store=store, name=name, **options)


@asynccontextmanager
async def working(client, store, name, handled, topic="orders", **options):
    """A member that adds each batch to `handled` and saves, until it stops with the block."""

    async def work():
        while batch := await consumer.receive_batch(7):
            handled.extend(batch)
            await consumer.save()

    async with (
        open_member(client, store, name, topic, **options) as consumer,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(work)
        yield consumer
        consumer.stop()


async def has_handled(handled, count):
    await until(lambda: len({message.id for message in handled}) >= count)


def append(sim, segment_id, *batches, topic="orders", **options):
    """Each character of a batch is one message."""
    for batch in batches:
        sim.append(topic, segment_id, [value.encode() for value in batch], **options)


async def receive(consumer, count):
    return b"".join(values(await take(consumer, count, ack=False))).decode()


async def idle(*consumers):
    """Keep each in a receive for ten seconds of a mock clock, in which it must get nothing."""
    for consumer in consumers:
        with trio.move_on_after(10):
            raise AssertionError(f"{(await consumer.receive()).value} has come")
