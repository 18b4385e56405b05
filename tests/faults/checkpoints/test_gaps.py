"""Trims and prunes under a checkpoint consumer."""

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._protocol import schema
from tests.support.reading import next_items, read_to_end, stored
from tests.support.replay import SEED
from tests.support.waiting import buffered, until


@pytest.fixture(params=[False, True], ids=["plain", "numbered"])
def numbered(request):
    return request.param


@pytest.fixture
async def sim(numbered):
    async with broker_sim.open_simulator(in_memory=True, seed=SEED, entry_index=numbered) as sim:
        sim.create("orders")
        yield sim


def add_ledgers(sim, *ledgers, segment_id=0, topic="orders"):
    """Each character of a ledger is one entry."""
    for ledger in ledgers:
        sim.rollover(topic, segment_id)
        for value in ledger:
            sim.append(topic, segment_id, [value.encode()])


async def checkpoint_at_end(client, topic="orders"):
    return stored((await read_to_end(client, topic))[1].checkpoint())


async def test_a_rollover_raises_no_alarm(sim, client, events):
    add_ledgers(sim, "ab", "c")
    start = await checkpoint_at_end(client)
    sim.unload("orders")
    async with client.open_checkpoint_consumer("orders", start=start) as consumer:
        add_ledgers(sim, "d", "e")
        sim.rollover("orders", 0)
        sim.append("orders", 0, [b"x"], transaction="aborted")
        sim.append("orders", 0, [b"f"])
        sim.trim("orders", 0, keep=4)
        sim.split("orders", 0)
        sim.append("orders", 1, [b"g"])
        assert await next_items(consumer, 4) == [b"d", b"e", b"f", b"g"]
    assert not events.of(dagwatch.Gap)


async def test_a_trimmed_position_restarts_its_segment_alone_and_costs_no_lookup(
    sim, tap, client, numbered
):
    sim.create("two", 2)
    add_ledgers(sim, "a", topic="two")
    add_ledgers(sim, "A", topic="two", segment_id=1)
    start = await checkpoint_at_end(client, "two")
    add_ledgers(sim, "b", "c", topic="two")
    add_ledgers(sim, "B", topic="two", segment_id=1)
    sim.trim("two", 0, keep=1)
    kinds = schema.Lookup, schema.ScalableTopicLookup
    before = [len(tap.requests(kind)) for kind in kinds]
    async with client.open_checkpoint_consumer("two", start=start) as consumer:
        seen = await next_items(consumer, 3)
        await trio.sleep(60)
        assert consumer.receive_nowait() is None
    seen.remove(b"B")
    assert seen == ["certain gap" if numbered else "possible gap", b"c"]
    assert [len(tap.requests(kind)) - n for kind, n in zip(kinds, before, strict=True)] == [2, 1]


async def test_a_trim_of_only_what_was_read_is_no_gap_where_that_can_be_told(sim, client, numbered):
    add_ledgers(sim, "a")
    start = await checkpoint_at_end(client)
    add_ledgers(sim, "b")
    sim.trim("orders", 0, keep=1)
    seen, _ = await read_to_end(client, "orders", start=start)
    assert seen == ([b"b"] if numbered else ["possible gap", b"b"])


@pytest.mark.parametrize(
    ("taken", "expected"),
    [
        (0, ["certain gap", b"d"]),
        (1, ["certain gap", b"d"]),
        (2, ["certain gap", b"d"]),
        (3, [b"d"]),
    ],
)
async def test_a_checkpoint_knows_of_the_next_message_that_it_has_seen(
    sim, client, taken, expected
):
    sim.append("orders", 0, [b"a", b"b"])
    sim.append("orders", 0, [b"c"])
    add_ledgers(sim, "d")
    async with client.open_checkpoint_consumer("orders") as consumer:
        await trio.sleep(1)
        await next_items(consumer, taken)
    sim.trim("orders", 0, keep=1)
    assert (await read_to_end(client, "orders", start=stored(consumer.checkpoint())))[0] == expected


async def test_a_slow_attached_reader_delivers_its_buffer_and_then_the_gap(
    sim, client, events, numbered
):
    add_ledgers(sim, "abc", "d")
    async with client.open_checkpoint_consumer("orders", max_buffer_bytes=1) as consumer:
        await buffered(consumer)
        sim.trim("orders", 0, keep=1)
        assert await next_items(consumer, 2) == [b"a", b"d"]
        assert consumer.statistics().gaps == 1
    assert [(gap.segment_id, gap.certain) for gap in events.of(dagwatch.Gap)] == [(0, numbered)]


async def test_a_trim_of_a_sealed_segments_tail_is_reported_before_its_children(sim, client):
    add_ledgers(sim, "abc")
    sim.split("orders", 0)
    sim.append("orders", 1, [b"d"])
    options = {"max_buffer_bytes": 1, "on_gap": "raise"}
    async with client.open_checkpoint_consumer("orders", **options) as consumer:
        await buffered(consumer)
        sim.trim("orders", 0)
        assert await next_items(consumer, 3) == [b"a", "possible gap", b"d"]


