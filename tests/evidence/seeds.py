"""Run many seeds of the simulation, or tell the story of one.

python -m tests.evidence.seeds 0:10000
python -m tests.evidence.seeds 1234 --story
python -m tests.evidence.seeds 0:2000 --scenario copier
"""

import argparse
import gc
import logging
import signal
import sys
import time
import traceback
from collections import Counter

from .copier.scenario import CopierRun
from .group.scenario import GroupRun
from .scenario import Run

SCENARIOS = {each.name: each for each in (Run, CopierRun, GroupRun)}

# A client that spins never lets a mock clock move, so only the processor's time can end it.
_CPU_SECONDS_A_SEED = 30


class SpinError(BaseException):
    pass


def failure_of(run):
    """What the run raises, or None."""

    def give_up(*_):
        raise SpinError(f"spin: the seed has taken {_CPU_SECONDS_A_SEED} s of processor time")

    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS_A_SEED, 1)
    try:
        try:
            run.execute()
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except (Exception, SpinError) as error:
        error.add_note(f"Replay it with: {_replay_command(type(run), run.seed)}")
        return error
    finally:
        signal.signal(signal.SIGVTALRM, before)
    return None


def _replay_command(scenario, seed):
    return f"python -m tests.evidence.seeds {seed} --scenario {scenario.name} --story"


def headline(error):
    return str(error).partition("\n")[0][:200]


def tell_story(scenario, seed):
    run = scenario(seed, logging.DEBUG)
    error = failure_of(run)
    print(run.plan, *run.story(), sep="\n")
    if error:
        traceback.print_exception(error, file=sys.stdout)
    return error is None


def run_many(scenario, seeds):
    gc.freeze()
    gc.set_threshold(50_000)  # nearly all that a run makes lives as long as it does
    faults, sums, failed, interruptions = Counter(), Counter(), 0, []
    for number in (signal.SIGINT, signal.SIGTERM):  # finish the seed, and give the sums so far
        signal.signal(number, lambda number, _: interruptions.append(number))
    for count, seed in enumerate(seeds, 1):
        run = scenario(seed)
        if error := failure_of(run):
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {headline(error)}", flush=True)
        faults.update(run.faults_injected)
        sums.update(run.counts)
        if count % 500 == 0 or count == len(seeds) or interruptions:
            counted = ", ".join(f"{number:,} {what}" for what, number in sums.items())
            print(
                f"{count:,} seeds, {failed:,} failed, {faults.total():,} faults, "
                f"{counted}, {time.process_time():,.0f} CPU-seconds",
                flush=True,
            )
        if interruptions:
            break
    print(", ".join(f"{verb} {count:,}" for verb, count in faults.most_common()))
    if failed:
        print(f"Replay one with: {_replay_command(scenario, 'SEED')}")
    return not (failed or interruptions)


def seed_range(text):
    first, colon, after = text.partition(":")
    if not (seeds := range(int(first), int(after) if colon else int(first) + 1)):
        raise argparse.ArgumentTypeError(f"{text} holds no seed")
    return seeds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seeds", type=seed_range, help="one, or FIRST:AFTER_THE_LAST")
    parser.add_argument("--story", action="store_true", help="print all that happens")
    parser.add_argument("--scenario", choices=SCENARIOS, default=Run.name)
    options = parser.parse_args()
    scenario = SCENARIOS[options.scenario]
    if options.story:
        return all([tell_story(scenario, seed) for seed in options.seeds])  # noqa: C419 (tell all)
    return run_many(scenario, options.seeds)


if __name__ == "__main__":
    sys.exit(not main())
