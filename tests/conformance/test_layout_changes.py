"""Splits and merges while messages are under way."""

from tests.support.raw_consuming import wait_for_stats
from tests.support.rounds import ROUND, receiving, sending_rounds


async def test_a_queue_gets_each_message_once_through_a_split_and_leaves_the_parent(
    backend, client, admin, topic
):
    def has_left_the_parent(subscription):
        (consumer,) = subscription["consumers"]
        return sorted(consumer["segmentIds"]) == [1, 2]

    async with receiving(client.open_queue_consumer(topic, "work", create=True)) as queue:
        async with client.open_producer(topic) as producer, sending_rounds(producer) as rounds:
            await admin.split(topic, 0)
        await queue.wait_for(rounds.begun * len(ROUND))
        await wait_for_stats(backend.admin_url, topic, "work", has_left_the_parent)
    assert queue.in_any_order == rounds.sent
    assert queue.segments == {0, 1, 2}


async def test_a_queue_and_a_stream_get_each_message_once_through_a_split_and_a_merge(
    client, admin, topic
):
    await admin.create(topic, 2)
    async with (
        receiving(client.open_queue_consumer(topic, "queue")) as queue,
        receiving(client.open_stream_consumer(topic, "stream")) as stream,
    ):
        async with client.open_producer(topic) as producer, sending_rounds(producer) as rounds:
            await admin.split(topic, 0)
            await rounds.wait_for_more()
            await admin.merge(topic, 2, 3)
            await rounds.wait_for_more(20)
        for consumer in (queue, stream):
            await consumer.wait_for(rounds.begun * len(ROUND))
    assert queue.in_any_order == stream.in_order_of_arrival == rounds.sent
    assert queue.segments == {0, 1, 2, 3, 4}
