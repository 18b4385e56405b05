"""The report of `dagwatch lag`: each subscription's segments and members, and then the traffic.

Segments and members are tables. What is too wide for a terminal follows the table as sentences,
and segments that wait for the same thing then share one. No name is ever cut short.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import groupby

from ..._admin.rates import Rates
from ..._admin.stalls import describe_duration, explain_stalls
from ..._admin.stats import AttachedConsumer, SegmentStats, SubscriptionStats
from ..finding import describe_consumers
from ..output import format_count, format_table, one_line
from .figures import (
    describe_backlog,
    describe_traffic,
    format_bytes_in,
    format_change,
    segment_noun,
)

Row = dict[str, str]

_RIGHT_ALIGNED = ("SEGMENT", "PARTITION", "BACKLOG", "CHANGE", "IN")


def report(rates: Rates, now: datetime, width: int) -> str:
    """Lay out the report for a terminal of that many columns."""
    parts = []
    for subscription in rates.stats.subscriptions.values():
        heading = _wrap(_heading(rates, subscription), width)
        parts.append("\n".join([heading, *_segments(rates, subscription, now, width)]))
        parts.append("\n".join(_members(rates, subscription, now, width)))
    if rates.seconds:
        parts.append(_wrap(describe_traffic(rates), width))
    return "\n\n".join(filter(None, parts))


def _heading(rates: Rates, subscription: SubscriptionStats) -> str:
    clauses: list[str] = [] if subscription.mode == "unknown" else [subscription.mode]
    if subscription.backlog is not None:
        clauses.append(describe_backlog(rates, subscription))
    if idle := [consumer for consumer in subscription.consumers if not consumer.segments]:
        clauses.append(f"no {segment_noun(rates)} for {describe_consumers(idle)}")
    return f"{subscription.name}: {', '.join(clauses)}"


def _segments(
    rates: Rates, subscription: SubscriptionStats, now: datetime, width: int
) -> Iterator[str]:
    stalls = explain_stalls(rates.stats, subscription, now)
    rows = [_segment(rates, subscription, n, stall) for n, stall in stalls.items()]
    if table := _first_that_fits(rows, "MEMBERS", width):
        yield table
        return
    table = _table(rows, ["MEMBERS", "STATUS"])
    if not _fits(table, width) and rates.seconds:
        rows = [row | {"IN": "sealed"} if row.get("STATE") == "sealed" else row for row in rows]
        table = _table(rows, ["MEMBERS", "STATUS", "STATE"])
    yield table
    alike: dict[str, list[int]] = {}
    for segment_id, row in zip(stalls, rows, strict=True):
        alike.setdefault(row["STATUS"], []).append(segment_id)
    for status, segment_ids in alike.items():
        yield _wrap(f"{_ranges(segment_ids)}: {status}", width)


def _segment(rates: Rates, subscription: SubscriptionStats, n: int, stall: str | None) -> Row:
    segment = rates.stats.segments[n]
    row = {segment_noun(rates).upper(): str(n)}
    if not rates.stats.classic:
        row["STATE"] = "sealed" if segment.sealed else "active"
    row["BACKLOG"] = format_count(subscription.backlog_of(n))
    if rates.seconds:
        row["CHANGE"] = format_change(rates.backlog_changes[subscription.name].get(n))
        row["IN"] = format_bytes_in(rates.bytes_in.get(n))
    row["MEMBERS"] = describe_consumers(subscription.consumers_of(n))
    row["STATUS"] = stall or _status_without_stall(subscription, segment)
    return row


def _status_without_stall(subscription: SubscriptionStats, segment: SegmentStats) -> str:
    if subscription.mode == "checkpoint":
        return "only the consumer knows its position"
    return "drained" if segment.sealed else "up to date"


def _members(
    rates: Rates, subscription: SubscriptionStats, now: datetime, width: int
) -> Iterator[str]:
    """Describe the attached consumers, which are the only ones whose host the broker gives."""

    def ago(time: datetime | None) -> str:
        return f"{describe_duration((now - time).total_seconds())} ago" if time else "none"

    # The replicas of a service can share a name, so their hosts tell them apart.
    members: dict[tuple[str, str], list[tuple[int, AttachedConsumer]]] = {}
    for n, cursor in subscription.cursors.items():
        for each in cursor.attached:
            if each.connected_since:
                members.setdefault((each.name, each.host or "-"), []).append((n, each))
    rows = [
        {
            "MEMBER": name,
            "HOST": host,
            "CONNECTED": ago(min(filter(None, (each.connected_since for _, each in attached)))),
            "LAST ACK": ago(max(filter(None, (e.last_ack for _, e in attached)), default=None)),
            "CLIENT": attached[0][1].client_version or "-",
            f"{segment_noun(rates)}s".upper(): _ranges(n for n, _ in attached),
        }
        for (name, host), attached in sorted(members.items())
    ]
    if rows and (table := _first_that_fits(rows, "CLIENT", width)):
        yield table
        return
    for row in rows:
        name, host, connected, last_ack, _, segment_ids = row.values()
        acked = "no ack" if last_ack == "none" else f"last ack {last_ack}"
        yield _wrap(f"{name} on {host} has {segment_ids}; connected {connected}, {acked}", width)


def _ranges(numbers: Iterable[int]) -> str:
    """List numbers as in "0-3, 7"."""
    ordered = enumerate(sorted(set(numbers)))
    runs = ([n for _, n in run] for _, run in groupby(ordered, lambda item: item[1] - item[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _first_that_fits(rows: list[Row], dispensable: str, width: int) -> str | None:
    """Return the whole table, or else the table without one column, if either fits."""
    tables = _table(rows), _table(rows, [dispensable])
    return next((table for table in tables if _fits(table, width)), None)


def _table(rows: list[Row], left_out: Iterable[str] = ()) -> str:
    titles = [title for title in rows[0] if title not in left_out]
    right = [index for index, title in enumerate(titles) if title in _RIGHT_ALIGNED]
    return format_table([titles, *([row[title] for title in titles] for row in rows)], right=right)


def _fits(text: str, width: int) -> bool:
    if 2 * len(text) <= width:  # as in a pipe, which need not wait for rich to load
        return True
    from rich.cells import cell_len

    return max(map(cell_len, text.split("\n"))) <= width


def _wrap(sentence: str, width: int) -> str:
    """Make a sentence printable, and break it into lines of which the later ones are indented."""
    if _fits(sentence := one_line(sentence), width):
        return sentence
    from rich.console import Console
    from rich.text import Text

    lines = Text(sentence).wrap(Console(), max(width - 2, 2), overflow="fold")
    return "\n  ".join(line.plain.rstrip() for line in lines)
