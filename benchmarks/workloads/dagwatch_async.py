"""dagwatch on trio and on asyncio, whose calls are the same."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from statistics import median
from typing import Any

import trio

import dagwatch
from benchmarks import traffic
from benchmarks.meter import Meter
from benchmarks.traffic import MESSAGES_PER_CALL, Tally
from benchmarks.trial import Job

# No option turns batching off, but a message with a delivery time always travels alone.
LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)

Send = Callable[[dagwatch.Producer, bytes, int], Awaitable[None]]
Read = Callable[[dagwatch.StreamConsumer, Tally, int], Awaitable[None]]


def _open_client(job: Job) -> Any:
    if job.trial.client == "aio":
        from dagwatch import aio

        return aio.open_client(job.url)
    return dagwatch.open_client(job.url)


async def _produce(job: Job, meter: Meter, send: Send, value: Any = None, **options: Any) -> None:
    trial, value = job.trial, value or traffic.value_of(job.trial.size)
    async with _open_client(job) as client, client.open_producer(job.topic, **options) as producer:
        await send(producer, value, trial.warm_up_count)
        await producer.flush()
        meter.start()
        await send(producer, value, trial.count)
        await producer.flush()
        meter.stop(trial.count)


async def _consume(job: Job, meter: Meter, read: Read, **options: Any) -> None:
    trial, tally = job.trial, traffic.new_tally(traced=job.trial.traced)
    async with _open_client(job) as client:
        open_consumer = partial(getattr(client, f"open_{trial.mode}_consumer"), **options)
        async with open_consumer(job.warm_up_topic, job.warm_up_subscription) as consumer:
            await read(consumer, tally.copy(), trial.warm_up_count)
        meter.start()
        async with open_consumer(job.topic, job.subscription) as consumer:
            meter.subscribed()
            await read(consumer, tally, trial.count)
            await consumer.commit()
            meter.stop(trial.count)
    traffic.require_all(tally, trial.size, trial.count, traced=trial.traced)


async def _enqueue_all(producer: dagwatch.Producer, value: bytes, count: int) -> None:
    for key in traffic.keys_of(count):
        await producer.enqueue(value, key=key)


async def enqueue(job: Job, meter: Meter) -> None:
    async def send_traced(producer: dagwatch.Producer, value: bytes, count: int) -> None:
        for key, properties in traffic.messages_of(job.trial, count):
            await producer.enqueue(value, key=key, properties=properties)

    await _produce(job, meter, send_traced if job.trial.traced else _enqueue_all)


async def enqueue_typed(job: Job, meter: Meter) -> None:
    from benchmarks.workloads.dagwatch_orders import schema_and_order

    schema, order = schema_and_order(job.trial)
    await _produce(job, meter, _enqueue_all, order, schema=schema)


async def enqueue_alone(job: Job, meter: Meter) -> None:
    async def send(producer: dagwatch.Producer, value: bytes, count: int) -> None:
        for key, properties in traffic.messages_of(job.trial, count):
            await producer.enqueue(value, key=key, properties=properties, deliver_at=LONG_AGO)

    await _produce(job, meter, send)


async def send_paced(producer: dagwatch.Producer, value: bytes, count: int, rate: int) -> None:
    for pause, keys in traffic.paced(count, rate):
        if pause:
            await trio.sleep(pause)
        for key in keys:
            await producer.enqueue(value, key=key)


async def enqueue_paced(job: Job, meter: Meter) -> None:
    async def send(producer: dagwatch.Producer, value: bytes, count: int) -> None:
        assert job.trial.rate
        await send_paced(producer, value, count, job.trial.rate)

    await _produce(job, meter, send)


async def enqueue_many(job: Job, meter: Meter) -> None:
    async def send(producer: dagwatch.Producer, value: bytes, count: int) -> None:
        for keys in traffic.in_groups(count, MESSAGES_PER_CALL):
            await producer.enqueue_many([value] * len(keys), keys=keys)

    await _produce(job, meter, send)


async def send_and_wait(job: Job, meter: Meter) -> None:
    async def send(producer: dagwatch.Producer, value: bytes, count: int) -> None:
        async def send_some() -> None:
            for key, properties in messages:
                start = time.perf_counter()
                await producer.send(value, key=key, properties=properties)
                latencies.append(time.perf_counter() - start)

        messages, latencies = traffic.messages_of(job.trial, count), list[float]()
        if job.trial.client == "aio":
            await asyncio.gather(*(send_some() for _ in range(job.trial.concurrency)))
        else:
            await send_some()
        meter.figures["latency"] = 1e6 * median(latencies)

    await _produce(job, meter, send)


async def read_and_ack(consumer: Any, tally: Tally, left: int) -> None:
    async for message in consumer:
        tally[message.key] += len(message.value)
        consumer.ack(message)
        if not (left := left - 1):
            break


async def _read_traces_and_ack(consumer: Any, tally: Tally, left: int) -> None:
    traces = traffic.traces()
    async for message in consumer:
        if message.properties == traces[key := message.key]:
            tally[key] += len(message.value)
        consumer.ack(message)
        if not (left := left - 1):
            break


async def iterate(job: Job, meter: Meter) -> None:
    await _consume(job, meter, _read_traces_and_ack if job.trial.traced else read_and_ack)


async def iterate_typed(job: Job, meter: Meter) -> None:
    from benchmarks.workloads.dagwatch_orders import schema_and_order

    async def read(consumer: Any, tally: Tally, left: int) -> None:
        async for message in consumer:
            tally[message.key] += message.value.quantity
            consumer.ack(message)
            if not (left := left - 1):
                break

    await _consume(job, meter, read, schema=schema_and_order(job.trial)[0])


async def receive_batch(job: Job, meter: Meter) -> None:
    async def read(consumer: Any, tally: Tally, left: int) -> None:
        while left > 0:
            batch = await consumer.receive_batch(MESSAGES_PER_CALL)
            for message in batch:
                tally[message.key] += len(message.value)
            consumer.ack_all(batch)
            left -= len(batch)

    await _consume(job, meter, read)


async def process(job: Job, meter: Meter) -> None:
    async def read(consumer: Any, tally: Tally, left: int) -> None:
        async def handle(message: Any) -> None:
            nonlocal left
            tally[message.key] += len(message.value)
            if not (left := left - 1):
                consumer.stop()

        await consumer.process(handle, concurrency=job.trial.concurrency)

    await _consume(job, meter, read)


async def idle(job: Job, meter: Meter) -> None:
    seconds = job.trial.count / 1000
    async with (
        dagwatch.open_client(job.url) as client,
        client.open_producer(job.topic) as producer,
        client.open_stream_consumer(job.topic, job.subscription) as consumer,
    ):
        await producer.send(b"")
        consumer.ack(await consumer.receive())
        await consumer.commit()
        meter.start()
        await trio.sleep(seconds)
        meter.stop(seconds)
