"""One segment of an exclusive producer: taking it, keeping it, and noticing its loss.

It always attaches with Exclusive, since ExclusiveWithFencing evicts the holder even if it is then
refused for its epoch. It evicts only once a refusal has shown that no successor is in the way:

    anyone                      while a producer opens with "fence"
    shared or foreign ones      on a new segment that the producer inherits (claim.py)
    this producer's own name    its old connection, which a broker counts for up to a minute
    a survey that does not end  the same, of another client

The eviction is done by a temporary producer. An evicted one stays until its writes are stored, and
a broker takes its leaving for that of the new holder, and admits shared producers beside that one.
"""

import copy
from collections.abc import Callable

import tenacity
import trio

from ..._model.errors import BrokerError, ConnectError, DagwatchError
from ..._model.layout import Segment
from ..._model.log import log
from ..._net.connection import Connection
from ..._net.timers import Timer
from ..._protocol import schema
from ..._protocol.codes import ProducerAccessMode
from ..._protocol.frames import Frame
from ..._protocol.refusals import exclusive_holder_in, is_fenced, is_terminated, newer_epoch_in
from ..._session.reconnect import Verdict
from ..._topic.dag_watch import LAYOUT_OVERDUE_SECONDS, DagWatch
from ..._topic.segment import SURVEYOR
from ..context import ProducerContext
from ..segment_producer import SegmentProducer
from .claim import Claim
from .names import is_dagwatch_holder
from .namesake import Namesake

_RETRY_SECONDS = 0.02


