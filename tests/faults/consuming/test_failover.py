"""A broker that sends the next active Failover consumer new entries before it rewinds."""

import pytest
import trio

from dagwatch._protocol import schema
from tests.support.waiting import take, until, values

ALL = [b"0", b"1", b"2"]


@pytest.mark.parametrize("rewinds", [True, False], ids=["rewinds", "must-be-asked"])
async def test_entries_that_come_before_the_rewind_overtake_nothing(sim, tap, client, rewinds):
    sim.create_classic("old", 1)
    for value in ALL:
        sim.append("old", 0, [value], keys=["k"])
    async with client.open_stream_consumer("old", "s", classic_mode="failover") as member:
        with tap.holding(schema.ActiveConsumerChange, schema.Message) as held:
            await until(lambda: len(held) == 1 + len(ALL))
            activation, *entries = held
            held[:] = [entries[1], activation, entries[2], *(entries if rewinds else [])]
        assert values(await take(member, len(ALL))) == ALL
        await trio.sleep(60)
        assert member.receive_nowait() is None
