"""How much a consumer holds while it is not read, and how little a window needs to read."""

from dataclasses import replace
from typing import Literal

from benchmarks.rows.row import Row
from benchmarks.trial import Trial

_BUDGET_BYTES = 32 * 2**20


def _stopped(
    spread: Literal["segments", "topics"], count: int, budgets: int, *kinds: str
) -> list[Row]:
    """A backlog of so many budgets. The workload itself fails if a consumer is over its bound."""
    trial = Trial(
        "trio",
        "many segments" if spread == "segments" else "many topics",
        f"dagwatch_stopped.on_many_{spread}",
        f"{{count:,}} {spread}, a backlog of {budgets} budgets",
        count,
        size=budgets * _BUDGET_BYTES // count,
        max_rounds=1,
    )
    return [
        Row(f"stopped-{spread}-{kind}-{budgets}", trial, None, figure=f"{kind} budgets")
        for kind in kinds
    ]


def _window(workload: str, calls: str, count: int) -> Trial:
    trial = Trial("trio", "one topic", f"dagwatch_windows.{workload}", calls, count, max_rounds=1)
    return replace(trial, server="transactional broker")


_RESTORE = _window("restore", "the last 1% of {count:,} messages", 1_000_000)
_PROBE = _window("probe", "behind up to {count:,} aborted messages", 1000)

BOUNDS = [
    *_stopped("segments", 64, 2, "queue", "stream", "checkpoint"),
    *_stopped("segments", 64, 20, "queue", "stream", "checkpoint"),
    *_stopped("topics", 200, 2, "queue", "stream"),
    *_stopped("topics", 200, 20, "queue", "stream"),
    Row("window-bytes", _RESTORE, None, figure="bytes percent"),
    Row("window-time", _RESTORE, None, figure="time percent"),
    Row("window-probes", _PROBE, None, figure="probes"),
]
