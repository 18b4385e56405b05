"""Finds out whether the broker keeps the acks of single messages within a batch.

With `acknowledgmentAtBatchIndexLevelEnabled=false` it confirms such an ack and drops it, and no
command tells of that setting. So the first time that it matters, a temporary reader acknowledges a
part of a batch and has it delivered again, which shows what the broker has kept.
"""

import math

import trio

from .._model.errors import DagwatchError
from .._model.log import log
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.batches import all_bits, to_words
from .._protocol.codes import AckType
from .._protocol.frames import Frame
from .._topic.readers import EntryId, message_id, open_reader
from .._topic.segment import SegmentSession
from .received_entry import ReceivedEntry

DROPPED = (
    "the broker keeps only the acks of whole batches, since its setting "
    "acknowledgmentAtBatchIndexLevelEnabled is false; have it turned on, or acknowledge all of a "
    "batch before a commit"
)
# A probe needs a timeout, since nothing comes if the entry has been trimmed.
_TIMEOUT_SECONDS = 5.0
_TRIES = 3


class BatchIndexAcks:
    """What one consumer knows of that setting.

    Until a probe has succeeded, `are_dropped` is False, which is Pulsar's default. After three
    probes that have failed, it stays so.
    """

    def __init__(self) -> None:
        self.are_dropped = self.is_probing = self._is_stopped = False
        self._tries_left = _TRIES
        self._scope = trio.CancelScope()

    def find_out(self, session: SegmentSession, entry_id: EntryId) -> None:
        """Start a probe in the background, on a batch of that session's segment.

        This does nothing if the answer is known, if a probe is running, or if the session has no
        connection. The session's status is woken when `is_probing` turns False.
        """
        if not self._tries_left or self.is_probing or session.connection is None:
            return
        connection, self.is_probing = session.connection, True
        self._tries_left -= 1
        self._scope = scope = trio.CancelScope()
        deadline = connection.set_deadline(_TIMEOUT_SECONDS, scope.cancel, round_trips=8)
        status = session.status

        @trio.lowlevel.enable_ki_protection
        async def probe() -> None:
            failure: object = "the broker did not deliver the batch"
            with scope:
                try:
                    self.are_dropped = await drops_partial_acks(session, connection, entry_id)
                    self._tries_left, failure = 0, None
                except DagwatchError as error:
                    failure = error
            deadline.cancel()
            if self.are_dropped:
                log.warning("%s may get acknowledged messages again: %s", status.name, DROPPED)
            elif failure and not self._is_stopped:
                log.warning(
                    "%s could not check that the broker keeps the acks of part of a batch "
                    "(acknowledgmentAtBatchIndexLevelEnabled), and assumes so: %s",
                    status.name,
                    failure,
                )
            self.is_probing = False
            status.wake()

        session.pool.start_soon(probe)

    def stop(self) -> None:
        self._is_stopped = True
        self._scope.cancel()


async def drops_partial_acks(
    session: SegmentSession, connection: Connection, entry_id: EntryId
) -> bool:
    """Acknowledge a batch's first message, and see whether its redelivery says so."""
    put, entries = trio.open_memory_channel[ReceivedEntry](math.inf)

    def on_frame(frame: Frame) -> None:
        if isinstance(frame.command, schema.Message):
            put.send_nowait(ReceivedEntry.of(frame.command, frame.entry))

    async with open_reader(session, connection, entry_id, on_frame) as reader:
        connection.send(schema.Flow(consumer_id=reader, messagePermits=1))
        entry = await entries.receive()
        if entry.entry_id != entry_id or entry.permits < 2:
            raise DagwatchError(f"the batch is no longer in {session.about}")
        first_message = message_id(entry_id)
        # The set names the messages that stay unacknowledged.
        first_message.ack_set.extend(to_words(all_bits(entry.permits) - 1, entry.permits))
        ack = schema.Ack(
            consumer_id=reader, ack_type=AckType.INDIVIDUAL, message_id=[first_message]
        )
        await connection.call(ack, session.about, schema.AckResponse)
        connection.send(schema.Redeliver(consumer_id=reader))
        while True:  # a later entry can come before the broker has gone back
            connection.send(schema.Flow(consumer_id=reader, messagePermits=entry.permits))
            if (entry := await entries.receive()).entry_id == entry_id:
                return entry.unacked_bits is None
