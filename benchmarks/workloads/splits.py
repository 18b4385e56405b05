"""One split under 1,000 messages a second, as dagwatch and the official Java client each see it.

The messages have 16 keys. The topic begins with one segment, and the split comes after a warm-up.
"""

import json
import subprocess
import time
from itertools import count, pairwise
from tempfile import TemporaryFile
from typing import Any

import trio

import dagwatch
from benchmarks.meter import Meter
from benchmarks.trial import Job, TrialError
from tests.support.pulsar import SCRIPTS

_RATE, _KEYS = 1000, 16


async def send_latency(job: Job, meter: Meter) -> None:
    """The longest latency of a send that ends in the last two fifths of the run, from a split on.

    The warm-up has a split too, so that none of the code runs for the first time.
    """

    async def send_with_dagwatch() -> None:
        async def send(key: str) -> None:
            began = time.perf_counter()
            await producer.send(bytes(job.trial.size), key=key)
            samples.append((time.time(), 1000 * (time.perf_counter() - began)))

        async with (
            dagwatch.open_client(job.url) as client,
            client.open_producer(job.topic) as producer,
            trio.open_nursery() as sends,
        ):
            ready.set()
            began = trio.current_time()
            for number in count():
                sends.start_soon(send, await _key_at_its_time(number, began))
                if window_is_over.is_set():
                    return

    async def send_with_java() -> None:
        options = f"--count {job.trial.count} --rate {_RATE} --keys {_KEYS} --size {job.trial.size}"
        for receipt in await _run_java("produce", job, f"--receipts {options}", ready):
            if receipt["error"]:
                raise TrialError(f"the Java client could not send: {receipt['error']}")
            samples.append((receipt["time"] / 1000, receipt["latency_ms"]))

    samples: list[tuple[float, float]] = []  # when each send ended, and its milliseconds
    ready, window_is_over, fifth = trio.Event(), trio.Event(), job.trial.count / _RATE / 5
    async with dagwatch.open_admin(job.admin_url) as admin, trio.open_nursery() as nursery:
        nursery.start_soon(send_with_dagwatch if job.trial.is_ours else send_with_java)
        await ready.wait()
        await trio.sleep(fifth)
        await admin.split(job.topic, 0)
        await trio.sleep(2 * fifth)
        start = time.time()
        await admin.split(job.topic, 1)
        await trio.sleep(2 * fifth)
        window_is_over.set()
    meter.figures["longest"] = max(latency for ended, latency in samples if ended >= start)


async def stream_stall(job: Job, meter: Meter) -> None:
    """The longest time between two messages of a stream from the split on. dagwatch sends them."""

    async def read_with_dagwatch() -> None:
        async with client.open_stream_consumer(job.topic, job.subscription) as consumer:
            ready.set()
            for _ in range(total):
                consumer.ack(await consumer.receive())
                times.append(time.time())

    async def read_with_java() -> None:
        options = f"--mode stream --subscription {job.subscription} --count {total} --idle 60"
        lines = await _run_java("consume", job, options, ready)
        times.extend(line["receive_time"] / 1000 for line in lines)

    times: list[float] = []
    ready, total = trio.Event(), job.trial.count
    async with (
        dagwatch.open_admin(job.admin_url) as admin,
        dagwatch.open_client(job.url) as client,
        client.open_producer(job.topic) as producer,
        trio.open_nursery() as nursery,
    ):
        await admin.create_subscription(job.topic, job.subscription, mode="stream")
        nursery.start_soon(read_with_dagwatch if job.trial.is_ours else read_with_java)
        await ready.wait()
        began = trio.current_time()
        for number in range(total):
            if number == total // 3:
                split_at = time.time()
                nursery.start_soon(admin.split, job.topic, 0)
            await producer.enqueue(bytes(job.trial.size), key=await _key_at_its_time(number, began))
    if len(times) != total:
        raise TrialError(f"{len(times):,} messages arrived of {total:,}")
    pauses = (later - earlier for earlier, later in pairwise(times) if later >= split_at)
    meter.figures["longest"] = 1000 * max(pauses)


async def _key_at_its_time(number: int, start: float) -> str:
    await trio.sleep_until(start + number / _RATE)
    return f"k{number % _KEYS}"


async def _run_java(verb: str, job: Job, options: str, ready: trio.Event) -> list[Any]:
    """Its lines of JSON, but for the summary. A file takes them, so that it never waits for us."""
    command = ["bash", str(SCRIPTS / "peer"), verb, job.url, job.topic, *options.split()]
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
        return list(map(json.loads, output))[:-1]
