"""A producer's session on one active segment."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from .._model.errors import BrokerError, DagwatchError
from .._model.layout import Segment
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.frames import Frame
from .._protocol.refusals import (
    is_backlog_quota_exceeded,
    is_segment_closing,
    is_terminated,
    is_too_large,
    refusal,
    rejects_one_entry,
)
from .._session.session import Verdict
from .._topic.dag_watch import DagWatch
from .._topic.segment import SegmentSession
from .batch import Batch, Failure
from .batching import BatchAccumulator, ProducerContext
from .receipt_timer import ReceiptTimer


class SegmentProducer(SegmentSession):
    """Writes batches without waiting for receipts, and after a break resends them in order."""

    publishes = True

    def __init__(
        self,
        watch: DagWatch,
        segment: Segment,
        context: ProducerContext,
        on_quiet: Callable[[], None],
    ) -> None:
        super().__init__(watch, segment)
        by_key = segment._is_partition and context.options.classic_batch_by_key
        self.accumulator = BatchAccumulator(
            context, segment._bucket_splits, self._offer_frames, by_key=by_key
        )
        # The same at every attach: a broker deduplicates by it.
        self.producer_name = f"{context.options.name}-seg-{segment.id}"
        self.highest_resent = -1  # a sequence id
        self._context, self._on_quiet = context, on_quiet
        # From the clock, so that no entry of an earlier run under this name can pass for ours.
        self._next_sequence_id = time.time_ns() // 1000
        self._last_position: tuple[int, int] | None = None
        self._schema_version = b""
        self._producer_id = 0
        self._closing_ids = 0
        self._broker_mark = -1  # the highest of our sequence ids that a deduplicating broker had
        self._migration: Callable[[], None] | None = None
        self._has_checked_the_layout = False
        self._is_offering = False
        self._receipt_timer = ReceiptTimer(self, lambda: bool(self.accumulator.in_flight))

    @property
    def is_quiet(self) -> bool:
        """No receipt can come any more."""
        return self.connection is None and not self._closing_ids

    def drop_expired(self) -> None:
        if self.accumulator.drop_done() and self.is_attached:
            self.restart("its receipts are overdue")

    def attach(self, connection: Connection) -> None:
        self._producer_id = self.pool.new_id()
        connection.listen(self._producer_id, partial(self._on_frame, connection))
        self.run_in_attempt(partial(self._create_producer, connection))

    def detach(self, connection: Connection) -> None:
        # Receipts for this id may still come, and the answer to the close comes after them.
        def closed(producer_id: int = self._producer_id) -> None:
            connection.stop_listening(producer_id)
            self._closing_ids -= 1
            if self._migration is not None:
                self._migration()
            self._on_quiet()

        close = schema.CloseProducer(producer_id=self._producer_id)
        self._producer_id, self._is_offering = 0, False
        self._receipt_timer.cancel()
        self._closing_ids += 1
        self.send_close(connection, close, closed)

    def classify(self, error: DagwatchError) -> Verdict:
        # The namespace's backlog policy asks for sends to fail, rather than to wait.
        if is_backlog_quota_exceeded(error):
            self._fail(self.accumulator.take_all(), error)
        if self.segment._is_partition and is_terminated(error):
            return self._classify_termination(error)
        return super().classify(error)

    def _classify_termination(self, error: DagwatchError) -> Verdict:
        """A migration ends a partition too, but only after it has published the new layout."""
        if self._has_checked_the_layout and self._watch.is_attached:
            assert isinstance(error, BrokerError)
            text = f"{error}; a terminated topic takes no more messages, so send to another"
            self.status.fail(
                BrokerError(text, code=error.code, reason=error.reason, retryable=False)
            )
            return Verdict.FINISHED
        verdict = super().classify(error)
        self._has_checked_the_layout |= verdict is Verdict.RETRY  # which refreshes the watch
        return verdict

    async def _create_producer(self, connection: Connection) -> None:
        if self.segment._is_partition:
            # The broker would otherwise create a deleted classic topic again for its producer.
            question = self._watch.classic_topic_question()
            await connection.call(question, self.about, schema.PartitionedMetadataResponse)
        command = schema.Producer(
            topic=self.locate(),
            producer_id=self._producer_id,
            producer_name=self.producer_name,
            metadata=self.metadata,
        )
        success = await connection.call(command, self.about, schema.ProducerSuccess)
        if success.last_sequence_id >= self._next_sequence_id:
            # Another producer has used this name, so the broker would drop our resends as repeats.
            self._next_sequence_id = success.last_sequence_id + 1
            self._context.pending_sends.possible_duplicates += self.accumulator.unwrite()
        self._schema_version, self._broker_mark = success.schema_version, success.last_sequence_id
        self._has_checked_the_layout = False
        self.attached()
        self._is_offering = True
        deduplicates = success.last_sequence_id >= 0
        connection.send_from(
            self._frames(self._producer_id, list(self.accumulator.in_flight), deduplicates)
        )

    def _offer_frames(self) -> None:
        if self.connection is not None and self.is_attached and not self._is_offering:
            self._is_offering = True
            self.connection.send_from(self._frames(self._producer_id, [], deduplicates=False))

    def _frames(self, producer_id: int, resend: list[int], deduplicates: bool) -> Iterator[Frame]:
        """The connection's writer runs this, so a batch is encoded only when it can be written."""
        accumulator, unsent = self.accumulator, resend[::-1]
        while producer_id == self._producer_id:
            if unsent:
                batch = accumulator.in_flight.get(unsent.pop())
            elif batch := accumulator.pop_ready():
                self._number(batch)
            else:
                self._is_offering = False
                return
            if batch is not None and (frame := self._encode(batch)):
                if batch.writes and not deduplicates:
                    self._context.pending_sends.possible_duplicates += len(batch.values)
                if batch.writes:
                    self.highest_resent = max(self.highest_resent, batch.sequence_id)
                batch.writes += 1
                if self._context.sizes.needs_trial(batch):
                    accumulator.put_on_trial(batch)
                self._receipt_timer.expect_receipt()
                yield frame

    def _number(self, batch: Batch) -> None:
        # Only now, because ids must rise in the order of writing, whichever bucket filled first.
        batch.sequence_id, batch.stored_after = self._next_sequence_id, self._last_position
        self._next_sequence_id += 1
        if not self.accumulator.in_flight:
            self._receipt_timer.note_progress()
        self.accumulator.in_flight[batch.sequence_id] = batch

    def _encode(self, batch: Batch) -> Frame | None:
        assert self.connection is not None
        compression = self._context.options.compression_code
        entry = batch.encode(
            self.producer_name,
            compression,
            self._schema_version,
            classic=self.segment._is_partition,
        )
        limit = self.connection.max_message_bytes
        if len(entry) > limit:  # this broker has a lower limit than the one that the call knew of
            too_large = f"{self.connection.address} takes entries of {limit:,} bytes at most"
            self._on_too_large(batch, DagwatchError(too_large))
            return None
        command = schema.Send(
            producer_id=self._producer_id,
            sequence_id=batch.sequence_id,
            num_messages=len(batch.values),
        )
        return Frame(command, entry)

    def _on_frame(self, connection: Connection, frame: Frame) -> None:
        match frame.command:
            case schema.SendReceipt() as receipt:
                self._on_receipt(receipt)
            case schema.SendError() as error:
                self._on_send_error(connection, error)
            case schema.CloseProducer(producer_id=self._producer_id):
                self.restart("the broker closed it, as it does to seal or move a segment")
            case schema.TopicMigrated(resource_id=self._producer_id) as notice:
                self._on_migration_notice(connection, notice)

    def _on_migration_notice(self, connection: Connection, notice: schema.TopicMigrated) -> None:
        if self.is_attached and self.accumulator.in_flight:
            # Close this lane first, so that the last answers settle what was stored.
            self._migration = partial(self.on_migrated, connection, notice)
            self.stop()
        else:
            self.on_migrated(connection, notice)

    def _on_receipt(self, receipt: schema.SendReceipt) -> None:
        if receipt.producer_id == self._producer_id:
            # Or the receipts of later batches would hide for ever that one has been lost.
            if receipt.sequence_id <= next(iter(self.accumulator.in_flight), receipt.sequence_id):
                self._receipt_timer.note_progress()
            self.served()
        if batch := self.accumulator.in_flight.get(receipt.sequence_id):
            was_held_up, position = self.accumulator.is_held_up, None
            self.accumulator.pop_in_flight(batch)
            self._context.sizes.note_confirmed(batch)
            # A duplicate that the broker dropped gets the id -1:-1.
            if receipt.HasField("message_id") and receipt.message_id.ledgerId >= 0:
                self._last_position = receipt.message_id.ledgerId, receipt.message_id.entryId
                position = (self.segment.id, *self._last_position)
            self._context.pending_sends.stored(batch, position)
            if was_held_up:
                self._offer_frames()

    def _on_send_error(self, connection: Connection, error: schema.SendError) -> None:
        cause = refusal(
            error.error, error.message, by=connection.address, of=f"a send to {self.about}"
        )
        in_flight = self.accumulator.in_flight
        batch = in_flight.get(error.sequence_id)
        if rejects_one_entry(cause):
            if batch is not None:
                self._on_rejection(batch, cause)
            return
        if is_terminated(cause) and batch and batch.writes == 1:
            # It met the seal at its only attempt, and so did all that were written behind it.
            for later in in_flight.values():
                if later.sequence_id >= batch.sequence_id and later.writes == 1:
                    later.writes = 0
        if error.producer_id != self._producer_id:
            return
        if is_segment_closing(cause):
            self.restart(str(cause))
        else:
            self.refused(cause)

    def _on_rejection(self, batch: Batch, cause: DagwatchError) -> None:
        batch.writes -= 1
        if is_too_large(cause):
            self._on_too_large(batch, cause)
        else:  # not resent: it would land behind later messages of its keys
            self.accumulator.pop_in_flight(batch)
            self._fail([batch], cause)
        self._offer_frames()

    def _on_too_large(self, batch: Batch, cause: DagwatchError) -> None:
        self._context.sizes.note_refused(batch)
        if len(batch.values) == 1:
            self.accumulator.pop_in_flight(batch)
            self._fail([batch], cause)
            return
        # The broker checks the size first, so it may refuse the copy of a batch that it has stored.
        if batch.writes and batch.sequence_id <= self._broker_mark:
            self._context.pending_sends.possible_duplicates += len(batch.values)
        self.accumulator.take_back(batch, cause)

    def _fail(self, batches: list[Batch], cause: DagwatchError) -> None:
        for batch in batches:
            self._context.pending_sends.fail(batch, Failure(str(cause), cause, cause.retryable))
        self._context.memory.admit()
