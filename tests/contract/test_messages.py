"""Sending, receiving and acknowledging."""

from datetime import UTC, datetime

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from tests.support.traffic import KEYS, send_to_all_keys
from tests.support.waiting import take, until

LARGEST = 5 * 1024 * 1024 - 2048


@pytest.fixture
async def producer(client, topic):
    async with client.open_producer(topic, create=True) as producer:
        yield producer


async def test_a_message_arrives_as_it_was_sent(client, producer, topic):
    moment = datetime(2024, 2, 29, 12, 0, 0, 123000, tzinfo=UTC)
    start = datetime.now(UTC).replace(microsecond=0)
    ids = [
        await producer.send(b"\x00paid", key="é🙂", properties={"ü": ""}, event_time=moment),
        await producer.send(b"", key=""),
        await producer.send(None),
    ]
    async with client.open_queue_consumer(topic, "work") as consumer:
        received = await take(consumer, 3)
    assert [(m.value, m.key, m.properties, m.event_time) for m in received] == [
        (b"\x00paid", "é🙂", {"ü": ""}, moment),
        (b"", "", {}, None),
        (None, None, {}, None),
    ]
    assert [message.id for message in received] == ids
    assert (received[0].topic, received[0].redelivery_count) == (
        f"topic://public/default/{topic}",
        0,
    )
    assert start <= received[0].publish_time <= datetime.now(UTC)


async def test_the_largest_message_passes_and_a_larger_one_harms_nothing(
    client, producer, topic, events
):
    with pytest.raises(ValueError, match=f"limit of {LARGEST:,}"):
        await producer.send(bytes(LARGEST + 1))
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(producer.send, bytes(LARGEST))
    async with client.open_queue_consumer(topic, "work") as consumer:
        assert [len(message.value) for message in await take(consumer, 2)] == [LARGEST] * 2
    assert events == []


async def test_a_late_consumer_reads_sealed_segments_and_lets_go_of_them(
    client, tap, admin, producer, topic
):
    await send_to_all_keys(producer, b"parent")
    await admin.split(topic, 0)
    await send_to_all_keys(producer, b"child")
    async with client.open_queue_consumer(topic, "late") as consumer:
        received = await take(consumer, 2 * len(KEYS))
        await until(lambda: tap.replies(schema.ReachedEndOfTopic))
        finished = tap.replies(schema.ReachedEndOfTopic)[0].consumer_id
        await until(lambda: finished in [c.consumer_id for c in tap.requests(schema.CloseConsumer)])
    assert {(m.key, m.value) for m in received} == {
        (k, v) for k in KEYS for v in (b"parent", b"child")
    }


@pytest.mark.unloads
async def test_a_new_subscription_gets_past_an_empty_sealed_segment_that_was_reloaded(
    backend, client, admin, topic
):
    await admin.create(topic)
    await admin.split(topic, 0)
    async with client.open_producer(topic) as producer:
        await producer.send(b"in a sealed segment too", key="a")
    await admin.split(topic, 1)
    await backend.unload()
    async with client.open_queue_consumer(topic, "new") as consumer:
        assert (await take(consumer, 1))[0].key == "a"
        await until(
            lambda: all(
                consumer._topics[0].segment_consumers[number].is_finished for number in (0, 1)
            )
        )


async def test_only_what_was_acknowledged_is_gone_even_inside_a_batch(client, tap, producer, topic):
    async with trio.open_nursery() as nursery:
        for number in range(130):
            nursery.start_soon(producer.send, b"%d" % number)
    assert max(send.num_messages for send in tap.requests(schema.Send)) > 64

    async with client.open_queue_consumer(topic, "work") as consumer:
        taken = await take(consumer, 100, ack=False)
        consumer.ack_all(taken[::2] * 2)
        assert consumer.statistics().unacked == 50
    async with client.open_queue_consumer(topic, "work") as consumer:
        rest = await take(consumer, 80)
        assert consumer.receive_nowait() is None
    assert sorted(int(message.value) for message in taken[::2] + rest) == list(range(130))


async def test_acks_made_in_an_outage_arrive_after_it(client, tap, admin, producer, topic):
    await send_to_all_keys(producer, b"")
    async with client.open_queue_consumer(topic, "work") as consumer:
        received = await take(consumer, len(KEYS), ack=False)
        with tap.outage():
            await until(lambda: not consumer.statistics().connected)
            consumer.ack_all(received)
    assert await admin.backlog(topic) == {"work": 0}


async def test_two_consumers_share_a_subscription(client, producer, topic):
    async with (
        client.open_queue_consumer(topic, "work") as one,
        client.open_queue_consumer(topic, "work") as other,
    ):
        shares = {one: [], other: []}
        while not all(shares.values()):
            await producer.send(b"")
            for consumer, share in shares.items():
                share.extend(iter(consumer.receive_nowait, None))
        assert not {m.id for m in shares[one]} & {m.id for m in shares[other]}
        with pytest.raises(ValueError, match="another consumer"):
            one.ack(shares[other][0])


async def test_a_producer_name_in_use_fails_the_open_until_it_is_free(client, topic):
    async with client.open_producer(topic, create=True, name="billing"):
        with pytest.raises(dagwatch.BrokerError) as caught:
            async with client.open_producer(topic, name="billing"):
                pass
    assert caught.value.code == "ProducerBusy"
    async with client.open_producer(topic, name="billing") as producer:
        assert await producer.send(b"")
