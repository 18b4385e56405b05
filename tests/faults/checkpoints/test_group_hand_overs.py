"""How the members of a checkpoint group pass segments on, and what a lost fence does."""

import re

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.checkpoint_groups import (
    AsyncStore,
    append,
    has_handled,
    idle,
    open_member,
    receive,
    working,
)
from tests.support.interleaving import expected
from tests.support.waiting import until, values


@pytest.fixture
async def other(sim):
    """A client that the tap's faults do not reach."""
    async with dagwatch.open_client(sim.pulsar_url) as other:
        yield other


def moves(events):
    kinds = dagwatch.Assigned | dagwatch.Revoked
    return [(type(e).__name__, e.segment_id) for e in events if isinstance(e, kinds)]


# Of two members on one segment, the controller chooses the first by name.


async def test_a_hand_over_within_a_batch_withdraws_the_rest(sim, client, other, store, events):
    append(sim, 0, "abc", "de")
    async with open_member(client, store, "b") as b:
        assert await receive(b, 2) == "ab"
        async with open_member(other, store, "a") as a:
            await idle(a, b)
            assert moves(events) == [("Assigned", 0), ("Revoked", 0)]
            assert (store.loads, store.saves, b.statistics().received) == ([0], [], 2)
            assert b.statistics().stalled_for > 5
            await b.save()
            await idle(a)
            assert b.receive_nowait() is None
            assert await receive(a, 3) == "cde"
            assert b.statistics().stalled_for == 0


async def test_a_member_that_owes_no_save_hands_over_without_a_call(sim, client, other, store):
    append(sim, 0, "a")
    async with open_member(client, store, "b") as b:
        await receive(b, 1)
        await b.save()
        assert b.receive_nowait() is None
        append(sim, 0, "b")
        await trio.sleep(1)
        async with open_member(other, store, "a") as a:
            with trio.fail_after(2):
                assert await receive(a, 1) == "b"


async def test_a_receive_that_already_waits_hands_over_after_another_tasks_save(sim, client, store):
    append(sim, 0, "a")
    sim.split("orders", 0)
    append(sim, 1, "b")
    async with open_member(client, store, "a") as a, trio.open_nursery() as nursery:

        async def save_later():
            await trio.sleep(10)
            await a.save()

        nursery.start_soon(save_later)
        assert await receive(a, 2) == "ab"


async def test_a_close_saves_nothing_and_frees_the_segment_at_once(sim, client, store):
    append(sim, 0, "ab")
    async with open_member(client, store, "a") as a:
        await receive(a, 1)
        await a.save()
        await receive(a, 1)
    with pytest.raises(dagwatch.ClosedError):
        await a.save()
    async with open_member(client, store, "b") as b:
        with trio.fail_after(1):
            assert await receive(b, 1) == "b"


async def test_a_hand_over_among_chunks_loses_and_repeats_nothing(client, other, store, log):
    await log.store("A0 x A1 A2 y")
    by_a = []
    async with open_member(client, store, "b") as b:
        assert await receive(b, 1) == "x"
        await b.save()
    async with working(other, store, "a", by_a):
        await has_handled(by_a, 2)
    assert store.state(0).position.incomplete == ()
    assert values(by_a) == expected("Ay")


# Losing the fence.


@pytest.mark.parametrize("fault", ["cut", "unload"])
async def test_a_reconnect_repeats_nothing_unsaved(sim, client, store, events, fault):
    append(sim, 0, "abc", "d")
    async with open_member(client, store, "a") as a:
        await receive(a, 1)
        await a.save()
        assert await receive(a, 1) == "b"
        sim.cut() if fault == "cut" else sim.unload("orders")
        await trio.sleep(5)
        assert await receive(a, 2) == "cd"
        assert (store.loads, store.saves) == ([0, 0, 0], [[0]])
        assert moves(events) == [("Assigned", 0), ("Revoked", 0), ("Assigned", 0)]


async def test_nothing_is_handed_out_without_the_fence(sim, tap, client, other, store):
    append(sim, 0, "abcd")
    async with open_member(client, store, "a") as a:
        await receive(a, 1)
        with tap.outage():
            await trio.sleep(1)
            assert a.receive_nowait() is None
            await a.save()
            async with open_member(other, store, "b") as b:
                assert await receive(b, 2) == "bc"
                await b.save()
        assert await receive(a, 1) == "d"


async def test_a_load_from_before_the_fence_was_lost_is_not_used(sim, tap, client, other):
    append(sim, 0, "ab")
    slow, by_a = AsyncStore(), []
    slow.seconds = 200
    async with working(client, slow, "a", by_a):
        await until(lambda: slow.loads)
        slow.seconds = 0
        with tap.outage():
            async with open_member(other, slow, "b") as b:
                await receive(b, 1)
                await b.save()
        await trio.sleep(200)
    assert values(by_a) == [b"b"]


async def test_a_cut_off_members_save_leaves_a_newer_record_alone(sim, tap, client, other, store):
    append(sim, 0, "abc")
    async with open_member(client, store, "a") as a:
        await receive(a, 1)
        with tap.outage():
            async with working(other, store, "b", []):
                sim.split("orders", 0)
                await until(lambda: 0 in store and store.state(0).finished)
            newer = dict(store)
            await a.save()
        assert store == newer


