"""`dagwatch lag`, which prints the admin service's statistics with an explanation of each stall.

The explanations come from `_admin/stalls.py`, and the report's layout from `lag_report.py`.
"""

import json
import shutil
import sys
from dataclasses import replace
from datetime import UTC, datetime

import click
import trio

from ..._admin.client import Admin
from ..._admin.rates import History, Rates
from ..._admin.samples import Sample, take_sample
from ..._admin.stalls import explain_stalls
from ..._admin.stats import AttachedConsumer, SubscriptionStats
from ..._model.names import TopicName
from ..connect import ADMIN, Cluster, connects_to
from ..finding import find_stats, find_subscription
from ..output import examples, json_option
from .figures import backlog_facts, interval_option, traffic_facts
from .lag_report import report


@click.command(
    epilog=examples(
        "dagwatch lag orders",
        "dagwatch lag orders billing --interval 10",
        "dagwatch lag orders billing --interval 0 --json",
    )
)
@click.argument("topic")
@click.argument("subscription", required=False)
@interval_option(1, "Measure rates over this time. With 0, look once and give none.")
@connects_to(ADMIN)
@json_option
def lag(
    topic: str, subscription: str | None, interval: float, cluster: Cluster, as_json: bool
) -> None:
    """Show each segment's rate and backlog, who holds it and what it waits for.

    It covers every subscription of TOPIC, or just SUBSCRIPTION. A backlog is in entries, and a
    batch of messages is one entry. TOPIC can be a classic one.
    """
    rates = cluster.ask_admin(lambda admin: _measure(admin, topic, subscription, interval))
    stats, now = rates.stats, datetime.now(UTC)
    if not stats.subscriptions:
        click.echo(f"{stats.topic} has no subscriptions", err=True)
    elif as_json:
        for each in stats.subscriptions.values():
            _print_objects(rates, each, now)
    else:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
        click.echo(report(rates, now, width))


async def _measure(admin: Admin, topic: str, subscription: str | None, interval: float) -> Rates:
    name, history = TopicName.parse(topic), History()
    classic = (await find_stats(admin, topic)).classic

    async def look() -> Rates:
        sample = await take_sample(admin, name, classic=classic, exact=True)
        return history.add(narrow_to(subscription, sample))

    rates = await look()
    if interval and rates.stats.subscriptions:
        await trio.sleep(interval)
        rates = await look()
    return rates


def narrow_to(subscription: str | None, sample: Sample) -> Sample:
    """Leave out the other subscriptions, or fail with a message that lists those that exist."""
    if subscription is None:
        return sample
    chosen = {subscription: find_subscription(sample.stats, subscription)}
    return replace(sample, stats=replace(sample.stats, subscriptions=chosen))


def _print_objects(rates: Rates, subscription: SubscriptionStats, now: datetime) -> None:
    stats = rates.stats
    for segment_id, stall in explain_stalls(stats, subscription, now).items():
        facts = {
            "topic": stats.topic,
            "subscription": subscription.name,
            "mode": subscription.mode,
            "segment": segment_id,
            "sealed": stats.segments[segment_id].sealed,
            **backlog_facts(rates, subscription, segment_id),
            **traffic_facts(rates, segment_id),
            "members": [consumer.name for consumer in subscription.consumers_of(segment_id)],
            "attached": [_consumer_facts(each) for each in subscription.attached_to(segment_id)],
            "waiting_for": stall,
        }
        click.echo(json.dumps(facts))


def _consumer_facts(consumer: AttachedConsumer) -> dict[str, str | None]:
    def text(time: datetime | None) -> str | None:
        return time.isoformat(timespec="milliseconds") if time else None

    return {
        "name": consumer.name,
        "host": consumer.host,
        "client_version": consumer.client_version,
        "connected_since": text(consumer.connected_since),
        "last_ack": text(consumer.last_ack),
    }
