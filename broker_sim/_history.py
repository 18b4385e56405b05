"""The record of what a test has done to a cluster, and when.

A simulator writes it, and an `Audit` reads it to show the faults around a lost message.
"""

from collections.abc import Callable
from typing import NamedTuple


class Moment(NamedTuple):
    """One thing that happened, with its time in seconds since the history began."""

    seconds: float
    what: str

    def __str__(self) -> str:
        return f"{self.seconds:10.3f} s  {self.what}"


class History:
    """A list of moments, oldest first, timed by `clock`."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.moments: list[Moment] = []
        self._clock, self._start = clock, clock()

    def now(self) -> float:
        return self._clock() - self._start

    def note(self, what: str) -> None:
        self.moments.append(Moment(self.now(), what))
