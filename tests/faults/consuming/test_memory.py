"""A consumer holds at most twice its budget and one entry of each segment, whatever comes."""

from functools import partial

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from tests.support.retained import KIB, number_of, numbered, retained_bytes
from tests.support.waiting import epoch, take, until

BUDGET, LARGE, COUNT = 256 * KIB, 32 * KIB, 120
BOUND = 2 * BUDGET + LARGE
KINDS = ["queue", "stream", "checkpoint", "exclusive", "failover", "key_shared"]


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def topic(sim, kind):
    if kind in ("queue", "stream", "checkpoint"):
        return "orders"
    sim.create_classic("old", 1)
    return "old"


@pytest.fixture
def opening(client, kind, topic):
    def opening(budget=BUDGET):
        if kind == "checkpoint":
            return client.open_checkpoint_consumer(topic, max_buffer_bytes=budget)
        if kind == "queue":
            return client.open_queue_consumer(topic, "work", max_buffer_bytes=budget)
        mode = "exclusive" if kind == "stream" else kind
        return client.open_stream_consumer(
            topic, "work", max_buffer_bytes=budget, classic_mode=mode
        )

    return opening


def append(sim, topic, sizes, first=0):
    for number, size in enumerate(sizes, first):
        sim.append(topic, 0, [numbered(number, size)], keys=["k"])


async def small_then_large(sim, topic):
    append(sim, topic, [100])
    await trio.sleep(5)
    append(sim, topic, [LARGE] * COUNT, 1)
    await trio.sleep(5)


async def drain(consumer, count, *, ack=True):
    """Receive exactly that many, none of which may count as redelivered."""
    numbers = []
    for _ in range(count):
        (message,) = await take(consumer, 1, ack=ack and hasattr(consumer, "ack"))
        assert message.redelivery_count == 0
        numbers.append(number_of(message))
    await trio.sleep(10)
    assert consumer.receive_nowait() is None
    return numbers


async def test_large_entries_after_a_small_one_are_dropped_and_come_again(
    sim, topic, opening, events
):
    async with opening() as consumer:
        empty = retained_bytes(consumer)
        await small_then_large(sim, topic)
        assert BUDGET // 2 < retained_bytes(consumer) - empty <= BOUND
        assert await drain(consumer, COUNT + 1) == list(range(COUNT + 1))
        assert consumer.statistics().bytes_read < 2.2 * COUNT * LARGE
        assert consumer.statistics().reconnects == 0
    assert not events.of(dagwatch.Disconnected)


@pytest.mark.parametrize("acks", [True, False], ids=["keeps-one", "keeps-all"])
async def test_what_the_application_has_does_not_come_again(sim, kind, topic, opening, acks):
    async with opening() as consumer:
        append(sim, topic, [100])
        await take(consumer, 1, ack=False)
        empty = retained_bytes(consumer)
        append(sim, topic, [LARGE] * COUNT, 1)
        await trio.sleep(5)
        assert retained_bytes(consumer) - empty <= BOUND
        assert await drain(consumer, COUNT, ack=acks) == list(range(1, COUNT + 1))
        # Failover keeps its permits and can only rewind, until all of them are used.
        times = 2.2 if kind != "failover" else 4 if acks else 6
        assert consumer.statistics().bytes_read < times * COUNT * LARGE


@pytest.mark.parametrize("kind", ["queue", "failover", "key_shared"])
async def test_what_the_application_has_does_not_go_to_another_consumer(sim, topic, opening):
    async with opening() as consumer:
        append(sim, topic, [100])
        (first,) = await take(consumer, 1, ack=False)
        async with opening() as other:
            for number in range(1, COUNT + 1):
                sim.append(topic, 0, [numbered(number, LARGE)], keys=[f"k{number % 8}"])
            await trio.sleep(5)
            numbers = []

            async def work(on):
                async for message in on:
                    numbers.append(number_of(message))
                    on.ack(message)

            with trio.move_on_after(60):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(work, consumer)
                    nursery.start_soon(work, other)
                    await trio.sleep(30)
                    consumer.ack(first)
    assert sorted(numbers) == list(range(1, COUNT + 1))


