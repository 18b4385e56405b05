"""Queue and stream consumers, through the public API."""

from datetime import UTC, datetime, timedelta

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import SubType
from tests.support.groups import Group
from tests.support.traffic import KEYS, assert_keys_in_order, send_to_all_keys
from tests.support.waiting import take, until, values

KINDS = ["queue", "stream"]


@pytest.fixture
async def producer(client, topic):
    async with client.open_producer(topic, create=True) as producer:
        yield producer


def subscribe(client, kind, topic, **options):
    return getattr(client, f"open_{kind}_consumer")(topic, "work", **options)


@pytest.mark.parametrize("kind", KINDS)
async def test_acks_inside_a_batch_survive_a_close(client, topic, producer, kind):
    await producer.enqueue_many([b"%d" % n for n in range(130)], keys=["k"] * 130)
    async with subscribe(client, kind, topic) as consumer:
        consumer.ack_all((await take(consumer, 100, ack=False))[1:70])
        await consumer.commit()
    async with subscribe(client, kind, topic) as consumer:
        assert values(await take(consumer, 61)) == [b"%d" % n for n in [0, *range(70, 130)]]


@pytest.mark.parametrize("kind", KINDS)
async def test_latest_skips_history_once_and_loses_nothing_at_a_split_while_offline(
    backend, admin, topic, producer, kind
):
    await producer.send(b"history", key="a")
    layout = await admin.split(topic, 0)
    await producer.send(b"history", key="a")
    # With no admin_url, so that the children get no cursor from the broker.
    async with dagwatch.open_client(backend.url) as client:
        async with subscribe(client, kind, topic, start="latest") as consumer:
            await producer.send(b"first", key="a")
            assert values(await take(consumer, 1)) == [b"first"]
        await admin.split(topic, layout.segment_for("a").id)
        await producer.send(b"offline", key="a")
        async with subscribe(client, kind, topic, start="latest") as consumer:
            assert values(await take(consumer, 1)) == [b"offline"]


@pytest.mark.parametrize("kind", KINDS)
async def test_registering_does_not_move_a_latest_start_back(client, admin, topic, producer, kind):
    await producer.send(b"history")
    async with subscribe(client, kind, topic, start="latest") as consumer:
        await producer.send(b"new")
        assert values(await take(consumer, 1)) == [b"new"]
    assert await admin.backlog(topic) == {"work": 0}


async def test_a_nacked_message_comes_again_without_the_rest_of_its_batch(client, topic, producer):
    await producer.enqueue_many([b"good", b"bad"], keys=["k"] * 2)
    async with subscribe(client, "queue", topic) as consumer:
        good, bad = await take(consumer, 2, ack=False)
        consumer.ack(good)
        for count in (1, 2):
            consumer.nack(bad, delay=0.05)
            (bad,) = await take(consumer, 1, ack=False)
            assert (bad.value, bad.redelivery_count) == (b"bad", count)


async def test_a_delayed_message_comes_when_it_is_due(client, topic, producer):
    async with subscribe(client, "queue", topic) as consumer:
        due = datetime.now(UTC) + timedelta(seconds=2.5)
        await producer.send(b"delayed", deliver_at=due)
        assert values(await take(consumer, 1)) == [b"delayed"]
        # The broker keeps delays to the second.
        assert datetime.now(UTC) >= due - timedelta(seconds=1.1)


@pytest.mark.unloads
async def test_a_stream_reads_empty_and_reloaded_generations_in_order(
    backend, client, admin, topic, producer
):
    await send_to_all_keys(producer, b"0")
    await admin.split(topic, 0)
    await admin.merge(topic, 1, 2)
    await send_to_all_keys(producer, b"1")
    await admin.split(topic, 3)
    await send_to_all_keys(producer, b"2")
    await backend.unload()
    async with subscribe(client, "stream", topic) as consumer:
        assert_keys_in_order([(await take(consumer, 1))[0] for _ in range(3 * len(KEYS))])


async def test_an_evicted_member_passes_its_messages_on_and_comes_back(
    client, tap, topic, producer, events
):
    await producer.enqueue_many([b"held", b"waiting"], keys=["k"] * 2)
    async with subscribe(client, "stream", topic, max_poll_interval=0.3) as stuck:
        await take(stuck, 1, ack=False)
        await events.wait_for(dagwatch.Evicted)
        await until(lambda: tap.requests(schema.ScalableTopicUnsubscribe))
        async with subscribe(client, "stream", topic) as other:
            assert values(await take(other, 2)) == [b"held", b"waiting"]
        await producer.send(b"later")
        assert values(await take(stuck, 1)) == [b"later"]


async def test_members_switch_between_sole_and_shared_segments_and_repeat_nothing(
    backend, admin, topic, producer
):
    async with trio.open_nursery() as nursery:
        group = Group(nursery, backend.url, backend.admin_url, topic, producer)
        await group.join("a")
        for step in (
            lambda: group.join("b"),
            lambda: group.leave("b"),
            lambda: group.join("b"),
            lambda: admin.split(topic, 0),
            lambda: group.join("c"),
        ):
            await group.flows()
            await step()
        await group.flows()
        await group.finish()
    assert group.audit() == {"lost": 0, "repeated": 0, "out_of_order": 0, "overlaps": 0}
    assert SubType.KEY_SHARED in {s.subType for s in group.taps["a"].requests(schema.Subscribe)}


async def test_a_dead_letter_reaches_its_subscription(client, admin, topic, producer):
    def fail(message):
        consumer.stop()
        raise ValueError("cannot parse")

    await producer.send(b"poison", key="k")
    dead_letter = dagwatch.DeadLetter(f"{topic}-dead", subscription="audit")
    async with subscribe(client, "queue", topic, dead_letter=dead_letter) as consumer:
        await consumer.process(fail)
    assert await admin.backlog(topic) == {"work": 0}
    async with client.open_queue_consumer(dead_letter.topic, "audit", start="latest") as audit:
        (letter,) = await take(audit, 1)
    assert (letter.key, letter.value) == ("k", b"poison")
