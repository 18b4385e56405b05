"""A worker's process: the manual's loop, which here also aborts on purpose now and then.

It has the arguments and the output of `tests/pulsar/peer copy`, and runs until it is killed.
"""

import argparse
import json
import logging
from random import Random

import trio

import dagwatch


class HandlerError(Exception):
    """Stands for a failure of the application inside a transaction."""


def say(**news):
    print(json.dumps(news), flush=True)


async def copy(client, consumer, producer, options):
    rng = Random(options.seed)
    while batch := await consumer.receive_batch(rng.randint(1, options.batch)):
        say(took=[int(message.value) for message in batch])
        gives_up = rng.randrange(options.abort_one_in) == 0
        try:
            async with client.open_transaction(lifetime=options.lifetime) as transaction:
                consumer.ack_all(batch, transaction=transaction)
                for message in batch:
                    await producer.enqueue(message.value, key=message.key, transaction=transaction)
                if gives_up:
                    await give_up(transaction, rng)
        except HandlerError:
            say(ended="given up")
        except dagwatch.TransactionAbortedError as error:
            say(ended="aborted", error=str(error))
        except dagwatch.TransactionUnknownError as error:
            say(ended="unknown", error=str(error))
        else:
            say(ended="given up" if gives_up else "committed")


async def give_up(transaction, rng):
    """Abort in either way, while the sends linger, are on their way or are stored."""
    await trio.sleep(rng.choice([0, 0.01, 0.2]))
    if rng.random() < 0.5:
        raise HandlerError
    transaction.abort()


async def main(options):
    async with dagwatch.open_client(options.url, fail_fast=False) as client:
        open_consumer = getattr(client, f"open_{options.mode}_consumer")
        async with (
            client.open_producer(options.to) as producer,
            open_consumer(options.topic, options.subscription, name=options.name) as consumer,
        ):
            await copy(client, consumer, producer, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("url", "topic", "--to", "--mode", "--subscription", "--name"):
        parser.add_argument(name)
    for name in ("--batch", "--lifetime", "--abort-one-in", "--seed"):
        parser.add_argument(name, type=int)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    trio.run(main, parser.parse_args())