@pytest.mark.parametrize("reloaded", [False, True])
async def test_a_wholly_trimmed_segment_is_reported_once(sim, client, reloaded):
    add_ledgers(sim, "a")
    start = await checkpoint_at_end(client)
    add_ledgers(sim, "b")
    sim.trim("orders", 0)
    if reloaded:
        sim.split("orders", 0)
        sim.unload("orders")
    seen, consumer = await read_to_end(client, "orders", start=start)
    assert seen == ["possible gap"]
    assert (await read_to_end(client, "orders", start=stored(consumer.checkpoint())))[0] == []


async def test_latest_on_a_trimmed_segment_is_no_gap(sim, client):
    add_ledgers(sim, "a")
    sim.trim("orders", 0)
    async with client.open_checkpoint_consumer(
        "orders", start="latest", on_gap="raise"
    ) as consumer:
        add_ledgers(sim, "b")
        assert await next_items(consumer, 1) == [b"b"]


async def test_the_trimmed_front_of_a_later_segment_shows_by_its_numbers(sim, client, numbered):
    start = await checkpoint_at_end(client)
    sim.split("orders", 0)
    add_ledgers(sim, "a", "b", segment_id=1)
    sim.trim("orders", 1, keep=1)
    sim.append("orders", 2, [b"x"], transaction="aborted")
    add_ledgers(sim, "c", segment_id=2)
    seen, _ = await read_to_end(client, "orders", start=start)
    seen.remove(b"c")
    assert seen == (["certain gap", b"b"] if numbered else [b"b"])


async def test_segments_pruned_unread_are_gaps_until_they_have_been_raised(sim, client):
    add_ledgers(sim, "a")
    start = await checkpoint_at_end(client)
    sim.rebucket("orders", 0, 5)
    sim.rebucket("orders", 1, 6)
    sim.append("orders", 2, [b"b"])
    sim.prune("orders", 0)
    sim.prune("orders", 1)
    for raised, rest in enumerate([["possible gap"] * 2, ["possible gap"], []]):
        async with client.open_checkpoint_consumer("orders", start=start) as consumer:
            await next_items(consumer, raised)
        later = stored(consumer.checkpoint())
        assert (await read_to_end(client, "orders", start=later))[0] == [*rest, b"b"]


async def test_what_was_fetched_of_a_pruned_segment_still_comes_before_its_children(sim, client):
    add_ledgers(sim, "ab")
    options = {"max_buffer_bytes": 1, "on_gap": "raise"}
    async with client.open_checkpoint_consumer("orders", **options) as consumer:
        await buffered(consumer)
        sim.split("orders", 0)
        sim.prune("orders", 0)
        for segment_id in (1, 2):
            sim.append("orders", segment_id, [b"c"])
        await trio.sleep(5)
        assert await next_items(consumer, 4) == [b"a", "possible gap", b"c", b"c"]


async def test_a_reconnect_keeps_the_buffer_and_repeats_nothing(sim, tap, client, events):
    add_ledgers(sim, "abc")
    async with client.open_checkpoint_consumer("orders") as consumer:
        await trio.sleep(1)
        with tap.outage():
            await until(lambda: not consumer.statistics().connected)
            assert await next_items(consumer, 2) == [b"a", b"b"]
            add_ledgers(sim, "d")
        assert await next_items(consumer, 2) == [b"c", b"d"]
    assert not events.of(dagwatch.Gap)


async def test_a_checkpoint_taken_in_on_event_keeps_a_gap_that_is_not_yet_raised(sim, url):
    saved = []

    def on_event(event):
        if isinstance(event, dagwatch.Gap):
            saved.append(consumer.checkpoint())

    sim.append("orders", 0, [b"a"])
    async with dagwatch.open_client(url, on_event=on_event) as client:
        start = await checkpoint_at_end(client)
        sim.append("orders", 0, [b"lost"])
        sim.rollover("orders", 0)
        sim.append("orders", 0, [b"c"])
        sim.trim("orders", 0, keep=1)
        async with client.open_checkpoint_consumer("orders", start=start) as consumer:
            with pytest.raises(dagwatch.GapError):
                await consumer.receive()
        async with client.open_checkpoint_consumer("orders", start=saved[0]) as consumer:
            with pytest.raises(dagwatch.GapError):
                await consumer.receive()


async def test_on_event_may_receive_while_a_gap_is_reported(sim, url):
    def on_event(event):
        if isinstance(event, dagwatch.Gap):
            received.append(consumer.receive_nowait())

    received = []
    sim.append("orders", 0, [b"a"])
    async with dagwatch.open_client(url, on_event=on_event) as client:
        start = await checkpoint_at_end(client)
        sim.append("orders", 0, [b"lost"])
        sim.rollover("orders", 0)
        sim.trim("orders", 0)
        opening = client.open_checkpoint_consumer("orders", start=start, on_gap="continue")
        async with opening as consumer:
            await trio.sleep(1)
            assert consumer.receive_nowait() is None
            sim.append("orders", 0, [b"next"])
            assert (await consumer.receive()).value == b"next"
    assert received == [None]
