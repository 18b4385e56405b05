"""A consumer's memory while its application receives nothing from 64 busy segments.

    python -m benchmarks.stopped_memory

Each kind of consumer opens, with the default budget of 32 MiB, on a backlog of twice that in 1 KiB
messages, and then on ten times that backlog. The figure is what the Python heap has grown by, at
its peak, once nothing more has arrived for two seconds.
"""

import os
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
QUIET_SECONDS = 2


async def fill(client: dagwatch.Client, size: int) -> None:
    values, keys = [os.urandom(SIZE)] * 4096, [f"k{n}" for n in range(4096)]
    async with client.open_producer("wide", send_timeout=None) as producer:
        for _ in range(size // SIZE // len(values)):
            await producer.enqueue_many(values, keys=keys)


async def measure(kind: str, opening: AbstractAsyncContextManager[Any], backlog: int) -> None:
    tracemalloc.start()
    async with opening as consumer:
        read = -1
        while read < (read := consumer.statistics().bytes_read):  # noqa: ASYNC110
            await trio.sleep(QUIET_SECONDS)
        peak, buffered = tracemalloc.get_traced_memory()[1], consumer.statistics().buffered_bytes
    tracemalloc.stop()
    print(
        f"backlog {backlog // MIB} MiB, {kind}: {buffered / MIB:.1f} MiB buffered, "
        f"heap peak {peak / MIB:.1f} MiB, {peak / BUDGET:.2f} of the budget",
        flush=True,
    )


async def main(broker: Standalone) -> None:
    async with (
        dagwatch.open_admin(broker.admin_url) as admin,
        dagwatch.open_client(broker.url, admin_url=broker.admin_url) as client,
    ):
        await admin.create("wide", SEGMENTS)
        filled = 0
        for backlog in (2 * BUDGET, 20 * BUDGET):
            await fill(client, backlog - filled)
            filled = backlog
            await measure("queue", client.open_queue_consumer("wide", "queue"), backlog)
            await measure("stream", client.open_stream_consumer("wide", "stream"), backlog)
            await measure("checkpoint", client.open_checkpoint_consumer("wide"), backlog)
    print(machine())


if __name__ == "__main__":
    with TemporaryDirectory() as folder, Standalone(folder) as standalone:
        trio.run(main, standalone)
