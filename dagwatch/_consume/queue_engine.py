"""A queue consumer reads every segment that has not ended, sealed ones too, side by side."""

from .._link.timers import Timer
from .._watch.layout_session import LayoutSession
from .claim import BY_MESSAGE, Claim
from .options import SubscriptionOptions
from .subscription_engine import SubscriptionEngine
from .subscription_feed import SubscriptionFeed

# A broker that crashes may forget a segment's last acks, and would then keep it for ever.
_REVISIT_SECONDS = 300


class QueueEngine(SubscriptionEngine):
    mode = "queue"
    usual_claim = BY_MESSAGE

    def __init__(self, watch: LayoutSession, options: SubscriptionOptions) -> None:
        super().__init__(watch, options)
        self._revisited: set[int] = set()
        self._timer = Timer()

    def stop(self) -> None:
        super().stop()
        self._timer.cancel()

    def feed_changed(self, feed: SubscriptionFeed) -> None:
        if feed.is_finished and feed.claim is not None:
            feed.drop()
            if not self._timer.pending:
                timers = self._watch.supervisor.timers
                self._timer = timers.call_later(_REVISIT_SECONDS, self._revisit)

    def _revisit(self) -> None:
        self._revisited &= self.feeds.keys()
        for number, feed in self.feeds.items():
            if feed.is_finished:
                feed.is_finished = False
                self._revisited.add(number)
        self._reconcile()

    def _claims(self) -> dict[int, Claim]:
        # Until its end, since the messages of a consumer that leaves come back there.
        return {number: BY_MESSAGE for number, feed in self.feeds.items() if not feed.is_finished}

    def _misses(self, feed: SubscriptionFeed) -> bool:
        return not (feed.is_finished or feed.segment.id in self._revisited)
