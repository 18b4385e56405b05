"""The trials that several tables have in common, and the ways to vary one."""

from dataclasses import replace

from benchmarks.trial import Trial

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
    batch_messages=1,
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


def wide(trial: Trial) -> Trial:
    return replace(trial, segments=64, calls=f"{trial.calls}, 64 segments")


def traced(trial: Trial) -> Trial:
    """With two properties on each message, and keys of mixed length."""
    return replace(trial, traced=True)
