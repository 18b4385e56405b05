"""`dagwatch lag`, which prints the admin service's statistics with an explanation of each stall.

The explanations come from `_admin/stalls.py`.
"""

import json

import click

from .._admin.client import Admin
from .._admin.stalls import explain_stalls
from .._admin.stats import SegmentStats, SubscriptionStats, TopicStats
from .connect import ADMIN, Cluster, connects_to
from .finding import describe_consumers, find_subscription, find_topic, format_backlog
from .output import examples, format_count, format_table, json_option, one_line


@click.command(epilog=examples("dagwatch lag orders", "dagwatch lag orders billing --json"))
@click.argument("topic")
@click.argument("subscription", required=False)
@connects_to(ADMIN)
@json_option
def lag(topic: str, subscription: str | None, cluster: Cluster, as_json: bool) -> None:
    """Show each segment's backlog, who holds it and what it waits for.

    It covers every subscription of TOPIC, or just SUBSCRIPTION. A backlog is in entries, and a
    batch of messages is one entry.
    """

    async def inspect(admin: Admin) -> TopicStats:
        stats = await find_topic(admin, topic)
        if subscription is not None:
            chosen = {subscription: find_subscription(stats, subscription)}
            stats = TopicStats(stats.topic, stats.segments, chosen)
        return await admin._add_segment_stats(stats)

    stats = cluster.ask_admin(inspect)
    if not stats.subscriptions:
        click.echo(f"{stats.topic} has no subscriptions", err=True)
    elif as_json:
        for each in stats.subscriptions.values():
            _print_objects(stats, each)
    else:
        click.echo("\n\n".join(_report(stats, each) for each in stats.subscriptions.values()))


def _print_objects(stats: TopicStats, subscription: SubscriptionStats) -> None:
    for segment_id, stall in explain_stalls(stats, subscription).items():
        facts = {
            "topic": stats.topic,
            "subscription": subscription.name,
            "mode": subscription.mode,
            "segment": segment_id,
            "sealed": stats.segments[segment_id].sealed,
            "backlog": subscription.backlog_of(segment_id),
            "members": [consumer.name for consumer in subscription.consumers_of(segment_id)],
            "waiting_for": stall,
        }
        click.echo(json.dumps(facts))


def _report(stats: TopicStats, subscription: SubscriptionStats) -> str:
    rows = [["SEGMENT", "STATE", "BACKLOG", "MEMBERS", "STATUS"]]
    for segment_id, stall in explain_stalls(stats, subscription).items():
        segment = stats.segments[segment_id]
        rows.append(
            [
                str(segment_id),
                "sealed" if segment.sealed else "active",
                format_count(subscription.backlog_of(segment_id)),
                describe_consumers(subscription.consumers_of(segment_id)),
                stall or _status_without_stall(subscription, segment),
            ]
        )
    return f"{one_line(_heading(stats, subscription))}\n{format_table(rows, right=(0, 2))}"


def _heading(stats: TopicStats, subscription: SubscriptionStats) -> str:
    clauses = [f"{subscription.name}: {subscription.mode}"]
    if subscription.backlog is not None:
        clauses.append(f"backlog {format_backlog(stats, subscription)}")
    if idle := [consumer for consumer in subscription.consumers if not consumer.segments]:
        clauses.append(f"no segment for {describe_consumers(idle)}")
    return ", ".join(clauses)


def _status_without_stall(subscription: SubscriptionStats, segment: SegmentStats) -> str:
    if subscription.mode == "checkpoint":
        return "only the consumer knows its position"
    return "drained" if segment.sealed else "up to date"
