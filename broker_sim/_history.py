"""What was done to a cluster, and when."""

from collections.abc import Callable
from typing import NamedTuple


class Moment(NamedTuple):
    seconds: float
    what: str

    def __str__(self) -> str:
        return f"{self.seconds:10.3f} s  {self.what}"


class History:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.moments: list[Moment] = []
        self._clock, self._start = clock, clock()

    def now(self) -> float:
        return self._clock() - self._start

    def note(self, what: str) -> None:
        self.moments.append(Moment(self.now(), what))
