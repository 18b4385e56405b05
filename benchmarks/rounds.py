"""The order of the runs."""

import sys
import time
from collections.abc import Iterable

from benchmarks.report import Results, number
from benchmarks.rows import Row
from benchmarks.runner import Runner
from benchmarks.trial import Figures, Trial


def trials_of(rows: Iterable[Row]) -> list[Trial]:
    return list(dict.fromkeys(trial for row in rows for trial in row.trials))


def _warmers(trials: list[Trial]) -> Iterable[Trial]:
    """A run for each way of using the broker, so that its JIT compiler has seen them all."""
    ways: dict[object, Trial] = {}
    for trial in trials:
        if trial.needs_broker and trial.max_rounds is None and trial.role != "import":
            # A broker copies with transactions by other code than without.
            role = trial.workload if trial.role == "copy" else trial.role
            ways.setdefault((role, trial.mode, trial.is_ours, trial.batch_messages), trial)
    return ways.values()


def _title(trial: Trial) -> str:
    mode = f", {trial.mode}" if trial.role in ("consume", "copy") else ""
    values = "orders" if trial.schema else f"of {trial.size:,} B"
    load = f" ({trial.count:,} {values}{mode}{', traced' if trial.traced else ''})"
    return trial.description + (
        load if trial.role in ("produce", "consume", "read", "copy") else ""
    )


async def _run(runner: Runner, trial: Trial, label: str) -> Figures:
    start = time.perf_counter()
    figures = await runner.run(trial)
    shown = ", ".join(f"{name} {number(value)}" for name, value in figures.items())
    seconds = time.perf_counter() - start
    print(f"{label}, {seconds:.1f} s: {_title(trial)}: {shown}", file=sys.stderr)
    return figures


async def measure(runner: Runner, rows: list[Row], rounds: int, *, warm_up: bool) -> Results:
    """Every other round runs backwards, so that neither side of a row always goes first."""
    trials = trials_of(rows)
    for trial in _warmers(trials) if warm_up else ():
        await _run(runner, trial, "warm-up")
    results: Results = {trial: [] for trial in trials}
    for index in range(rounds):
        for trial in reversed(trials) if index % 2 else trials:
            if index < (trial.max_rounds or rounds):
                results[trial].append(await _run(runner, trial, f"round {index + 1}"))
    return results


async def profile(runner: Runner, rows: list[Row], entries: int) -> None:
    for trial in dict.fromkeys(row.ours for row in rows):
        names = ", ".join(row.name for row in rows if row.ours == trial)
        print(f"## {names}: {_title(trial)}", file=sys.stderr)
        await runner.run(trial, entries)
