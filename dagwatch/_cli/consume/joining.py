"""What `consume --mode` says as it joins a subscription, which is more than a look at it."""

import shlex
from contextlib import suppress

import trio

from ..._client import Client
from ..._model.errors import DagwatchError
from ..finding import subscription_exists
from ..output import one_line, warn

_PATIENCE_SECONDS = 5  # no warning is worth holding up the messages for longer


async def is_new(client: Client, topic: str, subscription: str) -> bool | None:
    """Whether the topic lacks the subscription, or None if that cannot be found out."""
    with suppress(DagwatchError), trio.move_on_after(_PATIENCE_SECONDS):
        return not await subscription_exists(client, topic, subscription)
    return None


def warn_of_new_subscription(topic: str, subscription: str, *, is_certain: bool) -> None:
    doubt = "" if is_certain else " unless it existed"
    warn(
        f"created the subscription {subscription!r}{doubt}, and the broker now keeps messages for "
        f"it; to undo that: {_command('delete', topic, subscription)}"
    )


def warn_of_joining_for_a_look(topic: str, subscription: str, *, ack: bool) -> None:
    """Point to the commands for one message, which `--count` is easily taken for."""
    if ack:
        warn(
            "--ack acknowledges whichever messages come first, which may not be those that an "
            f"earlier run printed; to drop just one: {_command('skip', topic, subscription)} ID"
        )
    else:
        warn(
            "--mode takes messages from the subscription's other consumers while it runs; to look "
            f"without joining: {_command('peek', topic, subscription)}"
        )


def _command(verb: str, *names: str) -> str:
    end_of_options = ["--"] if any(name.startswith("-") for name in names) else []
    return one_line(shlex.join(["dagwatch", "subscriptions", verb, *end_of_options, *names]))
