"""A checkpoint consumer among the chunks of several producers."""

from datetime import UTC, datetime

import pytest
import trio

import dagwatch
from dagwatch import Checkpoint
from dagwatch._checkpoint import chunks, look_back
from dagwatch._consume import assembly
from dagwatch._protocol import schema
from tests.support.interleaving import expected
from tests.support.reading import (
    assert_all_readers_are_closed,
    next_item,
    next_items,
    read_to_end,
    stored,
)


def version_of(checkpoint):
    return checkpoint.to_bytes()[5]


def at_ms(milliseconds):
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


async def checkpoint_after(client, count, **options):
    async with client.open_checkpoint_consumer("orders", **options) as consumer:
        await next_items(consumer, count)
        return stored(consumer.checkpoint())


async def rest_after(client, start, **options):
    return (await read_to_end(client, "orders", start=start, **options))[0]


@pytest.mark.parametrize("decodes_ahead", [False, True])
async def test_a_checkpoint_after_any_message_loses_and_repeats_none(
    sim, client, log, events, decodes_ahead
):
    # S is stranded, C begins twice, and the last chunks of A and B are sent again.
    await log.store("A0 x B0 | A1 yz S0 B1 C0 C1 | A2 C0 w A2 | B2 C1 B1 B2 C2 D0 D1 D2 v")
    sim.split("orders", 0)
    sim.append("orders", 1, [b"u"])
    everything, chained = expected("xyzAwBCDvu"), "earliest"
    async with client.open_checkpoint_consumer("orders") as consumer:
        if decodes_ahead:
            await trio.sleep(1)
            consumer._fill(100)
        for count, value in enumerate(everything, 1):
            assert await next_item(consumer) == value
            assert await rest_after(client, stored(consumer.checkpoint())) == everything[count:]
            chained = await checkpoint_after(client, 1, start=chained)
            assert await rest_after(client, chained) == everything[count:]
        assert version_of(consumer.checkpoint()) == version_of(chained) == 1
        assert consumer.statistics().buffered_bytes == 0
    assert not events


async def test_only_a_position_among_the_chunks_of_a_message_needs_version_2(client, log):
    await log.store("x A0 A1")
    async with client.open_checkpoint_consumer("orders") as consumer:

        async def version_after(words, letters):
            await log.store(words)
            assert await next_items(consumer, len(letters)) == expected(letters)
            await trio.sleep(1)
            assert consumer.receive_nowait() is None
            return version_of(consumer.checkpoint())

        assert await version_after("", "x") == 1
        assert await version_after("y", "y") == 2
        assert await version_after("A2 B0", "A") == 1


async def test_java_is_sent_back_before_the_first_chunk_and_its_own_positions_lose_nothing(
    sim, client, log
):
    await log.store("w A0 x | B0 A1 A2 B1 B2 y")
    among_chunks = await checkpoint_after(client, 2)
    assert await rest_after(client, Checkpoint.from_java(among_chunks.to_java())) == expected(
        "xABy"
    )
    # Java's position after a chunked message is its last chunk, with no index.
    last = schema.MessageIdData(ledgerId=log.ids["A2"][0], entryId=log.ids["A2"][1])
    data = last.SerializeToString()
    javas = bytes.fromhex("00 00000001 0000000000000000") + len(data).to_bytes(4) + data
    sim.trim("orders", 0, keep=1)
    assert await rest_after(client, Checkpoint.from_java(javas)) == expected("By")


async def test_cuts_between_chunks_and_while_looking_back_lose_and_repeat_nothing(tap, client, log):
    await log.store("A0 A1 x")
    start = await checkpoint_after(client, 1)
    async with client.open_checkpoint_consumer("orders", start=start) as consumer:
        for word in ("B0", "B1"):
            await log.store(word)
            await trio.sleep(3)
            assert consumer.receive_nowait() is None
            tap.cut()
        await log.store("B2 A2")
        assert await next_items(consumer, 1) == expected("B")
        await trio.sleep(3)
        with tap.on_reply(schema.Message):
            assert consumer.receive_nowait() is None
            await trio.sleep(1)
            tap.cut()
        await log.store("y")
        assert await next_items(consumer, 2) == expected("Ay")
        await trio.sleep(40)
        assert consumer.receive_nowait() is None


async def test_a_checkpoint_taken_while_looking_back_still_has_the_message_ahead(tap, client, log):
    await log.store("A0 A1 x A2 y")
    start = await checkpoint_after(client, 1)
    async with client.open_checkpoint_consumer("orders", start=start) as consumer:
        await trio.sleep(1)
        with tap.on_reply(schema.Message):
            assert consumer.receive_nowait() is None
            await trio.sleep(1)
    await trio.sleep(1)
    assert_all_readers_are_closed(tap)
    assert await rest_after(client, stored(consumer.checkpoint())) == expected("Ay")


