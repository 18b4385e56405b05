"""What the model needs from outside: time, chance, and the simulator's settings."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from random import Random


@dataclass(kw_only=True)
class World:
    rng: Random
    clock_ms: Callable[[], int]
    call_later: Callable[[float, Callable[[], None]], None]
    storage_delay: float
    push_delay: float
    grace_period: float
    drain_poll: float
    deduplication: bool
    entry_index: bool
    # Shared by all logs, and never consecutive, so that no client can come to rely on that.
    ledger_ids: Iterator[int] = field(default_factory=lambda: itertools.count(1, 2))
