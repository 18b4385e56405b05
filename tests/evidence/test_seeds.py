"""The quick part of the evidence. The commands beside this file run the rest."""

import subprocess
import sys

import pytest

from tests.evidence.planted import hunt
from tests.evidence.scenario import Run
from tests.evidence.seeds import failure_of
from tests.support.processes import ROOT, environment

QUICK_SEEDS = range(200)
# A change of the client changes their runs, so a fault that a seed finds gets a direct test.
SEEDS_THAT_CLOSE_ON_A_SILENT_CONNECTION = [427, 905]
SEEDS = [*QUICK_SEEDS, *SEEDS_THAT_CLOSE_ON_A_SILENT_CONNECTION]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_seed_passes_every_check(seed):
    if error := failure_of(Run(seed)):
        raise error


def test_a_seed_tells_the_same_story_in_any_process_and_after_any_other_seed():
    def stories(seeds, hash_seed):
        command = [sys.executable, "-m", "tests.evidence.seeds", seeds, "--story"]
        variables = environment(PYTHONHASHSEED=hash_seed)
        return subprocess.check_output(command, cwd=ROOT, env=variables, text=True).split("Plan(")

    assert stories("0:10", "1")[-7:] == stories("3:10", "2")[1:]


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("written_counts_as_stored", "delivery"),
        ("reader_takes_children_before_parents", "order"),
        ("send_without_a_receipt_is_no_stall", "health"),
        ("task_outlives_its_producer", "leftovers"),
    ],
)
def test_the_checks_can_fail(fault, check):
    assert str(hunt(fault)[2]).startswith(check)