@pytest.mark.parametrize("kind", ["queue", "stream", "checkpoint"])
async def test_a_stopped_consumer_asks_again_only_once(sim, tap, topic, opening):
    """The small entries come again too, and must not bring the same permits as before."""
    subscribes = []

    def count_subscribes(line, frame):
        subscribes.append(frame)
        if len(subscribes) < 5:  # an endless loop would never let the clock move
            line.to_broker(frame)

    async with opening(8 * BUDGET) as consumer:
        append(sim, topic, [10] * 300)
        await trio.sleep(5)
        append(sim, topic, [8 * LARGE] * 30, 300)
        with tap.on_request(schema.Subscribe, count_subscribes):
            await trio.sleep(100)
        assert 1 <= len(subscribes) <= 2
        assert await drain(consumer, 330) == list(range(330))


@pytest.mark.parametrize("kind", ["checkpoint"])
async def test_a_checkpoint_is_right_while_entries_are_being_dropped(sim, client, opening):
    async with opening() as consumer:
        await small_then_large(sim, "orders")
        await take(consumer, 20, ack=False)
        checkpoint = consumer.checkpoint()
    async with client.open_checkpoint_consumer("orders", start=checkpoint) as consumer:
        assert await drain(consumer, COUNT - 19) == list(range(20, COUNT + 1))


@pytest.mark.parametrize("kind", ["stream"])
async def test_the_children_wait_for_what_their_parent_has_dropped(sim, watch, opening):
    async with opening() as consumer:
        append(sim, "orders", [100])
        (first,) = await take(consumer, 1, ack=False)
        append(sim, "orders", [LARGE] * COUNT, 1)
        sim.split("orders", 0)
        child = (await epoch(watch, 1)).segment_for("k")
        sim.append("orders", child.id, [numbered(COUNT + 1, 10)], keys=["k"])
        await trio.sleep(5)
        consumer.ack(first)
        assert await drain(consumer, COUNT + 1) == list(range(1, COUNT + 2))


@pytest.mark.parametrize("kind", ["stream"])
async def test_all_comes_again_if_the_new_attachment_fails(sim, tap, opening):
    async with opening() as consumer:
        append(sim, "orders", [100])
        await take(consumer, 1, ack=False)
        with tap.holding(schema.Success) as held:
            append(sim, "orders", [LARGE] * COUNT, 1)
            await until(lambda: held)
            tap.cut()
        await trio.sleep(5)
        assert await drain(consumer, COUNT + 1) == list(range(COUNT + 1))


@pytest.mark.parametrize("kind", ["stream"])
async def test_a_seek_between_the_two_attachments_is_replayed(sim, tap, opening):
    def seek_first(line, frame):
        sim.seek("orders", "work", "earliest")
        line.to_broker(frame)

    async with opening() as consumer:
        append(sim, "orders", [100, 100])
        consumer.ack((await take(consumer, 2, ack=False))[0])
        await consumer.commit()
        with tap.on_request(schema.Subscribe, seek_first):
            append(sim, "orders", [LARGE] * COUNT, 2)
            await trio.sleep(5)
        assert await drain(consumer, COUNT + 2) == list(range(COUNT + 2))


@pytest.mark.parametrize("kind", ["stream"])
async def test_what_process_holds_behind_a_busy_key_is_within_the_bound(sim, opening):
    may_go_on, numbers = trio.Event(), []

    async def handle(message):
        numbers.append(number_of(message))
        await may_go_on.wait()
        if len(numbers) > COUNT:
            consumer.stop()

    async with opening() as consumer, trio.open_nursery() as nursery:
        nursery.start_soon(partial(consumer.process, handle, concurrency=4))
        await trio.sleep(1)
        empty = retained_bytes(consumer)
        await small_then_large(sim, "orders")
        assert BUDGET < retained_bytes(consumer) - empty <= BOUND
        may_go_on.set()
    assert numbers == list(range(COUNT + 1))


@pytest.mark.parametrize("kind", ["queue", "stream", "checkpoint"])
@pytest.mark.parametrize("where", ["key", "properties"])
async def test_keys_and_properties_count(client, opening, where):
    async with client.open_producer("orders", compression="zstd") as producer:
        for number in range(200):
            text = "x" * 20_000
            extras = {"key": text} if where == "key" else {"properties": {"p": text}}
            await producer.send(numbered(number, 8), **extras)
    async with opening() as consumer:
        empty = retained_bytes(consumer)
        await trio.sleep(5)
        batch = await consumer.receive_batch(200, max_wait=5)
        assert 1 < len(batch) <= BUDGET // 20_000 + 1
        assert retained_bytes(consumer) - empty <= BOUND


