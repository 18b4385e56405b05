"""What the model gets from outside: time, randomness and settings, and the timers built on them."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from random import Random

from .policies import Policies


@dataclass(kw_only=True)
class Environment:
    """The clock, the seeded randomness and the settings of one simulator.

    The settings are the options of `open_simulator` with the same names. Any change to the order of
    draws from `rng` changes the run of every recorded seed.
    """

    rng: Random
    clock_ms: Callable[[], int]
    call_later: Callable[[float, Callable[[], None]], None]
    storage_delay: float
    push_delay: float
    grace_period: float
    drain_poll: float
    deduplication: bool
    entry_index: bool
    max_message_size: int
    transactions: bool
    transaction_sweep: float
    # All logs draw from this. The ids are never consecutive, so that no client can rely on that.
    ledger_ids: Iterator[int] = field(default_factory=lambda: itertools.count(1, 2))


class Timer:
    """One call at a later time, which can be cancelled or replaced."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._pending: object | None = None

    def start(self, delay: float, callback: Callable[[], None]) -> None:
        """Call back after `delay` seconds, in place of any call that is pending."""
        self._pending = call = object()

        def fire() -> None:
            if self._pending is call:
                callback()

        self._env.call_later(delay, fire)

    def cancel(self) -> None:
        self._pending = None


class RateLimiter:
    """Allows a count in each period, as Pulsar's dispatch rate and subscribe rate do.

    `rate` is `(count, seconds)`. The balance can be overdrawn, as by a whole batch, and later
    periods then pay off the debt. No timer runs while the balance is full.
    """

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
    """The facts about one log that its cursors, dispatchers and policy monitor also read."""

    name: str
    env: Environment
    policies: Policies = field(default_factory=Policies)
    # The indexes of delayed entries whose time has not come.
    not_due: set[int] = field(default_factory=set)
    # The log's dispatch rate, if it has one. All subscriptions draw on it together.
    dispatch_limiter: RateLimiter | None = None
    # The URL of the cluster that the namespace has moved to.
    migrated_to: str | None = None
