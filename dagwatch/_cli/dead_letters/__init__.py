"""`dagwatch dead-letters`, whose arguments are here and whose work is in these modules:

    waiting.py    finds the letters that wait on a topic
    listing.py    shows them
    plan.py       decides where each goes and under which schema, and changes nothing
    id_set.py     holds a plan's ids in little memory
    writers.py    finds the schema that a letter's message was written with
    replaying.py  carries a plan out

The reading and the acks are in `_cursors/backlog.py`, and the sending in `_produce/copies.py`.
"""

from contextlib import suppress
from typing import Any

import click

from ..._model.message_id import MessageId
from ..._model.names import TopicName
from ..._schemas.auto import Auto
from ..connect import ADMIN, BROKERS, Cluster, connects_to
from ..output import examples, json_option
from ..reading import decrypt_option
from ..sending import classic_hashing_option
from ..shutdown import Shutdown, run
from .listing import list_letters
from .plan import Request
from .replaying import Replay
from .waiting import connect, open_letters

_subscription_option = click.option(
    "--subscription",
    metavar="S",
    help="The subscription of TOPIC in which they wait. Default: dead-letters, or the only one.",
)
_schema_version_option = click.option(
    "--schema-version",
    type=click.IntRange(0, 2**63 - 1),
    metavar="N",
    help="The version of the origin's schema, for letters whose own cannot be found out.",
)


@click.group(
    "dead-letters",
    epilog=examples(
        "dagwatch dead-letters list orders-dead", "dagwatch dead-letters replay orders-dead"
    ),
)
def dead_letters() -> None:
    """List dead letters, and replay them."""


@dead_letters.command(
    "list",
    epilog=examples(
        "dagwatch dead-letters list orders-dead",
        "dagwatch dead-letters list orders-DLQ --count 10 --json",
    ),
)
@click.argument("topic")
@_subscription_option
@click.option("--count", type=click.IntRange(min=1), metavar="N", help="End after N letters.")
@_schema_version_option
@decrypt_option
@connects_to(BROKERS, optional=(ADMIN,))
@json_option
def list_(
    topic: str,
    subscription: str | None,
    count: int | None,
    schema_version: int | None,
    decrypt: dict[str, str] | None,
    cluster: Cluster,
    as_json: bool,
) -> None:
    """Show the letters that wait on the dead-letter topic TOPIC, each with its error and origin.

    It acknowledges nothing, and creates no subscription.
    """

    async def work() -> None:
        name = TopicName.parse(topic)  # before anything is dialled
        async with (
            connect(cluster) as (client, admin),
            open_letters(
                client, admin, name, subscription, schema=Auto(), decrypt=decrypt, only_shows=True
            ) as letters,
        ):
            await list_letters(letters, count, as_json=as_json, schema_version=schema_version)

    with suppress(BrokenPipeError):
        run(work)


@dead_letters.command(
    epilog=examples(
        "dagwatch dead-letters replay orders-dead --dry-run",
        "dagwatch dead-letters replay orders-dead --all-subscriptions",
        "dagwatch dead-letters replay orders-dead 0:42:7:0 --to orders-retry",
    )
)
@click.argument("topic")
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option(
    "--all-subscriptions",
    is_flag=True,
    help="Go ahead although the origin's other subscriptions get the messages again too.",
)
@click.option("--to", metavar="TOPIC", help="Send them to this topic, and not to their origins.")
@click.option("--dry-run", is_flag=True, help="Say what it would do, and change nothing.")
@_subscription_option
@_schema_version_option
@classic_hashing_option
@connects_to(BROKERS, optional=(ADMIN,))
@json_option
def replay(
    topic: str,
    ids: tuple[str, ...],
    to: str | None,
    subscription: str | None,
    cluster: Cluster,
    **options: Any,
) -> None:
    """Send the letters that wait on TOPIC back to their origins, or only those with these IDs.

    It says first what it will do. A letter is acknowledged only once its message is stored, so an
    interruption loses none. Letters that come meanwhile are left for the next run.
    """
    try:
        name = TopicName.parse(topic)
        target = None if to is None else TopicName.parse(to)
        request = Request(frozenset(map(MessageId.parse, ids)), target, **options)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if target == name:
        raise click.UsageError("--to names the dead-letter topic itself")
    shutdown = Shutdown()
    this_replay = Replay(request, shutdown)

    async def work() -> None:
        async with (
            connect(cluster) as (client, admin),
            open_letters(client, admin, name, subscription) as letters,
        ):
            await this_replay.run(letters)

    with shutdown:
        try:
            shutdown.run(work)
        finally:
            this_replay.report()
