"""One comparison, with its limits."""

from dataclasses import dataclass, replace
from typing import Self

from benchmarks.trial import Trial

# How much dearer one unit may be at ten times the size, for caches, the collector and noise.
LINEAR = 1.5
FLAT = 1.25


@dataclass(frozen=True)
class Row:
    """`ours` divided by `base`, or the figure itself if there is no base."""

    name: str
    ours: Trial
    base: Trial | None
    must: float | None = None
    aim: float | None = None
    figure: str = "cpu"
    per: str = "message"

    @property
    def trials(self) -> list[Trial]:
        return [self.ours] if self.base is None else [self.ours, self.base]

    @property
    def higher_is_better(self) -> bool:
        return self.figure == "rate"

    def reaches(self, value: float, limit: float) -> bool:
        return value >= limit if self.higher_is_better else value <= limit

    def scaled(self, factor: float) -> Self:
        base = self.base and self.base.scaled(factor)
        return replace(self, ours=self.ours.scaled(factor), base=base)
