"""What the tests of acks in transactions share."""

import pytest
import trio

from dagwatch._protocol import schema
from tests.support.raw_transactions import begin
from tests.support.waiting import take

KINDS = ["queue", "stream"]
both_kinds = pytest.mark.parametrize("kind", KINDS)


def open_consumer(client, kind, topic="orders", **options):
    return getattr(client, f"open_{kind}_consumer")(topic, "work", **options)


async def publish(client, *sizes, topic="orders", first=0, key="k"):
    """Write one batch of each size, all with one key. Returns the values."""
    values = [b"%d" % n for n in range(first, first + sum(sizes))]
    async with client.open_producer(topic, create=True, linger=20) as producer:
        rest = iter(values)
        for size in sizes:
            for _ in range(size):
                await producer.enqueue(next(rest), key=key)
            await producer.flush()
    return values


async def receive(consumer, count):
    return await take(consumer, count, ack=False)


async def commit(client, consumer, messages):
    async with client.open_transaction() as transaction:
        consumer.ack_all(messages, transaction=transaction)


async def abort(client, consumer, messages):
    async with client.open_transaction() as transaction:
        consumer.ack_all(messages, transaction=transaction)
        transaction.abort()


def entry_of(message):
    return message.id._ledger, message.id._entry


async def take_the_first_two(line, peer, batch):
    """Have a peer commit those, as it can if the broker has delivered the batch twice."""
    transaction = await begin(line)
    assert await transaction.ack(peer, entry_of(batch[0]), only=[0, 1], of=len(batch)) is None
    await transaction.commit()


async def left_in(client, kind, topic="orders"):
    """The values that the subscription still has."""
    [end] = await publish(client, 1, topic=topic, first=-1)
    async with open_consumer(client, kind, topic) as consumer:
        left = []
        while (value := (await receive(consumer, 1))[0].value) != end:
            left.append(value)
        return left


async def gets_nothing(consumer):
    """For a mock clock, on which the wait is free."""
    with trio.move_on_after(20):
        await consumer.receive()
        return False
    return True


def acks_in_transactions(tap):
    return [ack for ack in tap.requests(schema.Ack) if ack.HasField("txnid_most_bits")]
