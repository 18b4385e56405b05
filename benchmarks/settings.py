"""The peers' settings, which match dagwatch's defaults. The report prints these very values."""

from collections.abc import Mapping

from benchmarks.traffic import MESSAGES_PER_CALL

LINGER_MS, BATCH_MESSAGES, BATCH_BYTES, BUFFER_BYTES = 10, 1000, 128 * 1024, 32 * 2**20

PULSAR_PRODUCER = {
    "batching_max_publish_delay_ms": LINGER_MS,
    "batching_max_messages": BATCH_MESSAGES,
    "batching_max_allowed_size_in_bytes": BATCH_BYTES,
    "max_pending_messages": 100_000,  # what dagwatch's buffer holds at 100 bytes
    "block_if_queue_full": True,
}
PULSAR_CONSUMER = {"receiver_queue_size": 20_000}  # the most that dagwatch fetches ahead
PULSAR_BATCH_RECEIVE = {
    "max_num_message": MESSAGES_PER_CALL,
    "max_num_bytes": BUFFER_BYTES,
    "timeout_ms": LINGER_MS,
}
# Its asyncio calls each wait for their own result, so only many tasks at once make them cheap.
PULSAR_ASYNCIO_TASKS = {"sending": 2 * BATCH_MESSAGES, "receiving": 100}

KAFKA_PRODUCER = {
    "linger.ms": LINGER_MS,
    "batch.num.messages": BATCH_MESSAGES,
    "batch.size": BATCH_BYTES,
    "queue.buffering.max.kbytes": BUFFER_BYTES // 1024,
    "queue.buffering.max.messages": 0,  # no limit but that in bytes
    "log_level": 0,
}
KAFKA_CONSUMER = {
    "queued.max.messages.kbytes": BUFFER_BYTES // 1024,
    "fetch.queue.backoff.ms": LINGER_MS,
    "check.crcs": False,
    "log_level": 0,
}


def _listed(settings: Mapping[str, object]) -> str:
    return ", ".join(f"`{name}={value}`" for name, value in settings.items())


# By the name of the distribution.
DESCRIPTIONS = {
    "dagwatch": (
        f"its defaults: a linger of {LINGER_MS} ms, batches of up to {BATCH_MESSAGES:,} messages "
        f"or {BATCH_BYTES // 1024} KiB, buffers of {BUFFER_BYTES // 2**20} MiB. Scalable topics, "
        "unless a row says otherwise."
    ),
    "pulsar-client": (
        f"classic topics, logging errors only. Producer: {_listed(PULSAR_PRODUCER)}. "
        f"Consumer: {_listed(PULSAR_CONSUMER | PULSAR_BATCH_RECEIVE)}; Shared beside a queue, "
        f"and Exclusive beside a stream. Tasks on asyncio: {_listed(PULSAR_ASYNCIO_TASKS)}."
    ),
    "confluent-kafka": (
        f"librdkafka's mock cluster, in another process. Producer: {_listed(KAFKA_PRODUCER)}. "
        f"Consumer: {_listed(KAFKA_CONSUMER)}."
    ),
}
