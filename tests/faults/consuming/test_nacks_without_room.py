"""Nacked messages that come again from the broker while others of their entry stay here."""

import pytest
import trio

from dagwatch._protocol import schema
from tests.support.retained import KIB, number_of, numbered
from tests.support.waiting import take, until

LARGE = 70 * KIB  # more than may wait with its contents, on a small budget


@pytest.fixture
async def consumer(client):
    async with client.open_queue_consumer("orders", "work", max_buffer_bytes=256 * KIB) as consumer:
        yield consumer


def counts(messages):
    return [(number_of(each), each.redelivery_count) for each in messages]


async def test_each_message_of_a_batch_counts_only_its_own_nacks(sim, consumer):
    sim.append("orders", 0, [numbered(0, LARGE), numbered(1, LARGE)])
    often, once = await take(consumer, 2, ack=False)
    for count in (1, 2, 3):
        consumer.nack(often, delay=1)
        (often,) = await take(consumer, 1, ack=False)
        assert counts([often]) == [(0, count)]
    consumer.nack(often, delay=1)
    consumer.nack(once, delay=1)
    assert counts(await take(consumer, 2)) == [(0, 4), (1, 1)]


async def test_an_entry_that_is_on_its_way_back_is_not_asked_for_again(sim, consumer):
    sim.append("orders", 0, [numbered(number, LARGE) for number in range(3)])
    first, second, kept = await take(consumer, 3, ack=False)
    consumer.nack(first, delay=1)
    consumer.nack(second, delay=20)
    await trio.sleep(60)
    again = await take(consumer, 2, ack=False)
    await trio.sleep(60)
    assert consumer.receive_nowait() is None
    assert counts(again) == [(0, 1), (1, 1)]
    consumer.ack_all([*again, kept])
    await consumer.commit()
    assert sim.backlog("orders", "work") == 0


async def test_a_copy_from_before_a_reconnect_does_not_keep_a_nacked_message_away(
    sim, tap, consumer
):
    sim.append("orders", 0, [numbered(0, 10)])
    await take(consumer, 1, ack=False)
    tap.cut()
    await until(lambda: consumer.statistics().buffered_bytes)
    consumer.nack((await take(consumer, 1, ack=False))[0], delay=1)
    assert counts(await take(consumer, 1)) == [(0, 1)]


async def test_a_nack_raises_the_count_after_the_broker_has_forgotten_its_own(sim, tap, consumer):
    sim.append("orders", 0, [numbered(0, LARGE), numbered(1, LARGE)])
    message, other = await take(consumer, 2, ack=False)
    consumer.nack(message, delay=1)
    await until(lambda: tap.requests(schema.Redeliver))
    tap.cut()
    await trio.sleep(5)
    consumer.nack(other)  # which the broker delivers again anyway
    message, other = await take(consumer, 2, ack=False)
    consumer.nack(message, delay=1)
    consumer.nack(other, delay=1)
    assert counts([message, other]) == [(0, 1), (1, 0)]
    assert counts(await take(consumer, 2)) == [(0, 2), (1, 1)]
