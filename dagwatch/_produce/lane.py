"""A producer's session on one segment."""

from collections import deque
from collections.abc import Callable
from functools import partial

from .._link.connection import Connection
from .._link.timers import Timer
from .._model.layout import Segment
from .._model.message import MessageId
from .._protocol import schema
from .._protocol.codes import ServerError
from .._protocol.frames import Frame
from .._protocol.refusals import refusal
from .._watch.layout_session import LayoutSession
from .._watch.segment_session import SegmentSession
from .batches import ENTRY_OVERHEAD_BYTES, Batch, group_for_batches, make_batch
from .sends import Send, Sends

# Writing pauses at this much without a receipt, so a broker that stops reading fills no memory.
_WINDOW_BYTES = 8 * 1024 * 1024

# These reject one entry, and the broker goes on storing later ones.
_ENTRY_REJECTED = (ServerError.ChecksumError, ServerError.NotAllowedError)
# A seal or an unload fails the sends under way with these.
_SEGMENT_CLOSING = (ServerError.TopicTerminatedError, ServerError.PersistenceError)


class Lane(SegmentSession):
    """Sends are queued, then batched and written in order, and kept until their receipts come."""

    def __init__(
        self,
        watch: LayoutSession,
        segment: Segment,
        producer_name: str,
        sends: Sends,
        on_quiet: Callable[[], None],
    ) -> None:
        super().__init__(watch, segment)
        # The same at every attach: a broker deduplicates by it.
        self._name = f"{producer_name}-seg-{segment.id}"
        self._sends, self._on_quiet = sends, on_quiet
        self._queued: deque[Send] = deque()
        self._unconfirmed: dict[int, Batch] = {}
        self._unconfirmed_bytes = 0
        self._next_sequence_id = 0
        self._schema_version = b""
        self._producer_id = 0
        self._closing_ids = 0
        self._write_timer = Timer()

    @property
    def is_quiet(self) -> bool:
        """No receipt can come any more."""
        return self.connection is None and not self._closing_ids

    def add(self, send: Send) -> None:
        self._queued.append(send)
        self._write_soon()

    def take_unconfirmed(self) -> list[Send]:
        """Give up all sends without an outcome, those of each key in their order."""
        written = [send for batch in self._unconfirmed.values() for send in batch.sends]
        sends = [send for send in (*written, *self._queued) if not send.done]
        self._unconfirmed.clear()
        self._queued.clear()
        return sends

    def drop_expired(self) -> None:
        while self._queued and self._queued[0].done:
            self._queued.popleft()
        overdue = [b for b in self._unconfirmed.values() if all(send.done for send in b.sends)]
        for batch in overdue:
            self._forget(batch)
        if overdue and self.is_attached:
            self.restart("its receipts are overdue")

    def attach(self, connection: Connection) -> None:
        self._producer_id = self.supervisor.new_id()
        connection.listen(self._producer_id, self._on_frame)
        self.converse(partial(self._create_producer, connection))

    async def _create_producer(self, connection: Connection) -> None:
        if self.segment._is_partition:
            # The broker would otherwise create a deleted classic topic again for its producer.
            question = self._watch.classic_topic_question()
            await connection.call(question, self.about, schema.PartitionedMetadataResponse)
        command = schema.Producer(
            topic=self.locate(),
            producer_id=self._producer_id,
            producer_name=self._name,
            metadata=self.metadata,
        )
        self._resume(connection, await connection.call(command, self.about, schema.ProducerSuccess))

    def detach(self, connection: Connection) -> None:
        # Receipts for this id may still come, and the answer to the close comes after them.
        def closed(producer_id: int = self._producer_id) -> None:
            connection.stop_listening(producer_id)
            self._closing_ids -= 1
            self._on_quiet()

        self._closing_ids += 1
        self.say_farewell(connection, schema.CloseProducer(producer_id=self._producer_id), closed)
        self._producer_id = 0

    def _resume(self, connection: Connection, success: schema.ProducerSuccess) -> None:
        self._next_sequence_id = max(self._next_sequence_id, success.last_sequence_id + 1)
        self._schema_version = success.schema_version
        for batch in self._unconfirmed.values():
            self._write(connection, batch)
        if self._unconfirmed:
            self.attached()  # only a receipt shows that whatever stopped them is over
        else:
            self.served()
        self._write_soon()

    def _write_soon(self) -> None:
        # On the next pass of the scheduler, so that the sends of this pass share a batch.
        if self._queued and self.is_attached and not self._write_timer.pending:
            self._write_timer = self.supervisor.timers.call_later(0, self._write_queued)

    def _write_queued(self) -> None:
        connection = self.connection
        if connection is None or not self.is_attached:
            return
        ready, room = [], _WINDOW_BYTES - self._unconfirmed_bytes
        while self._queued and room > 0:
            send = self._queued.popleft()
            if not send.done:  # one that has timed out was reported as not stored
                ready.append(send)
                room -= send.size
        max_bytes = connection.max_message_bytes - ENTRY_OVERHEAD_BYTES
        for group in group_for_batches(ready, self.segment._bucket_splits, max_bytes):
            batch = make_batch(group, self._name, self._next_sequence_id, self._schema_version)
            self._next_sequence_id += 1
            self._unconfirmed[batch.sequence_id] = batch
            self._unconfirmed_bytes += len(batch.entry)
            self._write(connection, batch)

    def _write(self, connection: Connection, batch: Batch) -> None:
        for send in batch.sends:
            send.copies += 1
        command = schema.Send(
            producer_id=self._producer_id,
            sequence_id=batch.sequence_id,
            num_messages=len(batch.sends),
        )
        connection.send(command, batch.entry)

    def _on_frame(self, frame: Frame) -> None:
        match frame.command:
            case schema.SendReceipt() as receipt:
                self._on_receipt(receipt)
            case schema.SendError(producer_id=self._producer_id) as error:
                self._on_send_error(error)
            case schema.CloseProducer(producer_id=self._producer_id):
                self.restart("the broker closed it, as it does to seal or move a segment")

    def _on_receipt(self, receipt: schema.SendReceipt) -> None:
        batch = self._unconfirmed.get(receipt.sequence_id)
        if batch is None:
            return
        self._forget(batch)
        ledger, entry = receipt.message_id.ledgerId, receipt.message_id.entryId
        # A duplicate that the broker dropped gets the id -1:-1.
        has_id = receipt.HasField("message_id") and ledger >= 0
        for index, send in enumerate(batch.sends):
            message_id = MessageId(self.segment.id, ledger, entry, index) if has_id else None
            self._sends.confirm(send, message_id)
        if receipt.producer_id == self._producer_id:
            self.served()

    def _on_send_error(self, error: schema.SendError) -> None:
        assert self.connection is not None
        cause = refusal(error.error, error.message, by=self.connection.address, of=self.about)
        if error.error in _SEGMENT_CLOSING:
            self.restart(str(cause))
        elif error.error not in _ENTRY_REJECTED:
            self.refused(cause)
        elif batch := self._unconfirmed.get(error.sequence_id):
            # Not resent: it would land behind later messages of its keys.
            self._forget(batch)
            for send in batch.sends:
                send.copies -= 1
                self._sends.fail(send, cause, retryable=cause.retryable)

    def _forget(self, batch: Batch) -> None:
        del self._unconfirmed[batch.sequence_id]
        self._unconfirmed_bytes -= len(batch.entry)
        self._write_soon()
