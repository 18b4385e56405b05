"""confluent-kafka. Its mock makes topics of four partitions, and keeps 5 MB of each."""

from contextlib import closing
from typing import Any

from confluent_kafka import Consumer, Producer, TopicPartition

from benchmarks import settings, traffic
from benchmarks.meter import Meter
from benchmarks.traffic import MESSAGES_PER_CALL
from benchmarks.trial import Job, TrialError

_PATIENCE_SECONDS = 30


def _open_producer(job: Job) -> Any:
    return Producer(settings.KAFKA_PRODUCER | {"bootstrap.servers": job.url})


def _open_consumer(job: Job, group: str) -> Any:
    return Consumer(settings.KAFKA_CONSUMER | {"bootstrap.servers": job.url, "group.id": group})


def _partitions(client: Any, topic: str) -> list[Any]:
    about = client.list_topics(topic, timeout=_PATIENCE_SECONDS).topics[topic]
    return [TopicPartition(topic, number, 0) for number in about.partitions]


def _send(producer: Any, job: Job, count: int) -> None:
    """`produce_batch` is no cheaper, since it takes a dict for each message."""
    topic, value = job.topic, traffic.value_of(job.trial.size)
    for key in traffic.keys_of(count):
        producer.produce(topic, value, key)
    producer.flush()


def _read(consumer: Any, tally: dict[bytes, int], left: int) -> None:
    while left > 0:
        batch = consumer.consume(min(left, MESSAGES_PER_CALL), _PATIENCE_SECONDS)
        if not batch:
            raise TrialError(f"{left:,} messages did not arrive")
        for message in batch:
            tally[message.key()] += len(message.value())
        left -= len(batch)
    consumer.commit(asynchronous=False)


def _new_tally() -> dict[bytes, int]:
    return {key.encode(): 0 for key in traffic.KEYS}


def _require_all(tally: dict[bytes, int], size: int, *counts: int) -> None:
    traffic.require_all({key.decode(): total for key, total in tally.items()}, size, *counts)


def _read_from_the_start(job: Job, group: str, count: int) -> dict[bytes, int]:
    tally = _new_tally()
    with closing(_open_consumer(job, group)) as consumer:
        consumer.assign(_partitions(consumer, job.topic))
        _read(consumer, tally, count)
    return tally


def produce(job: Job, meter: Meter) -> None:
    trial, producer = job.trial, _open_producer(job)
    _send(producer, job, trial.warm_up_count)
    meter.start()
    _send(producer, job, trial.count)
    meter.stop(trial.count)
    tally = _read_from_the_start(job, "check", trial.warm_up_count + trial.count)
    _require_all(tally, trial.size, trial.warm_up_count, trial.count)


def consume(job: Job, meter: Meter) -> None:
    trial, tally = job.trial, _new_tally()
    _send(_open_producer(job), job, trial.count)  # freed, with its threads, before the clock starts
    _read_from_the_start(job, job.warm_up_subscription, trial.warm_up_count)
    with closing(_open_consumer(job, job.subscription)) as consumer:
        partitions = _partitions(consumer, job.topic)
        consumer.committed(partitions, timeout=_PATIENCE_SECONDS)  # connects to the coordinator
        meter.start()
        consumer.assign(partitions)
        meter.subscribed()
        _read(consumer, tally, trial.count)
        meter.stop(trial.count)
    _require_all(tally, trial.size, trial.count)
