"""A queue consumer reads every segment that has not ended, sealed ones too, side by side.

A segment that has ended can get a backlog again: from an operator's seek, or from a broker that
crashes and forgets its last acks. Nobody is told, so the consumer revisits those now and then.
"""

from .._net.timers import Timer
from .._topic.dag_watch import DagWatch
from .options import SubscriptionOptions
from .seek_guard import SEEK_SECONDS, SLOW_SEEK_SECONDS
from .subscribed_segment import SubscribedSegment
from .subscription_engine import SubscriptionEngine
from .subscription_type import SHARED, SubscriptionType

_REVISIT_SECONDS = 300


class QueueEngine(SubscriptionEngine):
    mode = "queue"
    usual_claim = SHARED

    def __init__(self, watch: DagWatch, options: SubscriptionOptions) -> None:
        super().__init__(watch, options)
        self._attached_before: set[int] = set()
        self._revisiting: set[int] = set()
        self._held_no_segment = False
        self._timer = Timer()

    def stop(self) -> None:
        super().stop()
        self._timer.cancel()

    def feed_attached(self, feed: SubscribedSegment) -> None:
        number = feed.segment.id
        # A seek closes the consumers of all segments, or may have come while none was attached.
        may_follow_a_seek = number in self._attached_before or self._held_no_segment
        if may_follow_a_seek and number not in self._revisiting:
            self._held_no_segment = False
            self._revisit_after(SEEK_SECONDS, SLOW_SEEK_SECONDS)
        self._attached_before.add(number)

    def feed_changed(self, feed: SubscribedSegment) -> None:
        if feed.is_drained:
            self._revisiting.discard(feed.segment.id)
            feed.drop()
            if not any(other.is_attached for other in reversed(self.feeds.values())):
                self._held_no_segment = True
            if not (self._timer.pending or self.is_leaving):
                self._revisit_after(_REVISIT_SECONDS)

    def _revisit_after(self, delay: float, *later: float) -> None:
        def revisit() -> None:
            self._attached_before &= self.feeds.keys()
            self._revisiting = {number for number, feed in self.feeds.items() if feed.is_finished}
            if later:
                self._revisit_after(*later)
            self._reconcile()

        self._timer.cancel()
        self._timer = self._watch.pool.timers.call_later(delay, revisit)

    def _claims(self) -> dict[int, SubscriptionType]:
        # Until its end, since the messages of a consumer that leaves come back there.
        unfinished = {number for number, feed in self.feeds.items() if not feed.is_finished}
        return dict.fromkeys(unfinished | self._revisiting, SHARED)
