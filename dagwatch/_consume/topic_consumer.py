"""A consumer's part for one topic: it follows the layout, with a consumer for each segment.

    DagWatch --layout--> TopicConsumer --starts and stops--> SegmentConsumer --entries--> Inbox
                              |
                              +--asks which segments to read--> Assignment

A segment consumer is made when a layout first lists its segment, and is kept until the segment is
pruned, whether or not it is being read. So it also remembers that its segment is finished.

The subclasses differ in who keeps the position: the broker (`SubscribedTopic`), or the caller
(`TopicReader`, in `dagwatch/_checkpoint`). There, a `GroupReader` has segment consumers only for
what it is reading, since the group's store remembers the rest.
"""

import enum
from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

from .._model.errors import DagwatchError, TopicReplacedError
from .._model.layout import Layout
from .._model.names import TopicName
from .._net.timers import Timer
from .._session.pool import ConnectionPool
from .._session.status import Status
from .._topic.dag_watch import DagWatch
from .flow import Budget
from .handed_out import HandedOut
from .inbox import Inbox
from .losses import PRUNED, LossReporter
from .options import ConsumerOptions
from .segment_consumer import ConsumerContext, SegmentConsumer
from .topic_counts import TopicCounts
from .writer_schemas import WriterSchemas

SegmentT = TypeVar("SegmentT", bound=SegmentConsumer)

# Bounds the work that a layout with an absurdly high segment id can cause.
MAX_UNSEEN_IDS = 65536


class SharedParts(NamedTuple):
    """What a consumer owns, and all of its topics use."""

    pool: ConnectionPool
    status: Status
    options: ConsumerOptions
    inbox: Inbox
    budget: Budget
    handed_out: HandedOut


class TopicState(enum.Enum):
    """Whether a topic consumer may hold segments: ACTIVE <-> EVICTED, and from both to STOPPED."""

    ACTIVE = enum.auto()
    EVICTED = enum.auto()  # by `max_poll_interval`, until the application's next receive
    STOPPED = enum.auto()


class TopicConsumer(ABC, Generic[SegmentT]):
    """Owns a topic's DAG watch and its segment consumers, and reports segments that are lost.

    Unless it is given a `status` of its own, its sessions report to the consumer's.
    """

    def __init__(
        self,
        shared: SharedParts,
        name: TopicName,
        *,
        create: bool,
        status: Status | None = None,
        counts: TopicCounts | None = None,
    ) -> None:
        self.name, self.status = str(name), status or shared.status
        self.watch = DagWatch(shared.pool, self.status, name, create=create, on_layout=self._follow)
        self.inbox = shared.inbox
        self.counts = counts or TopicCounts()
        self.losses = LossReporter(self.status, shared.inbox, shared.options, self.counts)
        self.handlers = self.counts.handlers
        self.segment_consumers: dict[int, SegmentT] = {}  # by segment id
        # The layout that the segment consumers go by. It is None until reading begins, although
        # the watch has one sooner.
        self.layout: Layout | None = None
        self.state = TopicState.ACTIVE
        self.is_exhausted = False  # it was to stop at an end, and no more messages will arrive
        self._consumer_status = shared.status
        schema = shared.options.schema
        self._writer_schemas = None if schema is None else WriterSchemas(self.watch, schema)
        self._context = ConsumerContext(
            self.watch,
            shared.inbox,
            shared.budget,
            self.losses,
            self.counts.reads,
            self.handlers,
            shared.handed_out,
            shared.options,
            self._writer_schemas,
        )
        self._reconcile_timer = Timer()

    # What each subclass supplies.

    @abstractmethod
    def reconcile(self) -> None:
        """Ask the assignment which segments to read now, and make that so."""

    @abstractmethod
    def _adopt(self, layout: Layout) -> None:
        """Add a consumer for each new segment, tell those of sealed segments, and reconcile."""

    @abstractmethod
    def _on_pruned(self, segment_id: int) -> None:
        """Deal with the consumer of a segment that the layout no longer lists."""

    @abstractmethod
    def _stop_reading(self) -> None:
        """Enter the state STOPPED, and close every segment consumer at once."""

    @abstractmethod
    def _explain_stall(self) -> str | None:
        """Why some or all segments deliver nothing, if there is a reason."""

    def take_final_error(self) -> DagwatchError | None:
        """The error to raise before the end of an exhausted topic. It is returned only once."""
        return None

    # The common part.

    @property
    def waiting_for(self) -> str | None:
        """This topic's sentence for `statistics().waiting_for`."""
        segment_consumers = self.segment_consumers.values()
        for segment_consumer in segment_consumers:
            if segment_consumer.held_at is not None:
                return str(segment_consumer.held_at)
        if self._writer_schemas and (reason := self._writer_schemas.explain()):
            return reason
        if reason := self._explain_stall():
            return reason
        if any(each.prefetch.is_full for each in segment_consumers):
            return "the buffer is full, and waits for the application to receive"
        return None

    def reconcile_soon(self) -> None:
        """Reconcile in a moment. This is for callbacks that may run inside `reconcile` itself."""
        if not self._reconcile_timer.pending:
            self._reconcile_timer = self.watch.pool.timers.call_later(0, self.reconcile)

    def stop(self) -> None:
        """Close every session of this topic, without waiting. It may be repeated."""
        self._stop_reading()
        if self._writer_schemas:
            self._writer_schemas.stop()
        self.watch.stop()

    def _follow(self, layout: Layout) -> None:
        earlier = self.layout
        if earlier is None:
            return
        if layout.changes_since(earlier).replaced:
            message = f"{layout.topic} was deleted and created again; open a new consumer"
            self.status.fail(TopicReplacedError(message))
            return
        self.layout = layout
        for segment_id in [each for each in self.segment_consumers if each not in layout.segments]:
            self._on_pruned(segment_id)
            self.losses.forget(segment_id)
        self._report_unseen(max(earlier.segments), layout)
        self._adopt(layout)

    def _report_unseen(self, highest_known: int, layout: Layout) -> None:
        # Ids are consecutive, so a hole is a segment that came and went while we were cut off.
        first = highest_known + 1
        for segment_id in range(first, min(max(layout.segments), first + MAX_UNSEEN_IDS)):
            if segment_id not in layout.segments:
                self._report_pruned(segment_id)

    def _report_pruned(self, segment_id: int) -> None:
        self.losses.report_gap(self.losses.describe_gap(segment_id, PRUNED, certain=False))
