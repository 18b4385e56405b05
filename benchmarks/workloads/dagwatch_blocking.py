"""dagwatch in plain code."""

import itertools
import time
from collections.abc import Callable
from typing import Any

from benchmarks import traffic
from benchmarks.meter import Meter
from benchmarks.trial import Job
from dagwatch import blocking


def _produce(job: Job, meter: Meter, send: Callable[[blocking.Producer, bytes, int], None]) -> None:
    trial, value = job.trial, traffic.value_of(job.trial.size)
    with blocking.open_client(job.url) as client, client.open_producer(job.topic) as producer:
        send(producer, value, trial.warm_up_count)
        producer.flush()
        meter.start()
        send(producer, value, trial.count)
        producer.flush()
        meter.stop(trial.count)


def enqueue(job: Job, meter: Meter) -> None:
    def send(producer: blocking.Producer, value: bytes, count: int) -> None:
        for key in traffic.keys_of(count):
            producer.enqueue(value, key=key)

    _produce(job, meter, send)


def enqueue_paced(job: Job, meter: Meter) -> None:
    def send(producer: blocking.Producer, value: bytes, count: int) -> None:
        assert job.trial.rate
        for pause, keys in traffic.paced(count, job.trial.rate):
            if pause:
                time.sleep(pause)
            for key in keys:
                producer.enqueue(value, key=key)

    _produce(job, meter, send)


def send_and_wait(job: Job, meter: Meter) -> None:
    def send(producer: blocking.Producer, value: bytes, count: int) -> None:
        for key, properties in traffic.messages_of(job.trial, count):
            producer.send(value, key=key, properties=properties)

    _produce(job, meter, send)


def iterate(job: Job, meter: Meter) -> None:
    def read(consumer: Any, tally: traffic.Tally, left: int) -> None:
        for message in consumer:
            tally[message.key] += len(message.value)
            consumer.ack(message)
            if not (left := left - 1):
                break

    _consume(job, meter, read)


def process(job: Job, meter: Meter) -> None:
    def read(consumer: Any, tally: traffic.Tally, count: int) -> None:
        def handle(message: Any) -> None:
            tally[message.key] += len(message.value)
            if next(handled) == count:
                consumer.stop()

        handled = itertools.count(1)
        consumer.process(handle, concurrency=job.trial.concurrency)

    _consume(job, meter, read)


def _consume(job: Job, meter: Meter, read: Callable[[Any, traffic.Tally, int], None]) -> None:
    trial, tally = job.trial, traffic.new_tally()
    with blocking.open_client(job.url) as client:
        open_consumer = getattr(client, f"open_{trial.mode}_consumer")
        with open_consumer(job.warm_up_topic, job.warm_up_subscription) as consumer:
            read(consumer, traffic.new_tally(), trial.warm_up_count)
        meter.start()
        with open_consumer(job.topic, job.subscription) as consumer:
            meter.subscribed()
            read(consumer, tally, trial.count)
            consumer.commit()
            meter.stop(trial.count)
    traffic.require_all(tally, trial.size, trial.count)
