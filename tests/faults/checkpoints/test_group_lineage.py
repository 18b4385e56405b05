"""A checkpoint group's order across segments, its start, and what it cannot read."""

from datetime import UTC, datetime, timedelta

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from tests.support.checkpoint_groups import (
    append,
    has_handled,
    idle,
    open_member,
    receive,
    working,
)
from tests.support.reading import next_items
from tests.support.waiting import until, values


async def test_a_child_waits_for_the_receive_after_its_parents_save(sim, client, store):
    append(sim, 0, "a")
    sim.split("orders", 0)
    append(sim, 1, "b")
    async with open_member(client, store, "a") as a:
        assert await receive(a, 1) == "a"
        await idle(a)
        assert "the hand-over of segment 0 waits for save()" in a.statistics().waiting_for
        await a.save()
        await trio.sleep(10)
        assert 1 not in store.loads
        assert await receive(a, 1) == "b"


async def test_a_merged_child_waits_for_both_parents_and_through_empty_ones(sim, client, store):
    sim.create("two", 2)
    append(sim, 0, "a", topic="two")
    append(sim, 1, "b", topic="two")
    sim.merge("two", 0, 1)
    sim.rebucket("two", 2, 8)
    append(sim, 3, "c", topic="two")
    by_others = []
    async with (
        open_member(client, store, "d", "two") as slow,
        working(client, store, "a", by_others, "two"),
        working(client, store, "b", by_others, "two"),
        working(client, store, "c", by_others, "two") as last,
    ):
        assert await receive(slow, 1) == "b"
        await trio.sleep(12)
        assert values(by_others) == [b"a"]
        state = last.statistics()
        assert "segment 3 waits for the group to finish segment 1" in state.waiting_for
        assert state.stalled_for > 7
        await slow.save()
        with trio.fail_after(2):
            await has_handled(by_others, 2)
    assert all(store.state(n, "two").finished for n in range(3))


async def test_a_finished_segment_is_never_attached_to_again(sim, tap, client, store):
    for parent in 0, 1, 2:
        append(sim, parent, "a")
        sim.rebucket("orders", parent, 8 << parent)
    append(sim, 3, "b")
    async with working(client, store, "a", handled := []):
        await has_handled(handled, 4)
    before = len(tap.requests(schema.Subscribe))
    async with open_member(client, store, "a") as a:
        await idle(a)
    later = tap.requests(schema.Subscribe)[before:]
    assert {each.topic.rpartition("-")[2] for each in later} == {"3"}


async def test_a_parent_that_its_owner_never_reads_is_read_by_the_member_that_waits(
    sim, client, store
):
    append(sim, 0, "a")
    sim.split("orders", 0)
    append(sim, 1, "b")
    async with open_member(client, store, "b"), working(client, store, "a", handled := []):
        await has_handled(handled, 2)
    assert values(handled) == [b"a", b"b"]


async def test_a_parent_that_the_controller_no_longer_assigns_is_still_read_first(
    sim, client, store
):
    append(sim, 0, "a")
    sim.split("orders", 0)
    append(sim, 1, "b")
    # A stream subscription of the group's name makes the controller skip what that has drained.
    async with open_member(client, store, "z") as member:
        async with client.open_stream_consumer("orders", "mirror", name="s") as stream:
            stream.ack(await stream.receive())
            await trio.sleep(10)
        assert await receive(member, 1) == "a"
        await member.save()
        assert await receive(member, 1) == "b"


@pytest.mark.parametrize("subscription", ["mirror", "another"])
async def test_children_that_the_controller_never_assigns_are_reported(
    sim, client, store, caplog, subscription
):
    append(sim, 0, "a")
    sim.split("orders", 0)
    async with (
        working(client, store, "a", []) as a,
        working(client, store, "b", []) as b,
    ):
        async with client.open_stream_consumer("orders", subscription, name="s"):
            pass
        await trio.sleep(300)
        states = [each.statistics() for each in (a, b)]
    stalled = [each.waiting_for for each in states if each.stalled_for > 10]
    assert bool(stalled) == ("no member reads" in caplog.text) == (subscription == "mirror")
    assert all("has joined under the group's name" in each for each in stalled)


async def test_a_migration_hands_the_partitions_on_to_the_segments(sim, client, store):
    sim.create_classic("old", 2)
    append(sim, 0, "a", topic="old")
    async with (
        working(client, store, "a", handled := [], "old"),
        working(client, store, "b", handled, "old"),
    ):
        await has_handled(handled, 1)
        append(sim, 1, "b", topic="old")
        sim.migrate("old")
        append(sim, 2, "c", topic="old")
        append(sim, 3, "c", topic="old")
        await has_handled(handled, 4)
    assert values(handled) == [b"a", b"b", b"c", b"c"]


# The start.

NOON = datetime(2020, 1, 1, 12, tzinfo=UTC)
HOUR = timedelta(hours=1)


async def test_a_start_at_a_time_counts_only_without_a_record(sim, client, store):
    for value, hours in ("a", -1), ("b", 1), ("c", 2):
        append(sim, 0, value, publish_time=NOON + hours * HOUR)
    async with open_member(client, store, "a", start=NOON) as a:
        assert await receive(a, 1) == "b"
        await a.save()
    async with open_member(client, store, "a") as a:
        assert await receive(a, 1) == "c"


async def test_a_later_start_skips_nothing_that_came_while_the_group_was_down(sim, client, store):
    append(sim, 0, "a", publish_time=NOON - HOUR)
    async with open_member(client, store, "a", start=NOON) as a:
        await idle(a)
    append(sim, 0, "b", publish_time=NOON + HOUR)
    sim.split("orders", 0)
    append(sim, 1, "c", publish_time=NOON + HOUR)
    async with working(client, store, "a", handled := [], start=NOON + 2 * HOUR):
        await has_handled(handled, 2)
    assert values(handled) == [b"b", b"c"]


