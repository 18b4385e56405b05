"""A consumer's memory while its application receives nothing from many busy segments or topics.

The trial's size is the backlog of each segment or topic. A figure is what the Python heap has grown
by, at its peak, once nothing more has arrived for a while, in budgets. The trial fails if that is
more than twice the budget and one entry of each segment.
"""

import tracemalloc
from contextlib import AbstractAsyncContextManager
from typing import Any

import trio

import dagwatch
from benchmarks import traffic
from benchmarks.meter import Meter
from benchmarks.settings import BUFFER_BYTES
from benchmarks.trial import Job, TrialError

_VALUE_BYTES, _LARGE_VALUE_BYTES = 1024, 32 * 1024
_QUIET_SECONDS = 1


async def on_many_segments(job: Job, meter: Meter) -> None:
    value, count = traffic.value_of(_VALUE_BYTES), job.trial.count * job.trial.size // _VALUE_BYTES
    async with dagwatch.open_client(job.url, admin_url=job.admin_url) as client:
        async with client.open_producer(job.topic, send_timeout=None) as producer:
            for keys in traffic.in_groups(count, 4096):
                await producer.enqueue_many([value] * len(keys), keys=keys)
        await _measure(job, meter, "queue", client.open_queue_consumer(job.topic, "queue"))
        await _measure(job, meter, "stream", client.open_stream_consumer(job.topic, "stream"))
        await _measure(job, meter, "checkpoint", client.open_checkpoint_consumer(job.topic))


async def on_many_topics(job: Job, meter: Meter) -> None:
    """Each topic begins with one small message, so the permits that follow bring far too much."""
    topics = [f"{job.topic}-{number}" for number in range(job.trial.count)]
    values = [traffic.value_of(_LARGE_VALUE_BYTES)] * (job.trial.size // _LARGE_VALUE_BYTES)
    async with dagwatch.open_client(job.url, admin_url=job.admin_url) as client:
        for topic in topics:
            async with client.open_producer(topic, send_timeout=None) as producer:
                await producer.send(bytes(100))
                await producer.enqueue_many(values)
        await _measure(job, meter, "queue", client.open_queue_consumer(topics, "queue"))
        await _measure(job, meter, "stream", client.open_stream_consumer(topics, "stream"))


async def _measure(
    job: Job, meter: Meter, kind: str, opening: AbstractAsyncContextManager[Any]
) -> None:
    tracemalloc.start()
    async with opening as consumer:
        read = 0
        while not read or read < consumer.statistics().bytes_read:
            read = consumer.statistics().bytes_read
            await trio.sleep(_QUIET_SECONDS)
        peak, largest = tracemalloc.get_traced_memory()[1], max(consumer.statistics().read_sizes)
    tracemalloc.stop()
    if peak > (bound := 2 * BUFFER_BYTES + job.trial.count * largest):
        raise TrialError(f"the {kind} consumer took {peak:,} bytes, over its bound of {bound:,}")
    meter.figures[f"{kind} budgets"] = peak / BUFFER_BYTES
