"""A member finishes batches that were begun before it joined, and then hands their keys over."""

import pytest
import trio

from dagwatch._protocol import schema
from dagwatch._protocol.codes import SubType
from tests.support.traffic import KEYS
from tests.support.waiting import PATIENCE, take, until


async def acknowledge_one_of_each_key(value, *consumers):
    async def acknowledge(consumer):
        async for message in consumer:
            consumer.ack(message)
            if message.value == value:
                missing.discard(message.key)
            if not missing:
                nursery.cancel_scope.cancel()

    missing = set(KEYS)
    with trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            for consumer in consumers:
                nursery.start_soon(acknowledge, consumer)
    for consumer in consumers:
        await consumer.commit()


@pytest.mark.parametrize("kind", ["scalable", "classic"])
async def test_the_next_member_gets_the_keys(backend, client, tap, admin, topic, kind):
    def join(name):
        return client.open_stream_consumer(topic, "work", name=name, classic_mode="key_shared")

    async def until_shared_by(*names):
        def are_all_there():
            shared = [c for c in tap.requests(schema.Subscribe) if c.subType == SubType.KEY_SHARED]
            return {each.consumer_name[0] for each in shared}.issuperset(names)

        await until(are_all_there)

    await (admin.create(topic) if kind == "scalable" else backend.create_classic(topic, 0))
    async with client.open_producer(topic) as producer:
        await producer.enqueue_many([b"begun", b"rest"] * len(KEYS), keys=sorted([*KEYS, *KEYS]))
        async with join("a") as first:
            messages = await take(first, 2 * len(KEYS), ack=False)
            first.ack_all([each for each in messages if each.value == b"begun"])
        async with join("c") as second, join("d") as third:
            await until_shared_by("c", "d")
            await acknowledge_one_of_each_key(b"rest", second, third)
            async with join("b") as fourth:
                await until_shared_by("b")
                await producer.enqueue_many([b"later"] * len(KEYS), keys=KEYS)
                await acknowledge_one_of_each_key(b"later", second, third, fourth)
