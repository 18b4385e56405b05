"""Runs that repeat exactly. Set DAGWATCH_TEST_SEED to try other schedules."""

import os
from random import Random, SystemRandom
from unittest.mock import patch

import trio
import trio.testing
from trio._core import _run

SEED = int(os.environ.get("DAGWATCH_TEST_SEED", "0"))


def run_replayably(main, seed=SEED):
    # A mock clock is not enough: trio shuffles ready tasks, and only private names can seed that.
    with (
        patch.object(_run, "_ALLOW_DETERMINISTIC_SCHEDULING", True),
        patch.object(_run, "_r", Random(seed)),
        patch.object(SystemRandom, "random", Random(seed).random),  # the backoff's jitter
    ):
        return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
