"""Copy a topic in transactions on a real two-broker cluster, through faults, and count the result.

    python -m tests.evidence.exactly_once --faults promised --client dagwatch

It makes one run for each choice of `--workers`, and prints a table. It fails if dagwatch breaks
its promise; of other runs it only reports.
"""

import argparse
import math
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import trio

from tests.support.pulsar import TRANSACTIONS, Cluster

from .plan import FAULTS, Plan
from .run import Run

_WORKERS = {"2-queue": (2, "queue"), "2-stream": (2, "stream"), "1-stream": (1, "stream")}
# Each sweep reads every transaction of the last 15 minutes from ZooKeeper, so one a second is dear.
_SWEEP = "transactionCoordinatorScalableTopicsTimeoutSweepIntervalSeconds=5"
_MOST_MINUTES = 40  # of one run
_HEADINGS = ["Client", "Workers", "Messages", "Lost", "Repeated", "Out of order"]
_HEADINGS += ["Read uncommitted", "Committed", "Given up", "Aborted", "Unknown"]


def _parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", choices=FAULTS, default="promised")
    parser.add_argument("--client", choices=["dagwatch", "java"], nargs="+", default=["dagwatch"])
    parser.add_argument("--workers", choices=_WORKERS, nargs="+", default=list(_WORKERS))
    parser.add_argument("--messages", type=int, default=100_000)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of faults")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--cluster",
        nargs=2,
        metavar=("DIR", "BASE_PORT"),
        help="use one that tests/pulsar/cluster has started, with transactions on; "
        "a broker that the command starts again ends with it",
    )
    return parser.parse_args()


def _row(run):
    plan, tally = run.plan, run.tally
    cells = [plan.client, f"{plan.workers} {plan.mode}", plan.messages, tally.lost, tally.repeated]
    cells += [tally.out_of_order if plan.keeps_order else "", tally.uncommitted]
    cells += [run.ends[end] for end in ("committed", "given up", "aborted", "unknown")]
    return [f"{cell:,}" if isinstance(cell, int) else cell for cell in cells]


async def _run_in_time(run, cluster):
    try:
        with trio.fail_after(60 * _MOST_MINUTES):
            await run.run()
    finally:
        if run.stall or run.tally is None:
            print(f"Brokers whose threads have deadlocked: {cluster.deadlocked() or 'none'}")


def main():
    options, runs, problems = _parse_options(), [], []
    counts = {kind: math.ceil(n * options.scale) for kind, n in FAULTS[options.faults].items()}
    folder = Path(tempfile.mkdtemp(prefix="dagwatch-exactly-once-"))
    print(f"The logs are in {folder}, which is kept if a run fails.", flush=True)
    if options.cluster:
        opening = nullcontext(Cluster(options.cluster[0], port=int(options.cluster[1])))
    else:
        opening = Cluster(folder / "cluster", *TRANSACTIONS, _SWEEP)
    with opening as cluster:
        for client in options.client:
            for name in options.workers:
                workers, mode = _WORKERS[name]
                plan = Plan(client, mode, workers, options.messages, counts, options.seed)
                runs.append(run := Run(cluster, plan, folder))
                trio.run(_run_in_time, run, cluster)
                struck = Counter(fault.kind.value for fault in run.struck)
                print(", ".join(f"{count} {kind}" for kind, count in struck.items()))
                for problem in run.problems():
                    print(problem)
                    if (client, options.faults) == ("dagwatch", "promised"):
                        problems.append(f"{name}: {problem}")
    for cells in [_HEADINGS, ["---"] * len(_HEADINGS), *map(_row, runs)]:
        print(f"| {' | '.join(cells)} |")
    if problems:
        sys.exit("\n".join(problems))
    if not any(run.problems() for run in runs):
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