class ExclusiveSegmentProducer(SegmentProducer):
    """A segment's producer that attaches exclusively, and only when its claim says so."""

    def __init__(
        self,
        claim: Claim,
        watch: DagWatch,
        segment: Segment,
        context: ProducerContext,
        on_quiet: Callable[[], None],
    ) -> None:
        super().__init__(watch, segment, context, on_quiet)
        self.own_slot, self._claim = claim.slot, claim
        self.has_held = False  # whether the broker has accepted it under the claim's epoch
        # Whether its last attachment was ended with notice, which a fenced producer never gets.
        self.was_closed_by_broker = False
        self._termination: DagwatchError | None = None  # the refusal that has shown it sealed
        self._probe_timer = Timer()
        self._namesake = Namesake(watch)

    def start(self) -> None:
        self._claim.add(self.segment.id, self)

    def stop(self) -> None:
        self._claim.remove(self.segment.id, self)
        super().stop()

    def take(self) -> None:
        """Begin to attach."""
        super().start()

    def give_back(self) -> None:
        """Undo `take`, while the producer opens."""
        self.has_held = False
        super().stop()

    def attached(self) -> None:
        if not self.is_attached:
            super().attached()
            self._claim.note_attached()

    def restart(self, why: str) -> None:
        self._note_notice()
        super().restart(why)

    def detach(self, connection: Connection) -> None:
        self._probe_timer.cancel()
        self._claim.note_detached()
        self._namesake.note_end(connection, was_sending=bool(self.accumulator.in_flight))
        super().detach(connection)

    def classify(self, error: DagwatchError) -> Verdict:
        if is_terminated(error):
            self._termination = error
        if not is_fenced(error):
            return super().classify(error)
        if self._termination is not None:  # our own attempt has left it marked as held
            return super().classify(self._termination)
        if not self._claim.won.is_set():
            self._claim.refusal = error
            self.give_back()
        elif self._may_be_an_illusion(error):
            return Verdict.RETRY_QUIETLY
        else:
            self._claim.lose(error)
        return Verdict.FINISHED

    def _may_be_an_illusion(self, error: DagwatchError) -> bool:
        """Whether the holder that a refusal names may only have tried a segment that is sealed."""
        if exclusive_holder_in(error) is None or (self.has_held and not self.was_closed_by_broker):
            return False
        patience = LAYOUT_OVERDUE_SECONDS
        if self.segment._is_partition and not self.has_held:
            # An added partition has no parent that would stop an old holder. Its next probe does.
            patience += self.pool.settings.keepalive
        return not self.is_still_active(error, after=patience)

    def _on_frame(self, connection: Connection, frame: Frame) -> None:
        if isinstance(frame.command, schema.CloseProducer):  # the layout may have come first
            self._note_notice()
        super()._on_frame(connection, frame)

    def _note_notice(self) -> None:
        self.was_closed_by_broker = True
        self._namesake.note_gone()

    async def _send_producer(
        self, connection: Connection, command: schema.Producer
    ) -> schema.ProducerSuccess:
        claim = self._claim
        command.producer_access_mode = ProducerAccessMode.EXCLUSIVE
        command.topic_epoch = claim.epoch
        has_evicted = False
        while True:
            try:
                success = await self._attach_exclusively(connection, command)
                break
            except BrokerError as refusal:
                self._require_right_to_evict(connection, refusal, has_evicted=has_evicted)
            if has_evicted:  # the one that was evicted is still finishing its writes
                await trio.sleep(_RETRY_SECONDS)
            await self._evict(connection, command)
            has_evicted = True
        self.has_held, self.was_closed_by_broker = True, False
        self._namesake.note_attached()
        self.status.wake()
        self._timer.cancel()  # the deadline to attach does not cover the taking of other segments
        await claim.won.wait()
        await trio.lowlevel.checkpoint_if_cancelled()  # the attempt may have ended meanwhile
        self._probe_later(connection, command)
        return success

    async def _attach_exclusively(
        self, connection: Connection, command: schema.Producer
    ) -> schema.ProducerSuccess:
        """Send PRODUCER, and repeat it for a second while a survey is in the way."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_being_surveyed),
            wait=tenacity.wait_exponential(_RETRY_SECONDS),
            stop=tenacity.stop_after_attempt(7),
            sleep=trio.sleep,
            reraise=True,
        )
        with self._namesake.asking(connection):
            return await retrying(self._schemas.create_producer, connection, command)

    def _require_right_to_evict(
        self, connection: Connection, refusal: BrokerError, *, has_evicted: bool
    ) -> None:
        """Raise, unless the refusal is for producers that this one may evict."""
        if not is_fenced(refusal) or newer_epoch_in(refusal) is not None or self._termination:
            raise refusal
        claim, holder = self._claim, exclusive_holder_in(refusal)
        if claim.options.access == "fence" and not claim.won.is_set():
            # An eviction stores our epoch, so a dagwatch producer that follows it has a higher one.
            may_evict = not (has_evicted and is_dagwatch_holder(holder))
        elif holder == self.producer_name:
            may_evict = not claim.options.sequence_ids
            if not may_evict and self._namesake.may_be_us(connection):
                raise ConnectError(
                    f"{self.about} is held under this producer's own name: by a successor, or by "
                    "its old connection, which a broker counts for up to a minute"
                ) from refusal
        elif holder == SURVEYOR:
            may_evict = True
        else:
            may_evict = claim.inherits and not self.has_held and not is_dagwatch_holder(holder)
            if may_evict and not has_evicted:
                log.warning("evicting a producer that was first at a new segment: %s", refusal)
        if not may_evict:
            raise refusal

    async def _evict(self, connection: Connection, command: schema.Producer) -> None:
        """Evict the segment's producers and store our epoch, and leave the segment free."""
        fence, closed = copy.copy(command), trio.Event()
        fence.producer_id, fence.producer_name = self.pool.new_id(), SURVEYOR
        fence.producer_access_mode = ProducerAccessMode.EXCLUSIVE_WITH_FENCING
        try:
            await connection.call(fence, self.about, schema.ProducerSuccess)
        finally:
            close = schema.CloseProducer(producer_id=fence.producer_id)
            self.send_close(connection, close, closed.set)
        await closed.wait()
        await trio.lowlevel.checkpoint_if_cancelled()  # the attempt may have ended meanwhile

    def _probe_later(self, connection: Connection, command: schema.Producer) -> None:
        """Repeat PRODUCER while idle, or a fence would go unnoticed until the next send.

        A broker answers at once for an id that it has, and otherwise takes it for a reconnect.
        """

        def probe() -> None:
            if self.accumulator.in_flight:
                again()
            else:
                self.request(connection, copy.copy(command), schema.ProducerSuccess, again)

        def again(_: object = None) -> None:
            self._probe_timer = self.pool.timers.call_later(self.pool.settings.keepalive, probe)

        again()


def _is_being_surveyed(error: BaseException) -> bool:
    return isinstance(error, DagwatchError) and exclusive_holder_in(error) == SURVEYOR
