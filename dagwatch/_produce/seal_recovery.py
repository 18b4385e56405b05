"""Finds out which unconfirmed batches a sealed segment did store.

A broker's deduplication ends at a seal: the children know nothing of their parent, and the parent
takes no producer. So the only way to avoid storing those batches twice is to read its end.
"""

import math
from collections.abc import Callable
from functools import partial

import trio

from .._model.errors import ConnectError, DagwatchError
from .._model.log import log
from .._net.connection import Connection
from .._net.timers import Timer
from .._protocol import schema
from .._protocol.codes import AckType, SubType
from .._protocol.entries import UnreadableEntryError, open_entry
from .._protocol.frames import Frame
from .._protocol.refusals import is_outage, is_subscription_type_disabled
from .._session.session import Verdict
from .._topic.dag_watch import DagWatch
from .._topic.readers import EARLIEST, EntryId, open_reader
from .._topic.segment import SegmentSession
from .pending import PendingSends
from .segment_producer import SegmentProducer

_MAX_REFUSALS = 3
_CHECKS_OF_PATIENCE = 5
_PERMITS = 1000


# For a namespace that enables only some. Shared comes last, since it withholds delayed messages.
_READER_TYPES = (SubType.EXCLUSIVE, SubType.FAILOVER, SubType.SHARED)


class SealRecovery(SegmentSession):
    def __init__(
        self,
        watch: DagWatch,
        lane: SegmentProducer,
        pending_sends: PendingSends,
        *,
        could_send: Callable[[], bool],
        on_end: Callable[[], None],
    ) -> None:
        super().__init__(watch, lane.segment)
        self.has_ended = False
        self._lane, self._pending_sends = lane, pending_sends
        self._could_send, self._on_end = could_send, on_end
        # Keys wait meanwhile, and a duplicate does less harm than a send that times out.
        self._patience = min(pending_sends.timeout / 2, self.pool.settings.request_timeout)
        self._patience_timer = Timer()
        self._refusals = 0
        self._reader_types = list(_READER_TYPES)  # the first is in use
        # Trimming takes entries from the front. So a batch that is not found was never stored
        # only if something written before it is still there.
        self._complete_after = math.inf  # a sequence id
        self._has_blind_spot = False

    def start(self) -> None:
        self._check_patience(_CHECKS_OF_PATIENCE)
        super().start()

    def stop(self) -> None:
        self._patience_timer.cancel()
        super().stop()

    def attach(self, connection: Connection) -> None:
        self._complete_after = math.inf
        self.run_in_attempt(partial(self._read_to_the_end, connection))

    def detach(self, connection: Connection) -> None:
        """The conversation closes its own reader."""

    def classify(self, error: DagwatchError) -> Verdict:
        if is_outage(error):  # which says nothing about whether the segment can be read
            return Verdict.RETRY
        if is_subscription_type_disabled(error) and len(self._reader_types) > 1:
            del self._reader_types[0]
            return Verdict.RETRY_QUIETLY
        self._refusals += 1
        if error.retryable and self._refusals < _MAX_REFUSALS:
            return Verdict.RETRY_QUIETLY
        self._give_up(error)
        return Verdict.FINISHED

    def _check_patience(self, checks_left: int) -> None:
        # It runs out only while giving up would help, and so not in an outage of all brokers.
        if not self._could_send():
            checks_left = _CHECKS_OF_PATIENCE
        if not checks_left:
            self._give_up(f"its end was not reached in {self._patience:g} s")
            return
        check_again = partial(self._check_patience, checks_left - 1)
        interval = self._patience / _CHECKS_OF_PATIENCE
        self._patience_timer = self.pool.timers.call_later(interval, check_again)

    def _give_up(self, why: object) -> None:
        log.warning("sends to %s may be stored twice, since it cannot be read: %s", self.about, why)
        self._end()

    def _end(self) -> None:
        self.has_ended = True
        self.stop()
        self._on_end()

    async def _read_to_the_end(self, connection: Connection) -> None:
        in_flight = self._lane.accumulator.in_flight
        known = next((batch.stored_after for batch in in_flight.values()), None)
        start = (known[0], known[1]) if known else EARLIEST
        tell, endings = trio.open_memory_channel[bool](math.inf)

        def on_frame(frame: Frame) -> None:
            if isinstance(frame.command, schema.Message):
                self._examine(connection, frame.command, frame.entry, start)
            elif not isinstance(frame.command, schema.ActiveConsumerChange):
                tell.send_nowait(isinstance(frame.command, schema.ReachedEndOfTopic))

        reader = open_reader(self, connection, start, on_frame, subType=self._reader_types[0])
        async with reader as consumer_id:
            connection.send(schema.Flow(consumer_id=consumer_id, messagePermits=_PERMITS))
            reached_the_end = await endings.receive()
            await trio.lowlevel.checkpoint_if_cancelled()  # the attempt may have ended meanwhile
        if not reached_the_end:
            raise ConnectError(f"{connection.address} closed the reader of {self.about}")
        for batch in self._lane.accumulator.in_flight.values():
            if batch.sequence_id > self._complete_after and not self._has_blind_spot:
                batch.writes = 0
        self._end()

    def _examine(
        self, connection: Connection, command: schema.Message, entry: bytes, start: EntryId
    ) -> None:
        """`start` was stored before any of the batches in doubt was written."""
        found_at, permits = command.message_id, 1
        is_earlier = (found_at.ledgerId, found_at.entryId) <= start
        try:
            metadata, _ = open_entry(entry)
        except UnreadableEntryError:
            self._has_blind_spot |= not is_earlier  # it may be any of those in doubt
        else:
            permits = max(metadata.num_messages_in_batch, 1)
            if metadata.producer_name == self._lane.producer_name:
                # A resent copy may lie behind the first writes of later batches.
                if is_earlier or metadata.sequence_id > self._lane.highest_resent:
                    self._complete_after = min(self._complete_after, metadata.sequence_id)
                if batch := self._lane.accumulator.in_flight.pop(metadata.sequence_id, None):
                    position = self.segment.id, found_at.ledgerId, found_at.entryId
                    self._pending_sends.stored(batch, position)
        # The broker announces the end only once everything is acknowledged.
        reader, is_context = command.consumer_id, self._reader_types[0] is SubType.SHARED
        ack_type = AckType.INDIVIDUAL if is_context else AckType.CUMULATIVE
        connection.send(schema.Ack(consumer_id=reader, ack_type=ack_type, message_id=[found_at]))
        connection.send(schema.Flow(consumer_id=reader, messagePermits=permits))
