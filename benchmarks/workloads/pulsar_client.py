"""The official client's plain calls."""

import itertools
import threading
import time
from collections.abc import Callable
from contextlib import closing
from statistics import median
from typing import Any

import pulsar

from benchmarks import settings, traffic
from benchmarks.meter import Meter
from benchmarks.traffic import Tally
from benchmarks.trial import Job, Trial
from benchmarks.workloads.pulsar_orders import schema_option, value_of

QUIET = pulsar.ConsoleLogger(pulsar.LoggerLevel.Error)


def producer_options(trial: Trial) -> dict[str, Any]:
    batching = {"batching_enabled": trial.batch_messages != 1}
    return settings.PULSAR_PRODUCER | batching | schema_option(trial)


def consumer_options(trial: Trial) -> dict[str, Any]:
    kinds = {"queue": pulsar.ConsumerType.Shared, "stream": pulsar.ConsumerType.Exclusive}
    return settings.PULSAR_CONSUMER | {
        "consumer_type": kinds[trial.mode],
        "initial_position": pulsar.InitialPosition.Earliest,
        **schema_option(trial),
    }


def _produce(job: Job, meter: Meter, send: Callable[[Any, bytes, int], None]) -> None:
    trial, value = job.trial, value_of(job.trial)
    with closing(pulsar.Client(job.url, logger=QUIET)) as client:
        producer = client.create_producer(job.topic, **producer_options(trial))
        send(producer, value, trial.warm_up_count)
        producer.flush()
        meter.start()
        send(producer, value, trial.count)
        producer.flush()
        meter.stop(trial.count)


def _consume(job: Job, meter: Meter, read: Callable[[Any, Tally, int], None]) -> None:
    trial, tally = job.trial, traffic.new_tally(traced=job.trial.traced)
    policy = pulsar.ConsumerBatchReceivePolicy(**settings.PULSAR_BATCH_RECEIVE)
    options = consumer_options(trial) | {"batch_receive_policy": policy}
    with closing(pulsar.Client(job.url, logger=QUIET)) as client:
        consumer = client.subscribe(job.warm_up_topic, job.warm_up_subscription, **options)
        read(consumer, tally.copy(), trial.warm_up_count)
        consumer.close()
        del consumer  # and with it all that it fetched ahead
        meter.start()
        consumer = client.subscribe(job.topic, job.subscription, **options)
        meter.subscribed()
        read(consumer, tally, trial.count)
        consumer.close()  # its only call that sends the last acks and waits for an answer
        meter.stop(trial.count)
    traffic.require_all(tally, trial.size, trial.count, traced=trial.traced)


def _send_all(producer: Any, value: bytes, count: int) -> None:
    for key in traffic.keys_of(count):
        producer.send_async(value, None, partition_key=key)


def send_async(job: Job, meter: Meter) -> None:
    def send_traced(producer: Any, value: bytes, count: int) -> None:
        for key, properties in traffic.messages_of(job.trial, count):
            producer.send_async(value, None, properties=properties, partition_key=key)

    _produce(job, meter, send_traced if job.trial.traced else _send_all)


def fill(job: Job, _: Meter) -> None:
    value = value_of(job.trial)
    with closing(pulsar.Client(job.url, logger=QUIET)) as client:
        producer = client.create_producer(job.topic, **producer_options(job.trial))
        _send_all(producer, value, job.trial.count)
        producer.flush()


def send_async_paced(job: Job, meter: Meter) -> None:
    def send(producer: Any, value: bytes, count: int) -> None:
        assert job.trial.rate
        for pause, keys in traffic.paced(count, job.trial.rate):
            if pause:
                time.sleep(pause)
            for key in keys:
                producer.send_async(value, None, partition_key=key)

    _produce(job, meter, send)


def send_and_wait(job: Job, meter: Meter) -> None:
    def send(producer: Any, value: bytes, count: int) -> None:
        latencies = []
        for key, properties in traffic.messages_of(job.trial, count):
            start = time.perf_counter()
            producer.send(value, properties=properties, partition_key=key)
            latencies.append(time.perf_counter() - start)
        meter.figures["latency"] = 1e6 * median(latencies)

    _produce(job, meter, send)


def batch_receive(job: Job, meter: Meter) -> None:
    def read(consumer: Any, tally: Tally, left: int) -> None:
        while left > 0:
            batch = consumer.batch_receive()
            for message in batch:
                tally[message.partition_key()] += len(message.data())
                consumer.acknowledge(message)
            left -= len(batch)

    def read_traces(consumer: Any, tally: Tally, left: int) -> None:
        traces = traffic.traces()
        while left > 0:
            batch = consumer.batch_receive()
            for message in batch:
                if message.properties() == traces[key := message.partition_key()]:
                    tally[key] += len(message.data())
                consumer.acknowledge(message)
            left -= len(batch)

    _consume(job, meter, read_traces if job.trial.traced else read)


def batch_receive_typed(job: Job, meter: Meter) -> None:
    def read(consumer: Any, tally: Tally, left: int) -> None:
        while left > 0:
            batch = consumer.batch_receive()
            for message in batch:
                tally[message.partition_key()] += message.value().quantity
                consumer.acknowledge(message)
            left -= len(batch)

    _consume(job, meter, read)


def batch_receive_cumulative(job: Job, meter: Meter) -> None:
    def read(consumer: Any, tally: Tally, left: int) -> None:
        while left > 0:
            if batch := consumer.batch_receive():
                for message in batch:
                    tally[message.partition_key()] += len(message.data())
                consumer.acknowledge_cumulative(batch[-1])
                left -= len(batch)

    _consume(job, meter, read)


def listen(job: Job, meter: Meter) -> None:
    def read(topic: str, subscription: str, tally: Tally, count: int) -> None:
        def listener(consumer: Any, message: Any) -> None:
            tally[message.partition_key()] += len(message.data())
            consumer.acknowledge(message)
            if next(handled) == count:
                done.set()

        handled, done = itertools.count(1), threading.Event()
        options = consumer_options(trial) | {"message_listener": listener}
        consumer = client.subscribe(topic, subscription, **options)
        if subscription == job.subscription:
            meter.subscribed()
        done.wait()
        consumer.close()

    trial, tally = job.trial, traffic.new_tally()
    client = pulsar.Client(job.url, logger=QUIET, message_listener_threads=trial.concurrency)
    with closing(client):
        read(job.warm_up_topic, job.warm_up_subscription, traffic.new_tally(), trial.warm_up_count)
        meter.start()
        read(job.topic, job.subscription, tally, trial.count)
        meter.stop(trial.count)
    traffic.require_all(tally, trial.size, trial.count)


def idle(job: Job, meter: Meter) -> None:
    seconds = job.trial.count / 1000
    with closing(pulsar.Client(job.url, logger=QUIET)) as client:
        producer = client.create_producer(job.topic, **producer_options(job.trial))
        consumer = client.subscribe(job.topic, job.subscription, **consumer_options(job.trial))
        producer.send(b"")
        consumer.acknowledge(consumer.receive())
        meter.start()
        time.sleep(seconds)
        meter.stop(seconds)
