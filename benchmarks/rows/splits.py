"""What a split costs the application, beside the official Java client."""

from dataclasses import replace

from benchmarks.rows.row import Row
from benchmarks.trial import Trial


def _beside_java(name: str, workload: str, calls: str, count: int, rounds: int) -> Row:
    ours = Trial("trio", "one topic", f"splits.{workload}", calls, count, max_rounds=rounds)
    java = replace(ours, client="java", calls="the Java client")
    return Row(name, ours, java, figure="longest")


SPLITS = [
    _beside_java("split-latency", "send_latency", "`send`", 5000, 5),
    _beside_java("split-stall", "stream_stall", "a stream consumer", 4000, 3),
]
