"""Finds a topic or a subscription by the name that a user gave, or says what exists instead."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import partial

import click

from .._admin.client import Admin
from .._admin.requests import read_json
from .._admin.stalls import enumerate_briefly
from .._admin.stats import ConsumerStats, SubscriptionStats, TopicStats, decode_classic_stats
from .._checkpoint.call import TopicCall
from .._client import Client
from .._cursors.cursor import find_cursors
from .._cursors.entries import options_for
from .._model.errors import TopicNotFoundError
from .._model.names import TopicName
from .output import format_count, one_line

_MOST_LISTED = 20


async def subscription_exists(client: Client, topic: str, subscription: str) -> bool:
    """Ask the brokers, which takes no admin URL and creates nothing."""
    options = options_for(subscription, "dagwatch-probe")
    call = TopicCall(client._pool, "probe", TopicName.parse(topic), options)
    async with client._adopt(call):
        return bool(await find_cursors(call, options, call.layout.segments.values()))


async def find_stats(admin: Admin, topic: str) -> TopicStats:
    """Fetch the statistics of a scalable or a classic topic, or fail as `find_topic` does."""
    name = TopicName.parse(topic)
    try:
        return await admin._stats(name)
    except TopicNotFoundError:
        classic = await admin._classic_stats(name)
    if classic is None:
        raise await _no_such_topic(admin, name)
    return read_json(classic, partial(decode_classic_stats, name))


async def find_topic(admin: Admin, topic: str) -> TopicStats:
    """Fetch a scalable topic's statistics, or fail with a message that says what exists instead."""
    stats = await find_stats(admin, topic)
    if stats.classic:
        raise click.ClickException(
            f"{stats.topic} is a classic topic, and this command is for scalable ones; "
            "`dagwatch topics migrate` makes it scalable"
        )
    return stats


async def _no_such_topic(admin: Admin, name: TopicName) -> click.ClickException:
    others = [other.rpartition("/")[2] for other in await admin.topics(name.namespace)]
    listed = suggest(others, name.local) or "no scalable topics"
    return click.ClickException(f"there is no {name}; {name.namespace} has {listed}")


def find_subscription(stats: TopicStats, name: str) -> SubscriptionStats:
    """Return a subscription's statistics, or fail with a message that lists those that exist."""
    if name not in stats.subscriptions:
        listed = suggest(stats.subscriptions, name) or "none"
        raise click.ClickException(f"{stats.topic} has no subscription {name!r}; it has {listed}")
    return stats.subscriptions[name]


def suggest(names: Iterable[str], wanted: str) -> str:
    """List names with those most like `wanted` first, so that a long list does not cut them off."""
    ordered = sorted(names)
    likeliest_first = dict.fromkeys([*get_close_matches(wanted, ordered), *ordered])
    return one_line(enumerate_briefly([f"'{name}'" for name in likeliest_first], _MOST_LISTED))


def format_backlog(stats: TopicStats, subscription: SubscriptionStats) -> str:
    """Format the total backlog, with a plus if the broker cannot count that of some segment."""
    uncounted = subscription.backlog is not None and len(subscription.cursors) < len(stats.segments)
    return format_count(subscription.backlog) + ("+" if uncounted else "")


def describe_consumers(consumers: Sequence[ConsumerStats]) -> str:
    names = [c.name if c.connected else f"{c.name} (disconnected)" for c in consumers]
    return enumerate_briefly(names) or "-"
