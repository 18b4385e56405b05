"""How long a stream consumer idles across one split: ours beside the Java client's.

    python -m benchmarks.split_stall [ROUNDS]

In each round both read a new topic of one segment, to which dagwatch sends 100-byte messages of 16
keys, 1,000 a second. After a warm-up the segment is split. A round's figure is the longest time
between two received messages from then on.
"""

import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import pairwise
from tempfile import TemporaryDirectory

import trio

import dagwatch
from benchmarks.paired import compare, run_java
from tests.support.pulsar import Standalone

RATE, KEYS, SIZE = 1000, 16, 100
WARM_UP_SECONDS, AFTER_SECONDS = 2, 3
COUNT = RATE * (WARM_UP_SECONDS + AFTER_SECONDS)

# Returns when each message was received, in Unix seconds.
Reader = Callable[[str, str, trio.Event], Awaitable[list[float]]]


async def read_with_dagwatch(url: str, topic: str, ready: trio.Event) -> list[float]:
    times = []
    async with (
        dagwatch.open_client(url) as client,
        client.open_stream_consumer(topic, "work") as consumer,
    ):
        ready.set()
        for _ in range(COUNT):
            consumer.ack(await consumer.receive())
            times.append(time.time())
    return times


async def read_with_java(url: str, topic: str, ready: trio.Event) -> list[float]:
    options = f"--mode stream --subscription work --count {COUNT} --idle 60".split()
    lines = await run_java(["consume", url, topic, *options], ready)
    return [line["receive_time"] / 1000 for line in lines]


async def send(url: str, topic: str) -> None:
    async with dagwatch.open_client(url) as client, client.open_producer(topic) as producer:
        start = trio.current_time()
        for number in range(COUNT):
            await trio.sleep_until(start + number / RATE)
            await producer.enqueue(bytes(SIZE), key=f"k{number % KEYS}")


async def longest_stall(broker: Standalone, reader: Reader, name: str) -> float:
    ready, times = trio.Event(), list[float]()

    async def read() -> None:
        times.extend(await reader(broker.url, topic, ready))

    async with dagwatch.open_admin(broker.admin_url) as admin, trio.open_nursery() as nursery:
        topic = (await admin.create(name)).topic
        await admin.create_subscription(topic, "work", mode="stream")
        nursery.start_soon(read)
        await ready.wait()
        nursery.start_soon(send, broker.url, topic)
        await trio.sleep(WARM_UP_SECONDS)
        split_at = time.time()
        await admin.split(topic, 0)
    assert len(times) == COUNT
    return 1000 * max(later - earlier for earlier, later in pairwise(times) if later >= split_at)


async def main(broker: Standalone, rounds: int) -> None:
    await compare(
        rounds,
        partial(longest_stall, broker, read_with_dagwatch),
        partial(longest_stall, broker, read_with_java),
    )


if __name__ == "__main__":
    with TemporaryDirectory() as folder, Standalone(folder) as standalone:
        trio.run(main, standalone, int(sys.argv[1]) if sys.argv[1:] else 7)
