"""How long to wait between attempts."""

import sys
from dataclasses import dataclass, field
from random import Random, SystemRandom
from typing import NamedTuple

from .._model.addresses import Address
from .._model.arguments import require_seconds
from .._model.errors import DagwatchError


class Route(NamedTuple):
    """Addresses of which any one will do, and the broker behind them if they are a proxy."""

    addresses: tuple[Address, ...]
    proxy_to: Address | None = None


class Retry(NamedTuple):
    delay: float
    cause: DagwatchError


@dataclass(frozen=True, slots=True, kw_only=True)
class Backoff:
    """Delays that double from `initial` to `maximum` seconds, with jitter inside those bounds.

    Pass a seeded `rng` to make them repeatable.
    """

    initial: float = 0.1
    maximum: float = 30.0
    rng: Random = field(default_factory=SystemRandom, compare=False, repr=False)

    def __post_init__(self) -> None:
        if require_seconds("initial", self.initial) > require_seconds("maximum", self.maximum):
            raise ValueError(f"initial ({self.initial}) must not exceed maximum ({self.maximum})")
        if not isinstance(self.rng, Random):
            raise TypeError(f"rng must be a random.Random, not {type(self.rng).__name__}")


class Delays:
    """One run of a Backoff.

    The cap applies before the jitter. tenacity's own jittered wait does the reverse, so that after
    a long outage every client waits exactly the maximum and all return at once.
    """

    __slots__ = ("_backoff", "_ceiling")

    def __init__(self, backoff: Backoff) -> None:
        self._backoff = backoff
        self._ceiling = backoff.initial

    def reset(self) -> None:
        self._ceiling = self._backoff.initial

    def take(self) -> float:
        backoff = self._backoff
        self._ceiling = min(2 * self._ceiling, backoff.maximum)
        return backoff.rng.uniform(max(backoff.initial, self._ceiling / 2), self._ceiling)


# Pickles made by release 0.1.0 name Backoff by the module that it was in then.
sys.modules["dagwatch._model.backoff"] = sys.modules[__name__]
