"""The live picture of `dagwatch watch`: the hash ring, and beside it the DAG of segments.

Each active segment has a swatch, one shaded and coloured character, that marks it in both.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import trio
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from .._model.events import Disconnected, Event, Reconnected, Reconnecting
from .._model.layout import Layout, Segment
from .._model.routing import RING_END
from .output import explain, hash_range

_COLOURS = ("cyan", "yellow", "magenta", "green", "blue", "red")
# Neighbours differ in shade too, for terminals without colour.
_SHADES = "█▒▓"
_RING_ROWS, _RING_COLUMNS = 13, 27
_TREE_COLUMNS = 44
_MAX_GENERATIONS = 5
_REDRAW_SECONDS = 0.1
_LINES_AROUND_THE_DRAWING = 7


async def draw_live(first: Layout, updates: trio.MemoryReceiveChannel[Layout | Event]) -> None:
    """Draw a layout, and redraw it at each update until the channel is closed."""
    view, console = _View(first), Console()
    with Live(view.render(console), console=console, auto_refresh=False) as live:
        drawn_at_size = console.size
        while True:
            with trio.move_on_after(_REDRAW_SECONDS) as quiet:
                try:
                    view.apply(await updates.receive())
                except trio.EndOfChannel:
                    return
            if not quiet.cancelled_caught or view.outage or console.size != drawn_at_size:
                drawn_at_size = console.size
                live.update(view.render(console), refresh=True)


@dataclass
class _View:
    """What the screen shows: the newest layout, and the state of the connection."""

    layout: Layout
    reconnects: int = 0
    outage: Disconnected | Reconnecting | None = None
    next_attempt_at: float = 0

    def apply(self, update: Layout | Event) -> None:
        match update:
            case Layout():
                self.layout = update
            case Disconnected():
                self.outage = update
            case Reconnecting():
                self.outage, self.next_attempt_at = update, trio.current_time() + update.delay
            case Reconnected():
                self.outage, self.reconnects = None, self.reconnects + 1

    def render(self, console: Console) -> RenderableType:
        layout = self.layout
        sealed = len(layout.segments) - len(layout.active)
        summary = f"epoch {layout.epoch}, {len(layout.active)} active, {sealed} sealed"
        return Group(
            Text.assemble(
                (layout.topic, "bold"), "  ", "classic topic" if layout.classic else summary
            ),
            Text(),
            draw_layout(layout, console.width, console.height - _LINES_AROUND_THE_DRAWING),
            Text(),
            self._status(),
        )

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


def draw_layout(layout: Layout, width: int, height: int) -> RenderableType:
    """Draw a layout to fit that many columns and rows. The ring is left out if it does not fit."""
    swatches = _choose_swatches(layout)
    tree = _draw_tree(layout, swatches, max(height, 2))
    # A classic topic's keys are not placed by range.
    if layout.classic or width < _RING_COLUMNS + _TREE_COLUMNS or height < _RING_ROWS:
        return tree
    grid = Table.grid(padding=(0, 3))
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


def _draw_tree(layout: Layout, swatches: dict[int, Text], height: int) -> Text:
    """Draw the DAG as a tree, with as many generations of ancestors as fit."""
    for generations in range(_MAX_GENERATIONS, -1, -1):
        shown = _with_ancestors(layout, generations)
        roots = [
            s for s in layout.segments.values() if s.id in shown and shown.isdisjoint(s.parents)
        ]
        lines = [
            line
            for root in sorted(roots, key=lambda segment: segment.start)
            for line in _branch(layout, root, shown, swatches, "", "")
        ]
        if len(lines) < height:
            break
    hidden = len(layout.segments) - len(shown) + max(0, len(lines) - height + 1)
    lines = lines[: height - 1] + [Text(f"… and {hidden} more", "dim")] * bool(hidden)
    return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)


def _with_ancestors(layout: Layout, generations: int) -> set[int]:
    shown = {segment.id for segment in layout.active}
    for _ in range(generations):
        shown |= {parent for n in shown for parent in layout.segments[n].parents}
    return shown


def _branch(
    layout: Layout,
    segment: Segment,
    shown: set[int],
    swatches: dict[int, Text],
    head: str,
    indent: str,
) -> Iterator[Text]:
    """Yield the lines of a segment, after `head`, and of its descendants, after `indent`."""
    yield Text.assemble((head, "dim"), _label(layout, segment, swatches))
    # A merged segment stands under the last of its parents; the others point to it.
    children = [
        child
        for child in (layout.segments[n] for n in segment.children if n in shown)
        if max(shown.intersection(child.parents), default=None) == segment.id
    ]
    for child in children:
        fork, rail = ("└─", "  ") if child is children[-1] else ("├─", "│ ")
        yield from _branch(layout, child, shown, swatches, indent + fork, indent + rail)


def _label(layout: Layout, segment: Segment, swatches: dict[int, Text]) -> Text:
    if layout.classic:
        return Text(f"partition {segment.id}")
    name = f" {segment.id} {hash_range(segment)}"
    if segment.sealed:
        into = ", ".join(map(str, segment.children))
        return Text(f"·{name} sealed" + (f" → {into}" if into else ""), "dim")
    share = (segment.end - segment.start + 1) / (RING_END + 1)
    return Text.assemble(swatches[segment.id], f"{name} {100 * share:.3g}%")
