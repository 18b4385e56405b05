"""Finds the topic and the subscription that a command names, or says what there is instead."""

from collections.abc import Iterable
from difflib import get_close_matches

import click

from .._admin.client import Admin
from .._admin.stalls import enumerate_briefly
from .._admin.stats import SubscriptionStats, TopicStats
from .._model.errors import TopicNotFoundError
from .._model.names import TopicName
from .common import one_line

_MOST_LISTED = 20


async def find_topic(admin: Admin, topic: str) -> TopicStats:
    name = TopicName.parse(topic)
    try:
        return await admin._stats(name)
    except TopicNotFoundError:
        partitions = await admin._classic_partitions(name)
    if partitions is not None:
        verb = "partitioned-stats" if partitions else "stats"
        raise click.ClickException(
            f"{name.classic} is a classic topic, and this command is for scalable ones; "
            f"`pulsar-admin topics {verb} {name.classic}` shows its subscriptions and their "
            "backlogs, and `Admin.migrate` makes it scalable"
        )
    others = [other.rpartition("/")[2] for other in await admin.topics(name.namespace)]
    listed = _list(others, name.local) or "no scalable topics"
    raise click.ClickException(f"there is no {name}; {name.namespace} has {listed}")


def find_subscription(stats: TopicStats, name: str) -> SubscriptionStats:
    if name not in stats.subscriptions:
        listed = _list(stats.subscriptions, name) or "none"
        raise click.ClickException(f"{stats.topic} has no subscription {name!r}; it has {listed}")
    return stats.subscriptions[name]


def _list(names: Iterable[str], wanted: str) -> str:
    """The likeliest come first, so that a long list does not cut them off."""
    ordered = sorted(names)
    likeliest_first = dict.fromkeys([*get_close_matches(wanted, ordered), *ordered])
    return one_line(enumerate_briefly([f"'{name}'" for name in likeliest_first], _MOST_LISTED))
