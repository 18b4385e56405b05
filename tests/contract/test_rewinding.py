"""An operator rewinds a subscription while its consumers run."""

import logging
from contextlib import AsyncExitStack, suppress

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from tests.support.traffic import KEYS
from tests.support.waiting import take, until, values


async def send_round(producer, number):
    await producer.enqueue_many([b"%d" % number] * len(KEYS), keys=KEYS)
    await producer.flush()


async def rewind(backend, topic):
    await backend.rest("POST", f"scalable/public/default/{topic}/subscriptions/s/seek?timestamp=0")


def rounds_by_key(messages):
    return {key: [int(m.value) for m in messages if m.key == key] for key in KEYS}


async def take_in_turn(consumer, count):
    """Each is acknowledged before the next is asked for, since children wait for that."""
    return [(await take(consumer, 1))[0] for _ in range(count)]


@pytest.mark.parametrize("kind", ["queue", "stream"])
@pytest.mark.parametrize("splits", [[0], [0, 1, 3]], ids=["child", "after-empty-segments"])
async def test_a_running_consumer_replays_the_sealed_segments_too(
    backend, client, admin, topic, kind, splits
):
    async with (
        client.open_producer(topic, create=True) as producer,
        getattr(client, f"open_{kind}_consumer")(topic, "s") as consumer,
    ):
        await send_round(producer, 0)
        for segment_id in splits:
            await admin.split(topic, segment_id)
        await send_round(producer, 1)
        await take_in_turn(consumer, 2 * len(KEYS))
        await consumer.commit()
        # Until it has let go of the drained segments, which a stream does on the controller's word.
        await until(lambda: all(consumer._topics[0].segment_consumers[n].is_idle for n in splits))

        await rewind(backend, topic)
        replayed = rounds_by_key(await take_in_turn(consumer, 2 * len(KEYS)))
        if kind == "queue":
            replayed = {key: sorted(rounds) for key, rounds in replayed.items()}
        assert replayed == {key: [0, 1] for key in KEYS}


async def test_several_members_replay_each_key_in_order(backend, client, admin, topic, caplog):
    handled = []

    async def handle(message):
        handled.append(message)

    async with AsyncExitStack() as stack:
        producer = await stack.enter_async_context(client.open_producer(topic, create=True))
        await send_round(producer, 0)
        await admin.split(topic, 0)
        await send_round(producer, 1)
        members = [
            await stack.enter_async_context(client.open_stream_consumer(topic, "s"))
            for _ in range(3)
        ]
        async with trio.open_nursery() as nursery:
            for member in members:
                nursery.start_soon(member.process, handle)
            await until(lambda: len(handled) >= 2 * len(KEYS))
            await until(
                lambda: all(member._topics[0].segment_consumers[0].is_idle for member in members)
            )
            for member in members:
                await member.commit()
            handled.clear()
            with caplog.at_level(logging.WARNING, "dagwatch"):
                await rewind(backend, topic)
                await until(lambda: len(handled) >= 2 * len(KEYS))
            nursery.cancel_scope.cancel()
    assert rounds_by_key(handled) == {key: [0, 1] for key in KEYS}
    assert "was rewound into the drained segment 0" in caplog.text


async def test_a_late_ack_does_not_cut_its_message_out_of_a_streams_replay(
    backend, client, tap, topic
):
    async with (
        client.open_producer(topic, create=True) as producer,
        client.open_stream_consumer(topic, "s") as consumer,
    ):
        for value in (b"0", b"1", b"2"):
            await producer.send(value, key="k")
        await take(consumer, 2)
        await consumer.commit()
        (in_hand,) = await take(consumer, 1, ack=False)
        await rewind(backend, topic)
        await until(lambda: tap.replies(schema.CloseConsumer))
        consumer.ack(in_hand)
        assert values(await take(consumer, 3)) == [b"0", b"1", b"2"]
        with suppress(dagwatch.CommitError):  # if the ack came before the seek was recognised
            await consumer.commit()
