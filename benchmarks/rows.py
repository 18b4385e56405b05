"""Every comparison, with its limits. The order of the rows is the order of the runs."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from benchmarks.trial import Trial

# How much dearer one unit may be at ten times the size, for caches, the collector and noise.
LINEAR = 1.5
FLAT = 1.25


@dataclass(frozen=True)
class Row:
    """`ours` divided by `base`, or the figure itself if there is no base."""

    name: str
    ours: Trial
    base: Trial | None
    must: float | None = None
    aim: float | None = None
    figure: str = "cpu"
    per: str = "message"

    @property
    def trials(self) -> list[Trial]:
        return [self.ours] if self.base is None else [self.ours, self.base]

    @property
    def higher_is_better(self) -> bool:
        return self.figure == "rate"

    def reaches(self, value: float, limit: float) -> bool:
        return value >= limit if self.higher_is_better else value <= limit

    def scaled(self, factor: float) -> Self:
        base = self.base and self.base.scaled(factor)
        return replace(self, ours=self.ours.scaled(factor), base=base)


ENQUEUE = Trial("trio", "produce", "dagwatch_async.enqueue", "`enqueue`")
ENQUEUE_MANY = Trial("trio", "produce", "dagwatch_async.enqueue_many", "`enqueue_many`")
SEND = Trial("trio", "produce", "dagwatch_async.send_and_wait", "`send`", 500)
STREAM = Trial("trio", "consume", "dagwatch_async.iterate", "`async for`, `ack`")
QUEUE = replace(STREAM, mode="queue")
RECEIVE_BATCH = Trial(
    "trio", "consume", "dagwatch_async.receive_batch", "`receive_batch`, `ack_all`"
)
AIO_ENQUEUE = replace(ENQUEUE, client="aio", calls="`aio` `enqueue`")
AIO_STREAM = replace(STREAM, client="aio", calls="`aio` `async for`, `ack`")
BLOCKING_ENQUEUE = Trial("blocking", "produce", "dagwatch_blocking.enqueue", "`blocking` `enqueue`")
BLOCKING_STREAM = Trial(
    "blocking", "consume", "dagwatch_blocking.iterate", "`blocking` `for`, `ack`"
)

PULSAR_SEND_ASYNC = Trial(
    "pulsar", "produce", "pulsar_client.send_async", "pulsar-client `send_async`, no callback"
)
PULSAR_SEND = Trial(
    "pulsar",
    "produce",
    "pulsar_client.send_and_wait",
    "pulsar-client `send`, no batching",
    SEND.count,
    batched=False,
)
PULSAR_STREAM = Trial(
    "pulsar",
    "consume",
    "pulsar_client.batch_receive",
    "pulsar-client `batch_receive`, `acknowledge`",
)
PULSAR_QUEUE = replace(PULSAR_STREAM, mode="queue")
PULSAR_CUMULATIVE = Trial(
    "pulsar",
    "consume",
    "pulsar_client.batch_receive_cumulative",
    "pulsar-client `batch_receive`, `acknowledge_cumulative`",
)
# Fewer messages, because each costs several times as much.
PULSAR_AIO_SEND = Trial(
    "pulsar.asyncio", "produce", "pulsar_asyncio.send", "`pulsar.asyncio` `send`", 30_000
)
PULSAR_AIO_RECEIVE = Trial(
    "pulsar.asyncio",
    "consume",
    "pulsar_asyncio.receive",
    "`pulsar.asyncio` `receive`, `acknowledge`",
    30_000,
)
# As many messages as the mock keeps.
KAFKA_PRODUCE = Trial(
    "kafka",
    "produce",
    "kafka_client.produce",
    "confluent-kafka `produce`, no callback",
    150_000,
    server="kafka mock",
)
KAFKA_CONSUME = Trial(
    "kafka",
    "consume",
    "kafka_client.consume",
    "confluent-kafka `consume`, one `commit`",
    150_000,
    server="kafka mock",
)


def _large(trial: Trial) -> Trial:
    return replace(trial, size=1024, count=75_000)


def _wide(trial: Trial) -> Trial:
    return replace(trial, segments=64, calls=f"{trial.calls}, 64 segments")


def _paced(trial: Trial) -> Trial:
    workload = f"{trial.workload}_paced" if trial.role == "produce" else trial.workload
    return replace(trial, workload=workload, rate=10_000, count=20_000, max_rounds=3)


def _unbatched(trial: Trial) -> Trial:
    return replace(trial, batched=False, count=20_000, max_rounds=3)


def _with_properties(trial: Trial) -> Trial:
    workload = f"{trial.workload}_with_properties"
    trial = replace(trial, workload=workload, calls=f"{trial.calls}, two properties")
    return replace(trial, backlog="properties", count=100_000, max_rounds=3)


def _foreign(trial: Trial) -> Trial:
    calls = f"{trial.calls}, a classic topic that pulsar-client wrote"
    return replace(trial, backlog="foreign", calls=calls, max_rounds=3)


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


def _wires(name: str, trial: Trial) -> Row:
    trial = replace(trial, count=100_000, max_rounds=3)
    over_ws = replace(trial, server="simulator ws", calls=f"{trial.calls}, ws://")
    return Row(name, over_ws, replace(trial, server="simulator", calls="the same, pulsar://"))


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


def _watches(count: int) -> Trial:
    workload, calls = "dagwatch_growth.watches", "{count:,} watches"
    return Trial("trio", "watches", workload, calls, count, server="simulator")


def _layout(segments: int) -> Trial:
    workload, calls = "dagwatch_growth.layout", "{count:,} segments"
    return Trial("trio", "layout", workload, calls, segments, server="simulator", max_rounds=3)


def _backlog(count: int) -> Trial:
    return replace(STREAM, count=count, calls="a stream of {count:,}", max_rounds=1)


def _idle(trial: Trial) -> Trial:
    """The count is in milliseconds, and covers a keepalive."""
    return replace(trial, count=12_000, max_rounds=1)


def _command(name: str, ours: Trial, base: Trial) -> list[Row]:
    """Its CPU beside a plainer command's, and its memory beside that for a tenth as much."""
    ours, base = (replace(each, count=1_000_000, max_rounds=3) for each in (ours, base))
    counted = replace(ours, calls=f"{ours.calls} of {{count:,}}")
    return [
        Row(f"{name}-cpu", ours, base, 2),
        Row(f"{name}-memory", counted, replace(counted, count=100_000), FLAT, figure="peak MiB"),
    ]


