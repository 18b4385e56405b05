"""The loads that services have: awaited sends, small batches and a steady rate."""

from dataclasses import replace

from benchmarks.rows.row import Row
from benchmarks.rows.trials import (
    BLOCKING_ENQUEUE,
    ENQUEUE,
    PULSAR_AIO_SEND,
    PULSAR_QUEUE,
    PULSAR_SEND,
    PULSAR_SEND_ASYNC,
    PULSAR_STREAM,
    QUEUE,
    SEND,
    STREAM,
    traced,
)
from benchmarks.trial import Trial

_BLOCKING_SEND = replace(
    SEND, client="blocking", workload="dagwatch_blocking.send_and_wait", calls="`blocking` `send`"
)
_ENQUEUE_ALONE = replace(
    ENQUEUE, workload="dagwatch_async.enqueue_alone", calls="`enqueue`, a past `deliver_at`"
)
_PULSAR_SEND_ALONE = replace(PULSAR_SEND_ASYNC, calls=f"{PULSAR_SEND_ASYNC.calls}, no batching")


def _awaited(tasks: int, count: int, must: float, aim: float) -> Row:
    """`await send` from so many tasks. A linger of 1 ms makes the peer no cheaper, and slower."""
    ours = replace(SEND, client="aio", calls="`aio` `send`", concurrency=tasks, count=count)
    base = replace(
        PULSAR_AIO_SEND,
        workload="pulsar_asyncio.send_and_wait",
        calls=f"{PULSAR_AIO_SEND.calls}, no batching",
        concurrency=tasks,
        count=count,
        batch_messages=1,
    )
    return Row(f"aio-send-{tasks}", ours, base, must, aim)


def _in_batches(name: str, ours: Trial, base: Trial, messages: int, must: float, aim: float) -> Row:
    count = 30_000 if messages == 1 else 100_000
    ours, base = (replace(each, batch_messages=messages, count=count) for each in (ours, base))
    return Row(f"{name}-batches-of-{messages}", ours, base, must, aim)


def _paced(name: str, ours: Trial, base: Trial, must: float, aim: float) -> Row:
    def paced(trial: Trial) -> Trial:
        workload = f"{trial.workload}_paced" if trial.role == "produce" else trial.workload
        return replace(trial, workload=workload, rate=10_000, count=15_000)

    return Row(f"paced-{name}", paced(ours), paced(base), must, aim)


def _large_lz4(trial: Trial) -> Trial:
    return replace(trial, size=64 * 1024, count=4000, compression="lz4")


def _also_traced(*rows: Row) -> list[Row]:
    def twin(row: Row) -> Row:
        assert row.base
        return replace(row, name=f"{row.name}-traced", ours=traced(row.ours), base=traced(row.base))

    return [each for row in rows for each in (row, twin(row))]


_BUSY = _awaited(200, 15_000, 0.4, 0.2)

SERVICES = [
    *_also_traced(
        _awaited(1, SEND.count, 1.7, 0.8),
        _awaited(10, 3000, 1, 0.4),
        _BUSY,
        replace(_BUSY, name="aio-latency-200", must=0.8, aim=0.35, figure="latency"),
        Row("trio-send", SEND, PULSAR_SEND, 2, 1.3),
        Row("blocking-send", _BLOCKING_SEND, PULSAR_SEND, 2.6, 1.3),
        _in_batches("produce", _ENQUEUE_ALONE, _PULSAR_SEND_ALONE, 1, 1.5, 0.9),
        _in_batches("stream", STREAM, PULSAR_STREAM, 1, 1.25, 0.5),
        _in_batches("queue", QUEUE, PULSAR_QUEUE, 1, 1.25, 0.5),
        _in_batches("stream", STREAM, PULSAR_STREAM, 10, 0.8, 0.5),
    ),
    _paced("produce", ENQUEUE, PULSAR_SEND_ASYNC, 1.5, 1.1),
    _paced("blocking-produce", BLOCKING_ENQUEUE, PULSAR_SEND_ASYNC, 1.3, 0.9),
    _paced("consume", STREAM, PULSAR_STREAM, 1.05, 0.6),
    Row("stream-64KiB-lz4", _large_lz4(STREAM), _large_lz4(PULSAR_STREAM), 1.1, 0.8),
]
