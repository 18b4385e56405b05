"""The official client's asyncio API."""

import asyncio
from collections.abc import Iterator
from typing import Any

from pulsar.asyncio import Client

from benchmarks import traffic
from benchmarks.meter import Meter
from benchmarks.settings import PULSAR_ASYNCIO_TASKS as TASKS
from benchmarks.trial import Job
from benchmarks.workloads.pulsar_client import QUIET, consumer_options, producer_options


async def send(job: Job, meter: Meter) -> None:
    async def send_some(keys: Iterator[str]) -> None:
        for key in keys:
            await producer.send(value, partition_key=key)

    async def send_all(count: int) -> None:
        keys = traffic.keys_of(count)
        await asyncio.gather(*(send_some(keys) for _ in range(TASKS["sending"])))

    trial, value = job.trial, traffic.value_of(job.trial.size)
    client = Client(job.url, logger=QUIET)
    producer = await client.create_producer(job.topic, **producer_options(trial))
    await send_all(trial.warm_up_count)
    meter.start()
    await send_all(trial.count)
    meter.stop(trial.count)
    await client.close()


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
