"""Dead letters as a consumer makes them, and as they are written by hand."""

import dagwatch
from tests.support.poison import make_dead_letters


def says(origin="orders", subscription="work", **more):
    """The properties of a letter that dagwatch has written."""
    return {
        "REAL_TOPIC": origin if "://" in origin else f"topic://public/default/{origin}",
        "REAL_SUBSCRIPTION": subscription,
        "ORIGIN_MESSAGE_ID": "0:900:0:0",
        "ERROR": "ValueError('no')",
        **more,
    }


async def fail(client, topic, count):
    """Have the subscription "work" give that many messages up, to the topic's name with "-dead"."""
    return await make_dead_letters(client, topic, dagwatch.DeadLetter(f"{topic}-dead"), count)


async def stored(client, topic, **options):
    async with client.open_checkpoint_consumer(topic, stop_at_end=True, **options) as reader:
        return [message async for message in reader]
