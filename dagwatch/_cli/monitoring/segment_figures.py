"""The columns of figures beside the segments that `dagwatch watch` draws."""

from itertools import chain, zip_longest

from rich.text import Text

from ..._admin.rates import Rates
from ..._model.layout import Layout
from ..output import format_count
from .figures import format_bytes_in, format_change, format_messages_in, largest_backlog

_BAR = ""  # the column that has no title
# Each column's least width. That is enough for most figures, so the columns seldom move.
_WIDTHS = {"IN": 8, _BAR: 10, "MSG/S": 7, "BACKLOG": 7, "CHANGE": 8}
_LEFT_OUT_FIRST = ("MSG/S", _BAR, "CHANGE")
_GAP = "  "
FIGURES_COLUMNS = sum(len(_GAP) + width for width in _WIDTHS.values())


def most_notable(layout: Layout, rates: Rates, most: int) -> set[int]:
    """Choose among the segments that are active or have a backlog.

    If there are too many, the busiest and those furthest behind take turns.
    """
    backlogs = {n: backlog for n in layout.segments if (backlog := largest_backlog(rates, n)[0])}
    active = [segment.id for segment in layout.active]
    busy = [n for n in active if rates.bytes_in.get(n)]
    turns = zip_longest(
        sorted(busy, key=rates.bytes_in.__getitem__, reverse=True),
        sorted(backlogs, key=backlogs.__getitem__, reverse=True),
    )
    ranked = dict.fromkeys(n for n in chain(*turns, active) if n is not None)
    return set(list(ranked)[:most])


def add_figures(labels: dict[int, Text], rates: Rates, width: int) -> list[Text]:
    """Return a line of titles, and each segment's label followed by as many figures as fit."""
    titles = {title: Text(title, "dim") for title in _WIDTHS}
    if len(rates.stats.subscriptions) > 1:
        titles["BACKLOG"] = Text("MAX BACKLOG", "dim")
    rows = [titles, *(_row(rates, n) for n in labels)]
    widths = {
        title: max(least, *(row[title].cell_len for row in rows))
        for title, least in _WIDTHS.items()
    }

    def room() -> int:
        return width - sum(len(_GAP) + each for each in widths.values())

    longest = max(label.cell_len for label in labels.values())
    for title in _LEFT_OUT_FIRST:
        if room() < longest:
            del widths[title]
    label_width = max(min(longest, room()), 1)
    lines = []
    for label, row in zip([Text(), *labels.values()], rows, strict=True):
        label.truncate(label_width, overflow="ellipsis", pad=True)
        for title, columns in widths.items():
            row[title].align("left" if title == _BAR else "right", columns)
        lines.append(Text(_GAP).join([label, *(row[title] for title in widths)]))
    return lines


def _row(rates: Rates, segment_id: int) -> dict[str, Text]:
    row = {title: Text() for title in _WIDTHS}
    backlog, change = largest_backlog(rates, segment_id)
    segment = rates.stats.segments.get(segment_id)  # a new one is not in the statistics yet
    is_sealed = segment is not None and segment.sealed
    if backlog or not is_sealed:
        row["BACKLOG"] = Text(format_count(backlog))
        is_growing = backlog and change and change > 0
        row["CHANGE"] = Text(format_change(change), "yellow" if is_growing else "")
    if not is_sealed:
        rate, messages = rates.bytes_in.get(segment_id), rates.messages_in.get(segment_id)
        row["IN"] = Text(format_bytes_in(rate))
        row["MSG/S"] = Text(format_messages_in(messages, estimated=not rates.stats.classic))
        if rate:
            row[_BAR] = Text("━" * round(_WIDTHS[_BAR] * rate / max(rates.bytes_in.values())))
    return row
