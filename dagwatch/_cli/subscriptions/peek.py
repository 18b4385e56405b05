"""`dagwatch subscriptions peek`, which prints what `_cursors/peek.py` finds."""

import json
from typing import Any

import click

from ..._cursors.entries import StoredMessage, options_for
from ..._cursors.peek import Peek, Peeked
from ..._model.names import TopicName
from ..._schemas.auto import Auto
from ..attaching import abridge, explain_held, open_client_for, wait_option
from ..connect import ADMIN, BROKERS, Cluster, connects_to
from ..output import examples, explain, format_table, json_option, warn
from ..reading import decrypt_option
from ..showing import as_facts
from ..shutdown import run


@click.command(
    epilog=examples(
        "dagwatch subscriptions peek orders billing",
        "dagwatch subscriptions peek orders billing --count 1 --json",
    )
)
@click.argument("topic")
@click.argument("subscription")
@click.option(
    "--count",
    type=click.IntRange(min=1),
    default=3,
    show_default=True,
    metavar="N",
    help="How many messages of each segment.",
)
@wait_option
@decrypt_option
@connects_to(BROKERS, optional=(ADMIN,))
@json_option
def peek(
    topic: str,
    subscription: str,
    count: int,
    wait: float,
    decrypt: dict[str, str] | None,
    cluster: Cluster,
    as_json: bool,
) -> None:
    """Show the first unacknowledged messages of each segment, with the ids that skip takes.

    It joins no group, creates nothing and acknowledges nothing. Queue consumers can keep running,
    but a segment that a stream member holds cannot be seen.
    """

    async def work() -> tuple[list[Peeked], str | None]:
        name = TopicName.parse(topic)
        options = options_for(subscription, "dagwatch-peek", Auto(), decrypt)
        async with open_client_for(cluster, topic, subscription) as client:
            if wait:
                warn(f"waiting up to {wait:g} s for each segment that a stream member holds")
            call = Peek(client._pool, name, options, count=count, wait=wait)
            async with client._adopt(call):
                held = [each.segment.id for each in call.segments if each.is_held]
        refusal = await explain_held(cluster, topic, subscription, held) if held else None
        return call.segments, refusal

    segments, refusal = run(work)
    found = [(each, stored) for each in segments for stored in each.messages]
    if as_json:
        for each in found:
            click.echo(json.dumps(_facts(*each)))
    elif found:
        rows = [_row(*each) for each in found]
        click.echo(format_table([["ID", "ACKED", "PUBLISHED", "KEY", "VALUE"], *rows]))
    _explain_doubts(segments)
    if failures := [*filter(None, [*(each.timeout for each in segments), refusal])]:
        raise click.ClickException("\n".join(map(str, failures)))
    if not found:
        warn(f"{subscription!r} has no unacknowledged messages")


def _facts(peeked: Peeked, stored: StoredMessage) -> dict[str, Any]:
    place = {"segment": peeked.segment.id, "maybe_acknowledged": stored.id in peeked.uncertain}
    if stored.message is None:
        return {"id": str(stored.id), "unreadable": explain(stored.fault)} | place
    return as_facts(stored.message) | place


def _row(peeked: Peeked, stored: StoredMessage) -> list[str]:
    message = stored.message
    return [
        str(stored.id),
        "maybe" if stored.id in peeked.uncertain else "no",
        message.publish_time.strftime("%Y-%m-%dT%H:%M:%SZ") if message else "-",
        (message and message.key) or "-",
        abridge(stored),
    ]


def _explain_doubts(segments: list[Peeked]) -> None:
    """Say what attached consumers have kept from being known."""
    for each in segments:
        if each.hides_later_ones:
            warn(f"segment {each.segment.id} has {each.backlog:,} entries in its backlog")
    if any(each.hides_later_ones or each.uncertain for each in segments):
        warn(
            "While consumers are attached, the broker tells only which entry is the oldest that is "
            "not acknowledged, and not which messages of a batch are. Find the id in the worker's "
            "log, or stop the consumers and peek again."
        )
