"""The short form of `python -m tests.evidence.exactly_once`, on two brokers with ZooKeeper."""

import pytest
import trio

from tests.evidence.exactly_once.plan import Kind, Plan
from tests.evidence.exactly_once.run import Run
from tests.evidence.exactly_once.tally import KEYS, Tally, key_of, tally

COUNTS = {Kind.INPUT_CHANGE: 2, Kind.OUTPUT_CHANGE: 2, Kind.CUT: 3, Kind.KILL: 1}


@pytest.mark.pulsar
@pytest.mark.xdist_group("hidden")
async def test_java_reads_each_copy_once_after_changes_cuts_aborts_and_kills(
    hidden_cluster, tmp_path
):
    runs = []
    # Side by side, since each mostly waits: for a killed worker's transaction, or for a hand-over.
    async with trio.open_nursery() as nursery:
        for workers, mode in [(2, "queue"), (1, "stream")]:
            plan = Plan("dagwatch", mode, workers, 3000, COUNTS, lifetime=5, abort_one_in=6)
            runs.append(run := Run(hidden_cluster, plan, tmp_path))
            nursery.start_soon(run.run)
    assert {run.plan.name: run.problems() for run in runs} == {run.plan.name: [] for run in runs}


def test_the_tally_finds_each_kind_of_harm():
    def line(message_id, number):
        return {"id": message_id, "key": key_of(number), "value": str(number)}

    output = [line(f"id-{number}", number) for number in (KEYS, *range(1, KEYS - 2), 0)]
    output += [line("another", 1), line("id-2", 2)]
    assert tally(KEYS + 1, output, [line("aborted", 3), output[0]]) == Tally(
        lost=2, repeated=1, out_of_order=1, uncommitted=1
    )
