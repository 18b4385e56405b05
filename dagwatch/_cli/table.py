"""Aligned columns of plain text, which read the same in a terminal and in a pipe."""

from collections.abc import Collection, Sequence
from unicodedata import combining, east_asian_width

from .._admin.stalls import enumerate_briefly
from .._admin.stats import Member, SubscriptionStats, TopicStats
from .common import one_line


def format_table(rows: Sequence[Sequence[str]], *, right: Collection[int] = ()) -> str:
    """The columns whose indexes are in `right` are aligned to the right."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def pad(column: int, cell: str) -> str:
        room = " " * (widths[column] - _width(cell))
        return room + cell if column in right else cell + room

    return "\n".join("  ".join(pad(*item) for item in enumerate(row)).rstrip() for row in cells)


def format_count(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def format_backlog(stats: TopicStats, subscription: SubscriptionStats) -> str:
    """With a plus if there are segments whose backlog the broker cannot count."""
    uncounted = subscription.backlog is not None and len(subscription.cursors) < len(stats.segments)
    return format_count(subscription.backlog) + ("+" if uncounted else "")


def describe_members(members: Sequence[Member]) -> str:
    names = [m.name if m.connected else f"{m.name} (disconnected)" for m in members]
    return enumerate_briefly(names) or "-"


def _width(text: str) -> int:
    return sum(2 if east_asian_width(c) in "WF" else 1 for c in text if not combining(c))
