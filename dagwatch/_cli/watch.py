"""`dagwatch watch`, which shows a topic's layouts and the client's outages as they happen.

Layouts and events go through one channel, to be drawn in a terminal or else printed as lines.
"""

import math
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import click
import trio

from .._model.events import Disconnected, Event, Reconnected, Reconnecting
from .._model.layout import Layout
from .._model.names import TopicName
from .._topic.watches import Watch
from .connect import BROKERS, Cluster, connects_to
from .output import examples, explain, json_option, print_layout, print_line
from .shutdown import run

Updates = trio.MemoryReceiveChannel[Layout | Event]


@click.command(
    epilog=examples(
        "dagwatch watch orders --create",
        "dagwatch watch orders --once --json",
        "dagwatch watch orders --url pulsar+ssl://broker --token-file token.txt",
    )
)
@click.argument("topic")
@click.option("--once", is_flag=True, help="Show the current layout and exit.")
@click.option("--create", is_flag=True, help="Create the topic if there is none.")
@connects_to(BROKERS)
@json_option
def watch(topic: str, once: bool, create: bool, cluster: Cluster, as_json: bool) -> None:
    """Follow the layout of TOPIC: drawn live in a terminal, or else as lines."""
    run(partial(_watch, cluster, topic, once=once, create=create, as_json=as_json))


async def _watch(cluster: Cluster, topic: str, *, once: bool, create: bool, as_json: bool) -> None:
    TopicName.parse(topic, create=create)  # before anything is dialled
    show: Callable[[Layout, Updates], Awaitable[None]] = partial(_print_lines, as_json=as_json)
    if sys.stdout.isatty() and not as_json:
        from .drawing import draw_live  # imported late, since rich takes time to load

        show = draw_live
    sender, updates = trio.open_memory_channel[Layout | Event](math.inf)

    async def relay_layouts(watch: Watch, shown: Layout) -> None:
        async for layout in watch:
            if layout is not shown:
                sender.send_nowait(layout)

    async with (
        cluster.open_client(on_event=sender.send_nowait) as client,
        client.open_watch(topic, create=create) as watch,
        trio.open_nursery() as nursery,
    ):
        if once:
            sender.close()
        else:
            nursery.start_soon(relay_layouts, watch, watch.layout)
        await show(watch.layout, updates)


async def _print_lines(first: Layout, updates: Updates, *, as_json: bool) -> None:
    def line(text: str, **facts: Any) -> None:
        print_line(text, facts, as_json=as_json)

    print_layout(first, as_json=as_json)
    async for item in updates:
        match item:
            case Layout():
                print_layout(item, as_json=as_json)
            case Disconnected(cause=cause):
                line(f"disconnected: {explain(cause)}", event="disconnected", cause=str(cause))
            case Reconnecting(attempt=attempt, delay=delay, cause=cause):
                text = f"reconnecting: attempt {attempt} in {delay:.1f} s"
                line(text, event="reconnecting", attempt=attempt, delay=delay, cause=str(cause))
            case Reconnected():
                line("reconnected", event="reconnected")
