"""`dagwatch subscriptions`, and the ways to find and show a subscription that `lag` shares."""

import json
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Literal

import click

from .._admin.client import Admin
from .._admin.stalls import enumerate_briefly
from .._admin.stats import ConsumerStats, SubscriptionStats, TopicStats
from .._model.errors import TopicNotFoundError
from .._model.names import TopicName, parse_subscription
from .connect import ADMIN, Cluster, connects_to
from .output import examples, format_count, format_table, json_option, one_line, print_line

_MOST_LISTED = 20


@click.group(
    epilog=examples(
        "dagwatch subscriptions list orders", "dagwatch subscriptions create orders billing"
    )
)
def subscriptions() -> None:
    """List, create and delete the subscriptions of a scalable topic."""


@subscriptions.command("list", epilog=examples("dagwatch subscriptions list orders"))
@click.argument("topic")
@connects_to(ADMIN)
@json_option
def list_(topic: str, cluster: Cluster, as_json: bool) -> None:
    """List the subscriptions of TOPIC, registered or not."""
    stats = cluster.ask_admin(lambda admin: find_topic(admin, topic))
    found = stats.subscriptions.values()
    if not found:
        click.echo(f"{stats.topic} has no subscriptions", err=True)
    elif as_json:
        for each in found:
            click.echo(json.dumps(_facts(stats, each)))
    else:
        rows = [
            [s.name, s.mode, format_backlog(stats, s), describe_consumers(s.consumers)]
            for s in found
        ]
        click.echo(format_table([["SUBSCRIPTION", "MODE", "BACKLOG", "MEMBERS"], *rows], right=[2]))


@subscriptions.command(
    epilog=examples("dagwatch subscriptions create orders billing --mode stream")
)
@click.argument("topic")
@click.argument("subscription")
@click.option(
    "--mode",
    type=click.Choice(["queue", "stream"]),
    default="queue",
    show_default=True,
    help="The kind of consumer that will use it.",
)
@connects_to(ADMIN)
@json_option
def create(
    topic: str, subscription: str, mode: Literal["queue", "stream"], cluster: Cluster, as_json: bool
) -> None:
    """Register SUBSCRIPTION, so that the broker keeps what it has not read.

    It moves no position, so it can be repeated. On an active segment where the subscription has
    none yet, it starts at the earliest message.
    """

    def require_mode(found: SubscriptionStats) -> None:
        if found.mode != mode:
            raise click.ClickException(
                f"{subscription!r} exists as a {found.mode} subscription; "
                f"delete it first, or choose another name, to have a {mode} one"
            )

    async def register(admin: Admin) -> TopicStats:
        parse_subscription(subscription)  # before anything is dialled
        before = (await find_topic(admin, topic)).subscriptions.get(subscription)
        # Bare cursors are labelled as a queue too, and can still be registered as a stream.
        if before is not None and before.mode != "queue":
            require_mode(before)
        await admin.create_subscription(topic, subscription, mode=mode)
        # The broker confirms a change of mode, and ignores it.
        after = await find_topic(admin, topic)
        require_mode(find_subscription(after, subscription))
        return after

    stats = cluster.ask_admin(register, changes=True)
    facts = _facts(stats, stats.subscriptions[subscription])
    print_line(f"registered {subscription} as a {mode} subscription", facts, as_json=as_json)


@subscriptions.command(epilog=examples("dagwatch subscriptions delete orders billing"))
@click.argument("topic")
@click.argument("subscription")
@connects_to(ADMIN)
@json_option
def delete(topic: str, subscription: str, cluster: Cluster, as_json: bool) -> None:
    """Delete SUBSCRIPTION with its positions. Its consumers must be stopped first."""

    async def remove(admin: Admin) -> None:
        parse_subscription(subscription)  # before anything is dialled
        # The broker would confirm, and delete only the cursors that have no consumer attached.
        consumers = find_subscription(await find_topic(admin, topic), subscription).consumers
        if connected := [consumer for consumer in consumers if consumer.connected]:
            raise click.ClickException(
                f"{subscription!r} is in use by {one_line(describe_consumers(connected))}; "
                "stop its consumers first"
            )
        await admin.delete_subscription(topic, subscription)
        if subscription in (await find_topic(admin, topic)).subscriptions:
            raise click.ClickException(
                f"the broker kept a part of {subscription!r}; stop its consumers and try again"
            )

    cluster.ask_admin(remove, changes=True)
    print_line(f"deleted {subscription}", {"deleted": subscription}, as_json=as_json)


def _facts(stats: TopicStats, subscription: SubscriptionStats) -> dict[str, object]:
    return {
        "topic": stats.topic,
        "subscription": subscription.name,
        "mode": subscription.mode,
        "backlog": subscription.backlog,
        "members": [consumer.name for consumer in subscription.consumers],
    }


async def find_topic(admin: Admin, topic: str) -> TopicStats:
    """Fetch a scalable topic's statistics, or fail with a message that says what exists instead."""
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
    listed = _suggest(others, name.local) or "no scalable topics"
    raise click.ClickException(f"there is no {name}; {name.namespace} has {listed}")


def find_subscription(stats: TopicStats, name: str) -> SubscriptionStats:
    """Return a subscription's statistics, or fail with a message that lists those that exist."""
    if name not in stats.subscriptions:
        listed = _suggest(stats.subscriptions, name) or "none"
        raise click.ClickException(f"{stats.topic} has no subscription {name!r}; it has {listed}")
    return stats.subscriptions[name]


def _suggest(names: Iterable[str], wanted: str) -> str:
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
