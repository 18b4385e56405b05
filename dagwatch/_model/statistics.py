"""What `statistics()` returns."""

from dataclasses import dataclass
from datetime import datetime

from .errors import DagwatchError


@dataclass(frozen=True, slots=True)
class Statistics:
    """A snapshot. `reconnects` counts the outages that have ended."""

    connected: bool
    reconnects: int
    error: DagwatchError | None
    waiting_for: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class ProducerStatistics(Statistics):
    sent: int
    failed: int
    pending_bytes: int
    possible_duplicates: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ConsumerStatistics(Statistics):
    received: int
    bytes_received: int
    buffered_bytes: int
    unacked: int
    gaps: int
    corrupt_entries: int
    last_publish_time: datetime | None
