"""`dagwatch subscriptions skip`, which says what it will acknowledge, and then does so."""

import click

from ..._cursors.cursor import is_held
from ..._cursors.entries import StoredMessage, options_for
from ..._cursors.skip import Skip
from ..._model.errors import BrokerError, ConnectError, RequestTimeoutError
from ..._model.message_id import MessageId
from ..._model.names import TopicName
from ..._schemas.auto import Auto
from ..attaching import abridge, explain_held, open_client_for, wait_option
from ..connect import ADMIN, BROKERS, Cluster, connects_to
from ..output import examples, json_option, print_line, warn
from ..shutdown import run

_MOST_LISTED = 10


@click.command(
    epilog=examples(
        "dagwatch subscriptions skip orders billing 3:209:17:0 --dry-run",
        "dagwatch subscriptions skip orders billing 3:209:17:0",
    )
)
@click.argument("topic")
@click.argument("subscription")
@click.argument("message_id", metavar="ID")
@click.option("--whole-batch", is_flag=True, help="Skip the other messages of its batch too.")
@wait_option
@click.option("--dry-run", is_flag=True, help="Say what would be skipped, and change nothing.")
@connects_to(BROKERS, optional=(ADMIN,))
@json_option
def skip(
    topic: str,
    subscription: str,
    message_id: str,
    whole_batch: bool,
    wait: float,
    dry_run: bool,
    cluster: Cluster,
    as_json: bool,
) -> None:
    """Acknowledge the message ID alone, so that SUBSCRIPTION gets past it. Peek shows the ids.

    Queue consumers can keep running, but no stream member may hold the message's segment.
    """

    async def work() -> tuple[str, list[StoredMessage], bool]:
        name, wanted = TopicName.parse(topic), MessageId.parse(message_id)
        options = options_for(subscription, "dagwatch-skip", Auto())
        async with open_client_for(cluster, topic, subscription) as client:
            call = Skip(client._pool, name, wanted, options, whole_batch=whole_batch)
            async with client._adopt(call):
                messages = await call.messages()
                _announce(call, subscription, messages, "would" if dry_run else "will")
                if wait:
                    warn(f"waiting up to {wait:g} s if a stream member holds the segment")
                return call.layout.topic, messages, await acknowledge(call)

    async def acknowledge(call: Skip) -> bool:
        try:
            return await call.acknowledge(wait=wait, dry_run=dry_run)
        except (ConnectError, RequestTimeoutError) as error:
            raise click.ClickException(
                f"{error}; the skip is not confirmed, and it is safe to repeat"
            ) from None
        except BrokerError as error:
            if not is_held(error):
                raise
        why = await explain_held(cluster, topic, subscription, [call.segment.id])
        raise click.ClickException(f"nothing is skipped: {why}")

    stopped = None if dry_run else "stopped; the message may have been skipped"
    full_name, messages, was_due = run(work, if_stopped=stopped)
    for each in messages:
        if not was_due:
            outcome = "was acknowledged already"
        else:
            outcome = "would be skipped" if dry_run else "is skipped"
        facts = {
            "topic": full_name,
            "subscription": subscription,
            "id": str(each.id),
            "skipped": was_due and not dry_run,
            "already_acknowledged": not was_due,
            "dry_run": dry_run,
        }
        print_line(f"{each.id} {outcome}", facts, as_json=as_json)
    if was_due and not dry_run:
        warn("A worker that has received it keeps its copy, so restart one that is stuck on it.")


def _announce(call: Skip, subscription: str, messages: list[StoredMessage], verb: str) -> None:
    warn(f"This {verb} acknowledge for {subscription!r}:")
    for each in messages[:_MOST_LISTED]:
        click.echo(f"  {each.id}  {abridge(each)}", err=True)  # `warn` would reword a value
    if len(messages) > _MOST_LISTED:
        warn(f"  and {len(messages) - _MOST_LISTED:,} more")
    if len(call.entry_ids) > 1:
        warn(f"That is all {len(call.entry_ids):,} stored chunks of the message.")
    elif call.contents.is_corrupt:
        warn("That is the whole entry, with any other messages in it.")
    elif call.is_part_of_batch:
        warn(f"The rest of its batch of {call.contents.size:,} stays as it is.")
