"""How `lag` and `watch` put rates and backlogs into words. A figure that is not known is "-"."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import click

from ..._admin.rates import Rates
from ..._admin.stalls import describe_duration
from ..._admin.stats import SubscriptionStats
from ..finding import format_backlog

Command = TypeVar("Command", bound=Callable[..., None])

_LONGEST_INTERVAL_SECONDS = 3600
# A segment is called the busiest once it takes this many times an even share.
_UNEVEN = 1.5
# A consumer that keeps up always has a few entries under way, and their number jumps about.
_LEAST_BACKLOG_WITH_A_TREND = 10


def interval_option(default: float, meaning: str) -> Callable[[Command], Command]:
    def check(_context: click.Context, _option: click.Parameter, seconds: float) -> float:
        if not 0 <= seconds <= _LONGEST_INTERVAL_SECONDS:  # a FloatRange would let NaN pass
            raise click.BadParameter(f"must be from 0 to {_LONGEST_INTERVAL_SECONDS} seconds")
        return seconds

    settings: dict[str, Any] = {"type": float, "metavar": "SECONDS", "show_default": True}
    return click.option("--interval", default=default, callback=check, help=meaning, **settings)


def format_bytes_in(rate: float | None) -> str:
    if rate is None:
        return "-"
    for unit in ("B", "kB", "MB", "GB"):
        if rate < 999.5 or unit == "GB":
            break
        rate /= 1000
    return f"{rate:.1f} {unit}/s" if rate < 9.95 and unit != "B" else f"{rate:.0f} {unit}/s"


def format_messages_in(rate: float | None, *, estimated: bool) -> str:
    if rate is None:
        return "-"
    if estimated and rate:
        return f"~{_number(float(f'{rate:.2g}'))}"
    return _number(rate)


def format_change(rate: float | None) -> str:
    if rate is None:
        return "-"
    return "0/s" if not rate else f"{'+' if rate > 0 else '-'}{_number(abs(rate))}/s"


def describe_backlog(rates: Rates, subscription: SubscriptionStats) -> str:
    """Say how large a subscription's backlog is, and which way it goes."""
    text = f"backlog {format_backlog(rates.stats, subscription)}"
    change = rates.backlog_change(subscription.name)
    backlog = subscription.backlog or 0
    if change is None or backlog < _LEAST_BACKLOG_WITH_A_TREND:
        return text
    if abs(change) * rates.seconds < 0.5:
        return f"{text}, steady"
    if change > 0:
        return f"{text}, growing by {_number(change)}/s"
    left = describe_duration(math.ceil(backlog / -change))
    return f"{text}, shrinking by {_number(-change)}/s, about {left} to go"


def describe_traffic(rates: Rates) -> str:
    """Say how much comes into the whole topic, and which segment takes more than its share."""
    stats, bytes_in = rates.stats, rates.bytes_in
    if not bytes_in:
        return "in: not known" if rates.seconds else "in: not measured yet"
    total = sum(bytes_in.values())
    is_whole = len(bytes_in) == sum(not segment.sealed for segment in stats.segments.values())
    text = f"in: {'' if is_whole else 'at least '}{format_bytes_in(total)}"
    if total and rates.messages_in.keys() == bytes_in.keys():
        messages = sum(rates.messages_in.values())
        text += f", {format_messages_in(messages, estimated=not stats.classic)} messages/s"
    busiest = max(bytes_in, key=bytes_in.__getitem__)
    if is_whole and bytes_in[busiest] > _UNEVEN * total / len(bytes_in):
        text += f", {bytes_in[busiest] / total:.0%} of it to {segment_noun(rates)} {busiest}"
    return text


def segment_noun(rates: Rates) -> str:
    return "partition" if rates.stats.classic else "segment"


def traffic_facts(rates: Rates, segment_id: int) -> dict[str, float | None]:
    """Return the JSON fields for what comes into a segment. Nothing comes into a sealed one."""
    unmeasured = 0.0 if rates.stats.segments[segment_id].sealed else None
    return {
        "bytes_per_second": _rounded(rates.bytes_in.get(segment_id, unmeasured)),
        "messages_per_second": _rounded(rates.messages_in.get(segment_id, unmeasured)),
    }


def backlog_facts(
    rates: Rates, subscription: SubscriptionStats, segment_id: int
) -> dict[str, float | None]:
    return {
        "backlog": subscription.backlog_of(segment_id),
        "backlog_per_second": _rounded(rates.backlog_changes[subscription.name].get(segment_id)),
    }


def largest_backlog(rates: Rates, segment_id: int) -> tuple[int | None, float | None]:
    """Return the largest backlog that any subscription has in a segment, and its change."""
    backlogs = {
        name: backlog
        for name, subscription in rates.stats.subscriptions.items()
        if (backlog := subscription.backlog_of(segment_id)) is not None
    }
    if not backlogs:
        return None, None
    name = max(backlogs, key=backlogs.__getitem__)
    return backlogs[name], rates.backlog_changes[name].get(segment_id)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 9.95 else f"{round(value, 4):.2g}"


def _rounded(rate: float | None) -> float | None:
    return None if rate is None else round(rate, 3)
