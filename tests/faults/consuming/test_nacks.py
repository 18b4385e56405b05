import time
from datetime import UTC, datetime

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from tests.support.waiting import take, until, values


def counts(messages):
    return [(message.value, message.redelivery_count) for message in messages]


async def test_a_nacked_message_comes_again_after_its_delay_with_a_higher_count(
    sim, producer, consumer
):
    await producer.send(b"v")
    for count in range(3):
        start = trio.current_time()
        (message,) = await take(consumer, 1, ack=False)
        assert message.redelivery_count == count
        assert trio.current_time() - start == pytest.approx(7 if count else 0, abs=0.1)
        consumer.nack(message, delay=7)
        consumer.nack(message, delay=0)
    consumer.ack(message)
    await trio.sleep(60)
    assert consumer.receive_nowait() is None
    assert (consumer.statistics().unacked, sim.backlog("orders", "work")) == (0, 0)


async def test_a_nack_in_a_batch_goes_to_another_consumer_without_the_rest(
    client, producer, consumer
):
    await producer.enqueue_many([b"a", b"b", b"c"])
    a, b, c = await take(consumer, 3, ack=False)
    consumer.nack(a)
    consumer.ack(b)
    await trio.sleep(0.2)
    consumer.nack(c)
    async with client.open_queue_consumer("orders", "work") as other:
        await trio.sleep(2)
        again = [m for each in (consumer, other) for m in iter(each.receive_nowait, None)]
    assert counts(again) == [(b"a", 1), (b"c", 1)]


async def test_a_nack_repeats_no_message_of_its_batch_that_is_still_in_use(tap, producer, consumer):
    await producer.enqueue_many([b"slow", b"bad"])
    slow, bad = await take(consumer, 2, ack=False)
    for count in (1, 2):
        consumer.nack(bad)
        (bad,) = await take(consumer, 1, ack=False)
        assert counts([bad]) == [(b"bad", count)]
    consumer.ack(slow)
    consumer.nack(bad)
    assert counts(await take(consumer, 1)) == [(b"bad", 3)]
    assert not tap.requests(schema.Redeliver)


async def test_each_nack_of_a_batch_keeps_its_own_delay(producer, consumer):
    await producer.enqueue_many([b"late", b"soon"])
    late, soon = await take(consumer, 2, ack=False)
    start = trio.current_time()
    consumer.nack(late, delay=30)
    consumer.nack(soon, delay=1)
    for value, delay in ((b"soon", 1), (b"late", 30)):
        assert values(await take(consumer, 1)) == [value]
        assert trio.current_time() - start == pytest.approx(delay, abs=0.1)


async def test_a_nack_across_a_reconnect_brings_the_message_once(tap, producer, consumer):
    await producer.enqueue_many([b"before", b"after"])
    await producer.flush()
    before, after = await take(consumer, 2, ack=False)
    consumer.nack(before, delay=10)
    tap.cut()
    again = await take(consumer, 2, ack=False)
    consumer.nack(after)
    await trio.sleep(60)
    assert consumer.receive_nowait() is None
    assert consumer.statistics().unacked == len(again)


async def test_an_eviction_raises_the_count_of_what_was_held(client, producer, events):
    async with client.open_queue_consumer("orders", "work", max_poll_interval=5) as stuck:
        await producer.send(b"held")
        await producer.send(b"waiting")
        await take(stuck, 1, ack=False)
        async with client.open_queue_consumer("orders", "work") as other:
            await events.wait_for(dagwatch.Evicted)
            assert sorted(counts(await take(other, 2))) == [(b"held", 1), (b"waiting", 0)]


async def test_a_sealed_segment_is_kept_for_its_delayed_message(sim, tap, producer, consumer):
    await producer.send(b"delayed", deliver_at=datetime.fromtimestamp(time.time() + 40, UTC))
    sim.split("orders", 0)
    await producer.send(b"plain")
    assert values(await take(consumer, 2)) == [b"plain", b"delayed"]
    await until(lambda: tap.replies(schema.ReachedEndOfTopic))


async def test_waiting_for_names_the_brokers_limit_of_unacknowledged_messages(producer, consumer):
    await producer.enqueue_many([b""] * 52_000)
    await take(consumer, 50_000, ack=False)
    await until(lambda: "segment 0 waits for acks" in str(consumer.statistics().waiting_for))


async def test_a_wrong_nack_is_refused(producer, consumer):
    await producer.send(b"")
    (message,) = await take(consumer, 1, ack=False)
    with pytest.raises(ValueError, match="delay must be"):
        consumer.nack(message, delay=-1)
    with pytest.raises(TypeError, match="must be a Message"):
        consumer.nack(message.id)
