"""The longest send latency around one split: ours beside the Java client's, on one real broker.

    python -m benchmarks.split_latency [ROUNDS]

In each round both send 100-byte messages of 16 keys, 1,000 a second, each to a new topic of one
segment. After a warm-up, which includes a first split, the measured segment is split. A round's
figure is the longest latency of a send that ended from then until a second after the split.
"""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile

import trio

import dagwatch
from tests.support.pulsar import SCRIPTS, Standalone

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
    command = ["bash", str(SCRIPTS / "peer"), "produce", url, topic, *options]
    with TemporaryFile("w+") as output:
        peer = await trio.lowlevel.open_process(command, stdout=output, stderr=subprocess.PIPE)
        assert peer.stderr is not None
        try:
            async for text in peer.stderr:
                if b"ready" in text:
                    ready.set()
        finally:
            peer.kill()
        output.seek(0)
        *receipts, summary = map(json.loads, output)
    assert summary["sent"] == COUNT, summary
    return [(receipt["time"] / 1000, receipt["latency_ms"]) for receipt in receipts]


async def longest_latency(broker: Standalone, topic: str, sender: Sender) -> float:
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


async def compare(broker: Standalone, rounds: int) -> None:
    await longest_latency(broker, "warms-the-broker", send_with_dagwatch)
    senders = {"dagwatch": send_with_dagwatch, "java": send_with_java}
    results: dict[str, list[float]] = {name: [] for name in senders}
    for number in range(rounds):
        for name in sorted(senders, reverse=number % 2 == 1):
            results[name].append(await longest_latency(broker, f"{name}-{number}", senders[name]))
        print(", ".join(f"{name} {each[-1]:.0f} ms" for name, each in results.items()), flush=True)
    ours, theirs = results.values()
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    print(
        f"median: dagwatch {median(ours):.0f} ms, java {median(theirs):.0f} ms; "
        f"median paired ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"{os.cpu_count()} cores, Python {platform.python_version()}"
    )


if __name__ == "__main__":
    with TemporaryDirectory() as folder, Standalone(folder) as standalone:
        trio.run(compare, standalone, int(sys.argv[1]) if sys.argv[1:] else 21)
