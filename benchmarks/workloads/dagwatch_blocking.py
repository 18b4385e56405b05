"""dagwatch in plain code."""

from typing import Any

from benchmarks import traffic
from benchmarks.meter import Meter
from benchmarks.trial import Job
from dagwatch import blocking


def enqueue(job: Job, meter: Meter) -> None:
    def send(count: int) -> None:
        for key in traffic.keys_of(count):
            producer.enqueue(value, key=key)
        producer.flush()

    trial, value = job.trial, traffic.value_of(job.trial.size)
    with blocking.open_client(job.url) as client, client.open_producer(job.topic) as producer:
        send(trial.warm_up_count)
        meter.start()
        send(trial.count)
        meter.stop(trial.count)


def iterate(job: Job, meter: Meter) -> None:
    def read(consumer: Any, tally: traffic.Tally, left: int) -> None:
        for message in consumer:
            tally[message.key] += len(message.value)
            consumer.ack(message)
            if not (left := left - 1):
                break
        consumer.commit()

    trial, tally = job.trial, traffic.new_tally()
    with blocking.open_client(job.url) as client:
        open_consumer = getattr(client, f"open_{trial.mode}_consumer")
        with open_consumer(job.warm_up_topic, job.warm_up_subscription) as consumer:
            read(consumer, traffic.new_tally(), trial.warm_up_count)
        meter.start()
        with open_consumer(job.topic, job.subscription) as consumer:
            meter.subscribed()
            read(consumer, tally, trial.count)
            meter.stop(trial.count)
    traffic.require_all(tally, trial.size, trial.count)
