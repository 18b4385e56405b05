"""Finds out why a broker sends a consumer nothing although it has permits.

A broker that applies a limit on unacknowledged messages, or a dispatch rate, says nothing of it.
Only its statistics of the consumer tell.
"""

from functools import partial

from .._model.errors import DagwatchError
from .._net.timers import Timer
from .._protocol import schema
from .acking_segment import AckingSegment

# Not more often, because Pulsar 5.0.1 drops the whole connection if the question comes just as it
# closes that consumer.
_SOON_SECONDS, _RARELY_SECONDS = 1.0, 30.0


class Withheld:
    """Asks about a feed when it has been idle for a while, and ever more rarely if that lasts."""

    def __init__(self, feed: AckingSegment) -> None:
        self._feed = feed
        self._reason: str | None = None
        self._state = self._present_state()
        self._timer = Timer()

    @property
    def reason(self) -> str | None:
        """It holds only until the next arrival or ack."""
        return self._reason if self._state == self._present_state() else None

    def start(self) -> None:
        self.stop()
        self._look_after(_SOON_SECONDS)

    def stop(self) -> None:
        self._reason = None
        self._timer.cancel()

    def note_arrival(self) -> None:
        if self._delay > _SOON_SECONDS:
            self.start()

    def _present_state(self) -> tuple[object, int]:
        return self._feed.last_arrival, self._feed.acks.returned

    def _look_after(self, delay: float) -> None:
        self._delay = delay
        self._timer = self._feed.pool.timers.call_later(delay, self._look)

    def _look(self) -> None:
        feed, state = self._feed, self._present_state()
        has_moved, self._state = state != self._state, state
        if has_moved:
            self._reason = None
        # With nothing unacknowledged, only other consumers can have reached a limit.
        is_due = feed.acks.out > 0 or self._delay >= _RARELY_SECONDS
        self._look_after(_SOON_SECONDS if has_moved else min(2 * self._delay, _RARELY_SECONDS))
        if is_due and not has_moved and feed.awaits_entries and feed.connection is not None:
            question = schema.ConsumerStats(consumer_id=feed.consumer_id)
            on_reply = partial(self._on_reply, state)
            feed.request(
                feed.connection, question, schema.ConsumerStatsResponse, on_reply, self._on_error
            )

    def _on_reply(self, state: object, reply: schema.ConsumerStatsResponse) -> None:
        feed, self._reason = self._feed, None
        if state != self._present_state():
            return
        if reply.blockedConsumerOnUnackedMsgs:
            self._reason = (
                f"segment {feed.segment.id} waits for acks: with {reply.unackedMessages:,} "
                "unacknowledged messages it is at the policy maxUnackedMessagesPerConsumer"
            )
        elif (entries := reply.msgBacklog - feed.acks.entries) > 0:
            self._reason = (
                f"the backlog of segment {feed.segment.id} ({entries:,}, in entries) is with other "
                "consumers or not yet due, or else held back by the policy "
                "maxUnackedMessagesPerSubscription or a dispatch rate"
            )

    def _on_error(self, _: DagwatchError) -> None:
        """An explanation is not worth a new attachment."""
