"""With `sequence_ids`, a producer and its successor have the same name."""

import pytest
import trio

import dagwatch
from tests.support.rivals import assert_fenced, open_rival
from tests.support.waiting import until

BILLING = {"name": "billing", "sequence_ids": True, "send_timeout": None}


@pytest.fixture
async def holder(client):
    async with client.open_producer("orders", access="exclusive", **BILLING) as holder:
        yield holder


async def test_a_fenced_send_fails_within_seconds_and_evicts_nobody(url, holder):
    async with open_rival(url, access="fence", **BILLING) as new:
        with trio.fail_after(5):
            await assert_fenced(holder, sequence_id=1)
        await new.send(b"", sequence_id=1)
        assert new.statistics().reconnects == 0


async def test_an_idle_producer_knows_a_successor_of_its_own_name(url, holder, events):
    async with open_rival(url, access="fence", **BILLING):
        with trio.fail_after(10.1):
            await events.wait_for(dagwatch.Failed)
    await assert_fenced(holder, sequence_id=1)


async def test_a_holder_waits_for_the_broker_to_drop_its_silent_connection(sim, holder):
    sim.silence()
    receipt = await holder.enqueue(b"", sequence_id=1)
    await until(lambda: "under this producer's own name" in (holder.statistics().waiting_for or ""))
    await receipt.wait()


async def test_a_holder_that_was_cut_off_gives_up_once_a_namesake_has_stayed(url, tap, holder):
    async with open_rival(url, access="fence", **BILLING) as new:
        tap.cut()
        await trio.sleep(60)
        assert holder.statistics().error is None
        await assert_fenced(holder, sequence_id=1)
        await new.send(b"", sequence_id=1)
        assert new.statistics().reconnects == 0