async def test_a_start_before_all_of_a_sealed_segment_is_saved_too(sim, client, store):
    append(sim, 0, "a", publish_time=NOON + HOUR)
    sim.split("orders", 0)
    for start in NOON, NOON + 2 * HOUR:
        async with open_member(client, store, "a", start=start) as a:
            assert await receive(a, 1) == "a"


async def test_a_start_is_saved_before_its_segment_hands_out_anything(sim, client, store):
    """Or a member that rolls its first batch back would leave no trace of where the group began."""
    sim.create("two", 2)
    for segment_id, value in enumerate("ab"):
        append(sim, segment_id, value, topic="two", publish_time=NOON + HOUR)
    load = store.load

    async def load_one_late(segment_id):
        await trio.sleep(5 * segment_id)
        return load(segment_id)

    store.load = load_one_late
    async with open_member(client, store, "a", "two", start=NOON) as a:
        received = []
        while len(received) < 2:
            received += await a.receive_batch(max_wait=10)
    async with open_member(client, store, "a", "two", start=NOON + 2 * HOUR) as a:
        store.load = load
        assert sorted(await receive(a, 2)) == ["a", "b"]


# Gaps and corrupt entries.


async def save_the_first(client, store):
    async with open_member(client, store, "a") as a:
        await receive(a, 1)
        await a.save()


async def test_a_trim_is_raised_and_then_passed_for_the_whole_group(sim, client, store):
    append(sim, 0, "ab")
    await save_the_first(client, store)
    sim.rollover("orders", 0)
    append(sim, 0, "c")
    sim.trim("orders", 0, keep=1)
    # A member that closes at the error leaves it to the next.
    for expected in ["certain gap"], ["certain gap", b"c"], [b"c"]:
        async with open_member(client, store, "a") as a:
            assert await next_items(a, len(expected)) == expected
            await trio.sleep(1)
            if len(expected) == 2:
                await a.save()
                append(sim, 0, "c")


@pytest.mark.parametrize("is_cut", [False, True])
async def test_a_save_does_not_pass_a_gap_that_is_still_to_be_raised(sim, client, store, is_cut):
    append(sim, 0, "ab")
    await save_the_first(client, store)
    sim.rollover("orders", 0)
    sim.trim("orders", 0)
    async with open_member(client, store, "a") as a:
        await trio.sleep(1)
        assert a.receive_nowait() is None
        await trio.sleep(1)
        a._inbox.fill(1)  # as the I/O thread of `aio` and `blocking` does, ahead of a receive
        if is_cut:
            sim.cut()
        await trio.sleep(5)
        await a.save()
        assert store.saves == [[0]]
        assert await next_items(a, 1) == ["certain gap"]
        await idle(a)
        assert store.saves == [[0], [0]]


async def test_segments_pruned_unread_are_reported_once_before_their_descendants(
    sim, client, store, events
):
    append(sim, 0, "ab")
    await save_the_first(client, store)
    sim.rebucket("orders", 0, 8)
    sim.rebucket("orders", 1, 16)
    append(sim, 2, "c")
    sim.prune("orders", 0)
    sim.prune("orders", 1)
    async with open_member(client, store, "a") as a:
        assert await next_items(a, 3) == ["certain gap", "possible gap", b"c"]
    async with open_member(client, store, "a") as a:
        assert await next_items(a, 1) == [b"c"]
    assert [gap.segment_id for gap in events.of(dagwatch.Gap)] == [0, 1]


async def test_what_was_pruned_before_the_group_began_or_once_finished_is_no_gap(
    sim, client, store, events
):
    sim.split("orders", 0)
    sim.rebucket("orders", 2, 8)
    sim.prune("orders", 0)
    sim.prune("orders", 2)
    for segment_id in 1, 4:
        append(sim, segment_id, "a")
        async with working(client, store, "a", handled := []):
            await has_handled(handled, 1)
            sim.rebucket("orders", segment_id, 8 * segment_id)
            await until(lambda n=segment_id: store.state(n).finished)
        sim.prune("orders", segment_id)
    assert not events.of(dagwatch.Gap)


async def test_a_segment_pruned_under_its_reader_is_a_gap_once_that_has_saved(
    sim, client, store, events
):
    append(sim, 0, "ab")
    async with open_member(client, store, "a", on_gap="continue") as a:
        await receive(a, 1)
        sim.split("orders", 0)
        append(sim, 1, "c")
        sim.prune("orders", 0)
        await trio.sleep(1)
        await idle(a)
        assert "segment 0 waits for save()" in a.statistics().waiting_for
        await a.save()
        assert await receive(a, 1) == "c"
    assert [(gap.segment_id, gap.certain) for gap in events.of(dagwatch.Gap)] == [(0, True)]


async def test_a_held_entry_holds_every_owner_and_the_children_until_one_skips(sim, client, store):
    append(sim, 0, "a", "x")
    sim.corrupt("orders", 0)
    sim.split("orders", 0)
    append(sim, 1, "b")
    await save_the_first(client, store)
    async with open_member(client, store, "a", on_corrupt="raise") as a:
        with pytest.raises(dagwatch.CorruptError):
            await a.receive()
        await a.save()
        await idle(a)
        assert "is held" in a.statistics().waiting_for
    async with open_member(client, store, "a", on_corrupt="skip") as a:
        assert await receive(a, 1) == "b"