async def test_an_unload_while_looking_back_is_no_outage(sim, tap, client, log, events):
    await log.store("A0 A1 x A2")
    start = await checkpoint_after(client, 1)
    async with client.open_checkpoint_consumer("orders", start=start) as consumer:
        await trio.sleep(1)
        with tap.on_reply(schema.Message):
            assert consumer.receive_nowait() is None
            await trio.sleep(1)
            sim.unload("orders")
        assert await next_items(consumer, 1) == expected("A")
    assert not events


async def test_a_message_that_had_no_room_among_others_is_fetched_again(client, log, monkeypatch):
    monkeypatch.setattr(assembly, "_MIN_BYTES", 4000)  # three chunks with their overhead
    await log.store("A0 B0 C0 A1 B1 C1 A2 B2 C2")
    assert await rest_after(client, "earliest", max_message_bytes=6) == expected("ABC")


async def test_looking_back_works_where_a_segment_may_have_only_one_consumer(sim, client, log):
    await log.store("A0 A1 x")
    start = await checkpoint_after(client, 1)
    sim.set_policies("public/default", max_consumers_per_topic=1)
    async with client.open_checkpoint_consumer("orders", start=start) as consumer:
        await log.store("A2")
        assert await next_items(consumer, 1) == expected("A")
        await log.store("y")
        assert await next_items(consumer, 1) == expected("y")


async def test_a_message_that_is_incomplete_at_a_start_or_an_end_belongs_after_it(client, log):
    await log.store("A0", publish_time=5000)
    await log.store("a | " + "b " * 20, publish_time=4000)
    await log.store("A1", publish_time=5000)
    await log.store("x", publish_time=6000)
    latest = await checkpoint_after(client, 0, start="latest")
    seen, to_the_end = await read_to_end(client, "orders")
    assert seen == expected("a" + "b" * 20 + "x")
    await log.store("A2", publish_time=5000)
    await log.store("y", publish_time=7000)
    seen, to_a_time = await read_to_end(client, "orders", until=at_ms(6000))
    assert seen == expected("a" + "b" * 20)
    for start in latest, to_the_end.checkpoint():
        assert await rest_after(client, start) == expected("Ay")
    for start in to_a_time.checkpoint(), dagwatch.BeforeNewest(2):
        assert (await rest_after(client, start))[-3:] == expected("xAy")


async def test_the_chunks_of_a_slow_or_dead_producer_are_forgotten_and_can_be_found_again(
    client, log, monkeypatch
):
    monkeypatch.setattr(chunks, "MAX_INCOMPLETE", 2)
    async with client.open_checkpoint_consumer("orders") as consumer:
        await log.store("A0 B0 C0 A1 x")
        assert await next_items(consumer, 1) == expected("x")
        listed = consumer.checkpoint()._state.segments[0].position.incomplete
        assert [each.first_chunk for each in listed] == [log.ids["B0"], log.ids["C0"]]
        await log.store("y", publish_time=chunks.MAX_AGE_MS + 2)
        assert await next_items(consumer, 1) == expected("y")
        assert (version_of(consumer.checkpoint()), consumer.statistics().buffered_bytes) == (1, 0)
        await log.store("B1 B2 A2")
        assert await next_items(consumer, 2) == expected("BA")


async def test_a_trimmed_first_chunk_is_one_certain_gap_until_it_has_been_raised(sim, client, log):
    await log.store("A0 | x A1 A2 y")
    start = await checkpoint_after(client, 1)
    sim.trim("orders", 0, keep=1)
    async with client.open_checkpoint_consumer("orders", start=start) as consumer:
        await trio.sleep(1)
        consumer._fill(1)
        await trio.sleep(1)
        consumer._fill(1)
        assert await rest_after(client, stored(consumer.checkpoint())) == ["certain gap", b"y"]
        with pytest.raises(dagwatch.GapError, match="no longer has the first chunks"):
            await consumer.receive()
        assert await rest_after(client, stored(consumer.checkpoint())) == [b"y"]
    assert await rest_after(client, "earliest", on_gap="raise") == expected("xy")


async def test_a_trim_that_takes_the_position_and_a_first_chunk_is_reported_once(sim, client, log):
    await log.store("x")
    start = await checkpoint_after(client, 1)
    await log.store("A0 | A1 A2 y")
    sim.trim("orders", 0, keep=1)
    assert await rest_after(client, start) == ["possible gap", b"y"]


