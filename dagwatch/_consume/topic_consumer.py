"""What every kind of consumer does with a layout: it keeps a feed for each segment."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from .._model.errors import EndOfStream, TopicReplacedError
from .._model.layout import Layout
from .._topic.dag_watch import DagWatch
from .flow import Budget
from .inbox import Inbox
from .losses import PRUNED, Losses
from .options import ConsumerOptions
from .reads import Reads
from .segment_consumer import ConsumerContext, SegmentConsumer

SegmentT = TypeVar("SegmentT", bound=SegmentConsumer, covariant=True)

_MAX_UNSEEN_IDS = 65536


class TopicConsumer(ABC, Generic[SegmentT]):
    def __init__(self, watch: DagWatch, options: ConsumerOptions) -> None:
        self.inbox = Inbox(options.max_buffer_bytes, watch.status.wake)
        self.losses = Losses(watch.status, self.inbox, options)
        self.reads = Reads()
        self.feeds: dict[int, SegmentT] = {}
        self._watch, self._status = watch, watch.status
        budget = Budget(options.max_buffer_bytes)
        self._context = ConsumerContext(watch, self.inbox, budget, self.losses, self.reads)
        self._layout: Layout | None = None

    @property
    def buffered_bytes(self) -> int:
        return self.inbox.ready_bytes + self._context.budget.used

    @property
    def has_begun(self) -> bool:
        return self._layout is not None

    @property
    def unacked(self) -> int:
        return 0

    @property
    def waiting_for(self) -> str | None:
        for feed in self.feeds.values():
            if feed.held_at is not None:
                return str(feed.held_at)
        if reason := self._explain_stall():
            return reason
        if any(feed.prefetch.is_full for feed in self.feeds.values()):
            return "the buffer is full, and waits for the application to receive"
        return None

    @property
    def is_exhausted(self) -> bool:
        """Whether nothing more will arrive."""
        return False

    def conclude(self) -> None:
        """All has been handed out. Raise EndOfStream, or first queue an error that comes before."""
        raise EndOfStream(f"{self._status.name} has reached the end that it was to stop at")

    def begin(self) -> None:
        """Start reading. Until now, layouts were of no concern."""
        assert self._watch.layout is not None
        self._layout = self._watch.layout
        self._adopt(self._layout)

    def follow(self, layout: Layout) -> None:
        earlier = self._layout
        if earlier is None:
            return
        if layout.changes_since(earlier).replaced:
            message = f"{layout.topic} was deleted and created again; open a new consumer"
            self._status.fail(TopicReplacedError(message))
            return
        self._layout = layout
        for segment_id in [number for number in self.feeds if number not in layout.segments]:
            self._on_pruned(segment_id)
            self.losses.forget(segment_id)
        self._report_unseen(max(earlier.segments), layout)
        self._adopt(layout)

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def _adopt(self, layout: Layout) -> None: ...

    @abstractmethod
    def _on_pruned(self, segment_id: int) -> None: ...

    @abstractmethod
    def _explain_stall(self) -> str | None: ...

    def _report_unseen(self, highest_known: int, layout: Layout) -> None:
        # Ids are consecutive, so a hole is a segment that came and went while we were cut off.
        first = highest_known + 1
        for segment_id in range(first, min(max(layout.segments), first + _MAX_UNSEEN_IDS)):
            if segment_id not in layout.segments:
                self._report_pruned(segment_id)

    def _report_pruned(self, segment_id: int) -> None:
        self.losses.report_gap(self.losses.describe_gap(segment_id, PRUNED, certain=False))
