"""Entries that are dropped for lack of room, while something else is under way."""

from functools import partial
from itertools import product

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from tests.support.retained import KIB, number_of, numbered, retained_bytes
from tests.support.waiting import take, until

BUDGET, LARGE = 256 * KIB, 32 * KIB


def append(sim, topic, sizes, first):
    for number, size in enumerate(sizes, first):
        sim.append(topic, 0, [numbered(number, size)], keys=["k"])


async def expect(consumer, numbers, *, ack=True):
    received = [number_of((await take(consumer, 1, ack=ack))[0]) for _ in numbers]
    assert received == list(numbers)
    await trio.sleep(10)
    assert consumer.receive_nowait() is None


@pytest.mark.parametrize("is_trimmed", [False, True])
async def test_what_a_trim_check_holds_back_is_within_the_bound(
    sim, tap, client, events, is_trimmed
):
    opening = partial(client.open_checkpoint_consumer, "orders", on_gap="continue")
    async with opening(max_buffer_bytes=BUDGET) as consumer:
        append(sim, "orders", [100], 0)
        await take(consumer, 1, ack=False)
        empty = retained_bytes(consumer)
        sim.rollover("orders", 0)
        with tap.holding(schema.GetLastMessageIdResponse):
            append(sim, "orders", [LARGE] * 60, 1)
            await trio.sleep(1)
            assert consumer.statistics().bytes_read > 1.5 * BUDGET
            assert retained_bytes(consumer) - empty <= 2 * BUDGET + LARGE
            checkpoint = consumer.checkpoint()
            if is_trimmed:
                sim.rollover("orders", 0)
            append(sim, "orders", [LARGE] * 20, 61)
            if is_trimmed:
                sim.trim("orders", 0, keep=1)
        numbers = range(61 if is_trimmed else 1, 81)
        await expect(consumer, numbers, ack=False)
        assert consumer.statistics().buffered_bytes == 0
    assert bool(events.of(dagwatch.Gap)) == is_trimmed
    async with opening(start=checkpoint) as consumer:
        await expect(consumer, numbers, ack=False)


async def test_a_closed_checkpoint_consumer_keeps_its_position_and_not_its_buffer(sim, client):
    append(sim, "orders", [LARGE] * 60, 0)
    sim.split("orders", 0)
    async with client.open_checkpoint_consumer("orders") as consumer:
        await take(consumer, 1, ack=False)
        await trio.sleep(5)
        full, checkpoint = retained_bytes(consumer), consumer.checkpoint()
    assert full - retained_bytes(consumer) > 58 * LARGE
    assert consumer.checkpoint().to_bytes() == checkpoint.to_bytes()


@pytest.mark.parametrize("to", [1, 2])
async def test_a_seek_to_among_the_kept_messages_is_replayed(sim, tap, client, to):
    """The application keeps message 1, and has acknowledged 0, 2 and 3."""

    def seek_first(line, frame):
        if not sought:
            sought.append(True)
            sim.seek("orders", "work", messages[to].publish_time)
        line.to_broker(frame)

    sought = []
    async with client.open_stream_consumer("orders", "work", max_buffer_bytes=BUDGET) as consumer:
        for number in range(4):
            append(sim, "orders", [100], number)
            await trio.sleep(1)
        messages = await take(consumer, 4, ack=False)
        consumer.ack_all([messages[0], *messages[2:]])
        await consumer.commit()
        with tap.on_request(schema.Subscribe, seek_first):
            append(sim, "orders", [LARGE] * 30, 4)
            await trio.sleep(5)
        await expect(consumer, range(to, 34))
    assert sim.backlog("orders", "work") == 0


class TestOneKeyOnASlowLink:
    """The application keeps a message, so the dropped entries are asked for by their ids."""

    @pytest.fixture
    async def consumer(self, sim, client):
        sim.create_classic("old", 5)
        options = {"max_buffer_bytes": BUDGET, "classic_mode": "key_shared"}
        async with client.open_stream_consumer("old", "work", **options) as consumer:
            append(sim, "old", [100], 0)
            await take(consumer, 1, ack=False)
            yield consumer

    async def test_an_entry_that_was_on_its_way_does_not_overtake_a_late_one(
        self, sim, tap, consumer
    ):
        with tap.holding(schema.Message) as held:
            append(sim, "old", [100, 4 * BUDGET, 100], 1)
            await until(lambda: len(held) == 3)
            line, on_its_way = held.pop()
        with tap.holding(schema.Message, schema.GetLastMessageIdResponse):
            await trio.sleep(1)
            await take(consumer, 1, ack=False)
            assert consumer.receive_nowait() is None
            await trio.sleep(5)
            assert len(tap.requests(schema.Redeliver)) == 1
            line.to_client(on_its_way)
            await trio.sleep(1)
        await expect(consumer, [2, 3])

    async def test_an_entry_that_is_dropped_twice_is_not_overtaken(self, sim, tap, consumer):
        """It is asked for with others, and when it comes, other segments have taken its room."""
        ours, held, numbers = tap.replies(schema.Message)[0].consumer_id, [], []

        def hold_ours(line, frame):
            if frame.command.consumer_id == ours:
                held.append(partial(line.to_client, frame))
            else:
                line.to_client(frame)

        async def receive_all():
            with trio.move_on_after(5):
                async for message in consumer:
                    numbers.extend([number_of(message)] if message.key == "k" else [])
                    consumer.ack(message)

        async def append_to_the_others(sizes):
            for partition, size in product(range(1, 5), sizes):
                sim.append("old", partition, [bytes(size)], keys=["other"])
            await trio.sleep(1)

        await append_to_the_others([100])
        await take(consumer, 4, ack=False)
        append(sim, "old", [12 * KIB] * 20, 1)
        await trio.sleep(1)
        with tap.on_reply(schema.Message, hold_ours), tap.holding(schema.GetLastMessageIdResponse):
            await receive_all()
            first, second, *later = held
            await append_to_the_others([4 * KIB] * 30)
            first()
            second()
            await trio.sleep(1)
            await receive_all()
            assert later
            assert len(numbers) < 20
            for send in held[2:]:
                send()
        await receive_all()
        assert numbers == list(range(1, 21))


@pytest.mark.parametrize("kind", ["queue", "stream"])
async def test_an_entry_that_costs_no_permit_does_not_bring_the_same_overflow_for_ever(
    sim, tap, client, kind
):
    append(sim, "orders", [5 * KIB] * 3, 0)
    sim.corrupt("orders", 0, 0, kind="count_zero")
    opener = getattr(client, f"open_{kind}_consumer")
    async with opener("orders", "work", max_buffer_bytes=2000, on_corrupt="skip") as consumer:
        for _ in range(2000):  # a loop without a pause would stop the mock clock
            await trio.lowlevel.checkpoint()
        subscribes = len(tap.requests(schema.Subscribe))
        if subscribes > 5:
            await consumer.aclose()
        assert subscribes <= 5
        await expect(consumer, [1, 2])
