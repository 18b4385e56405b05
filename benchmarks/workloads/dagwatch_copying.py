"""One topic copied to another, with transactions and without."""

from collections.abc import Awaitable, Callable
from typing import Any

import dagwatch
from benchmarks.meter import Meter
from benchmarks.trial import Job

_MESSAGES_PER_BATCH = 1000
_FILL_SECONDS = 5  # so that every batch is full

CopyBatch = Callable[
    [dagwatch.Client, Any, dagwatch.Producer, list[dagwatch.Message]], Awaitable[None]
]


async def _copy(job: Job, meter: Meter, copy_batch: CopyBatch) -> None:
    async def copy(consumer: Any, left: int) -> None:
        while left:
            most = min(left, _MESSAGES_PER_BATCH)
            batch = await consumer.receive_batch(most, max_wait=_FILL_SECONDS)
            await copy_batch(client, consumer, producer, batch)
            left -= len(batch)
        await consumer.commit()

    trial = job.trial
    async with (
        dagwatch.open_client(job.url) as client,
        client.open_producer(job.sink) as producer,
    ):
        open_consumer = getattr(client, f"open_{trial.mode}_consumer")
        async with open_consumer(job.warm_up_topic, job.warm_up_subscription) as consumer:
            await copy(consumer, trial.warm_up_count)
        meter.start()
        async with open_consumer(job.topic, job.subscription) as consumer:
            meter.subscribed()
            await copy(consumer, trial.count)
            meter.stop(trial.count)


async def exactly_once(job: Job, meter: Meter) -> None:
    async def copy_batch(
        client: dagwatch.Client, consumer: Any, producer: dagwatch.Producer, batch: list[Any]
    ) -> None:
        async with client.open_transaction() as transaction:
            consumer.ack_all(batch, transaction=transaction)
            for message in batch:
                await producer.enqueue(message.value, key=message.key, transaction=transaction)

    await _copy(job, meter, copy_batch)


async def at_least_once(job: Job, meter: Meter) -> None:
    async def copy_batch(
        client: dagwatch.Client, consumer: Any, producer: dagwatch.Producer, batch: list[Any]
    ) -> None:
        for message in batch:
            await producer.enqueue(message.value, key=message.key)
        await producer.flush()
        consumer.ack_all(batch)

    await _copy(job, meter, copy_batch)
