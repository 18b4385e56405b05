"""An exclusive producer's hold on its whole topic, and how that passes to new segments.

A producer that is fenced is not told, so it may see a split and believe the children to be its own.
Therefore each segment that is sealed is first asked for its epoch, and the children wait for that.
A higher epoch shows that there was a successor.

Anyone may attach to a child meanwhile. A producer that has just held the whole topic evicts them,
unless it meets another exclusive dagwatch producer: that one cannot be an old holder, by the rule
above, so it is a successor.
"""

import math
from typing import Protocol

import trio

from ..._model.errors import BrokerError, DagwatchError, ProducerFencedError
from ..._model.layout import Layout, Segment
from ..._topic.dag_watch import DagWatch
from ..options import ProducerOptions
from .survey import Survey

# The least by which a dagwatch producer raises the epoch. Other clients raise it by 1.
EPOCH_STEP = 1000
# For how long after it last had every segment a producer may evict others from a new one.
_INHERITS_SECONDS = 10.0


class ClaimedSegment(Protocol):
    """What a claim uses of an `ExclusiveSegmentProducer`, which explains each of these."""

    has_held: bool
    is_attached: bool
    was_closed_by_broker: bool

    def take(self) -> None: ...

    def give_back(self) -> None: ...


class Claim:
    """What the segments of one exclusive producer share."""

    def __init__(self, watch: DagWatch, options: ProducerOptions) -> None:
        self.watch, self.options = watch, options
        self.epoch = 0
        # A broker closes the whole connection at a fenced producer's send, so it shares none.
        self.slot = watch.pool.slots.take_own()
        self.won = trio.Event()  # set once it has had all segments, after which a refusal is final
        self.refusal: DagwatchError | None = None  # of a segment, before that
        self.segments: dict[int, ClaimedSegment] = {}  # the active ones
        self._layout: Layout | None = None
        self._incomplete_since: float | None = None
        self._checks: dict[Survey, None] = {}  # of sealed segments
        self._untaken: dict[int, ClaimedSegment] = {}  # the new segments that wait for those

    @property
    def inherits(self) -> bool:
        """Whether it held the topic a moment ago, so that a new segment is rightfully its own."""
        since = self._incomplete_since
        return self.won.is_set() and (
            since is None or trio.current_time() - since < _INHERITS_SECONDS
        )

    def add(self, number: int, segment: ClaimedSegment) -> None:
        """Note a new active segment. While the producer opens, it is for `Opening` to take it."""
        self.segments[number] = segment
        self.note_detached()
        if self.won.is_set():
            self._untaken[number] = segment
            self._take_new_segments()

    def remove(self, number: int, segment: ClaimedSegment) -> None:
        if self.segments.get(number) is segment:  # a topic that is created again reuses the numbers
            del self.segments[number]
            self._untaken.pop(number, None)

    def note_attached(self) -> None:
        if all(segment.is_attached for segment in self.segments.values()):
            self._incomplete_since = None

    def note_detached(self) -> None:
        if self._incomplete_since is None:
            self._incomplete_since = trio.current_time()

    def follow(self, layout: Layout) -> None:
        """Check the segments that a layout has sealed. It must come before `add` and `remove`."""
        earlier, self._layout = self._layout, layout
        if earlier is None or not self.won.is_set():
            return
        change = layout.changes_since(earlier)
        if any(not segment.sealed for segment in change.removed):
            self._incomplete_since = -math.inf  # what became of those cannot be known
        if change.replaced:
            self._stop_checks()
        for segment in change.sealed:
            self._check(segment)

    def lose(self, refusal: DagwatchError) -> None:
        """Stop the producer for good, since a broker has refused it in favour of another."""
        assert isinstance(refusal, BrokerError)
        self._fail(str(refusal), refusal.reason)

    def stop(self) -> None:
        self._untaken.clear()
        self._stop_checks()

    def _check(self, sealed: Segment) -> None:
        def on_end() -> None:
            del self._checks[survey]
            rise = survey.finding.epoch - self.epoch
            held_to_the_end = ours is not None and ours.was_closed_by_broker
            # A seal gives another client's waiter its turn, which raises the epoch and then fails.
            if rise >= (EPOCH_STEP if held_to_the_end else 1):
                reason = f"{survey.about} was sealed with the epoch of a later producer"
                self._fail(reason, reason)
                return
            if ours is not None and ours.has_held and rise < 0 and not held_to_the_end:
                self._incomplete_since = -math.inf  # it gave no answer, so a successor is possible
            self._take_new_segments()

        ours = self.segments.get(sealed.id)
        survey = Survey(self.watch, sealed, self.options, self.slot, on_end)
        self._checks[survey] = None
        survey.start()

    def _take_new_segments(self) -> None:
        while self._untaken and not self._checks:
            self._untaken.pop(next(iter(self._untaken))).take()

    def _stop_checks(self) -> None:
        while self._checks:
            self._checks.popitem()[0].stop()

    def _fail(self, cause: str, reason: str) -> None:
        status = self.watch.status
        message = f"this producer has lost {status.topic} to another, and can send no more: {cause}"
        status.fail(fenced_error(message, reason))


def fenced_error(message: str, reason: str) -> ProducerFencedError:
    return ProducerFencedError(message, code="ProducerFenced", reason=reason, retryable=False)
