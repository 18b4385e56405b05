"""Works out from successive samples how fast each segment fills, and how its backlogs change.

A rate is the sum of a figure's steps from one sample to the next, over the time that they took.
A step is left out if either end is unknown, or if a total has fallen: a counter restarts when its
topic is unloaded, and storage shrinks when a ledger is deleted. With no step there is no rate,
and nor is there if the latest figure is unknown, since earlier steps would pass for the present.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise

from .samples import Reading, Sample
from .stats import TopicStats

# Long enough to even out batches and grouped acks, and short enough to show a cure at work.
_WINDOW_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Rates:
    """A topic's latest statistics, and its rates a second by segment id, where they are known."""

    stats: TopicStats
    # The time that the rates cover, which is 0 after one sample.
    seconds: float
    bytes_in: Mapping[int, float]
    # On a scalable topic these are estimates, from the bytes and the size of an average message.
    messages_in: Mapping[int, float]
    # In entries, by subscription name and then by segment id.
    backlog_changes: Mapping[str, Mapping[int, float]]

    def backlog_change(self, subscription: str) -> float | None:
        """Return the change of a subscription's whole backlog, unless a part of it is unknown.

        A sealed segment in which it has no position cannot change that backlog.
        """
        changes = self.backlog_changes[subscription]
        segments = self.stats.segments.values()
        is_whole = all(each.id in changes or (each.sealed and each.served) for each in segments)
        return sum(changes.values()) if changes and is_whole else None


class History:
    """The recent samples of one topic."""

    def __init__(self) -> None:
        self._samples: deque[Sample] = deque()

    def add(self, sample: Sample) -> Rates:
        """Take in the newest sample, and return the rates that end with it."""
        samples, stats = self._samples, sample.stats
        if samples and samples[-1].stats.classic != stats.classic:  # it has been migrated
            samples.clear()
        samples.append(sample)
        while len(samples) > 2 and sample.time - samples[1].time >= _WINDOW_SECONDS:
            samples.popleft()

        active = [n for n, segment in stats.segments.items() if not segment.sealed]
        bytes_in = self._rates(active, lambda each, n: each.readings[n].bytes_in)
        messages_in = self._rates(active, lambda each, n: each.readings[n].messages_in)
        for n in bytes_in.keys() - messages_in.keys():
            if size := sample.readings[n].message_bytes:
                messages_in[n] = bytes_in[n] / size
            elif not bytes_in[n]:
                messages_in[n] = 0
        changes = {name: self._backlog_changes(name) for name in stats.subscriptions}
        return Rates(stats, sample.time - samples[0].time, bytes_in, messages_in, changes)

    def _backlog_changes(self, name: str) -> dict[int, float]:
        def backlog(sample: Sample, segment_id: int) -> int | None:
            subscription = sample.stats.subscriptions.get(name)
            return subscription.backlog_of(segment_id) if subscription else None

        return self._rates(self._samples[-1].stats.segments, backlog, may_fall=True)

    def _rates(
        self,
        segment_ids: Iterable[int],
        figure: Callable[[Sample, int], int | None],
        *,
        may_fall: bool = False,
    ) -> dict[int, float]:
        rates = {}
        for n in segment_ids:
            if figure(self._samples[-1], n) is None:
                continue
            change = seconds = 0.0
            for before, after in pairwise(self._samples):
                if n not in after.stats.segments:
                    continue
                # A new segment has begun at 0. If it were left out, a backlog would seem to shrink
                # at each split, when it has only moved on to the children.
                first = figure(before, n) if n in before.stats.segments else 0
                last = figure(after, n)
                if first is not None and last is not None and (may_fall or last >= first):
                    change += last - first
                    began = before.readings.get(n, Reading(before.time))
                    seconds += after.readings[n].time - began.time
            if seconds:
                rates[n] = change / seconds
        return rates
