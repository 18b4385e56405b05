"""Figures that are worth knowing, and have no limit."""

from dataclasses import replace

from benchmarks.rows.row import Row
from benchmarks.rows.trials import (
    ENQUEUE,
    PULSAR_CUMULATIVE,
    PULSAR_SEND_ASYNC,
    PULSAR_STREAM,
    RECEIVE_BATCH,
    STREAM,
    traced,
    wide,
)
from benchmarks.trial import Trial


def _fewer(trial: Trial) -> Trial:
    return replace(trial, count=100_000, max_rounds=3)


def _foreign(trial: Trial) -> Trial:
    calls = f"{trial.calls}, a classic topic that pulsar-client wrote"
    return replace(trial, backlog="foreign", calls=calls, max_rounds=3)


def _unbatched(trial: Trial) -> Trial:
    return replace(trial, batch_messages=1, count=30_000)


def _wires(name: str, trial: Trial) -> Row:
    trial = replace(trial, count=100_000, max_rounds=3)
    over_ws = replace(trial, server="simulator ws", calls=f"{trial.calls}, ws://")
    return Row(name, over_ws, replace(trial, server="simulator", calls="the same, pulsar://"))


def _idle(trial: Trial) -> Trial:
    """The count is in milliseconds, and covers a keepalive."""
    return replace(trial, count=12_000, max_rounds=1)


OTHERS = [
    Row(
        "trio-process",
        replace(STREAM, workload="dagwatch_async.process", calls="`process`"),
        STREAM,
    ),
    Row("cumulative-ack", RECEIVE_BATCH, PULSAR_CUMULATIVE),
    Row("stream-64-segments", wide(STREAM), STREAM),
    Row("foreign-consume", _foreign(STREAM), _foreign(PULSAR_STREAM)),
    Row("traced-produce", _fewer(traced(ENQUEUE)), _fewer(traced(PULSAR_SEND_ASYNC))),
    Row("traced-consume", _fewer(traced(STREAM)), _fewer(traced(PULSAR_STREAM))),
    Row("foreign-unbatched", _foreign(_unbatched(STREAM)), _foreign(_unbatched(PULSAR_STREAM))),
    _wires("ws-produce", ENQUEUE),
    _wires("ws-consume", STREAM),
    Row(
        "idle",
        _idle(
            Trial("trio", "one topic", "dagwatch_async.idle", "a producer and a stream consumer")
        ),
        _idle(Trial("pulsar", "one topic", "pulsar_client.idle", "the same on pulsar-client")),
        per="second",
    ),
    Row(
        "import",
        Trial("blocking", "import", "importing.measure", "`import dagwatch`"),
        Trial("pulsar", "import", "importing.measure", "`import pulsar`"),
        figure="import ms",
    ),
]
