"""With deduplication, the Java client reads back exactly what was sent, through every fault.

The short form runs by default, and the full one with DAGWATCH_FULL_RUN=1.
"""

import os
from random import Random

import pytest
import trio

import dagwatch
from dagwatch._protocol import schema
from tests.support.changes import change_layout
from tests.support.pulsar import Standalone, java_peer
from tests.support.tap import open_tap
from tests.support.waiting import until

pytestmark = [pytest.mark.pulsar, pytest.mark.slow, pytest.mark.timeout(1200)]

FULL = bool(os.environ.get("DAGWATCH_FULL_RUN"))
MESSAGES, CHANGES, CUTS = (100_000, 50, 20) if FULL else (16_000, 8, 4)
KEYS = 200


@pytest.fixture
def broker(tmp_path):
    with Standalone(tmp_path, "brokerDeduplicationEnabled=true") as broker:
        yield broker


async def test_nothing_is_lost_repeated_or_reordered(broker):
    rng, enqueued = Random(4), 0
    # Every other cut takes with it the receipts of a segment that is being sealed.
    faults = ["change"] * (CHANGES - CUTS // 2) + ["cut", "cut at a seal"] * (CUTS // 2)
    rng.shuffle(faults)
    faults.insert(len(faults) // 2, "kill")

    async def send_until(count):
        nonlocal enqueued
        while enqueued < count:
            numbers = range(enqueued, min(count, enqueued + 20))
            values, keys = [b"%d" % n for n in numbers], [f"k{n % KEYS}" for n in numbers]
            await producer.enqueue_many(values, keys=keys)
            enqueued = numbers.stop
            await trio.sleep(0.004)

    async def inject(fault):
        if fault == "kill":
            await trio.to_thread.run_sync(broker.kill)
            await trio.to_thread.run_sync(broker.start)
        elif fault == "change":
            await change_layout(admin, topic, rng)
        else:
            with tap.on_reply(schema.SendReceipt):
                # Until every key has a message that is stored and unconfirmed.
                lost = len(tap.replies(schema.SendReceipt)) + 8
                every_key_twice = enqueued + 2 * KEYS
                await until(lambda: enqueued >= every_key_twice)
                await until(lambda: len(tap.replies(schema.SendReceipt)) >= lost)
                if fault == "cut at a seal":
                    with tap.outage():
                        await change_layout(admin, topic, rng)
                tap.cut()

    async with dagwatch.open_admin(broker.admin_url) as admin, open_tap(broker.url) as tap:
        topic = (await admin.create("orders", 2)).topic
        await admin.create_subscription(topic, "java", mode="stream")
        async with (
            dagwatch.open_client(tap.url, backoff=dagwatch.Backoff(maximum=1)) as client,
            client.open_producer(topic, send_timeout=120) as producer,
        ):
            for number, fault in enumerate(faults, start=1):
                target = MESSAGES * number // len(faults)
                await send_until(enqueued + 100)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(send_until, target)
                    await inject(fault)
                await producer.flush()
        statistics = producer.statistics()
        assert (statistics.sent, statistics.failed) == (MESSAGES, 0)
        assert (await admin.layout(topic)).epoch == CHANGES

        # Both ways of avoiding a repeat were needed, and the messages did travel in batches.
        dropped = [r for r in tap.replies(schema.SendReceipt) if r.message_id.ledgerId == -1]
        assert dropped
        assert tap.replies(schema.Message)
        assert len(tap.requests(schema.Send)) < MESSAGES / 2

        options = ["--mode", "stream", "--subscription", "java", "--idle", 90, "--count", MESSAGES]
        *lines, _ = await java_peer("consume", broker.url, topic, *options)
        assert await admin.backlog(topic) == {"java": 0}

    by_key = {f"k{n}": [] for n in range(KEYS)}
    for line in lines:
        by_key[line["key"]].append(int(line["value"]))
    assert by_key == {f"k{n}": list(range(n, MESSAGES, KEYS)) for n in range(KEYS)}
    print(f"{statistics}; {len(tap.requests(schema.Send))} batches, {len(dropped)} deduplicated")
