"""Flat out with full batches, typed values, handlers and transactions."""

from dataclasses import replace
from typing import Any, Literal

from benchmarks.rows.row import Row
from benchmarks.rows.trials import (
    AIO_ENQUEUE,
    AIO_STREAM,
    BLOCKING_ENQUEUE,
    BLOCKING_STREAM,
    ENQUEUE,
    ENQUEUE_MANY,
    KAFKA_CONSUME,
    KAFKA_PRODUCE,
    PULSAR_AIO_RECEIVE,
    PULSAR_AIO_SEND,
    PULSAR_QUEUE,
    PULSAR_SEND,
    PULSAR_SEND_ASYNC,
    PULSAR_STREAM,
    QUEUE,
    RECEIVE_BATCH,
    SEND,
    STREAM,
    wide,
)
from benchmarks.trial import Trial


def _large(trial: Trial) -> Trial:
    return replace(trial, size=1024, count=75_000)


def _typed(schema: Literal["Json", "Avro"], model: Literal["pydantic", "dataclass"]) -> list[Row]:
    """Producing and consuming an order of ten fields. Each side reads what it wrote itself."""

    def ours(trial: Trial) -> Trial:
        calls = f"{trial.calls}, `{schema}` of a {model.replace('pydantic', 'pydantic model')}"
        trial = replace(trial, workload=f"{trial.workload}_typed", calls=calls)
        return replace(trial, schema=schema, model=model, count=40_000)

    def theirs(trial: Trial) -> Trial:
        return replace(trial, schema=schema, calls=f"{trial.calls}, `{schema}Schema`", count=40_000)

    name = schema.lower() if model == "pydantic" else f"{schema.lower()}-{model}"
    peer_reads = replace(
        PULSAR_STREAM, workload="pulsar_client.batch_receive_typed", backlog="foreign"
    )
    return [
        Row(f"{name}-produce", ours(ENQUEUE), theirs(PULSAR_SEND_ASYNC), 0.6),
        Row(f"{name}-consume", ours(STREAM), theirs(peer_reads), 0.6),
    ]


def _process(client: Literal["aio", "blocking"], concurrency: int, must: float, aim: float) -> Row:
    """`process` with a trivial handler, beside pulsar-client's way to do the same job."""
    if client == "aio":
        workload, calls = "dagwatch_async.process", "`pulsar.asyncio`, as many tasks"
        base = replace(PULSAR_AIO_RECEIVE, workload="pulsar_asyncio.handle")
    else:
        workload, calls = "dagwatch_blocking.process", "pulsar-client `message_listener`"
        base = replace(PULSAR_STREAM, workload="pulsar_client.listen", count=100_000)
    ours = Trial(client, "consume", workload, f"`{client}` `process`, concurrency {concurrency}")
    return Row(
        f"{client}-process-{concurrency}",
        replace(ours, concurrency=concurrency),
        replace(base, calls=calls, concurrency=concurrency),
        must,
        aim,
    )


def _copy(name: str, **load: Any) -> Row:
    """Exactly once beside at least once, on one broker that has transactions on."""
    workload, calls = "dagwatch_copying.exactly_once", "transactions of 1,000"
    ours = Trial("trio", "copy", workload, calls, 100_000, server="transactional broker", **load)
    base = replace(ours, workload="dagwatch_copying.at_least_once", calls="`flush`, `ack_all`")
    return Row(f"transactions-{name}", ours, base, 0.5, figure="rate")


TARGETS = [
    Row("produce-100B", ENQUEUE, PULSAR_SEND_ASYNC, 0.6, 0.33),
    Row("produce-rate", ENQUEUE, PULSAR_SEND_ASYNC, 1.3, 3, "rate"),
    Row("blocking-produce", BLOCKING_ENQUEUE, ENQUEUE, 2, 1.2),
    Row("aio-produce", AIO_ENQUEUE, ENQUEUE, 2, 1.2),
    Row("aio-produce-peer", AIO_ENQUEUE, PULSAR_AIO_SEND, 0.15, 0.05),
    Row("produce-64-segments", wide(ENQUEUE), ENQUEUE, 2, 1.3),
    Row("produce-1KiB", _large(ENQUEUE), _large(PULSAR_SEND_ASYNC), 0.8, 0.4),
    Row("stream-100B", STREAM, PULSAR_STREAM, 0.6, 0.25),
    Row("stream-rate", STREAM, PULSAR_STREAM, 1.3, 3, "rate"),
    Row("blocking-consume", BLOCKING_STREAM, STREAM, 2, 1.2),
    Row("aio-consume", AIO_STREAM, STREAM, 2, 1.2),
    Row("aio-consume-peer", AIO_STREAM, PULSAR_AIO_RECEIVE, 0.15, 0.05),
    Row("stream-1KiB", _large(STREAM), _large(PULSAR_STREAM), 0.8, 0.5),
    Row("queue-100B", QUEUE, PULSAR_QUEUE, 0.6, 0.25),
    Row("queue-rate", QUEUE, PULSAR_QUEUE, 1.3, 3, "rate"),
    Row("queue-1KiB", _large(QUEUE), _large(PULSAR_QUEUE), 0.8, 0.5),
    *_typed("Json", "pydantic"),
    *_typed("Avro", "pydantic"),
    *_typed("Json", "dataclass"),
    *_typed("Avro", "dataclass"),
    _process("aio", 1, 0.15, 0.05),
    _process("aio", 50, 0.25, 0.08),
    _process("blocking", 1, 0.3, 0.1),
    _process("blocking", 50, 0.5, 0.2),
    Row("kafka-produce", ENQUEUE_MANY, KAFKA_PRODUCE, 1, 0.5),
    Row("kafka-consume", RECEIVE_BATCH, KAFKA_CONSUME, 2, 1),
    Row("send-latency", SEND, PULSAR_SEND, 1.25, 1, "latency"),
    _copy("stream"),
    _copy("queue", mode="queue"),
]
