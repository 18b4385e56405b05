"""How much a consumer holds while it is not read, and how little a window needs to read."""

from typing import Literal

from benchmarks.rows.row import Row
from benchmarks.settings import BUFFER_BYTES
from benchmarks.trial import Trial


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
        size=budgets * BUFFER_BYTES // count,
        max_rounds=1,
    )
    return [
        Row(f"stopped-{spread}-{kind}-{budgets}", trial, None, figure=f"{kind} budgets")
        for kind in kinds
    ]


_RESTORE = Trial(
    "trio",
    "one topic",
    "dagwatch_windows.restore",
    "the last 1% of {count:,} messages",
    1_000_000,
    max_rounds=1,
)
_PROBE = Trial(
    "trio",
    "many topics",
    "dagwatch_windows.probe",
    "behind 1 to 1,000 aborted entries",
    4,
    server="transactional broker",
    max_rounds=1,
)

BOUNDS = [
    *_stopped("segments", 64, 2, "queue", "stream", "checkpoint"),
    *_stopped("segments", 64, 20, "queue", "stream", "checkpoint"),
    *_stopped("topics", 200, 2, "queue", "stream"),
    *_stopped("topics", 200, 20, "queue", "stream"),
    Row("window-bytes", _RESTORE, None, figure="bytes percent"),
    Row("window-time", _RESTORE, None, figure="time percent"),
    Row("window-probes", _PROBE, None, figure="probes"),
]