async def test_one_that_has_not_heard_of_its_loss_learns_it_from_the_record(
    sim, tap, client, other, store
):
    append(sim, 0, "abcde")
    async with open_member(client, store, "b") as b:
        await receive(b, 1)
        with tap.holding(schema.CloseConsumer, schema.ScalableTopicAssignmentUpdate):
            sim.unload("orders")
            async with open_member(other, store, "a") as a:
                assert await receive(a, 4) == "abcd"
                await b.save()  # so it has seen the record only a moment before its next save
                await a.save()
            newer = dict(store)
            assert await receive(b, 1) == "b"
            await b.save()
            assert store == newer
            assert b.receive_nowait() is None
        assert await receive(b, 1) == "e"


async def test_a_finished_flag_that_a_late_write_undoes_is_set_again(sim, client, other, store):
    append(sim, 0, "ab")
    by_all = []
    async with open_member(client, store, "a") as a:
        await receive(a, 1)
        await a.save()
        late = dict(store)
        sim.split("orders", 0)
        await receive(a, 1)
        await a.save()
        await idle(a)
        await a.save()
        assert store.state(0).finished
        store.update(late)
        # In the order of their ranges the segments are 1, 0 and 2, so this member is assigned 1
        # and 2. The other keeps 0, which it knows to be finished.
        async with working(other, store, "0", by_all):
            await trio.sleep(1)
            append(sim, 1, "c")
            await has_handled(by_all, 2)
    assert values(by_all) == [b"b", b"c"]
    assert store.state(0).finished


async def test_members_with_other_reader_prefixes_still_exclude_each_other(sim, tap, store):
    append(sim, 0, "ab")
    async with (
        dagwatch.open_client(tap.url, reader_prefix="billing") as client,
        dagwatch.open_client(tap.url) as other,
        open_member(client, store, "b") as b,
    ):
        await receive(b, 1)
        async with open_member(other, store, "a") as a:
            await idle(a)
            await b.aclose()
            await receive(a, 1)
    names = {
        re.sub("[0-9a-f]{16}", "", each.subscription) for each in tap.requests(schema.Subscribe)
    }
    assert names == {"mirror-reader-fence", "billing-reader-", "mirror-reader-"}
    assert not any(each.durable for each in tap.requests(schema.Subscribe))


async def test_a_fence_that_the_broker_is_still_removing_is_no_outage(tap, client, store, events):
    # These are Pulsar's words in the moment after the last holder's close.
    refusal = ServerError.ServiceNotReady, "Subscription is fenced"
    with tap.refusing_requests(schema.Subscribe, *refusal):
        async with open_member(client, store, "a") as a:
            await idle(a)
            assert "waits for another member" in a.statistics().waiting_for
    assert not events.of(dagwatch.Disconnected)


async def test_a_fence_that_is_denied_fails_the_open(tap, client, store):
    denied = tap.refusing_requests(schema.Subscribe, ServerError.AuthorizationError)
    with denied, pytest.raises(dagwatch.AuthError):
        async with open_member(client, store, "a"):
            pass
    await until(lambda: tap.requests(schema.ScalableTopicUnsubscribe))


# Eviction.


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ("", "the store's calls have waited for a receive"),
        ("receive", "segment 0 has waited for save()"),
        ("receive save", "segment 0 has waited for the receive after save()"),
    ],
)
async def test_a_stuck_member_is_evicted_and_rejoins_at_its_next_receive(
    sim, client, other, store, events, steps, reason
):
    append(sim, 0, "a", "b")
    by_other = []
    async with open_member(client, store, "b", max_poll_interval=20) as b:
        if "receive" in steps:
            await receive(b, 1)
        if "save" in steps:
            await b.save()
        async with working(other, store, "a" if steps else "c", by_other):
            assert (await events.wait_for(dagwatch.Evicted)).reason == f"{reason} for 20 s"
            await has_handled(by_other, 1 if "save" in steps else 2)
            assert "evicted" in b.statistics().waiting_for
        append(sim, 0, "c")
        assert await receive(b, 1) == "c"
        assert b.statistics().evictions == 1


async def test_a_member_that_leaves_messages_waiting_is_evicted_and_can_still_save(
    sim, client, store, events
):
    append(sim, 0, "ab")
    async with open_member(client, store, "a", max_poll_interval=20) as a:
        await receive(a, 1)
        assert "no receive" in (await events.wait_for(dagwatch.Evicted)).reason
        await a.save()
        async with open_member(client, store, "b") as b:
            assert await receive(b, 1) == "b"


async def test_a_member_that_is_idle_or_paused_is_not_evicted(sim, client, store, events):
    append(sim, 0, "a")
    async with open_member(client, store, "a", max_poll_interval=5) as a:
        await receive(a, 1)
        await a.save()
        await trio.sleep(20)
        a.pause()
        append(sim, 0, "b")
        await trio.sleep(20)
        assert a.statistics().stalled_for == 0
    assert not events.of(dagwatch.Evicted)
