"""What restoring a window costs, beside reading the whole topic.

    python -m benchmarks.windowed_restore

A topic gets 1,000,000 messages of 100 bytes and 1,000 keys, and is split twice on the way. The
window is the one that holds its last 10,000 by publish time. Then the Java client aborts one
transaction at the end of each of seven more topics, with 1 to 1,000 unbatched messages.
"""

import time
from statistics import median
from tempfile import TemporaryDirectory

import trio

import dagwatch
from benchmarks.paired import machine
from tests.support.pulsar import Standalone, java_peer

MESSAGES, WINDOW_MESSAGES, KEYS, SIZE = 1_000_000, 10_000, 1000, 100
ABORTED = (1, 3, 10, 30, 100, 300, 1000)


async def send(client: dagwatch.Client, topic: str, count: int) -> None:
    keys = [f"k{n}" for n in range(KEYS)]
    async with client.open_producer(topic, create=True) as producer:
        for _ in range(count // KEYS):
            await producer.enqueue_many([bytes(SIZE)] * KEYS, keys=keys)
            await producer.flush()


async def read(
    client: dagwatch.Client, topic: str, start: dagwatch.BeforeNewest | None
) -> tuple[list[float], dagwatch.ConsumerStatistics, float]:
    began, times = time.perf_counter(), list[float]()
    opening = client.open_checkpoint_consumer(topic, start=start or "earliest", stop_at_end=True)
    async with opening as consumer:
        while batch := await consumer.receive_batch(KEYS):
            times += (message.publish_time.timestamp() for message in batch)
    return sorted(times), consumer.statistics(), time.perf_counter() - began


async def restore_a_window(client: dagwatch.Client, admin: dagwatch.Admin) -> None:
    for segment_id in (0, 1):
        await send(client, "long", MESSAGES // 4)
        await admin.split("long", segment_id)
    await send(client, "long", MESSAGES // 2)
    times, whole, whole_seconds = await read(client, "long", None)
    assert len(times) == MESSAGES
    first = times[-WINDOW_MESSAGES]
    window = dagwatch.BeforeNewest(round(times[-1] - first, 3))
    restored, part, seconds = await read(client, "long", window)
    assert restored == [each for each in times if each >= first]
    print(
        f"the last {len(restored):,} messages: {part.bytes_read:,} of {whole.bytes_read:,} bytes "
        f"({part.bytes_read / whole.bytes_read:.2%}), in {seconds / whole_seconds:.1%} of the time"
    )


async def probe_behind_aborts(client: dagwatch.Client, url: str) -> None:
    attempts = []
    for count in ABORTED:
        topic = f"topic://public/default/aborted-{count}"
        await send(client, topic, 5 * KEYS)
        options = f"--count {count} --txn {count} --abort --no-batching".split()
        await java_peer("produce", url, topic, *options)
        # This read comes first because it waits for the abort, which follows its own reply.
        newest = (await read(client, topic, None))[0][-1]
        restored, statistics, _ = await read(client, topic, dagwatch.BeforeNewest(0))
        assert restored[-1] == newest
        attempts.append(statistics.probe_attempts)
        print(f"behind {count} aborted: {attempts[-1]}, in {statistics.probe_seconds:.3f} s")
    print(f"median attempts {median(attempts)}; {machine()}")


async def main(broker: Standalone) -> None:
    async with (
        dagwatch.open_client(broker.url) as client,
        dagwatch.open_admin(broker.admin_url) as admin,
    ):
        await restore_a_window(client, admin)
        await probe_behind_aborts(client, broker.url)


if __name__ == "__main__":
    with (
        TemporaryDirectory() as folder,
        Standalone(folder, "transactionCoordinatorEnabled=true") as standalone,
    ):
        trio.run(main, standalone)
