"""Entries that a consumer has no room for are dropped, and the broker sends them again."""

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import SubType
from tests.support.retained import KIB, number_of, numbered, retained_bytes
from tests.support.waiting import take, until

BUDGET, LARGE, COUNT = 256 * KIB, 32 * KIB, 40
BOUND = 2 * BUDGET + LARGE


@pytest.fixture(params=["sim-ws", pytest.param("real", marks=pytest.mark.pulsar)])
def backend_choice(request):
    return request.getfixturevalue("standalone") if request.param == "real" else request.param


async def send_large(producer, keys=("k",)):
    for number in range(1, COUNT + 1):
        await producer.send(numbered(number, LARGE), key=keys[number % len(keys)])


@pytest.mark.parametrize(
    ("kind", "keeps_one"),
    [
        ("queue", False),
        ("queue", True),
        ("stream", False),
        ("stream", True),
        ("failover", True),
        ("checkpoint", False),
    ],
)
async def test_all_come_once_in_order_and_not_as_redeliveries(
    backend, client, admin, topic, events, kind, keeps_one
):
    if kind == "failover":
        await backend.create_classic(topic, 1)
        opening = client.open_stream_consumer(
            topic, "work", max_buffer_bytes=BUDGET, classic_mode=kind
        )
    else:
        await admin.create(topic)
        names = (topic,) if kind == "checkpoint" else (topic, "work")
        opening = getattr(client, f"open_{kind}_consumer")(*names, max_buffer_bytes=BUDGET)
    async with opening as consumer, client.open_producer(topic) as producer:
        await producer.send(numbered(0, 100), key="k")
        await take(consumer, 1, ack=not keeps_one and kind != "checkpoint")
        empty = retained_bytes(consumer)
        await send_large(producer)
        await until(lambda: consumer.statistics().bytes_read > BOUND or not keeps_one)
        assert retained_bytes(consumer) - empty <= BOUND
        await producer.send(numbered(COUNT + 1, 100), key="k")
        for number in range(1, COUNT + 2):
            (message,) = await take(consumer, 1, ack=kind != "checkpoint")
            assert (number_of(message), message.redelivery_count) == (number, 0)
        assert (COUNT + 0.5) * LARGE < consumer.statistics().bytes_read < 4 * COUNT * LARGE
    assert not events.of(dagwatch.Disconnected)


@pytest.mark.parametrize("keeps_one", [False, True])
async def test_members_that_share_a_segment_keep_each_key_in_order(
    client, admin, tap, topic, keeps_one
):
    def join(name):
        return client.open_stream_consumer(topic, "work", name=name, max_buffer_bytes=BUDGET // 2)

    def is_shared():
        sharing = [
            each for each in tap.requests(schema.Subscribe) if each.subType == SubType.KEY_SHARED
        ]
        return len({each.consumer_name for each in sharing}) == 2

    async def work(member):
        async for message in member:
            received.append((message.key, number_of(message)))
            if number_of(message) or not keeps_one:
                member.ack(message)

    await admin.create(topic)
    keys, received = [f"k{n}" for n in range(8)], []
    async with join("a") as a, join("b") as b, client.open_producer(topic) as producer:
        await until(is_shared)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work, a)
            nursery.start_soon(work, b)
            for key in keys:
                await producer.send(numbered(0, 100), key=key)
            await until(lambda: len(received) >= len(keys))
            a.pause()
            b.pause()
            await send_large(producer, keys)
            a.resume()
            b.resume()
            await until(lambda: len(received) >= len(keys) + COUNT)
            nursery.cancel_scope.cancel()
        assert a.statistics().bytes_read + b.statistics().bytes_read > (COUNT + 1) * LARGE
    for index, key in enumerate(keys):
        expected = [0, *(n for n in range(1, COUNT + 1) if n % len(keys) == index)]
        assert [number for each, number in received if each == key] == expected


async def test_nacked_messages_come_again_from_the_broker(client, topic):
    async with (
        client.open_queue_consumer(topic, "work", create=True, max_buffer_bytes=BUDGET) as consumer,
        client.open_producer(topic) as producer,
    ):
        for number in range(10):
            await producer.enqueue_many([numbered(number, LARGE), b"good"], keys=["k"] * 2)
            await producer.flush()
        for _ in range(10):
            bad, good = await take(consumer, 2, ack=False)
            consumer.nack(bad, delay=0.5)
            consumer.ack(good)
        again = await take(consumer, 10)
        assert consumer.statistics().bytes_read > 20 * LARGE
    assert sorted((number_of(each), each.redelivery_count) for each in again) == [
        (number, 1) for number in range(10)
    ]


async def test_a_drop_does_not_reset_the_count_of_a_nacked_message(client, tap, topic):
    """A broker forgets its counts when the last consumer of a subscription closes."""
    async with (
        client.open_queue_consumer(topic, "work", create=True, max_buffer_bytes=BUDGET) as consumer,
        client.open_producer(topic) as producer,
    ):
        await producer.send(numbered(0, 100))
        consumer.nack((await take(consumer, 1, ack=False))[0], delay=0)
        await until(lambda: len(tap.replies(schema.Message)) == 2)
        await send_large(producer)
        await until(lambda: consumer.statistics().bytes_read > BOUND)
        messages = [(await take(consumer, 1))[0] for _ in range(COUNT + 1)]
    assert {number_of(each): each.redelivery_count for each in messages} == {
        number: int(number == 0) for number in range(COUNT + 1)
    }


async def test_the_messages_of_a_batch_that_the_broker_brings_back_have_their_own_counts(
    client, topic
):
    async with (
        client.open_queue_consumer(topic, "work", create=True, max_buffer_bytes=BUDGET) as consumer,
        client.open_producer(topic) as producer,
    ):
        await producer.enqueue_many([numbered(0, 100), numbered(1, 3 * LARGE)], keys=["k"] * 2)
        small, large = await take(consumer, 2, ack=False)
        consumer.nack(small, delay=0)  # it has room, and comes from the consumer itself
        (small,) = await take(consumer, 1, ack=False)
        consumer.nack(large, delay=0)
        consumer.nack(small, delay=0)
        again = await take(consumer, 2)
        assert consumer.statistics().bytes_read > 6 * LARGE
    assert [(number_of(each), each.redelivery_count) for each in again] == [(0, 2), (1, 1)]
