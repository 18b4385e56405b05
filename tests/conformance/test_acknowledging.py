"""The cumulative ack, which is `ack_through`."""

import trio.testing

from tests.support.traffic import KEYS, segment_of
from tests.support.waiting import take, until, values


def key_in(layout, segment_id):
    return next(key for key in KEYS if layout.segment_for(key).id == segment_id)


async def test_a_cumulative_ack_reaches_every_segment_and_frees_a_parents_children(
    client, admin, topic
):
    async def pass_in_turn(consumer, numbers):
        messages = []
        for number in numbers:
            await producer.send(b"%d" % number, key=key_in(layout, number % 2))
            messages += await take(consumer, 1, ack=False)
        assert [segment_of(message.id) for message in messages] == [n % 2 for n in numbers]
        return messages

    layout = await admin.create(topic, 2)
    async with client.open_producer(topic) as producer:
        async with client.open_stream_consumer(topic, "work") as consumer:
            consumer.ack_through((await pass_in_turn(consumer, range(20)))[9])
        assert await admin.backlog(topic) == {"work": 10}

        async with client.open_stream_consumer(topic, "work") as consumer:
            assert sorted(map(int, values(await take(consumer, 10)))) == list(range(10, 20))
            held = await pass_in_turn(consumer, range(20, 30))

            layout = await admin.split(topic, 0)
            for segment_id in [1, 2, 1, 3] * 2 + [1, 2]:
                await producer.send(b"in %d" % segment_id, key=key_in(layout, segment_id))
            held += await take(consumer, 5, ack=False)
            assert values(held[10:]) == [b"in 1"] * 5
            await until(lambda: consumer.statistics().waiting_for)
            await trio.testing.wait_all_tasks_blocked()
            assert consumer.receive_nowait() is None

            consumer.ack_through(held[-1])
            children = await take(consumer, 5, ack=False)
            assert sorted(values(children)) == [b"in 2"] * 3 + [b"in 3"] * 2
            consumer.ack_through(children[-1])
    assert await admin.backlog(topic) == {"work": 0}
