"""What a consumer counts for each topic, and the sums, which do not fall when a topic leaves."""

import weakref
from collections import Counter
from collections.abc import Collection
from typing import Any

from .handler_statistics import HandlerStatistics
from .received_entry import ReadStatistics


class TopicCounts:
    """The counters of one topic. They go on if the topic fails and is opened again."""

    def __init__(self) -> None:
        self.reads, self.handlers = ReadStatistics(), HandlerStatistics()
        self.gaps = self.corrupt_entries = self.evictions = 0


class Totals:
    """Adds up the counters of topics, together with those of the topics that have left."""

    def __init__(self) -> None:
        self._of_left: Counter[str] = Counter()
        self._read_sizes: Counter[int] = Counter()
        # A handler may outlast its topic. Its message keeps the topic's counts alive, so what the
        # handlers have done is final only once those are gone.
        self._unsettled: list[tuple[weakref.ref[TopicCounts], HandlerStatistics]] = []

    def keep(self, counts: TopicCounts) -> None:
        """Take over the counts of a topic that is no longer read."""
        self._of_left.update(_of_reading(counts))
        self._read_sizes.update(counts.reads.sizes)
        earlier, self._unsettled = self._unsettled, [(weakref.ref(counts), counts.handlers)]
        for reference, handlers in earlier:
            if reference() is None:
                self._of_left.update(_of_handling(handlers))
            else:
                self._unsettled.append((reference, handlers))

    def with_those_of(self, topics: Collection[TopicCounts]) -> dict[str, Any]:
        """The sums, as fields of `ConsumerStatistics`."""
        sums, sizes = self._of_left.copy(), self._read_sizes.copy()
        for counts in topics or [TopicCounts()]:  # so that every field is there
            sums.update(_of_reading(counts) | _of_handling(counts.handlers))
            sizes.update(counts.reads.sizes)
        for _, handlers in self._unsettled:
            sums.update(_of_handling(handlers))
        return {**sums, "read_sizes": dict(sorted(sizes.items()))}


def _of_reading(counts: TopicCounts) -> dict[str, int]:
    return {
        "gaps": counts.gaps,
        "corrupt_entries": counts.corrupt_entries,
        "bytes_read": counts.reads.bytes,
        "reads_cut_short": counts.reads.cut_short,
        "storage_errors": counts.reads.storage_errors,
    }


def _of_handling(handlers: HandlerStatistics) -> dict[str, int]:
    return {
        "handled": handlers.handled,
        "handler_failures": handlers.failures,
        "dead_letters": handlers.dead_letters,
    }