TARGETS = [
    Row("produce-100B", ENQUEUE, PULSAR_SEND_ASYNC, 0.6, 0.33),
    Row("produce-rate", ENQUEUE, PULSAR_SEND_ASYNC, 1.3, 3, "rate"),
    Row("blocking-produce", BLOCKING_ENQUEUE, ENQUEUE, 2, 1.2),
    Row("aio-produce", AIO_ENQUEUE, ENQUEUE, 2, 1.2),
    Row("aio-produce-peer", AIO_ENQUEUE, PULSAR_AIO_SEND, 0.15, 0.05),
    Row("produce-64-segments", _wide(ENQUEUE), ENQUEUE, 2, 1.3),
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

OTHERS = [
    Row("send-cpu", SEND, PULSAR_SEND),
    Row(
        "trio-process",
        replace(STREAM, workload="dagwatch_async.process", calls="`process`"),
        STREAM,
    ),
    Row("cumulative-ack", RECEIVE_BATCH, PULSAR_CUMULATIVE),
    Row("stream-64-segments", _wide(STREAM), STREAM),
    Row("foreign-consume", _foreign(STREAM), _foreign(PULSAR_STREAM)),
    Row("properties-produce", _with_properties(ENQUEUE), _with_properties(PULSAR_SEND_ASYNC)),
    Row("properties-consume", _with_properties(STREAM), _with_properties(PULSAR_STREAM)),
    Row("paced-produce", _paced(ENQUEUE), _paced(PULSAR_SEND_ASYNC)),
    Row("paced-consume", _paced(STREAM), _paced(PULSAR_STREAM)),
    Row(
        "unbatched-produce",
        _unbatched(
            Trial(
                "trio", "produce", "dagwatch_async.enqueue_alone", "`enqueue`, a past `deliver_at`"
            )
        ),
        _unbatched(PULSAR_SEND_ASYNC),
    ),
    Row("unbatched-consume", _unbatched(STREAM), _unbatched(PULSAR_STREAM)),
    _wires("ws-produce", ENQUEUE),
    _wires("ws-consume", STREAM),
    Row(
        "idle",
        _idle(Trial("trio", "idle", "dagwatch_async.idle", "a producer and a stream consumer")),
        _idle(Trial("pulsar", "idle", "pulsar_client.idle", "the same on pulsar-client")),
        per="second",
    ),
    Row(
        "import",
        Trial("blocking", "import", "importing.measure", "`import dagwatch`"),
        Trial("pulsar", "import", "importing.measure", "`import pulsar`"),
        figure="import ms",
    ),
]

GROWTH = [
    *(
        Row(f"watches-{figure}-{count}", _watches(count), None, most, figure=figure)
        for figure, most in (("bytes", 8192), ("dials", 1))
        for count in (1000, 10_000)
    ),
    *(
        Row(
            f"watches-{phase}",
            _watches(10_000),
            _watches(1000),
            LINEAR,
            figure=f"{phase} cpu",
            per="watch",
        )
        for phase in ("open", "reconnect", "close")
    ),
    *(
        Row(
            f"layout-{phase}",
            _layout(1000),
            _layout(100),
            LINEAR,
            figure=f"{phase} cpu",
            per="segment",
        )
        for phase in ("watch", "produce", "queue", "stream", "split")
    ),
    *(
        Row(f"backlog-{name}", _backlog(10_000_000), _backlog(1_000_000), most, figure=figure)
        for name, figure, most in (
            ("time", "time", LINEAR),
            ("cpu", "cpu", LINEAR),
            ("memory", "peak MiB", FLAT),
        )
    ),
]

COMMANDS = [
    *_command(
        "export",
        Trial("blocking", "read", "commands.export", "`export`"),
        Trial("blocking", "read", "commands.consume", "`consume --json`"),
    ),
    *_command(
        "import",
        Trial("blocking", "produce", "commands.import_", "`import`"),
        Trial("blocking", "produce", "commands.produce", "`produce`"),
    ),
]

TABLES = {"targets": TARGETS, "others": OTHERS, "growth": GROWTH, "commands": COMMANDS}
