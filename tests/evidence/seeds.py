"""Run many seeds of the simulation, or tell the story of one.

python -m tests.evidence.seeds 0:10000
python -m tests.evidence.seeds 1234 --story
"""

import argparse
import gc
import logging
import signal
import sys
import time
import traceback
from collections import Counter

from .scenario import Run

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
        run.execute()
    except (Exception, SpinError) as error:
        error.add_note(f"Replay it with: python -m tests.evidence.seeds {run.seed} --story")
        return error
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    return None


def headline(error):
    return str(error).partition("\n")[0][:200]


def tell_story(seed):
    run = Run(seed, logging.DEBUG)
    error = failure_of(run)
    print(run.plan, *run.story(), sep="\n")
    if error:
        traceback.print_exception(error, file=sys.stdout)
    return error is None


def run_many(seeds):
    gc.freeze()
    gc.set_threshold(50_000)  # nearly all that a run makes lives as long as it does
    faults, messages, failed, interruptions = Counter(), 0, 0, []
    for number in (signal.SIGINT, signal.SIGTERM):  # finish the seed, and give the sums so far
        signal.signal(number, lambda number, _: interruptions.append(number))
    for count, seed in enumerate(seeds, 1):
        run = Run(seed)
        if error := failure_of(run):
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {headline(error)}", flush=True)
        faults.update(run.faults_injected)
        messages += len(run.books.sent)
        if count % 500 == 0 or count == len(seeds) or interruptions:
            print(
                f"{count:,} seeds, {failed:,} failed, {faults.total():,} faults, "
                f"{messages:,} messages, {time.process_time():,.0f} CPU-seconds",
                flush=True,
            )
        if interruptions:
            break
    print(", ".join(f"{verb} {count:,}" for verb, count in faults.most_common()))
    if failed:
        print("Replay one with: python -m tests.evidence.seeds SEED --story")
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
    options = parser.parse_args()
    if options.story:
        return all([tell_story(seed) for seed in options.seeds])  # noqa: C419 (tell them all)
    return run_many(options.seeds)


if __name__ == "__main__":
    sys.exit(not main())
