"""Finds out why a broker sends a consumer nothing although it has permits.

A broker that applies a limit on unacknowledged messages, or a dispatch rate, says nothing of it.
Only its statistics of the consumer tell. So when a segment has made no progress for a while, the
consumer asks for those, and the answer becomes `waiting_for` in its own statistics. It counts
for `stalled_for` too, unless the backlog may just be with other consumers.
"""

from functools import partial
from typing import TYPE_CHECKING

from .._model.errors import DagwatchError
from .._net.timers import Timer
from .._protocol import schema

if TYPE_CHECKING:
    from .subscribed_segment import SubscribedSegment

# The question is asked no more often than this, because Pulsar 5.0.1 drops the whole connection if
# it comes just as the broker closes that consumer.
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 1.0, 30.0
_HIDDEN_INTERVAL_SECONDS = 4.0  # while a dead consumer's transaction may be hiding messages


class ThrottleCheck:
    """Asks the broker about a segment that has been idle, and ever more rarely if that lasts."""

    def __init__(self, consumer: "SubscribedSegment") -> None:
        self._consumer = consumer
        self._reason: str | None = None
        self._is_certain = False
        self._last_progress = self._progress()
        self._interval = _MIN_INTERVAL_SECONDS
        self._timer = Timer()

    @property
    def reason(self) -> str | None:
        """Why nothing comes, if the broker has told since the last entry or ack."""
        return self._reason if self._last_progress == self._progress() else None

    @property
    def certain_reason(self) -> str | None:
        """The reason, if the entries that do not come are certainly this consumer's to read."""
        return self.reason if self._reason and self._is_certain else None

    def start(self) -> None:
        self.stop()
        self._check_after(_MIN_INTERVAL_SECONDS)

    def stop(self) -> None:
        self._reason = None
        self._timer.cancel()

    def note_entry(self) -> None:
        if self._interval > _MIN_INTERVAL_SECONDS:
            self.start()

    def _progress(self) -> tuple[object, int]:
        """A value that changes with every entry and every ack."""
        return self._consumer.last_received, self._consumer.acks.resolved

    def _check_after(self, interval: float) -> None:
        self._interval = interval
        self._timer = self._consumer.pool.timers.call_later(interval, self._check)

    def _check(self) -> None:
        consumer, progress = self._consumer, self._progress()
        has_moved, self._last_progress = progress != self._last_progress, progress
        if has_moved:
            self._reason = None
        # With nothing unacknowledged here, only other consumers can have reached a limit. That is
        # far less likely than an idle topic, so it is asked only at the longest interval.
        is_due = consumer.acks.outstanding > 0 or self._interval >= _MAX_INTERVAL_SECONDS
        longer = min(2 * self._interval, _MAX_INTERVAL_SECONDS)
        if consumer.hidden.may_exist and consumer.awaits_the_broker:
            is_due, longer = True, min(longer, _HIDDEN_INTERVAL_SECONDS)
        self._check_after(_MIN_INTERVAL_SECONDS if has_moved else longer)
        connection = consumer.connection
        if is_due and not has_moved and consumer.awaits_entries and connection is not None:
            question = schema.ConsumerStats(consumer_id=consumer.consumer_id)
            on_reply = partial(self._on_reply, progress)
            consumer.request(
                connection, question, schema.ConsumerStatsResponse, on_reply, self._on_error
            )

    def _on_reply(self, progress: object, reply: schema.ConsumerStatsResponse) -> None:
        consumer, self._reason = self._consumer, None
        if progress != self._progress():
            return
        self._is_certain = reply.blockedConsumerOnUnackedMsgs or not (
            consumer.prefetch.is_shared or consumer.held_at
        )
        ours = consumer.acks.unsettled_entries + consumer.chunks.assembly.chunk_count
        if reply.blockedConsumerOnUnackedMsgs:
            self._reason = (
                f"segment {consumer.segment.id} waits for acks: with {reply.unackedMessages:,} "
                "unacknowledged messages it is at the policy maxUnackedMessagesPerConsumer"
            )
        elif (entries := reply.msgBacklog - ours) > 0:
            self._reason = (
                f"the backlog of segment {consumer.segment.id} ({entries:,}, in entries) is with "
                "other consumers or not yet due, or else held back by an open transaction, the "
                "policy maxUnackedMessagesPerSubscription or a dispatch rate"
            )
        if consumer.hidden.may_exist and consumer.awaits_the_broker and not ours:
            consumer.hidden.note_backlog(reply.msgBacklog)
        if self.certain_reason:
            consumer.status.wake()

    def _on_error(self, _: DagwatchError) -> None:
        """Ignore it. By default it would end the attachment, which an explanation is not worth."""