@pytest.mark.parametrize("decodes_ahead", [False, True])
@pytest.mark.parametrize("first_start", ["earliest", at_ms(1), "after a gap"])
async def test_a_message_that_was_cut_before_the_first_start_is_no_gap_for_a_later_one(
    sim, client, log, first_start, decodes_ahead
):
    await log.store("w A0 | A1 A2 x", publish_time=5000)
    after_w = await checkpoint_after(client, 1)
    sim.trim("orders", 0, keep=1)
    start = first_start
    if first_start == "after a gap":
        start = await checkpoint_after(client, 1, start=after_w)
    for decodes in decodes_ahead, False:
        async with client.open_checkpoint_consumer("orders", start=start) as consumer:
            for _ in range(3):
                await trio.sleep(1)
                consumer._fill(int(decodes))
            start = stored(consumer.checkpoint())
        assert await rest_after(client, start) == [b"x"]


async def test_a_first_message_that_was_seen_whole_and_then_cut_is_a_gap(sim, client, log):
    await log.store("A0 | A1 A2 x")
    async with client.open_checkpoint_consumer("orders") as consumer:
        await trio.sleep(1)
        consumer._fill(1)
    sim.trim("orders", 0, keep=1)
    assert await rest_after(client, stored(consumer.checkpoint())) == ["certain gap", b"x"]


async def test_a_look_back_that_hangs_is_named_as_the_cause(tap, client, log):
    await log.store("A0 A1 x A2")
    start = await checkpoint_after(client, 1)
    async with client.open_checkpoint_consumer("orders", start=start) as consumer:
        await trio.sleep(1)
        with tap.on_reply(schema.Message), trio.move_on_after(25):
            await consumer.receive()
        statistics = consumer.statistics()
        assert "segment 0 waits for the earlier chunks" in statistics.waiting_for
        assert statistics.stalled_for > 20


async def test_a_look_back_passes_a_batch_that_claims_the_largest_count(sim, tap, client, log):
    await log.store("A0")
    await log.store("x", num_messages_in_batch=2**31 - 1)
    sim.violations.clear()
    await log.store("| a A1")
    start = await checkpoint_after(client, 0, start="latest")
    await log.store("A2")
    assert await rest_after(client, start) == expected("A")
    assert max(flow.messagePermits for flow in tap.requests(schema.Flow)) < 2**31


async def test_a_checkpoint_that_lists_too_many_messages_is_cut_to_the_limit(
    client, log, monkeypatch
):
    await log.store("A0 B0 C0 x y A1 A2")
    start = await checkpoint_after(client, 1)
    monkeypatch.setattr(chunks, "MAX_INCOMPLETE", 2)
    start = await checkpoint_after(client, 1, start=start)
    assert len(start._state.segments[0].position.incomplete) == 2
    assert await rest_after(client, start) == expected("A")


async def test_a_segment_that_is_pruned_before_the_look_back_is_a_gap(sim, client, log):
    await log.store("A0 x A1 A2 y")
    start = await checkpoint_after(client, 1)
    sim.split("orders", 0)
    sim.append("orders", 1, [b"z"])
    async with client.open_checkpoint_consumer("orders", start=start) as consumer:
        await trio.sleep(1)
        sim.prune("orders", 0)
        assert await next_items(consumer, 3) == ["certain gap", b"y", b"z"]


async def test_a_message_that_lacks_a_chunk_is_corrupt_and_harms_no_other(client, log):
    await log.store("A0 B0 x A2 B1 B2")
    async with client.open_checkpoint_consumer("orders", on_corrupt="raise") as consumer:
        assert await next_item(consumer) == b"x"
        with pytest.raises(dagwatch.CorruptError, match="chunks are missing"):
            await next_item(consumer)
    assert await rest_after(client, consumer.checkpoint(), on_corrupt="skip") == expected("B")


async def test_a_message_over_the_limit_is_held_and_comes_whole_with_a_higher_one(client, log):
    await log.store("x A0 y A1 A2")
    options = {"on_corrupt": "skip", "max_message_bytes": 5, "stop_at_end": True}
    async with client.open_checkpoint_consumer("orders", **options) as consumer:
        assert await next_item(consumer) == b"x"
        with pytest.raises(dagwatch.CorruptError, match="max_message_bytes"):
            await next_item(consumer)
    assert await rest_after(client, consumer.checkpoint()) == expected("yA")


async def test_the_search_for_a_first_chunk_has_a_limit_unless_a_checkpoint_names_it(
    client, log, monkeypatch
):
    monkeypatch.setattr(look_back, "MAX_WINDOW_ENTRIES", 10)
    await log.store("A0 " + "x " * 20)
    latest = await checkpoint_after(client, 0, start="latest")
    named = await checkpoint_after(client, 20)
    await log.store("A1 A2")
    assert await rest_after(client, named) == expected("A")
    with pytest.raises(dagwatch.CorruptError, match="not among the 11 entries before it"):
        await rest_after(client, latest)
