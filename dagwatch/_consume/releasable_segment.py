"""When a queue or stream consumer holds a segment, and how it hands that over to another.

The topic's consumer says with `want` how the segment should be subscribed to, or that it should not
be. `step` then moves it there, and is run again whenever something that it waits for has happened:

    IDLE --a type is wanted--> HOLDING --another, or none, is wanted--> RELEASING
      ^                                                                     |
      |                                         all is acked and confirmed  |
      +------the broker has answered the close------ CLOSING <--------------+

A lost connection changes none of this: the session attaches again, while HOLDING to fetch and while
RELEASING only to deliver its acks.

A hand-over must keep each key in order, and the broker's only fence is that it refuses a SUBSCRIBE
that conflicts with a consumer that is attached. So the old owner stays attached for as long as the
application has any of its messages. It first stops handing out, then waits for the acks of what it
has handed out and for their receipts, and only then closes. The new owner is refused until then,
and keeps trying. A release that has begun runs to its end, even if the segment is wanted again.
Only `release_now` and `drop` do not wait for the application. An ack that comes after `release_now`
leads from IDLE straight to RELEASING, and is lost only if the broker refuses that attachment.
"""

import enum
from abc import abstractmethod

from .._model.layout import Segment
from .._net.timers import Timer
from .acks import AckTracker
from .segment_consumer import ConsumerContext, SegmentConsumer
from .subscription_type import SubscriptionType


class Phase(enum.Enum):
    """Where a segment is in the cycle at the top of this module."""

    IDLE = enum.auto()
    HOLDING = enum.auto()
    RELEASING = enum.auto()
    CLOSING = enum.auto()


class Progress(enum.Enum):
    """Whether a segment has been seen to end: to be sealed, with all of it acknowledged."""

    UNFINISHED = enum.auto()  # no end was seen, or an entry has come since
    DRAINED = enum.auto()  # the end was seen in the present attachment
    FINISHED = enum.auto()  # it was seen in an earlier one, so a seek may have undone it unnoticed


class ReleasableSegment(SegmentConsumer):
    """The part of a `SubscribedSegment` that goes through the phases."""

    def __init__(self, context: ConsumerContext, segment: Segment, *, ordered: bool) -> None:
        super().__init__(context, segment, ordered=ordered)
        self.phase = Phase.IDLE
        self.progress = Progress.UNFINISHED
        self.subscription_type: SubscriptionType | None = None  # only while HOLDING or RELEASING
        self.acks = AckTracker()
        self._wanted: SubscriptionType | None = None
        self._type_before_eviction: SubscriptionType | None = None
        self._unanswered_closes = 0
        self._step_timer = Timer()

    @abstractmethod
    def _on_changed(self) -> None:
        """Tell the topic's consumer that the phase, the progress or the attachment may differ."""

    @abstractmethod
    def _on_acks_lost(self, why: str) -> None:
        """Tell the topic's consumer that some acks were given up."""

    @abstractmethod
    def _awaits_a_transaction(self) -> bool:
        """Whether one that has yet to end keeps it from being handed over."""

    @abstractmethod
    def _must_stay_closed(self) -> bool:
        """Whether it may not subscribe for now, although it is wanted."""

    @property
    def is_idle(self) -> bool:
        return self.phase is Phase.IDLE

    @property
    def is_releasing(self) -> bool:
        return self.phase is Phase.RELEASING

    @property
    def is_finished(self) -> bool:
        """Whether its end has been seen, in this attachment or an earlier one."""
        return self.progress is not Progress.UNFINISHED

    @property
    def is_drained(self) -> bool:
        """Whether its end has been seen in the present attachment."""
        return self.progress is Progress.DRAINED

    @property
    def is_awaited(self) -> bool:
        """Whether its next owner or its children wait for its acks."""
        return self.is_releasing or self.is_sealed

    def want(self, subscription_type: SubscriptionType | None) -> None:
        """Hold the segment with that type from now on, or with None, hand it over."""
        self._wanted = subscription_type
        self.step()

    def drop(self) -> None:
        """Close it at once, and give up the acks that are not confirmed."""
        self._wanted = self._type_before_eviction = None
        self._close()
        self._abandon_acks()

    def step(self) -> None:
        """Make every transition that is possible now."""
        if self.phase is Phase.HOLDING and self.subscription_type != self._wanted:
            self._begin_release()
        if self.is_releasing:
            self.send_acks()
            is_settled = not self.acks.outstanding and self.acks.all_confirmed
            if self.is_finished or (is_settled and not self._awaits_a_transaction()):
                self._close()
        if self.subscription_type is None and self._wanted is None:
            self._deliver_late_acks()
        self._on_changed()
        if self.is_idle and self._wanted is not None and not self._must_stay_closed():
            self.phase, self.subscription_type = Phase.HOLDING, self._wanted
            self.start()
            self._update_budget()

    def _begin_release(self) -> None:
        self.phase = Phase.RELEASING
        self._discard()

    def hand_over(self) -> None:
        """Release it in good order although it is still wanted, and then subscribe anew."""
        if self.phase is Phase.HOLDING:
            self._begin_release()
            self.step()

    def close_until_wanted(self) -> None:
        """Close it at once, but keep its acks for when it subscribes again."""
        self.send_acks()
        self._close()

    def _step_soon(self) -> None:
        if not self._step_timer.pending:
            self._step_timer = self.pool.timers.call_later(0, self.step)

    def _close(self) -> None:
        # If it is attached, `stop` calls `detach`, which sends the close and makes it CLOSING.
        self.phase = Phase.CLOSING if self._unanswered_closes else Phase.IDLE
        self.subscription_type = None
        if self.is_drained:
            self.progress = Progress.FINISHED
        self.stop()

    def _note_closing(self) -> None:
        """An attachment is ending, and `_on_closed` will follow."""
        self._unanswered_closes += 1
        if self.is_idle:
            self.phase = Phase.CLOSING
        if self.is_drained:
            self.progress = Progress.FINISHED

    def _on_closed(self) -> None:
        self._unanswered_closes -= 1
        if self.phase is Phase.CLOSING:
            if not self._unanswered_closes:
                self.phase = Phase.IDLE
            self._step_soon()

    def _update_budget(self) -> None:
        """Take a share of the budget only while there is something to read."""
        self.prefetch.expects_nothing = self.is_finished
        if self.is_finished or self.subscription_type is None:
            self.context.budget.leave(self.prefetch)
        else:
            self.context.budget.segments.add(self.prefetch)

    def _deliver_late_acks(self) -> None:
        """Attach only to send the acks that no attachment would carry, or else give them up.

        Work that was finished after an eviction must count, or a slow job would run for ever.
        """
        if self._type_before_eviction is None or self.acks.all_confirmed or self.is_finished:
            self._abandon_acks()
        elif self.is_idle:
            self.phase, self.subscription_type = Phase.RELEASING, self._type_before_eviction
            self.start()

    def _abandon_acks(self) -> None:
        if not (self.acks.all_confirmed or self.is_finished):
            self._on_acks_lost("it no longer holds their segment")
        self.acks.abandon()
