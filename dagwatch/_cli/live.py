"""The live view of `dagwatch watch`."""

from dataclasses import dataclass

import trio
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from .._model.events import Disconnected, Event, Reconnected, Reconnecting
from .._model.layout import Layout
from .common import explain
from .drawing import draw_layout

_REDRAW_SECONDS = 0.1
_LINES_AROUND_THE_DRAWING = 7


@dataclass
class _View:
    layout: Layout
    reconnects: int = 0
    outage: Disconnected | Reconnecting | None = None
    next_attempt_at: float = 0

    def learn(self, news: Layout | Event) -> None:
        match news:
            case Layout():
                self.layout = news
            case Disconnected():
                self.outage = news
            case Reconnecting():
                self.outage, self.next_attempt_at = news, trio.current_time() + news.delay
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


async def draw_live(first: Layout, news: trio.MemoryReceiveChannel[Layout | Event]) -> None:
    view, console = _View(first), Console()
    with Live(view.render(console), console=console, auto_refresh=False) as live:
        drawn_at_size = console.size
        while True:
            with trio.move_on_after(_REDRAW_SECONDS) as quiet:
                try:
                    view.learn(await news.receive())
                except trio.EndOfChannel:
                    return
            if not quiet.cancelled_caught or view.outage or console.size != drawn_at_size:
                drawn_at_size = console.size
                live.update(view.render(console), refresh=True)
