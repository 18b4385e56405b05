"""Producers that contend for one topic, each on a client of its own."""

from contextlib import asynccontextmanager

import pytest

import dagwatch
from dagwatch import ProducerFencedError
from dagwatch._protocol import schema


@asynccontextmanager
async def open_rival(url, topic="orders", **options):
    async with dagwatch.open_client(url) as client, client.open_producer(topic, **options) as rival:
        yield rival


async def assert_taken(url, topic="orders"):
    with pytest.raises(ProducerFencedError, match=r'has another producer.*access="wait"'):
        async with open_rival(url, topic, access="exclusive"):
            pass


async def assert_fenced(producer, **options):
    """A send that was written cannot know that the broker ignored it, so it has its own error."""
    with pytest.raises((dagwatch.SendError, ProducerFencedError)) as first:
        await producer.send(b"late", key="a", **options)
    with pytest.raises(ProducerFencedError, match="this producer has lost") as second:
        await producer.send(b"later")
    assert second.value in (first.value, first.value.__cause__)
    assert (second.value.code, second.value.retryable) == ("ProducerFenced", False)


async def read_all(client, topic):
    async with client.open_checkpoint_consumer(topic, stop_at_end=True) as consumer:
        return [message.value async for message in consumer]


async def attach_foreign(raw, sim, segment_id, mode, *, name="foreign", epoch=None):
    """A producer of "orders" that keeps none of our rules, like the Java client's."""
    command = schema.Producer(
        topic=sim._cluster.topics["public/default/orders"].lineage.segments[segment_id].name,
        producer_id=segment_id,
        request_id=1,
        producer_name=name,
        producer_access_mode=mode,
        topic_epoch=epoch,
    )
    return await raw.attach(command)
