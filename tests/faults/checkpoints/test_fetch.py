"""Fetching one message by its id, where things go wrong."""

import pytest
import trio

import dagwatch
from dagwatch import MessageId, MessageNotFoundError
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.interleaving import value_of
from tests.support.reading import assert_all_readers_are_closed


def id_of(entry_id, index=0):
    return MessageId.parse("0:{}:{}:{}".format(*entry_id, index))


async def test_what_retention_has_taken_is_not_found_and_no_other_message_stands_in(
    sim, client, log, events
):
    await log.store("a A0 | A1 A2 b")
    sim.trim("orders", 0, keep=1)
    for word, why in ("a", "has been trimmed"), ("A2", "first chunks have been trimmed"):
        with pytest.raises(MessageNotFoundError, match=why):
            await client.fetch("orders", id_of(log.ids[word]))
    assert (await client.fetch("orders", id_of(log.ids["b"]))).value == b"b"
    sim.rollover("orders", 0)
    sim.trim("orders", 0)
    with pytest.raises(MessageNotFoundError):
        await client.fetch("orders", id_of(log.ids["b"]))
    sim.split("orders", 0)
    sim.prune("orders", 0)
    with pytest.raises(MessageNotFoundError, match="no such segment, or has pruned it"):
        await client.fetch("orders", id_of(log.ids["b"]))
    assert not events


async def test_an_aborted_message_is_not_found_and_an_open_transaction_is_a_timeout(
    sim, tap, client, log
):
    await log.store("a")
    ledger, entry = log.ids["a"]
    sim.append("orders", 0, [b"aborted"], transaction="aborted")
    sim.append("orders", 0, [b"open"], transaction="open")
    with pytest.raises(MessageNotFoundError, match="was aborted"):
        await client.fetch("orders", id_of((ledger, entry + 1)))
    with pytest.raises(dagwatch.RequestTimeoutError, match="an open transaction may hold it"):
        await client.fetch("orders", id_of((ledger, entry + 2)))
    sim.end_transactions("orders", commit=True)
    assert (await client.fetch("orders", id_of((ledger, entry + 2)))).value == b"open"
    assert_all_readers_are_closed(tap)


async def test_a_chunked_message_is_found_across_ledgers_and_only_by_its_last_chunk(client, log):
    await log.store("A0 x | B0 A1 y B1 | z z z z A2 B2 A2")
    ledger, entry = log.ids["B2"]
    for name in "AB":
        assert (await client.fetch("orders", id_of(log.ids[f"{name}2"]))).value == value_of(name)
    for entry_id, why in (log.ids["A1"], "is a chunk"), ((ledger, entry + 1), "only repeats"):
        with pytest.raises(MessageNotFoundError, match=why):
            await client.fetch("orders", id_of(entry_id))
    with pytest.raises(dagwatch.CorruptError, match="max_message_bytes"):
        await client.fetch("orders", id_of(log.ids["A2"]), max_message_bytes=5)


async def test_no_entry_is_read_but_the_messages_own(tap, client, log):
    await log.store("a b A0 A1 A2 c d e")
    await client.fetch("orders", id_of(log.ids["b"]))
    assert len(tap.replies(schema.Message)) == 1
    await client.fetch("orders", id_of(log.ids["A2"]))
    assert len(tap.replies(schema.Message)) == 1 + 1 + 3


async def test_a_damaged_entry_is_a_corrupt_error_with_its_position(sim, client, log):
    await log.store("a")
    sim.corrupt("orders", 0)
    with pytest.raises(dagwatch.CorruptError, match="checksum") as caught:
        await client.fetch("orders", id_of(log.ids["a"]))
    assert (caught.value.segment_id, caught.value.position) == (0, "{}:{}".format(*log.ids["a"]))


@pytest.mark.parametrize("stuck_at", [schema.Success, schema.Message])
async def test_a_cancelled_fetch_leaves_no_reader(tap, client, log, stuck_at):
    await log.store("a")
    with tap.on_reply(stuck_at), trio.move_on_after(2) as scope:
        await client.fetch("orders", id_of(log.ids["a"]))
    assert scope.cancelled_caught
    await trio.sleep(1)
    assert_all_readers_are_closed(tap)


async def test_closing_the_client_ends_a_fetch(tap, client, log):
    async def close_soon():
        await trio.sleep(2)
        await client.aclose()

    await log.store("a")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(close_soon)
        with tap.on_reply(schema.Message), trio.fail_after(3), pytest.raises(dagwatch.ClosedError):
            await client.fetch("orders", id_of(log.ids["a"]))


@pytest.mark.parametrize("change", ["unload", "prune"])
async def test_a_segment_that_goes_in_mid_fetch_is_followed_or_called_pruned(
    sim, tap, client, log, change
):
    def change_once(line, frame):
        if len(tap.replies(schema.Message)) == 1:
            getattr(sim, change)("orders", 0)
        else:
            line.to_client(frame)

    await log.store("a")
    sim.split("orders", 0)
    with tap.on_reply(schema.Message, change_once), trio.fail_after(5):
        try:
            outcome = (await client.fetch("orders", id_of(log.ids["a"]))).value
        except MessageNotFoundError as error:
            outcome = str(error).rpartition(": ")[2]
    assert outcome == {"unload": b"a", "prune": "its segment has been pruned"}[change]


async def test_a_fetch_gives_up_even_where_the_client_is_told_to_wait_for_ever(tap, log):
    await log.store("a")
    message_id = id_of(log.ids["a"])
    async with dagwatch.open_client(tap.url, fail_fast=False) as client:
        assert (await client.fetch("orders", message_id)).value == b"a"
        with pytest.raises(dagwatch.TopicNotFoundError):
            await client.fetch("missing", message_id)
        unavailable = tap.refusing_requests(schema.Subscribe, ServerError.ServiceNotReady)
        with unavailable, trio.fail_after(120), pytest.raises(dagwatch.RequestTimeoutError):
            await client.fetch("orders", message_id)
        with tap.outage(), trio.fail_after(120), pytest.raises(dagwatch.ConnectError):
            await client.fetch("orders", message_id)


async def test_an_id_of_another_type_is_refused_with_the_way_to_read_it(client):
    with pytest.raises(TypeError, match=r"not str; use MessageId\.parse"):
        await client.fetch("orders", "0:1:2:3")
