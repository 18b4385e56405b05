"""Acks in transactions, against the simulator and a real broker."""

import pytest
import trio

KINDS = ["queue", "stream"]


def open_consumer(client, kind, topic, **options):
    return getattr(client, f"open_{kind}_consumer")(topic, "sub", **options)


async def publish(client, topic, *sizes, first=0):
    """Write one batch of each size, all with one key. Returns the values."""
    values = [b"%d" % n for n in range(first, first + sum(sizes))]
    async with client.open_producer(topic, create=True, linger=20) as producer:
        rest = iter(values)
        for size in sizes:
            for _ in range(size):
                await producer.enqueue(next(rest), key="k")
            await producer.flush()
    return values


async def receive(consumer, count):
    with trio.fail_after(20):
        return [await consumer.receive() for _ in range(count)]


def values_of(messages):
    return [message.value for message in messages]


async def left_in(client, kind, topic):
    """The values that the subscription still has."""
    [end] = await publish(client, topic, 1, first=-1)
    async with open_consumer(client, kind, topic) as consumer:
        left = []
        while (value := (await receive(consumer, 1))[0].value) != end:
            left.append(value)
        return left


@pytest.mark.parametrize("kind", KINDS)
async def test_a_commit_takes_whole_batches_and_parts_of_them(client, topic, kind):
    values = await publish(client, topic, 1, 130, 64, 3)
    async with open_consumer(client, kind, topic) as consumer:
        messages = await receive(consumer, len(values))
        consumer.ack(messages[1])
        for part in [messages[0], *messages[2:70]], messages[70:195], messages[196:197]:
            async with client.open_transaction() as transaction:
                consumer.ack_all(part, transaction=transaction)
        assert consumer.statistics().unacked == 2
    assert await left_in(client, kind, topic) == [values[195], values[197]]


@pytest.mark.parametrize("kind", KINDS)
async def test_the_messages_of_an_aborted_transaction_come_again(client, topic, kind):
    values = await publish(client, topic, 5, 5)
    async with open_consumer(client, kind, topic) as consumer:
        async with client.open_transaction() as transaction:
            consumer.ack_all(await receive(consumer, 10), transaction=transaction)
            transaction.abort()
        again = await receive(consumer, 10)
        assert values_of(again) == values
        assert {message.redelivery_count for message in again} == {1}
        async with client.open_transaction() as transaction:
            consumer.ack_all(again, transaction=transaction)
    assert await left_in(client, kind, topic) == []
