"""`dagwatch watch`, which shows a topic's layouts and the client's outages as they happen.

Layouts, events and rates go through one channel, to be drawn in a terminal or printed as lines.
"""

import math
import sys
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

import click
import trio
from click.core import ParameterSource

from ..._admin.rates import Rates
from ..._model.events import Disconnected, Reconnected, Reconnecting
from ..._model.layout import Layout
from ..._model.names import TopicName
from ..._net.auth.security import require_no_downgrade
from ..._topic.watches import Watch
from ..connect import ADMIN, BROKERS, Cluster, connects_to
from ..output import (
    examples,
    explain,
    format_count,
    json_option,
    one_line,
    print_layout,
    print_line,
)
from ..shutdown import run
from .figures import (
    backlog_facts,
    describe_backlog,
    describe_traffic,
    format_bytes_in,
    format_change,
    interval_option,
    largest_backlog,
    segment_noun,
    traffic_facts,
)
from .polling import Poller, Send, Unavailable, Update

Updates = trio.MemoryReceiveChannel[Update]


@click.command(
    epilog=examples(
        "dagwatch watch orders --create",
        "dagwatch watch orders --once --json",
        "dagwatch watch orders billing --admin-url http://broker:8080",
        "dagwatch watch orders --url pulsar+ssl://broker --token-file token.txt",
    )
)
@click.argument("topic")
@click.argument("subscription", required=False)
@click.option("--once", is_flag=True, help="Show the current layout, with any rates, and exit.")
@click.option("--create", is_flag=True, help="Create the topic if there is none.")
@interval_option(2, "Ask the admin service this often. With 0, show no rates or backlogs.")
@connects_to(BROKERS, optional=(ADMIN,))
@json_option
def watch(
    topic: str,
    subscription: str | None,
    once: bool,
    create: bool,
    interval: float,
    cluster: Cluster,
    as_json: bool,
) -> None:
    """Follow the layout of TOPIC: drawn live in a terminal, or else as lines.

    Given an admin URL, it also shows each segment's rate and backlog: that of SUBSCRIPTION, or
    else the largest.
    """
    show: Callable[[Layout, Updates], Awaitable[None]] = partial(_print_lines, as_json=as_json)
    if is_drawn := sys.stdout.isatty() and not as_json:
        from .drawing import draw_live  # imported late, since rich takes time to load

        show = draw_live
    source = click.get_current_context().get_parameter_source
    is_asked_for = ParameterSource.COMMANDLINE in map(
        source, ("subscription", "interval", "admin_url")
    )
    if subscription is not None and not interval:
        raise click.UsageError("--interval 0 shows no backlog; leave out it or the subscription")
    if interval and is_asked_for and not cluster.is_given(ADMIN):
        raise click.UsageError("rates and backlogs come from the admin service; give --admin-url")

    def make_poller(send: Send) -> Poller | None:
        # A script that reads layouts gets no other lines because its environment has the URL.
        if not (interval and (is_asked_for or is_drawn)):
            return None
        try:
            if not cluster.is_given(ADMIN):
                return None
            _require_tls_for_both(cluster)
            return Poller(cluster.open_admin(), subscription, interval, send)
        except click.UsageError as error:
            if is_asked_for:
                raise
            # The URL is only in the environment or a file, and the layout does not depend on it.
            send(Unavailable(error.message))
            return None

    failure = run(partial(_watch, cluster, topic, make_poller, show, once=once, create=create))
    if failure and is_asked_for:
        raise click.ClickException(failure.cause)


def _require_tls_for_both(cluster: Cluster) -> None:
    """Refuse, as a client does, to show the token of an encrypted URL to a plaintext admin URL."""
    try:
        require_no_downgrade(*(each.parse(cluster.url(each))[0] for each in (BROKERS, ADMIN)))
    except ValueError as error:
        raise click.UsageError(str(error)) from None


async def _watch(
    cluster: Cluster,
    topic: str,
    make_poller: Callable[[Send], Poller | None],
    show: Callable[[Layout, Updates], Awaitable[None]],
    *,
    once: bool,
    create: bool,
) -> Unavailable | None:
    """Only with `once` does it return, and then with the reason why there were no rates, if any."""
    TopicName.parse(topic, create=create)  # before anything is dialled
    sender, updates = trio.open_memory_channel[Update](math.inf)
    poller = make_poller(sender.send_nowait)

    async def relay_layouts(watch: Watch, shown: Layout) -> None:
        async for layout in watch:
            if layout is not shown:
                sender.send_nowait(layout)

    async def finish(watch: Watch) -> None:
        if poller is not None:
            await poller.run_once(watch)
        sender.close()

    async with (
        # With the admin URL, a CA file may be meant for that service alone.
        cluster.open_client(registers=poller is not None, on_event=sender.send_nowait) as client,
        client.open_watch(topic, create=create) as watch,
        trio.open_nursery() as nursery,
    ):
        if once:
            nursery.start_soon(finish, watch)
        else:
            nursery.start_soon(relay_layouts, watch, watch.layout)
            if poller is not None:
                nursery.start_soon(poller.run, watch)
        await show(watch.layout, updates)
    return poller.failure if poller else None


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
            case Rates() if item.seconds:
                print_line(_describe_rates(item), _rate_facts(item), as_json=as_json)
            case Unavailable(cause=cause):
                text = f"statistics unavailable: {one_line(explain(cause))}"
                line(text, event="stats_unavailable", cause=cause)


def _describe_rates(rates: Rates) -> str:
    lines = [f"{datetime.now(UTC):%H:%M:%SZ} {describe_traffic(rates)}"]
    for name, subscription in rates.stats.subscriptions.items():
        lines.append(f"  {one_line(name)}: {describe_backlog(rates, subscription)}")
    for n, segment in rates.stats.segments.items():
        backlog, change = largest_backlog(rates, n)
        if backlog or not segment.sealed:
            traffic = "sealed" if segment.sealed else f"in {format_bytes_in(rates.bytes_in.get(n))}"
            trend = "" if change is None else f" ({format_change(change)})"
            about = f"{traffic}, backlog {format_count(backlog)}{trend}"
            lines.append(f"  {segment_noun(rates)} {n}: {about}")
    return "\n".join(lines)


def _rate_facts(rates: Rates) -> dict[str, Any]:
    subscriptions = rates.stats.subscriptions
    return {
        "event": "stats",
        "topic": rates.stats.topic,
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "seconds": round(rates.seconds, 3),
        "segments": [
            {
                "id": n,
                **traffic_facts(rates, n),
                "subscriptions": {
                    name: backlog_facts(rates, each, n) for name, each in subscriptions.items()
                },
            }
            for n in rates.stats.segments
        ],
    }
