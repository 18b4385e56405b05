"""The official client's asyncio API."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from statistics import median
from typing import Any

from pulsar.asyncio import Client

from benchmarks import traffic
from benchmarks.meter import Meter
from benchmarks.settings import PULSAR_ASYNCIO_TASKS as TASKS
from benchmarks.trial import Job
from benchmarks.workloads.pulsar_client import QUIET, consumer_options, producer_options


async def _produce(
    job: Job, meter: Meter, send: Callable[[Any, bytes, int], Awaitable[None]]
) -> None:
    trial, value = job.trial, traffic.value_of(job.trial.size)
    client = Client(job.url, logger=QUIET)
    producer = await client.create_producer(job.topic, **producer_options(trial))
    await send(producer, value, trial.warm_up_count)
    meter.start()
    await send(producer, value, trial.count)
    meter.stop(trial.count)
    await client.close()


async def send(job: Job, meter: Meter) -> None:
    async def send_all(producer: Any, value: bytes, count: int) -> None:
        async def send_some() -> None:
            for key in keys:
                await producer.send(value, partition_key=key)

        keys = traffic.keys_of(count)
        await asyncio.gather(*(send_some() for _ in range(TASKS["sending"])))

    await _produce(job, meter, send_all)


async def send_and_wait(job: Job, meter: Meter) -> None:
    async def send_all(producer: Any, value: bytes, count: int) -> None:
        async def send_some() -> None:
            for key, properties in messages:
                start = time.perf_counter()
                await producer.send(value, properties=properties, partition_key=key)
                latencies.append(time.perf_counter() - start)

        messages, latencies = traffic.messages_of(job.trial, count), list[float]()
        await asyncio.gather(*(send_some() for _ in range(job.trial.concurrency)))
        meter.figures["latency"] = 1e6 * median(latencies)

    await _produce(job, meter, send_all)


async def _read_and_close(consumer: Any, tally: traffic.Tally, count: int, tasks: int) -> None:
    async def read_some() -> None:
        for _ in turns:
            message = await consumer.receive()
            tally[message.partition_key()] += len(message.data())
            await consumer.acknowledge(message)

    turns = iter(range(count))
    await asyncio.gather(*(read_some() for _ in range(tasks)))
    await consumer.close()


async def receive(job: Job, meter: Meter) -> None:
    await _consume(job, meter, TASKS["receiving"])


async def handle(job: Job, meter: Meter) -> None:
    await _consume(job, meter, job.trial.concurrency)


async def _consume(job: Job, meter: Meter, tasks: int) -> None:
    trial, tally, options = job.trial, traffic.new_tally(), consumer_options(job.trial)
    client = Client(job.url, logger=QUIET)
    consumer = await client.subscribe(job.warm_up_topic, job.warm_up_subscription, **options)
    await _read_and_close(consumer, traffic.new_tally(), trial.warm_up_count, tasks)
    del consumer  # and with it all that it fetched ahead
    meter.start()
    consumer = await client.subscribe(job.topic, job.subscription, **options)
    meter.subscribed()
    await _read_and_close(consumer, tally, trial.count, tasks)
    meter.stop(trial.count)
    await client.close()
    traffic.require_all(tally, trial.size, trial.count)
