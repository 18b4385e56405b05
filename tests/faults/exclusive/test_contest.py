"""Rivals with different clocks, through random layout changes and faults."""

import os
from functools import partial
from random import Random

import pytest
import trio

import broker_sim
import dagwatch
from tests.support.changes import change_layout
from tests.support.contest import Contest
from tests.support.replay import SEED
from tests.support.rivals import open_rival
from tests.support.traffic import send_to_all_keys, stored_values

RUNS = int(os.environ.get("DAGWATCH_CONTESTS", "1"))


async def scenario(sim, seed):
    rng = Random(seed)
    sim.create("orders", 2)
    contest = Contest(sim.pulsar_url, "orders", rng, pace=0.2)
    async with dagwatch.open_admin(sim.admin_url) as admin, trio.open_nursery() as nursery:
        contest.start(nursery)
        with sim.latency(0.03):
            for _ in range(30):
                await trio.sleep(rng.expovariate(1 / 3))
                match rng.choice(["change"] * 5 + ["cut", "cut", "unload", "unload", "silence"]):
                    case "change":
                        await change_layout(admin, "orders", rng)
                    case "unload":
                        sim.unload("orders")
                    case fault:
                        getattr(sim, fault)(rng.randrange(2))
        contest.is_over = True
    contest.check(stored_values(sim))
    assert contest.reigns > 3
    with trio.fail_after(70):  # nobody has left a segment held
        async with open_rival(sim.pulsar_url, access="wait") as last:
            await send_to_all_keys(last, b"")


@pytest.mark.parametrize("seed", range(SEED, SEED + RUNS))
def test_nothing_is_stored_that_a_producer_sent_after_its_successor_had_opened(seed):
    broker_sim.simulate(partial(scenario, seed=seed), seeds=[seed], brokers=2)
