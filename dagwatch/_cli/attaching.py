"""What `peek` and `skip` share, which both attach to a subscription for a moment.

They need only the brokers. The admin service adds to their errors: who holds a segment, and which
names exist.
"""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress

import click
import trio

from .._admin.samples import take_sample
from .._admin.stalls import enumerate_briefly
from .._client import Client
from .._cursors.entries import StoredMessage
from .._model.errors import BrokerError, DagwatchError, TopicNotFoundError
from .._model.names import TopicName
from .._protocol.refusals import is_subscription_missing
from .connect import ADMIN, BROKERS, Cluster
from .finding import find_stats, find_subscription
from .input import parse_duration
from .output import explain, one_line
from .showing import as_decoded_line

_MAX_SHOWN_CHARACTERS = 200
_ADMIN_PATIENCE_SECONDS = 10


def _parse_wait(_context: click.Context, _option: click.Parameter, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


wait_option = click.option(
    "--wait",
    metavar="TIME",
    default="0",
    callback=_parse_wait,
    help="Keep trying this long for a segment that a stream member holds, as until it crashes.",
)


@asynccontextmanager
async def open_client_for(cluster: Cluster, topic: str, subscription: str) -> AsyncIterator[Client]:
    """Open a client. If the block finds no such topic or subscription, say which there are."""
    if knows_admin(cluster):
        cluster.url(ADMIN)  # a wrong URL is refused now, and not in place of another error
    try:
        async with cluster.open_client() as client:
            yield client
    except (TopicNotFoundError, BrokerError) as error:
        is_missing = isinstance(error, TopicNotFoundError) or is_subscription_missing(error)
        if is_missing and knows_admin(cluster):
            with suppress(DagwatchError), trio.move_on_after(_ADMIN_PATIENCE_SECONDS):
                async with cluster.open_admin() as admin:
                    find_subscription(await find_stats(admin, topic), subscription)
        raise


async def explain_held(
    cluster: Cluster, topic: str, subscription: str, segment_ids: Collection[int]
) -> str:
    """Say which members hold those segments, and what to do about it."""
    holders: dict[int, list[str]] = {}
    doubt = "Give --admin-url to see which.\n"
    if knows_admin(cluster):
        doubt = "The admin service has not said in time which.\n"
        with trio.move_on_after(_ADMIN_PATIENCE_SECONDS):
            try:
                holders, doubt = await _find_holders(cluster, topic, subscription), ""
            except (DagwatchError, click.ClickException) as error:
                doubt = f"The admin service has not said which: {error}\n"
    lines = [
        f"segment {n} is held by {enumerate_briefly(holders.get(n) or ['a stream member'])}"
        for n in segment_ids
    ]
    return (
        f"{one_line('; '.join(lines))}, and the broker lets nobody else attach.\n{doubt}"
        "Stop all members of the subscription, since another would take over, and run this again. "
        "If they crash and restart, add --wait 1m to get in between two runs."
    )


async def _find_holders(cluster: Cluster, topic: str, subscription: str) -> dict[int, list[str]]:
    async with cluster.open_admin() as admin:
        stats = await find_stats(admin, topic)
        if not stats.classic:
            name = TopicName.parse(topic)
            stats = (await take_sample(admin, name, classic=False, exact=True)).stats
    found = find_subscription(stats, subscription)
    return {
        n: [f"{each.name} at {each.host}" if each.host else each.name for each in cursor.attached]
        for n, cursor in found.cursors.items()
    }


def knows_admin(cluster: Cluster) -> bool:
    # The default admin URL goes only with the default brokers. It may be another cluster's.
    return cluster.is_given(ADMIN) or not cluster.is_given(BROKERS)


def abridge(stored: StoredMessage) -> str:
    """The beginning of a message's value on one line, or why it cannot be read."""
    if stored.message is None:
        return one_line(f"(cannot be read: {explain(stored.fault)})")
    if stored.message.data is None:
        return "(null)"
    line = as_decoded_line(stored.message)
    if len(line) <= _MAX_SHOWN_CHARACTERS:
        return line
    return f"{line[:_MAX_SHOWN_CHARACTERS]}... ({len(stored.message.data):,} bytes)"
