"""A subscription's hold on one segment, and the hand-over that ends it.

    idle -> holding a claim -> releasing -> closing -> idle

The broker's only fence is that it refuses a claim that conflicts with one in place. So a feed that
releases first stops handing out, then waits for the acks of all that the application has, and for
their receipts, and only then closes. A release that has begun always runs to its end.
"""

from typing import Protocol

from .._link.connection import Connection
from .._link.session import Verdict
from .._link.timers import Timer
from .._model.errors import DagwatchError
from .._model.layout import Segment
from .._model.message import Message
from .._protocol import schema
from .._protocol.codes import InitialPosition, ServerError
from .._protocol.refusals import has_code
from .._watch.readers import lacks_a_beginning
from .acking_feed import AckingFeed
from .acks import Record
from .arrival import Arrival
from .claim import BY_MESSAGE, Claim
from .feed import Commons
from .options import SubscriptionOptions


class Holder(Protocol):
    """The engine, as its feeds see it."""

    @property
    def options(self) -> SubscriptionOptions: ...

    def feed_changed(self, feed: "SubscriptionFeed") -> None: ...

    def note_lost_acks(self, feed: "SubscriptionFeed", why: str) -> None: ...


class SubscriptionFeed(AckingFeed):
    def __init__(
        self, commons: Commons, segment: Segment, holder: Holder, *, ordered: bool
    ) -> None:
        super().__init__(commons, segment, ordered=ordered)
        self.holder = holder
        self.claim: Claim | None = None
        self.is_releasing = self.is_finished = False
        self.obstacle: DagwatchError | None = None  # the refusal, while another consumer has it
        self._wanted: Claim | None = None
        self._has_cursor = False
        self._unanswered_closes = 0
        self._step_timer = Timer()

    @property
    def is_idle(self) -> bool:
        return self.claim is None and not self._unanswered_closes

    @property
    def is_delivering(self) -> bool:
        return self.claim is not None and not self.is_releasing

    @property
    def is_awaited(self) -> bool:
        return self.is_releasing or self.is_sealed

    def want(self, claim: Claim | None) -> None:
        self._wanted = claim
        self._step()

    def recall(self) -> None:
        """Release without waiting for the application."""
        self._discard()
        recalled = self.acks.recall_all()
        if self.claim == BY_MESSAGE:  # a close alone would not raise their redelivery counts
            self.redeliver(recalled)
        self.is_releasing = self.claim is not None
        self.want(None)

    def drop(self) -> None:
        """Let go at once."""
        self._wanted = None
        self._let_go()
        self._abandon_acks()

    def take_back(self, message: Message) -> None:
        super().take_back(message)
        if self.is_releasing:
            self._step_soon()

    def detach(self, connection: Connection) -> None:
        self._unanswered_closes += 1
        super().detach(connection)

    def classify(self, error: DagwatchError) -> Verdict:
        taken = has_code(error, ServerError.ConsumerBusy, ServerError.ConsumerAssignError)
        if taken and self.is_releasing:
            # It only came back to deliver acks, and the next owner has been quicker.
            self._let_go()
            self._step_soon()
            return Verdict.FINISHED
        if taken and self._ordered:
            self.obstacle, self._has_cursor = error, True
            self._step_soon()
            return Verdict.WAIT
        return super().classify(error)

    async def _subscribe(self, connection: Connection) -> None:
        assert self.claim is not None
        # Latest, the broker's default, would skip what a child received before we learnt of it.
        start = InitialPosition.EARLIEST
        if self.is_sealed and not self._has_cursor and await lacks_a_beginning(self, connection):
            start = InitialPosition.LATEST
        command = self.claim.subscribe(self, self._consumer_id, self.holder.options, start)
        await connection.call(command, self.about, schema.Success)
        self._has_cursor, self.obstacle = True, None
        self.attached()
        # Acks go before permits, or their messages would be delivered again.
        self.send_acks()
        if not self.is_releasing:
            self._fetch()
        self.holder.feed_changed(self)

    def _step(self) -> None:
        if self.claim is not None and self.claim != self._wanted and not self.is_releasing:
            self.is_releasing = True
            self._discard()
        if self.is_releasing:
            self.send_acks()
            if self.is_finished or (not self.acks.out and self.acks.all_confirmed):
                self._let_go()
        if self.claim is None and self._wanted is None:
            self._abandon_acks()
        self.holder.feed_changed(self)
        if self.is_idle and self._wanted is not None:
            self.claim = self._wanted
            self.prefetch.is_shared = self.claim.is_shared
            self.start()

    def _step_soon(self) -> None:
        if not self._step_timer.pending:
            self._step_timer = self.supervisor.timers.call_later(0, self._step)

    def _let_go(self) -> None:
        self.claim = self.obstacle = self.held_at = None
        self.is_releasing = False
        self.stop()

    def _abandon_acks(self) -> None:
        if not (self.acks.all_confirmed or self.is_finished):
            self.holder.note_lost_acks(self, "it no longer holds their segment")
        self.acks.abandon()

    def _queue_ack(self, record: Record) -> None:
        super()._queue_ack(record)
        if self.claim is None and self._wanted is None:
            self._abandon_acks()

    def _on_acks_confirmed(self) -> None:
        if self.is_releasing:
            self._step()

    def _on_acks_given_up(self) -> None:
        self.holder.note_lost_acks(self, "the broker keeps refusing them")
        self._step_soon()

    def _on_closed(self) -> None:
        self._unanswered_closes -= 1
        if self.claim is None:
            self._step_soon()

    def _on_arrival(self, arrival: Arrival) -> None:
        if self.is_finished:  # a broker that crashed has forgotten its last acks
            self.is_finished = False
            self._step_soon()
        super()._on_arrival(arrival)

    def _on_end(self) -> None:
        self.is_finished = True
        self._step()
