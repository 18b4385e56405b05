"""What the model needs from outside: time, chance, and the simulator's settings."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from random import Random

from .policies import Policies


@dataclass(kw_only=True)
class Environment:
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


class Timer:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self._pending: object | None = None

    def start(self, delay: float, callback: Callable[[], None]) -> None:
        """This replaces any call that is pending."""
        self._pending = call = object()

        def fire() -> None:
            if self._pending is call:
                callback()

        self._env.call_later(delay, fire)

    def cancel(self) -> None:
        self._pending = None


class RateLimiter:
    """It can be overspent, as by a whole batch, and later periods then pay the debt off."""

    def __init__(
        self, env: Environment, rate: tuple[int, int], on_refill: Callable[[], None] = lambda: None
    ) -> None:
        self._env, self._on_refill = env, on_refill
        self._count, self._seconds = rate
        self._balance = self._count

    @property
    def is_exhausted(self) -> bool:
        return self._balance <= 0

    def consume(self, amount: int) -> None:
        if amount and self._balance == self._count:
            self._env.call_later(self._seconds, self._refill)
        self._balance -= amount

    def _refill(self) -> None:
        self._balance = min(self._balance + self._count, self._count)
        if self._balance < self._count:
            self._env.call_later(self._seconds, self._refill)
        self._on_refill()


@dataclass(eq=False, slots=True)
class LogContext:
    name: str
    env: Environment
    policies: Policies = field(default_factory=Policies)
    # The indexes of delayed entries whose time has not come.
    not_due: set[int] = field(default_factory=set)
    # Shared by all subscriptions, where there is a dispatch rate.
    dispatch_limiter: RateLimiter | None = None
    # The URL of the cluster that the namespace has moved to.
    migrated_to: str | None = None
