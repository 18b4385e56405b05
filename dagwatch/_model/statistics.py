"""What `statistics()` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
    bytes_read: int
    read_sizes: Mapping[int, int] = field(hash=False)
    reads_cut_short: int
    storage_errors: int
    # Of the search for the newest message, where the start is a BeforeNewest.
    probe_attempts: int = 0
    probe_seconds: float = 0.0
    probe_fell_back: bool = False
