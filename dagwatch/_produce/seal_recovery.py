"""Finds out which unconfirmed batches a sealed segment did store.

A broker's deduplication ends at a seal: the children know nothing of their parent, and the parent
takes no producer. So the only way to avoid storing those batches twice is to read its end.

The recovery reads from the last entry that was confirmed before those batches were written, up to
the end of the segment. It knows its own entries by producer name and sequence id, and a message in
chunks by its last one. Each batch then has one of three results:

    found          It is stored, and gets its id.
    surely absent  It goes to the children like a batch that was never written.
    in doubt       It goes to the children too, and counts in `possible_duplicates`.

A batch that is not found stays in doubt if retention may have trimmed it away, or if an entry was
unreadable. All stay in doubt if the broker refuses the reader, or if reading takes too long.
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
from .._session.reconnect import Verdict
from .._topic.dag_watch import DagWatch
from .._topic.readers import EARLIEST, EntryId, open_reader
from .._topic.segment import SegmentSession
from .encoding import is_entry_of, sequence_id_in
from .pending import PendingSends
from .segment_producer import SegmentProducer

_MAX_REFUSALS = 3
_TIMEOUT_CHECKS = 5  # how often within its timeout it looks whether the children could be sent to
_PERMITS = 1000

# They are tried in turn, since a namespace may enable only some subscription types.
# Shared comes last, because it withholds delayed messages.
_READER_TYPES = (SubType.EXCLUSIVE, SubType.FAILOVER, SubType.SHARED)


class SealRecovery(SegmentSession):
    """A temporary reader of one sealed segment.

    Args:
        producer: The segment's stopped producer, whose batches in flight are in doubt.
        could_send: Whether any active segment is attached, so that giving up would help.
        on_end: Called once it has read to the end or given up.
    """

    def __init__(
        self,
        watch: DagWatch,
        producer: SegmentProducer,
        pending_sends: PendingSends,
        *,
        could_send: Callable[[], bool],
        on_end: Callable[[], None],
    ) -> None:
        super().__init__(watch, producer.segment)
        self.has_ended = False
        self._producer, self._pending_sends = producer, pending_sends
        self._could_send, self._on_end = could_send, on_end
        # Keys wait meanwhile, and a duplicate does less harm than a send that times out.
        self._timeout = min(pending_sends.timeout / 2, self.pool.settings.request_timeout)
        self._timeout_timer = Timer()
        self._refusals = 0
        self._reader_types = list(_READER_TYPES)  # the first is in use
        # Trimming takes entries from the front. So a batch that is not found was never stored
        # only if something written before it is still there.
        self._complete_after = math.inf  # a sequence id
        self._met_unreadable = False

    def start(self) -> None:
        self._check_timeout(_TIMEOUT_CHECKS)
        super().start()

    def stop(self) -> None:
        self._timeout_timer.cancel()
        super().stop()

    def attach(self, connection: Connection) -> None:
        self._complete_after = math.inf
        self.run_in_attempt(partial(self._read_to_the_end, connection))

    def detach(self, connection: Connection) -> None:
        """Do nothing: `_read_to_the_end` closes its own reader as its attempt ends."""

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

    def _check_timeout(self, checks_left: int) -> None:
        """Count down to the timeout. It starts again in an outage, when giving up is no help."""
        if not self._could_send():
            checks_left = _TIMEOUT_CHECKS
        if not checks_left:
            self._give_up(f"its end was not reached in {self._timeout:g} s")
            return
        check_again = partial(self._check_timeout, checks_left - 1)
        interval = self._timeout / _TIMEOUT_CHECKS
        self._timeout_timer = self.pool.timers.call_later(interval, check_again)

    def _give_up(self, why: object) -> None:
        log.warning("sends to %s may be stored twice, since it cannot be read: %s", self.about, why)
        self._end()

    def _end(self) -> None:
        self.has_ended = True
        self.stop()
        self._on_end()

    async def _read_to_the_end(self, connection: Connection) -> None:
        in_flight = self._producer.accumulator.in_flight
        known = next((batch.stored_after for batch in in_flight.values()), None)
        start = (known[0], known[1]) if known else EARLIEST
        report_end, endings = trio.open_memory_channel[bool](math.inf)

        def on_frame(frame: Frame) -> None:
            if isinstance(frame.command, schema.Message):
                self._examine(connection, frame.command, frame.entry, start)
            elif not isinstance(frame.command, schema.ActiveConsumerChange):
                report_end.send_nowait(isinstance(frame.command, schema.ReachedEndOfTopic))

        reader = open_reader(self, connection, start, on_frame, subType=self._reader_types[0])
        async with reader as consumer_id:
            connection.send(schema.Flow(consumer_id=consumer_id, messagePermits=_PERMITS))
            reached_the_end = await endings.receive()
            await trio.lowlevel.checkpoint_if_cancelled()  # the attempt may have ended meanwhile
        if not reached_the_end:
            raise ConnectError(f"{connection.address} closed the reader of {self.about}")
        for batch in self._producer.accumulator.in_flight.values():
            if batch.sequence_id > self._complete_after and not self._met_unreadable:
                batch.writes = 0
        self._end()

    def _examine(
        self, connection: Connection, command: schema.Message, entry: bytes, start: EntryId
    ) -> None:
        """Look at one entry. The entry at `start` is older than every batch in doubt."""
        found_at, permits = command.message_id, 1
        is_earlier = (found_at.ledgerId, found_at.entryId) <= start
        try:
            metadata, _ = open_entry(entry)
        except UnreadableEntryError:
            self._met_unreadable |= not is_earlier  # it could be any batch in doubt
        else:
            permits = max(metadata.num_messages_in_batch, 1)
            if metadata.producer_name == self._producer.producer_name:
                sequence_id = sequence_id_in(metadata)
                # A resent copy may lie behind the first writes of later batches.
                if is_earlier or sequence_id > self._producer.highest_resent:
                    self._complete_after = min(self._complete_after, sequence_id)
                in_flight = self._producer.accumulator.in_flight
                if (batch := in_flight.get(sequence_id)) and is_entry_of(batch, metadata):
                    del in_flight[sequence_id]
                    position = self.segment.id, found_at.ledgerId, found_at.entryId
                    self._pending_sends.stored(batch, position)
        # The broker announces the end only once everything is acknowledged.
        reader, is_shared = command.consumer_id, self._reader_types[0] is SubType.SHARED
        ack_type = AckType.INDIVIDUAL if is_shared else AckType.CUMULATIVE
        connection.send(schema.Ack(consumer_id=reader, ack_type=ack_type, message_id=[found_at]))
        connection.send(schema.Flow(consumer_id=reader, messagePermits=permits))
