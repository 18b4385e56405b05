"""A queue consumer reads every segment that has not ended, sealed ones too, side by side."""

from .claim import BY_MESSAGE, Claim
from .subscription_engine import SubscriptionEngine
from .subscription_feed import SubscriptionFeed


class QueueEngine(SubscriptionEngine):
    mode = "queue"
    usual_claim = BY_MESSAGE

    def feed_changed(self, feed: SubscriptionFeed) -> None:
        if feed.is_finished and feed.claim is not None:
            feed.drop()

    def _claims(self) -> dict[int, Claim]:
        # Until its end, since the messages of a consumer that leaves come back there.
        return {number: BY_MESSAGE for number, feed in self.feeds.items() if not feed.is_finished}
