"""The results as Markdown."""

import os
import platform
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from statistics import median

from benchmarks.rows import Row
from benchmarks.settings import DESCRIPTIONS
from benchmarks.trial import Figures, Trial

# Each trial's figures, round by round.
Results = Mapping[Trial, list[Figures]]

_HEADINGS = ["Row", "Figure", "Ours", "Against", "Ratio (range)", "Must reach", "Aim"]
# By the last word of a figure's name.
_UNITS = {
    "cpu": "CPU µs a {per}",
    "time": "µs a {per}",
    "rate": "messages a second",
    "latency": "median µs",
    "ms": "CPU ms",
    "MiB": "peak MiB",
    "bytes": "bytes a watch",
    "dials": "dials to come back",
    "longest": "longest ms",
    "budgets": "peak heap, in budgets",
    "percent": "% of reading it all",
    "probes": "most probe attempts",
}


def _values(row: Row, trial: Trial, results: Results) -> list[float]:
    return [figures[row.figure] for figures in results[trial]]


def ratios(row: Row, results: Results) -> list[float]:
    """Of the runs that share a round."""
    assert row.base
    pairs = zip(_values(row, row.ours, results), _values(row, row.base, results), strict=True)
    return [ours / base for ours, base in pairs]


def judged(row: Row, results: Results) -> float:
    return median(ratios(row, results) if row.base else _values(row, row.ours, results))


def misses_its_must(row: Row, results: Results) -> bool:
    return row.must is not None and not row.reaches(judged(row, results), row.must)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _side(row: Row, trial: Trial | None, results: Results) -> str:
    if trial is None:
        return ""
    return f"{number(median(_values(row, trial, results)))} ({trial.description})"


def _ratio(row: Row, results: Results) -> str:
    if row.base is None:
        return ""
    each = ratios(row, results)
    spread = f"{min(each):.2f} to {max(each):.2f}" if len(each) > 1 else "one round"
    return f"**{median(each):.2f}** ({spread})"


def _verdict(row: Row, limit: float | None, results: Results) -> str:
    if limit is None:
        return ""
    holds = row.reaches(judged(row, results), limit)
    return f"{'≥' if row.higher_is_better else '≤'} {limit:,g} {'holds' if holds else 'MISSED'}"


def table(rows: Iterable[Row], results: Results) -> str:
    lines = [_HEADINGS] + [
        [
            row.name,
            _UNITS[row.figure.split()[-1]].format(per=row.per),
            _side(row, row.ours, results),
            _side(row, row.base, results),
            _ratio(row, results),
            _verdict(row, row.must, results),
            _verdict(row, row.aim, results),
        ]
        for row in rows
    ]
    filled = [column for column in zip(*lines, strict=True) if any(column[1:])]
    heading, *body = (f"| {' | '.join(cells)} |" for cells in zip(*filled, strict=True))
    return "\n".join([heading, "|---" * len(filled) + "|", *body])


def machine() -> str:
    return f"{os.cpu_count()} cores, Python {platform.python_version()}"


def settings(trials: Iterable[Trial]) -> str:
    used = {trial.distribution for trial in trials}
    return "\n".join(
        f"- {name} {version(name)}: {text}" for name, text in DESCRIPTIONS.items() if name in used
    )
