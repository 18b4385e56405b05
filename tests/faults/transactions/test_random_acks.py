"""Several tasks acknowledge in transactions at once, at random, while faults strike."""

import contextlib
from collections import Counter
from random import Random

import pytest
import trio

from dagwatch import TransactionAbortedError
from tests.support.replay import SEED
from tests.support.transactional_acks import KINDS, open_consumer
from tests.support.waiting import values

MESSAGES = 150


async def publish(sim, producer, rng):
    for number in range(MESSAGES):
        await producer.enqueue(b"%d" % number, key=str(number % 5))
        if rng.random() < 0.2:
            await producer.flush()
        if number in (50, 100):
            sim.split("orders", number // 50 - 1)
    await producer.flush()


async def strike(sim, rng):
    faults = [
        sim.cut,
        sim.expire_transactions,
        lambda: sim.unload("orders"),
        lambda: sim.refuse_next("ack", "PersistenceError"),
    ]
    for _ in range(12):
        await trio.sleep(rng.uniform(0, 1))
        rng.choice(faults)()


async def take_in_transactions(client, consumer, rng, committed, *, through):
    while batch := await consumer.receive_batch(rng.randint(1, 12)):
        with contextlib.suppress(TransactionAbortedError):
            async with client.open_transaction() as transaction:
                is_aborted, at_once = rng.random() < 0.2, rng.random() < 0.5
                if at_once:
                    consumer.ack_all(batch, transaction=transaction)
                for message in batch[
                    : rng.randint(1, len(batch)) if is_aborted and through else None
                ]:
                    ack = consumer.ack_through if through and rng.random() < 0.5 else consumer.ack
                    try:
                        ack(message, transaction=transaction)
                    except TransactionAbortedError:
                        if through:
                            raise
                    await trio.sleep(rng.uniform(0, 0.05))
                if is_aborted:
                    transaction.abort()
            if not is_aborted:
                committed += values(batch)


@pytest.mark.parametrize("workers", ["one", "several", "process"])
@pytest.mark.parametrize("kind", KINDS)
async def test_each_message_commits_once(sim, client, producer, kind, workers):
    rng, committed = Random(SEED), []
    is_ordered = kind == "stream" and workers != "several"

    async def handle(message):
        async with client.open_transaction() as transaction:
            consumer.ack(message, transaction=transaction)
            await trio.sleep(rng.uniform(0, 0.2))
            if rng.random() < 0.1:
                raise RuntimeError
        committed.append(message.value)

    async def work():
        if workers == "process":
            await consumer.process(handle, concurrency=4, attempts=None)
        else:
            await take_in_transactions(client, consumer, rng, committed, through=is_ordered)

    async with open_consumer(client, kind) as consumer, trio.open_nursery() as nursery:
        await publish(sim, producer, rng)
        for _ in range(3 if workers == "several" else 1):
            nursery.start_soon(work)
        with sim.latency(0.02):
            await strike(sim, rng)
        with trio.move_on_after(600):
            while len(committed) < MESSAGES:  # noqa: ASYNC110
                await trio.sleep(1)
        await trio.sleep(5)
        statistics = consumer.statistics()
        consumer.stop()
    numbers = list(map(int, committed))
    assert Counter(numbers) == Counter(range(MESSAGES)), statistics.waiting_for
    assert (statistics.unacked, statistics.buffered_bytes, statistics.stalled_for) == (0, 0, 0)
    assert sim.backlog("orders", "work") == 0
    if is_ordered:
        assert sorted(numbers, key=lambda n: n % 5) == sorted(numbers, key=lambda n: (n % 5, n))
