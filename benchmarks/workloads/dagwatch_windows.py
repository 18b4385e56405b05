"""What it costs to find and read the window before a topic's newest message."""

import time
from dataclasses import replace
from typing import NamedTuple

import dagwatch
from benchmarks import traffic
from benchmarks.meter import Meter
from benchmarks.trial import Job, TrialError

_MESSAGES_PER_FLUSH = 1000


class _Reading(NamedTuple):
    publish_times: list[float]  # in order
    statistics: dagwatch.ConsumerStatistics
    seconds: float


async def restore(job: Job, meter: Meter) -> None:
    """Read the window that holds the last hundredth of a topic that was split twice, and all."""
    quarter = job.trial.count // 4
    async with dagwatch.open_client(job.url) as client, dagwatch.open_admin(job.admin_url) as admin:
        for segment_id in (0, 1):
            await _send(client, job, quarter)
            await admin.split(job.topic, segment_id)
        await _send(client, job, 2 * quarter)
        whole = await _read(client, job, None)
        times = whole.publish_times
        first = times[-len(times) // 100]
        window = await _read(client, job, dagwatch.BeforeNewest(round(times[-1] - first, 3)))
    if len(times) != 4 * quarter or window.publish_times != times[times.index(first) :]:
        raise TrialError("the window does not hold exactly the last messages")
    meter.figures["bytes percent"] = (
        100 * window.statistics.bytes_read / whole.statistics.bytes_read
    )
    meter.figures["time percent"] = 100 * window.seconds / whole.seconds


async def probe(job: Job, meter: Meter) -> None:
    """Find the newest message behind an aborted transaction: of 1, 10, 100... entries a topic."""
    attempts = []
    async with dagwatch.open_client(job.url) as client:
        for power in range(job.trial.count):
            own = replace(job, topic=f"{job.topic}-{power}")
            await _send(client, own, 5 * _MESSAGES_PER_FLUSH)
            async with (
                client.open_producer(own.topic) as producer,
                client.open_transaction() as transaction,
            ):
                for _ in range(10**power):
                    await producer.send(b"", transaction=transaction)
                transaction.abort()
            # This read comes first because it waits for the abort, which follows its own reply.
            newest = (await _read(client, own, None)).publish_times[-1]
            found = await _read(client, own, dagwatch.BeforeNewest(0))
            if found.publish_times[-1] != newest:
                raise TrialError(f"the newest message was not found behind {10**power:,} entries")
            attempts.append(found.statistics.probe_attempts)
    meter.figures["probes"] = max(attempts)


async def _send(client: dagwatch.Client, job: Job, count: int) -> None:
    async with client.open_producer(job.topic) as producer:
        for keys in traffic.in_groups(count, _MESSAGES_PER_FLUSH):
            await producer.enqueue_many([bytes(job.trial.size)] * len(keys), keys=keys)
            await producer.flush()


async def _read(client: dagwatch.Client, job: Job, start: dagwatch.BeforeNewest | None) -> _Reading:
    began, times = time.perf_counter(), list[float]()
    opening = client.open_checkpoint_consumer(
        job.topic, start=start or "earliest", stop_at_end=True
    )
    async with opening as consumer:
        while batch := await consumer.receive_batch(_MESSAGES_PER_FLUSH):
            times += (message.publish_time.timestamp() for message in batch)
    return _Reading(sorted(times), consumer.statistics(), time.perf_counter() - began)
