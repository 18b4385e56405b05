"""After `ack_through`, the broker has exactly the rest for the next consumer."""

from tests.support.java import run_java
from tests.support.traffic import KEYS, segment_of
from tests.support.waiting import take, until, values


async def fill(client, admin, topic):
    """Two segments with three entries each, most of them batches."""
    await admin.create(topic, 2)
    sent = []
    async with client.open_producer(topic) as producer:
        for number in range(3):
            batch = [f"{topic} {key} {number}".encode() for key in KEYS]
            await producer.enqueue_many(batch, keys=KEYS)
            await producer.flush()
            sent += batch
    return sent


async def read_the_rest(backend, client, topic, count):
    """On a real broker, the Java client does that."""
    if backend.sim is None:
        options = ["--mode", "stream", "--subscription", "work", "--count", count, "--idle", 30]
        full_name = f"topic://public/default/{topic}"
        return (await run_java("consume", backend.url, full_name, *options)).values
    async with client.open_stream_consumer(topic, "work") as consumer:
        return values(await take(consumer, count))


async def test_the_next_consumer_gets_exactly_the_rest(backend, client, admin, topic):
    topics = [topic, f"{topic}-b"]
    sent = {name: await fill(client, admin, name) for name in topics}
    total = sum(map(len, sent.values()))
    async with client.open_stream_consumer(topics, "work") as consumer:
        await until(lambda: is_all_fetched(consumer, total))
        handed_out = await take(consumer, total * 2 // 3, ack=False)
        covered = handed_out[: total // 2 + 1]
        assert len({(each.topic, segment_of(each.id)) for each in covered}) == 4
        consumer.ack_through(covered[-1])
    for name in topics:
        rest = sorted(set(sent[name]) - set(values(covered)))
        assert sorted(await read_the_rest(backend, client, name, len(rest))) == rest
        assert await admin.backlog(name) == {"work": 0}


def is_all_fetched(consumer, total):
    segments = [each for topic in consumer._topics for each in topic.segment_consumers.values()]
    return sum(each.prefetch.messages for each in segments) == total


async def test_a_stall_is_reported_on_both_sides_of_a_hand_over(client, admin, topic):
    await fill(client, admin, topic)
    async with client.open_stream_consumer(topic, "work", name="a") as stuck:
        held = await take(stuck, 3 * len(KEYS), ack=False)
        async with client.open_stream_consumer(topic, "work", name="b") as other:
            await until(lambda: other.statistics().stalled_for > 1)
            assert "waits for another consumer to release it" in other.statistics().waiting_for
            await until(lambda: f"message {held[0].id} with" in stuck.statistics().waiting_for)
            stuck.ack_through(held[-1])
            await until(lambda: not client.statistics().stalled_for)
