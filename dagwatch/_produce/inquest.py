"""Finds out which unconfirmed batches a sealed segment did store.

A broker's deduplication ends at a seal: the children know nothing of their parent, and the parent
takes no producer. So the only way to avoid storing those batches twice is to read its end.
"""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio

from .._link.connection import Connection
from .._link.session import Verdict
from .._model.errors import ConnectError, DagwatchError, RequestTimeoutError
from .._protocol import schema
from .._protocol.codes import AckType, ServerError
from .._protocol.entries import UnreadableEntryError, unpack_entry
from .._protocol.frames import Frame
from .._protocol.refusals import has_code
from .._watch.layout_session import LayoutSession
from .._watch.readers import EARLIEST, is_empty, open_reader
from .._watch.segment_session import SegmentSession
from .lane import Lane
from .outcomes import Outcomes

log = logging.getLogger("dagwatch")

# Keys wait meanwhile, and a duplicate does less harm than a send that times out.
_MAX_READING_SECONDS = 5.0
_MAX_REFUSALS = 3
_PERMITS = 1000

# An outage, which says nothing about whether the segment can be read.
_NOT_YET = (ServerError.ServiceNotReady, ServerError.TooManyRequests, ServerError.MetadataError)


class Inquest(SegmentSession):
    def __init__(
        self, watch: LayoutSession, lane: Lane, outcomes: Outcomes, on_end: Callable[[], None]
    ) -> None:
        super().__init__(watch, lane.segment)
        self.has_ended = False
        self._lane, self._outcomes, self._on_end = lane, outcomes, on_end
        self._refusals = 0

    def attach(self, connection: Connection) -> None:
        self.converse(partial(self._inquire, connection))

    def detach(self, connection: Connection) -> None:
        """The conversation closes its own reader."""

    def classify(self, error: DagwatchError) -> Verdict:
        if isinstance(error, ConnectError) or has_code(error, *_NOT_YET):
            return Verdict.RETRY
        self._refusals += 1
        hopeless = not error.retryable or isinstance(error, RequestTimeoutError)
        if not hopeless and self._refusals < _MAX_REFUSALS:
            return Verdict.RETRY_QUIETLY
        log.warning(
            "sends to %s may be stored twice, since it cannot be read: %s", self.about, error
        )
        self.end()
        return Verdict.FINISHED

    def end(self) -> None:
        self.has_ended = True
        self.stop()
        self._on_end()

    async def _inquire(self, connection: Connection) -> None:
        patience = min(_MAX_READING_SECONDS, self._outcomes.timeout / 4)
        try:
            with trio.fail_after(patience):
                await self._read_to_the_end(connection)
        except trio.TooSlowError:
            raise RequestTimeoutError(f"its end was not reached in {patience:g} s") from None
        except DagwatchError as error:
            # That is how a broker refuses an empty sealed segment that it has loaded anew.
            if not (has_code(error, ServerError.UnknownError) and await is_empty(self, connection)):
                raise
        for batch in self._lane.backlog.written.values():
            batch.writes = 0
        self.end()

    async def _read_to_the_end(self, connection: Connection) -> None:
        oldest = next(iter(self._lane.backlog.written.values()), None)
        if oldest is None:
            return
        start = EARLIEST
        if oldest.stored_after is not None:
            ledger, entry = oldest.stored_after
            start = schema.MessageIdData(ledgerId=ledger, entryId=entry)
        tell, endings = trio.open_memory_channel[bool](math.inf)

        def on_frame(frame: Frame) -> None:
            if isinstance(frame.command, schema.Message):
                self._examine(connection, frame.command, frame.entry)
            else:
                tell.send_nowait(isinstance(frame.command, schema.ReachedEndOfTopic))

        async with open_reader(self, connection, start, on_frame) as consumer_id:
            connection.send(schema.Flow(consumer_id=consumer_id, messagePermits=_PERMITS))
            reached_the_end = await endings.receive()
            await trio.lowlevel.checkpoint_if_cancelled()  # the attempt may have ended meanwhile
        if not reached_the_end:
            raise ConnectError(f"{connection.address} closed the reader of {self.about}")

    def _examine(self, connection: Connection, command: schema.Message, entry: bytes) -> None:
        found_at, permits = command.message_id, 1
        with suppress(UnreadableEntryError):
            metadata, _ = unpack_entry(entry)
            permits = max(metadata.num_messages_in_batch, 1)
            written = self._lane.backlog.written
            if (
                metadata.producer_name == self._lane.producer_name
                and metadata.sequence_id in written
            ):
                position = self.segment.id, found_at.ledgerId, found_at.entryId
                self._outcomes.stored(written.pop(metadata.sequence_id), position)
        # The broker announces the end only once everything is acknowledged.
        reader = command.consumer_id
        connection.send(
            schema.Ack(consumer_id=reader, ack_type=AckType.CUMULATIVE, message_id=[found_at])
        )
        connection.send(schema.Flow(consumer_id=reader, messagePermits=permits))
