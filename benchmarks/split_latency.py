"""The longest send latency around one split: ours beside the Java client's, on one real broker.

    python -m benchmarks.split_latency [ROUNDS]

In each round both send 100-byte messages of 16 keys, 1,000 a second, each to a new topic of one
segment. After a warm-up, which includes a first split, the measured segment is split. A round's
figure is the longest latency of a send that ended from then until a second after the split.
"""

import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from tempfile import TemporaryDirectory

import trio

import dagwatch
from benchmarks.paired import compare, run_java
from tests.support.pulsar import Standalone

RATE, KEYS, SIZE = 1000, 16, 100
WARM_UP_SECONDS, WINDOW_SECONDS = 2, 1
COUNT = RATE * (2 * WARM_UP_SECONDS + WINDOW_SECONDS + 2)

# When each send ended, in Unix seconds, and its latency in milliseconds.
Samples = list[tuple[float, float]]
Sender = Callable[[str, str, trio.Event], Awaitable[Samples]]


async def send_with_dagwatch(url: str, topic: str, ready: trio.Event) -> Samples:
    samples: Samples = []

    async def send(key: str) -> None:
        start = time.perf_counter()
        await producer.send(bytes(SIZE), key=key)
        samples.append((time.time(), 1000 * (time.perf_counter() - start)))

    async with (
        dagwatch.open_client(url) as client,
        client.open_producer(topic) as producer,
        trio.open_nursery() as nursery,
    ):
        ready.set()
        start = trio.current_time()
        for number in range(COUNT):
            await trio.sleep_until(start + number / RATE)
            nursery.start_soon(send, f"k{number % KEYS}")
    return samples


async def send_with_java(url: str, topic: str, ready: trio.Event) -> Samples:
    options = f"--receipts --count {COUNT} --rate {RATE} --keys {KEYS} --size {SIZE}".split()
    receipts = await run_java(["produce", url, topic, *options], ready)
    assert not any(receipt["error"] for receipt in receipts)
    return [(receipt["time"] / 1000, receipt["latency_ms"]) for receipt in receipts]


async def longest_latency(broker: Standalone, sender: Sender, topic: str) -> float:
    ready, samples = trio.Event(), Samples()

    async def send() -> None:
        samples.extend(await sender(broker.url, layout.topic, ready))

    async with dagwatch.open_admin(broker.admin_url) as admin, trio.open_nursery() as nursery:
        layout = await admin.create(topic)
        nursery.start_soon(send)
        await ready.wait()
        await trio.sleep(WARM_UP_SECONDS)
        await admin.split(topic, 0)
        await trio.sleep(WARM_UP_SECONDS)
        start = time.time()
        await admin.split(topic, 1)
        end = time.time() + WINDOW_SECONDS
    assert len(samples) == COUNT
    return max(latency for ended, latency in samples if start <= ended <= end)


async def main(broker: Standalone, rounds: int) -> None:
    await compare(
        rounds,
        partial(longest_latency, broker, send_with_dagwatch),
        partial(longest_latency, broker, send_with_java),
    )


if __name__ == "__main__":
    with TemporaryDirectory() as folder, Standalone(folder) as standalone:
        trio.run(main, standalone, int(sys.argv[1]) if sys.argv[1:] else 21)
