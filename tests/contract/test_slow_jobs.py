"""An ack that is made after an eviction still reaches the broker."""

import pytest

import dagwatch
from tests.support.waiting import take, until, values
from tests.support.workers import process_until


@pytest.mark.parametrize("kind", ["queue", "stream"])
async def test_jobs_that_outlast_an_eviction_run_once_and_fail_once(
    client, admin, topic, events, kind
):
    async def handle(message):
        started.append(message.value)
        if message.value != b"last":
            await events.wait_for(dagwatch.Evicted, len(started))
            await until(lambda: not consumer.statistics().buffered_bytes)
        if message.value == b"poison":
            raise KeyError

    def is_done():
        return b"last" in started and events.of(dagwatch.DeadLettered)

    started, jobs = [], [b"good", b"poison", b"last"]
    async with client.open_producer(topic, create=True) as producer:
        await producer.enqueue_many(jobs, keys=["k"] * 3)
    opener, dead = getattr(client, f"open_{kind}_consumer"), dagwatch.DeadLetter(f"{topic}-dead")
    async with opener(topic, "work", max_poll_interval=0.3, dead_letter=dead) as consumer:
        await process_until(consumer, handle, is_done)
    assert (started, await admin.backlog(topic)) == (jobs, {"work": 0})
    async with client.open_checkpoint_consumer(dead.topic, stop_at_end=True) as letters:
        assert [letter.value async for letter in letters] == [b"poison"]


async def test_an_evicted_queues_ack_counts_while_another_consumer_has_the_message(
    client, admin, topic, events
):
    async with client.open_producer(topic, create=True) as producer:
        await producer.send(b"A")
        await producer.send(b"B")
    async with client.open_queue_consumer(topic, "work", max_poll_interval=0.3) as slow:
        job = await slow.receive()
        await events.wait_for(dagwatch.Evicted)
        async with client.open_queue_consumer(topic, "work") as other:
            assert values(await take(other, 2, ack=False)) == [b"A", b"B"]
            slow.ack(job)
            await slow.commit()
    async with client.open_queue_consumer(topic, "work") as successor:
        assert values(await take(successor, 1)) == [b"B"]
    assert await admin.backlog(topic) == {"work": 0}
