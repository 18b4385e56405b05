"""The live picture of `dagwatch watch`: the hash ring, and beside it the DAG of segments.

Each active segment has a swatch, one shaded and coloured character, that marks it in both. Given
rates, each segment's line goes on with its figures. What does not fit is left out, the ring first.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import trio
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.styled import Styled
from rich.table import Table
from rich.text import Text

from ..._admin.rates import Rates
from ..._admin.stalls import describe_duration
from ..._model.events import Disconnected, Reconnected, Reconnecting
from ..._model.layout import Layout, Segment
from ..._model.routing import RING_END
from ..output import explain, hash_range, one_line
from .figures import describe_backlog, describe_traffic
from .polling import Unavailable, Update
from .segment_figures import FIGURES_COLUMNS, add_figures, most_notable

_COLOURS = ("cyan", "yellow", "magenta", "green", "blue", "red")
# Neighbours differ in shade too, for terminals without colour.
_SHADES = "█▒▓"
_RING_ROWS, _RING_COLUMNS = 13, 27
_TREE_COLUMNS, _GAP = 41, 3
# With figures and fewer columns than this, a segment's label is only its swatch and id.
_NARROW_COLUMNS = 60
_MAX_GENERATIONS = 5
_REDRAW_SECONDS = 0.1
_ROWS_FOR_EACH_SUBSCRIPTION = 10
_MOST_LINES_OF_A_CAUSE = 3
# Older figures are shown with their age, as between the looks of a long interval.
_FRESH_SECONDS = 10
# The title, two blank lines, and the line that the cursor is left on.
_LINES_AROUND_THE_DRAWING = 4


async def draw_live(first: Layout, updates: trio.MemoryReceiveChannel[Update]) -> None:
    """Draw a layout, and redraw it at each update until the channel is closed."""
    view, console = _View(first), Console()
    with Live(view.render(console), console=console, auto_refresh=False) as live:
        drawn = view.looks(console)
        while True:
            with trio.move_on_after(_REDRAW_SECONDS) as quiet:
                try:
                    view.apply(await updates.receive())
                except trio.EndOfChannel:
                    return
            if not quiet.cancelled_caught or view.outage or view.looks(console) != drawn:
                drawn = view.looks(console)
                live.update(view.render(console), refresh=True)


@dataclass
class _View:
    """What the screen shows: the newest layout and rates, and the state of the connections."""

    layout: Layout
    reconnects: int = 0
    outage: Disconnected | Reconnecting | None = None
    next_attempt_at: float = 0
    rates: Rates | None = None
    rates_came_at: float = 0
    unavailable: Unavailable | None = None

    def apply(self, update: Update) -> None:
        match update:
            case Rates():
                self.rates, self.rates_came_at, self.unavailable = update, trio.current_time(), None
            case Unavailable():
                self.unavailable = update
            case Layout():
                self.layout = update
            case Disconnected():
                self.outage = update
            case Reconnecting():
                self.outage, self.next_attempt_at = update, trio.current_time() + update.delay
            case Reconnected():
                self.outage, self.reconnects = None, self.reconnects + 1

    def looks(self, console: Console) -> object:
        """What can change the picture without an update."""
        return console.size, self._staleness()

    def render(self, console: Console) -> RenderableType:
        layout, width = self.layout, console.width
        sealed = len(layout.segments) - len(layout.active)
        summary = f"epoch {layout.epoch}, {len(layout.active)} active, {sealed} sealed"
        title = Text.assemble(
            (layout.topic, "bold"), "  ", "classic topic" if layout.classic else summary
        )
        above = title.wrap(console, width, overflow="fold")
        below = [line for text in self._footer(console) for line in text.wrap(console, width)]
        height = console.height - len(above) - len(below) - _LINES_AROUND_THE_DRAWING
        drawing = draw_layout(layout, width, height, self.rates)
        if self.unavailable and self.rates:
            drawing = Styled(drawing, "dim")
        return Group(*above, Text(), drawing, Text(), *below)

    def _footer(self, console: Console) -> Iterator[Text]:
        if self.rates:
            yield from _sum_up(self.rates, console, "dim" if self.unavailable else "")
        if staleness := self._staleness():
            yield Text(staleness, "yellow" if self.unavailable else "dim")
        if self.unavailable:
            cause = Text(one_line(explain(self.unavailable.cause)), "dim")
            cause.truncate(_MOST_LINES_OF_A_CAUSE * console.width, overflow="ellipsis")
            yield cause
        yield self._status()

    def _staleness(self) -> str:
        if self.rates is None:
            return "○ no rates or backlogs" if self.unavailable else ""
        seconds = trio.current_time() - self.rates_came_at
        age = f"these figures are {describe_duration(seconds)} old"
        if self.unavailable:
            return f"○ stale: {age}"
        return age if seconds >= _FRESH_SECONDS else ""

    def _status(self) -> Text:
        if self.outage is None:
            return Text.assemble(
                ("● connected", "green"), (f"  reconnects: {self.reconnects}", "dim")
            )
        state = "○ disconnected"
        if isinstance(self.outage, Reconnecting):
            left = self.next_attempt_at - trio.current_time()
            when = f"in {left:.1f} s" if left > 0 else "under way"
            state = f"○ reconnecting: attempt {self.outage.attempt} {when}"
        return Text.assemble((state, "yellow"), "\n", (explain(self.outage.cause), "dim"))


def _sum_up(rates: Rates, console: Console, style: str) -> Iterator[Text]:
    """Yield a line for the traffic, and one for each of the subscriptions furthest behind."""
    yield Text(describe_traffic(rates), style)
    ranked = sorted(rates.stats.subscriptions.values(), key=lambda each: -(each.backlog or 0))
    most = max(console.height // _ROWS_FOR_EACH_SUBSCRIPTION, 1)
    shown = ranked if len(ranked) <= most + 1 else ranked[:most]
    for subscription in sorted(shown, key=lambda each: each.name):
        name = Text(one_line(subscription.name), "bold")
        name.truncate(max(console.width // 2, 1), overflow="ellipsis")
        yield Text.assemble(name, f": {describe_backlog(rates, subscription)}", style=style)
    if hidden := len(ranked) - len(shown):
        yield Text(f"… and {hidden} more subscriptions", "dim")


def draw_layout(
    layout: Layout, width: int, height: int, rates: Rates | None = None
) -> RenderableType:
    """Draw a layout to fit that many columns and rows. The ring is left out if it does not fit."""
    swatches = _choose_swatches(layout)
    beside = width - _RING_COLUMNS - _GAP
    # A classic topic's keys are not placed by range.
    has_ring = not layout.classic and height >= _RING_ROWS
    has_ring &= beside >= _TREE_COLUMNS + (FIGURES_COLUMNS if rates else 0)
    if rates is None:
        lines, hidden = _draw_tree(layout, swatches, max(height, 2), _TREE_COLUMNS, None)
        texts = list(lines.values())
    else:
        width = beside if has_ring else width
        lines, hidden = _draw_tree(layout, swatches, max(height - 1, 2), width, rates)
        texts = add_figures(lines, rates, width)
    texts += [Text(f"… and {hidden} more", "dim")] * bool(hidden)
    tree = Text("\n", no_wrap=True, overflow="ellipsis").join(texts)
    if not has_ring:
        return tree
    grid = Table.grid(padding=(0, _GAP))
    grid.add_column(width=_RING_COLUMNS)
    grid.add_row(_draw_ring(layout, swatches), tree)
    return grid


def _choose_swatches(layout: Layout) -> dict[int, Text]:
    swatches = {}
    for index, segment in enumerate(layout.active):
        shade, colour = index % 2, index % len(_COLOURS)
        if index == len(layout.active) - 1 and index and not shade:  # it touches the first
            shade, colour = 2, colour or 2
        swatches[segment.id] = Text(_SHADES[shade], _COLOURS[colour])
    return swatches


def _draw_ring(layout: Layout, swatches: dict[int, Text]) -> Text:
    """Draw the ring, with hash 0 at the top and hashes rising clockwise."""
    middle_row, middle_column = _RING_ROWS // 2, _RING_COLUMNS // 2
    cells = [[Text(" ")] * _RING_COLUMNS for _ in range(_RING_ROWS)]
    for row in range(_RING_ROWS):
        for column in range(_RING_COLUMNS):
            x, y = (
                (column - middle_column) / (_RING_COLUMNS / 2),
                (middle_row - row) / (_RING_ROWS / 2),
            )
            if 0.72 <= math.hypot(x, y) <= 1:
                point = int(math.atan2(x, y) / math.tau % 1 * RING_END)
                cells[row][column] = swatches[layout._segment_at(point << 16).id]
    for segment in layout.active:
        angle = (segment.start + segment.end) / 2 / RING_END * math.tau
        label = f"{segment.id} "
        row = round(middle_row - 0.48 * middle_row * math.cos(angle))
        column = (
            round(middle_column + 0.48 * middle_column * math.sin(angle)) - (len(label) - 1) // 2
        )
        span = slice(column, column + len(label))
        if all(cell.plain == " " for cell in cells[row][column - 1 : span.stop]):
            cells[row][span] = [Text(character, swatches[segment.id].style) for character in label]
    return Text("\n").join(Text().join(row) for row in cells)


def _draw_tree(
    layout: Layout, swatches: dict[int, Text], height: int, width: int, rates: Rates | None
) -> tuple[dict[int, Text], int]:
    """Draw the DAG as a tree, with as many generations of ancestors as fit.

    Returns the line of each segment that is shown, by id, and how many are left out.
    """
    needed = {segment.id for segment in layout.active}
    if rates:
        needed = most_notable(layout, rates, height - 1)
    for generations in range(_MAX_GENERATIONS, -1, -1):
        if len(shown := _with_ancestors(layout, needed, generations)) < height:
            break
    roots = [s for s in layout.segments.values() if s.id in shown and shown.isdisjoint(s.parents)]
    heads = [
        item
        for root in sorted(roots, key=lambda segment: segment.start)
        for item in _branch(layout, root, shown, "", "")
    ]
    is_brief = rates is not None and width < _NARROW_COLUMNS
    lines = {
        segment.id: Text.assemble((head, "dim"), _label(layout, segment, swatches, is_brief))
        for segment, head in heads[: height - 1]
    }
    return lines, len(layout.segments) - len(lines)


def _with_ancestors(layout: Layout, segment_ids: set[int], generations: int) -> set[int]:
    shown = set(segment_ids)
    for _ in range(generations):
        shown |= {parent for n in shown for parent in layout.segments[n].parents}
    return shown


def _branch(
    layout: Layout, segment: Segment, shown: set[int], head: str, indent: str
) -> Iterator[tuple[Segment, str]]:
    """Yield a segment with `head`, and then its descendants with heads that begin with `indent`."""
    yield segment, head
    # A merged segment stands under the last of its parents; the others point to it.
    children = [
        child
        for child in (layout.segments[n] for n in segment.children if n in shown)
        if max(shown.intersection(child.parents), default=None) == segment.id
    ]
    for child in children:
        fork, rail = ("└─", "  ") if child is children[-1] else ("├─", "│ ")
        yield from _branch(layout, child, shown, indent + fork, indent + rail)


def _label(layout: Layout, segment: Segment, swatches: dict[int, Text], is_brief: bool) -> Text:
    if layout.classic:
        return Text(str(segment.id) if is_brief else f"partition {segment.id}")
    if is_brief:
        return Text.assemble(swatches.get(segment.id, ("·", "dim")), f" {segment.id}")
    name = f" {segment.id} {hash_range(segment)}"
    if segment.sealed:
        into = ", ".join(map(str, segment.children))
        return Text(f"·{name} sealed" + (f" → {into}" if into else ""), "dim")
    share = (segment.end - segment.start + 1) / (RING_END + 1)
    return Text.assemble(swatches[segment.id], f"{name} {100 * share:.3g}%")
