"""Stream members that another one keeps from a segment, since only one of them may read it."""

from contextlib import asynccontextmanager, nullcontext

import pytest
import trio

import dagwatch
from dagwatch._consume import stand_in
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.traffic import KEYS, send_to_all_keys
from tests.support.waiting import take, until


@pytest.fixture
def open_peer(url):
    @asynccontextmanager
    async def open_peer(topic="orders"):
        async with (
            dagwatch.open_client(url) as client,
            client.open_stream_consumer(topic, "work") as consumer,
        ):
            yield consumer

    return open_peer


def allow(sim, types):
    sim.set_policies("public/default", subscription_types_enabled=types)


async def keys_of_each(producer, *members):
    """Send a message for each key, and return how many of them each member gets."""
    await send_to_all_keys(producer, b"")
    await trio.sleep(1)
    counts = []
    for member in members:
        messages = list(iter(member.receive_nowait, None))
        member.ack_all(messages)
        await member.commit()
        counts.append(len(messages))
    assert sum(counts) == len(KEYS)
    return counts


@pytest.mark.parametrize("is_new", [False, True])
async def test_members_share_again_once_the_policy_allows_it(
    sim, producer, open_peer, caplog, monkeypatch, is_new
):
    monkeypatch.setattr(stand_in, "_CHECK_SECONDS", 5)
    allow(sim, ["Exclusive"])
    async with open_peer() as first, open_peer() as second:
        await trio.sleep(12)
        assert 0 in await keys_of_each(producer, first, second)
        assert [each.statistics().stalled_for for each in (first, second)] == [0, 0]
        allow(sim, None)
        async with open_peer() if is_new else nullcontext() as third:
            members = [first, second, *[third] * is_new]
            await trio.sleep(12)
            assert 0 not in await keys_of_each(producer, *members)
            assert {each.statistics().stalled_for for each in members} == {0}
    assert sum("cannot share" in each for each in caplog.messages) == 2


async def test_a_member_that_a_new_policy_keeps_out_warns_once_and_joins_when_it_ends(
    sim, producer, open_peer, caplog
):
    async with open_peer() as first, open_peer() as second:
        await trio.sleep(5)
        allow(sim, ["Exclusive"])
        async with open_peer() as third:
            await trio.sleep(10)
            allow(sim, None)
            await trio.sleep(5)
            assert 0 not in await keys_of_each(producer, first, second, third)
    assert sum("cannot share" in each for each in caplog.messages) == 1


async def test_the_acks_of_a_member_that_has_become_a_standby_hold_up_no_other_topic(
    sim, tap, client, open_peer
):
    sim.create_classic("classic")
    sim.append("classic", 0, [b"1"])
    async with client.open_stream_consumer(["classic", "orders"], "work") as consumer:
        [message] = await take(consumer, 1, ack=False)
        async with open_peer("classic") as peer:
            with tap.outage():
                await take(peer, 1)
            await until(lambda: consumer.statistics().connected)
            consumer.ack(message)
            await trio.sleep(65)
            assert consumer.statistics().stalled_for == 0
            with trio.fail_after(1), pytest.raises(dagwatch.CommitError, match="no longer holds"):
                await consumer.commit()
            sim.append("orders", 0, [b"2"])
            await take(consumer, 1)
            await consumer.commit()


async def test_acks_outlast_a_short_refusal(sim, tap, client):
    sim.append("orders", 0, [b"1"])
    async with client.open_stream_consumer("orders", "work") as consumer:
        [message] = await take(consumer, 1, ack=False)
        # So a broker answers until it has noticed that the member's last connection is dead.
        with tap.refusing_requests(schema.Subscribe, ServerError.ConsumerBusy):
            tap.cut()
            consumer.ack(message)
            await trio.sleep(55)
        await consumer.commit()
    assert sim.backlog("orders", "work") == 0
