"""A layout as a picture: the hash ring, and beside it the tree of segments."""

import math
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from .._model.layout import Layout, Segment
from .._model.routing import RING_END
from .common import hash_range

_COLOURS = ("cyan", "yellow", "magenta", "green", "blue", "red")
# Neighbours differ in shade too, for terminals without colour.
_SHADES = "█▒▓"
_RING_ROWS, _RING_COLUMNS = 13, 27
_TREE_COLUMNS = 44
_MAX_GENERATIONS = 5


def draw_layout(layout: Layout, width: int, height: int) -> RenderableType:
    looks = _choose_looks(layout)
    tree = _draw_tree(layout, looks, max(height, 2))
    # A classic topic's keys are not placed by range.
    if layout.classic or width < _RING_COLUMNS + _TREE_COLUMNS or height < _RING_ROWS:
        return tree
    grid = Table.grid(padding=(0, 3))
    grid.add_column(width=_RING_COLUMNS)
    grid.add_row(_draw_ring(layout, looks), tree)
    return grid


def _choose_looks(layout: Layout) -> dict[int, Text]:
    looks = {}
    for place, segment in enumerate(layout.active):
        shade, colour = place % 2, place % len(_COLOURS)
        if place == len(layout.active) - 1 and place and not shade:  # it touches the first
            shade, colour = 2, colour or 2
        looks[segment.id] = Text(_SHADES[shade], _COLOURS[colour])
    return looks


def _draw_ring(layout: Layout, looks: dict[int, Text]) -> Text:
    """Hash 0 is at the top, and hashes rise clockwise."""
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
                cells[row][column] = looks[layout._segment_at(point << 16).id]
    for segment in layout.active:
        angle = (segment.start + segment.end) / 2 / RING_END * math.tau
        label = f"{segment.id} "
        row = round(middle_row - 0.48 * middle_row * math.cos(angle))
        column = (
            round(middle_column + 0.48 * middle_column * math.sin(angle)) - (len(label) - 1) // 2
        )
        place = slice(column, column + len(label))
        if all(cell.plain == " " for cell in cells[row][column - 1 : place.stop]):
            cells[row][place] = [Text(character, looks[segment.id].style) for character in label]
    return Text("\n").join(Text().join(row) for row in cells)


def _draw_tree(layout: Layout, looks: dict[int, Text], height: int) -> Text:
    """With as many generations of ancestors as fit."""
    for generations in range(_MAX_GENERATIONS, -1, -1):
        shown = _with_ancestors(layout, generations)
        roots = [
            s for s in layout.segments.values() if s.id in shown and shown.isdisjoint(s.parents)
        ]
        lines = [
            line
            for root in sorted(roots, key=lambda segment: segment.start)
            for line in _branch(layout, root, shown, looks, "", "")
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
    looks: dict[int, Text],
    head: str,
    indent: str,
) -> Iterator[Text]:
    yield Text.assemble((head, "dim"), _label(layout, segment, looks))
    # A merged segment stands under the last of its parents; the others point to it.
    children = [
        child
        for child in (layout.segments[n] for n in segment.children if n in shown)
        if max(shown.intersection(child.parents), default=None) == segment.id
    ]
    for child in children:
        fork, rail = ("└─", "  ") if child is children[-1] else ("├─", "│ ")
        yield from _branch(layout, child, shown, looks, indent + fork, indent + rail)


def _label(layout: Layout, segment: Segment, looks: dict[int, Text]) -> Text:
    if layout.classic:
        return Text(f"partition {segment.id}")
    name = f" {segment.id} {hash_range(segment)}"
    if segment.sealed:
        into = ", ".join(map(str, segment.children))
        return Text(f"·{name} sealed" + (f" → {into}" if into else ""), "dim")
    share = (segment.end - segment.start + 1) / (RING_END + 1)
    return Text.assemble(looks[segment.id], f"{name} {100 * share:.3g}%")
