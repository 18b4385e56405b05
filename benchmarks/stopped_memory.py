"""A consumer's memory while its application receives nothing from many busy segments or topics.

    python -m benchmarks.stopped_memory [segments] [topics]

Each consumer opens, with the default budget of 32 MiB, on a backlog of twice that, and then on ten
times that backlog. The figure is what the Python heap has grown by, at its peak, once nothing more
has arrived for two seconds. It fails if that is more than twice the budget and one entry of each
segment.

- `segments`: each kind of consumer on one topic of 64 segments, with messages of 1 KiB.
- `topics`: a queue and a stream consumer of 200 topics. Each topic has one message of 100 bytes and
  then messages of 32 KiB, so the permits that follow from the first bring far too much.
"""

import os
import sys
import tracemalloc
from contextlib import AbstractAsyncContextManager
from tempfile import TemporaryDirectory
from typing import Any

import trio

import dagwatch
from benchmarks.paired import machine
from tests.support.pulsar import Standalone

MIB = 2**20
SEGMENTS, SIZE, BUDGET = 64, 1024, 32 * MIB
TOPICS, LARGE_SIZE = 200, 32 * 1024
BACKLOGS = 2 * BUDGET, 20 * BUDGET
QUIET_SECONDS = 2


async def fill(client: dagwatch.Client, size: int) -> None:
    values, keys = [os.urandom(SIZE)] * 4096, [f"k{n}" for n in range(4096)]
    async with client.open_producer("wide", send_timeout=None) as producer:
        for _ in range(size // SIZE // len(values)):
            await producer.enqueue_many(values, keys=keys)


async def measure(
    kind: str, opening: AbstractAsyncContextManager[Any], backlog: int, segments: int
) -> None:
    tracemalloc.start()
    async with opening as consumer:
        read = -1
        while read < (read := consumer.statistics().bytes_read):  # noqa: ASYNC110
            await trio.sleep(QUIET_SECONDS)
        peak, statistics = tracemalloc.get_traced_memory()[1], consumer.statistics()
    tracemalloc.stop()
    buffered, bound = statistics.buffered_bytes, 2 * BUDGET + segments * max(statistics.read_sizes)
    print(
        f"backlog {backlog // MIB} MiB, {kind}: {buffered / MIB:.1f} MiB buffered of "
        f"{read / MIB:.1f} read, "
        f"heap peak {peak / MIB:.1f} MiB, {peak / BUDGET:.2f} of the budget",
        flush=True,
    )
    if peak > bound:
        sys.exit(f"that is over the bound of {bound / MIB:.1f} MiB")


async def many_segments(client: dagwatch.Client, admin: dagwatch.Admin) -> None:
    await admin.create("wide", SEGMENTS)
    filled = 0
    for backlog in BACKLOGS:
        await fill(client, backlog - filled)
        filled = backlog
        for kind, opening in {
            "queue": client.open_queue_consumer("wide", "queue"),
            "stream": client.open_stream_consumer("wide", "stream"),
            "checkpoint": client.open_checkpoint_consumer("wide"),
        }.items():
            await measure(kind, opening, backlog, SEGMENTS)


async def many_topics(client: dagwatch.Client, admin: dagwatch.Admin) -> None:
    topics, value, filled = [f"topic-{n}" for n in range(TOPICS)], os.urandom(LARGE_SIZE), 0
    for topic in topics:
        await admin.create(topic)
        await admin.create_subscription(topic, "queue")  # so that the broker keeps the backlog
    for backlog in BACKLOGS:
        for topic in topics:
            async with client.open_producer(topic, send_timeout=None) as producer:
                if not filled:
                    await producer.send(bytes(100))
                await producer.enqueue_many([value] * ((backlog - filled) // TOPICS // LARGE_SIZE))
        filled = backlog
        for kind, opening in {
            "queue": client.open_queue_consumer(topics, "queue"),
            "stream": client.open_stream_consumer(topics, "stream"),
        }.items():
            await measure(f"{kind} of {TOPICS} topics", opening, backlog, TOPICS)


PARTS = {"segments": many_segments, "topics": many_topics}


async def main(broker: Standalone, names: list[str]) -> None:
    async with (
        dagwatch.open_admin(broker.admin_url) as admin,
        dagwatch.open_client(broker.url, admin_url=broker.admin_url) as client,
    ):
        for name in names:
            await PARTS[name](client, admin)
    print(machine())


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(PARTS):
        sys.exit(__doc__)
    with TemporaryDirectory() as folder, Standalone(folder) as standalone:
        trio.run(main, standalone, sys.argv[1:] or list(PARTS))
