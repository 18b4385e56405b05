"""`dagwatch subscriptions`. Its commands that read or move a position have modules of their own."""

import json
from typing import Literal

import click

from ..._admin.client import Admin
from ..._admin.stats import SubscriptionStats, TopicStats
from ..._model.names import parse_subscription
from ..connect import ADMIN, Cluster, connects_to
from ..finding import describe_consumers, find_stats, find_subscription, find_topic, format_backlog
from ..output import examples, format_table, json_option, one_line, print_line
from .peek import peek
from .seek import seek
from .skip import skip


@click.group(
    epilog=examples(
        "dagwatch subscriptions list orders",
        "dagwatch subscriptions peek orders billing",
        "dagwatch subscriptions seek orders billing --to 1h",
    ),
    commands=[peek, seek, skip],
)
def subscriptions() -> None:
    """List, create and delete subscriptions, get one past a message, or rewind it."""


@subscriptions.command("list", epilog=examples("dagwatch subscriptions list orders"))
@click.argument("topic")
@connects_to(ADMIN)
@json_option
def list_(topic: str, cluster: Cluster, as_json: bool) -> None:
    """List the subscriptions of TOPIC, registered or not."""
    stats = cluster.ask_admin(lambda admin: find_stats(admin, topic))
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