@pytest.mark.parametrize("kind", ["queue"])
async def test_one_message_keeps_no_properties_of_its_batch_alive(producer, opening):
    async with opening() as consumer:
        for _ in range(5):
            await producer.enqueue(b"", key="k", properties={"p": "x" * 20_000})
        messages = await take(consumer, 5)
        assert len({id(each._info) for each in messages}) == 1
        assert retained_bytes(messages[0]) - retained_bytes(messages[0]._info) < 25_000
        assert retained_bytes(messages[0]._info) - retained_bytes(consumer) < 5_000


@pytest.mark.parametrize("kind", ["queue", "stream", "checkpoint"])
async def test_a_decoded_entry_is_its_segments_one_beyond_the_budget(sim, opening):
    async with opening() as consumer:
        empty = retained_bytes(consumer)
        for first in range(0, 60, 20):
            sim.append("orders", 0, [numbered(first + n, 2 * LARGE) for n in range(20)])
        await take(consumer, 1, ack=False)
        await trio.sleep(5)
        assert retained_bytes(consumer) - empty <= 2 * BUDGET + 40 * LARGE
        assert await drain(consumer, 59) == list(range(1, 60))


@pytest.mark.parametrize("kind", ["queue"])
class TestNacks:
    async def test_a_nacked_message_costs_only_its_id(self, sim, opening):
        async with opening() as consumer:
            empty = retained_bytes(consumer)
            append(sim, "orders", [LARGE] * COUNT)
            for _ in range(COUNT):
                consumer.nack((await take(consumer, 1, ack=False))[0], delay=60)
            await trio.sleep(1)
            assert retained_bytes(consumer) - empty < LARGE + COUNT * 2 * KIB
            assert consumer.statistics().buffered_bytes == 0
            await trio.sleep(58)
            assert consumer.receive_nowait() is None
            again = await take(consumer, COUNT)
        assert sorted(map(number_of, again)) == list(range(COUNT))
        assert {each.redelivery_count for each in again} == {1}

    async def test_it_counts_until_the_rest_of_its_batch_is_acknowledged(self, sim, opening):
        async with opening() as consumer:
            sim.append("orders", 0, [numbered(0, LARGE), numbered(1, LARGE)])
            bad, good = await take(consumer, 2, ack=False)
            consumer.nack(bad, delay=60)
            await trio.sleep(1)
            assert LARGE < consumer.statistics().buffered_bytes < LARGE + KIB
            consumer.ack(good)
            await trio.sleep(1)
            assert consumer.statistics().buffered_bytes == 0
            (again,) = await take(consumer, 1)
        assert (again.value, again.redelivery_count) == (bad.value, 1)

    async def test_beyond_the_budget_they_come_from_the_broker_without_their_batches(
        self, sim, opening
    ):
        async with opening() as consumer:
            empty = retained_bytes(consumer)
            for number in range(50):
                sim.append("orders", 0, [numbered(number, LARGE), b"the application keeps this"])
                consumer.nack((await take(consumer, 2, ack=False))[0], delay=60)
            for count in (1, 2, 3):
                await trio.sleep(1)
                assert retained_bytes(consumer) - empty <= BOUND
                numbers = []
                for _ in range(50):
                    (again,) = await take(consumer, 1, ack=False)
                    assert again.redelivery_count == count
                    numbers.append(number_of(again))
                    consumer.nack(again, delay=60)
                assert sorted(numbers) == list(range(50))

    async def test_a_broker_that_drops_the_acks_within_a_batch_repeats_none(self, sim, opening):
        sim.set_policies("public/default", acknowledgment_at_batch_index_level_enabled=False)
        async with opening() as consumer:
            for number in range(20):
                sim.append("orders", 0, [numbered(number, LARGE), b"good"])
                bad, good = await take(consumer, 2, ack=False)
                consumer.nack(bad, delay=60)
                consumer.ack(good)
            await trio.sleep(1)
            assert 0 < consumer.statistics().buffered_bytes <= BUDGET // 4
            assert sorted(map(number_of, await take(consumer, 20))) == list(range(20))
            await trio.sleep(10)
            assert consumer.receive_nowait() is None
        assert sim.backlog("orders", "work") == 0

    async def test_nothing_of_them_outlives_the_close(self, sim, client, opening):
        empty = retained_bytes(client)
        async with opening(100 * BUDGET) as consumer:
            for _ in range(50):
                sim.append("orders", 0, [bytes(LARGE), b""])
                consumer.nack((await take(consumer, 2, ack=False))[0], delay=60)
            assert retained_bytes(client) - empty > 50 * LARGE
        assert retained_bytes([client, consumer]) - empty < 4 * LARGE
