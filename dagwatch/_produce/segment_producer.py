"""The broker-side producer of one active segment: it writes batches and reads their receipts.

Batches are pipelined: each is written without waiting for the receipts of earlier ones. It gets its
sequence id at its first write, and stays in flight until the broker answers for that id.

After a reconnect, all batches in flight are written again first, in order, under the same producer
name and sequence ids. A broker that deduplicates then stores each only once. chunks.py says what
differs for a message that goes in chunks, transactional.py for a batch of a transaction, and
sequence_ids.py for ids that the application gives.
"""

import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import trio

from .._model.errors import BrokerError, ConnectError, DagwatchError
from .._model.layout import Segment
from .._model.message_id import id_form
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.frame_runs import ReceiptRun
from .._protocol.frames import Frame
from .._protocol.refusals import (
    is_backlog_quota_exceeded,
    is_segment_closing,
    is_terminated,
    is_too_large,
    refusal,
    rejects_one_entry,
)
from .._session.reconnect import Verdict
from .._topic.dag_watch import DagWatch
from .._topic.readers import EntryId
from .._topic.segment import SegmentSession
from .batch import Batch, Failure, passed_over
from .batching import BatchAccumulator
from .checker import NO_TRANSACTIONS_ON_CLASSIC
from .chunks import Chunks
from .context import ProducerContext
from .encoding import EntryEncoder, send_command, sequence_id_in
from .packing import USABLE_PADDING_BYTES
from .preparation import Preparation
from .receipt_timer import ReceiptTimer
from .resend_check import read_since
from .schema_versions import SchemaVersions
from .sequence_ids import OrderedAccumulator
from .size_limit import cut_smaller

_NO_ENTRY = -1, -1  # what a broker gives as the id of a duplicate that it has dropped


class SegmentProducer(SegmentSession):
    """The session that writes one segment's batches.

    Args:
        on_quiet: Called whenever a close is answered, after which `is_quiet` may be true.
    """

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
        kind = OrderedAccumulator if context.options.sequence_ids else BatchAccumulator
        self.accumulator = kind(context, segment._bucket_splits, self._request_write, by_key=by_key)
        # The name is the same at every attach, because a broker deduplicates by it.
        # Given ids get a name of their own, or a mark from the clock would have them all dropped.
        infix = "ids-seg" if context.options.sequence_ids else "seg"
        self.producer_name = f"{context.options.name}-{infix}-{segment.id}"
        self.highest_resent = -1  # the highest sequence id that was written more than once
        self._context, self._on_quiet = context, on_quiet
        # Ids start at the clock, so no entry of an earlier run under this name can pass for ours.
        self._next_sequence_id = time.time_ns() // 1000
        self._last_position: tuple[int, int] | None = None  # ledger and entry of the last receipt
        self._schemas = SchemaVersions(self, context.options)
        self._encoder = EntryEncoder(
            self.producer_name, context.options, classic=segment._is_partition
        )
        self._batch_id_form = id_form(segment, is_batch=True)
        self._preparation = Preparation(self, context, self._schemas, self._request_write)
        self._producer_id = 0
        self._closing_ids = 0  # how many earlier producer ids have a close that is unanswered
        self._broker_mark = -1  # the highest of our sequence ids that a deduplicating broker had
        self._is_mark_proven = False  # whether an entry above it has been stored since
        # Reports that the topic has moved to another cluster, once the close is answered.
        self._cluster_move: Callable[[], None] | None = None
        self._has_checked_the_layout = False  # see `_classify_termination`
        self._is_queued_for_writer = False  # the connection's writer is pulling from `_frames`
        self._receipt_timer = ReceiptTimer(self, lambda: bool(self.accumulator.in_flight))

    @property
    def is_quiet(self) -> bool:
        """Whether it is certain that no more receipts will come."""
        return self.connection is None and not self._closing_ids

    def explain(self, batch: Batch) -> str:
        """A sentence on what one of its batches waits for."""
        if batch.make_ready is not None:
            linger = self._context.options.linger
            return f"a batch for {self.about} waits for more messages, as linger={linger:g} allows"
        if self.connection is None or not self.is_attached:
            return f"{self.about} waits for a broker"
        address = self.connection.address
        if self.accumulator.in_flight.get(batch.sequence_id) is batch:
            return f"{self.about} waits for a receipt from {address}"
        if self._preparation.is_under_way:
            return f"{self.about} waits for a large value to be compressed, or for a schema version"
        if batch.is_chunked or self.accumulator.in_chunks:
            return f"{self.about} waits for a receipt from {address}, to write a message in chunks"
        in_flight = self.accumulator.in_flight.values()
        if any(batch.transaction or each.transaction for each in in_flight):
            return f"{self.about} waits for a receipt from {address}, as a transaction's sends must"
        if self.accumulator.is_held_up:
            return f"{self.about} waits for a receipt from {address}, to learn its size limit"
        return f"{self.about} waits for {address} to read its sends"

    def drop_done(self) -> None:
        """Forget the batches that have failed, and attach anew if any was in flight."""
        if self.accumulator.drop_done() and self.is_attached:
            self.restart("its receipts are overdue")
        elif self.accumulator.ready:  # they may have waited behind one of those
            self._request_write()

    def attach(self, connection: Connection) -> None:
        self._producer_id = self.pool.new_id()
        connection.listen(self._producer_id, partial(self._on_frame, connection))
        connection.listen_for_runs(self._producer_id, ReceiptRun, self._on_receipts)
        self.run_in_attempt(partial(self._create_producer, connection))

    def detach(self, connection: Connection) -> None:
        # Receipts for this id may still come, and the answer to the close comes after them.
        def closed(producer_id: int = self._producer_id) -> None:
            connection.stop_listening(producer_id)
            self._closing_ids -= 1
            if not self.is_attached:
                self._fail_transactional_in_flight()
            if self._cluster_move is not None:
                self._cluster_move()
            self._on_quiet()

        close = schema.CloseProducer(producer_id=self._producer_id)
        self._producer_id, self._is_queued_for_writer = 0, False
        self._preparation.is_under_way = False
        self._receipt_timer.cancel()
        self._closing_ids += 1
        self.send_close(connection, close, closed)

    def classify(self, error: DagwatchError) -> Verdict:
        # The namespace's backlog policy asks for sends to fail, rather than to wait.
        if is_backlog_quota_exceeded(error) and not self._context.options.avoids_duplicates:
            self._fail(self.accumulator.take_all(), error)
        if self.segment._is_partition and is_terminated(error):
            return self._classify_termination(error)
        return super().classify(error)

    def _classify_termination(self, error: DagwatchError) -> Verdict:
        """Tell a terminated classic topic, which is fatal, from one that was made scalable.

        That migration terminates a partition too, but only after it has published the new layout.
        So the error is fatal once a refreshed layout still shows the partition.
        """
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
        await self.require_partition(connection)
        options = self._context.options
        command = schema.Producer(
            topic=self.locate(),
            producer_id=self._producer_id,
            producer_name=self.producer_name,
            metadata=self.metadata,
            encrypted=options.encryptor is not None or None,
        )
        success = await self._send_producer(connection, command)
        self._fail_transactional_in_flight()
        self._is_mark_proven = False
        if isinstance(self.accumulator, OrderedAccumulator):
            self.accumulator.note_mark(success.last_sequence_id)
        elif success.last_sequence_id >= self._next_sequence_id:
            # Another producer has used this name, so the broker would drop our resends as repeats.
            self._next_sequence_id = success.last_sequence_id + 1
            self._context.pending_sends.possible_duplicates += self.accumulator.requeue_in_flight()
        self._broker_mark, self._has_checked_the_layout = success.last_sequence_id, False
        if options.avoids_duplicates and not self._deduplicates:
            await self._settle_what_is_stored(connection)
        self._resume_chunks()
        for batch in list(self.accumulator.in_flight.values()):
            await self._schemas.register(connection, batch)
        self.attached()
        self._is_queued_for_writer = True
        resend = [] if self.accumulator.in_chunks else list(self.accumulator.in_flight)
        connection.send_from(self._frames(self._producer_id, resend))

    def _send_producer(
        self, connection: Connection, command: schema.Producer
    ) -> Awaitable[schema.ProducerSuccess]:
        """Send PRODUCER. An exclusive producer has more to do here."""
        return self._schemas.create_producer(connection, command)

    @property
    def _deduplicates(self) -> bool:
        """Whether the broker is known to. It does not show that until it has stored an entry."""
        return self._broker_mark >= 0

    def _fail_transactional_in_flight(self) -> None:
        """Fail a transaction's batch that an earlier attachment may have stored."""
        batch = next(iter(self.accumulator.in_flight.values()), None)
        if batch is not None and batch.transaction is not None and batch.writes:
            why = f"{self.about} was sealed, moved or cut off before its receipt came"
            self._give_up(batch, ConnectError(why))

    def _resume_chunks(self) -> None:
        """Go on with the chunks that a reconnect has interrupted, or begin their message again."""
        if (batch := self.accumulator.in_chunks) is None:
            return
        assert batch.chunks is not None
        is_stored = self._broker_mark >= batch.sequence_id
        if self._deduplicates and (is_stored or batch.chunks.is_recent):
            batch.chunks.rewind()
            return
        if self._deduplicates:  # the broker has said that it lacks the last chunk
            batch.writes = 0
        self._context.pending_sends.possible_duplicates += self.accumulator.requeue_in_flight()

    async def _settle_what_is_stored(self, connection: Connection) -> None:
        """Give the batches in flight that the segment has stored their outcome."""

        def on_entry(metadata: schema.MessageMetadata, entry_id: EntryId) -> None:
            batch = self.accumulator.in_flight.get(sequence_id_in(metadata))
            if batch is not None and metadata.producer_name == self.producer_name:
                self.accumulator.pop_in_flight(batch)
                self._last_position = entry_id
                self._context.pending_sends.stored(batch, (self.segment.id, *entry_id))

        written = (batch for batch in self.accumulator.in_flight.values() if batch.writes)
        if oldest := next(written, None):
            await read_since(self, connection, oldest.stored_after, on_entry)
            await trio.lowlevel.checkpoint_if_cancelled()  # the attempt may have ended meanwhile

    def _request_write(self) -> None:
        """Have the connection's writer come for the ready batches."""
        if self.connection is not None and self.is_attached and not self._is_queued_for_writer:
            self._is_queued_for_writer = True
            to_write = self._context.to_write
            self.connection.send_from(self._frames(self._producer_id, []), wake=to_write is None)
            if to_write is not None:
                to_write[self.connection] = None

    def _frames(self, producer_id: int, resend: list[int]) -> Iterator[Frame]:
        """Yield the frames of the batches to resend, and then of the ready ones.

        The connection's writer pulls from this, so a batch is encoded only when it can be written.
        """
        unsent = resend[::-1]
        while producer_id == self._producer_id:
            sequence_id = unsent.pop() if unsent else self._next_to_write()
            if sequence_id is None:
                self._is_queued_for_writer = False
                return
            batch = self._batch_of(sequence_id)
            if batch is not None and (frame := self._encode(batch, sequence_id)):
                if sequence_id == batch.sequence_id:
                    self._count_write(batch)
                self._receipt_timer.expect_receipt()
                yield frame

    def _next_to_write(self) -> int | None:
        """The sequence id of the next entry that may be written now: a batch's, or a chunk's."""
        accumulator = self.accumulator
        batch = accumulator.in_chunks
        if batch and batch.chunks and batch.chunks.has_paused and not batch.writes:
            cut_smaller(batch)  # in case it is a slow network that has caused the pause
            accumulator.requeue_in_flight()
            batch = None
        if batch is None:
            if (batch := self._pop_ready()) is None:
                return None
            self._number(batch)
        return batch.sequence_id if batch.chunks is None else batch.chunks.pop_next()

    def _pop_ready(self) -> Batch | None:
        if isinstance(self.accumulator, OrderedAccumulator):
            return self.accumulator.pop_above(
                self._broker_mark, self._preparation.ensure, self.about
            )
        return self.accumulator.pop_ready(self._preparation.ensure)

    def _id_in_flight(self, named: int) -> int:
        if isinstance(self.accumulator, OrderedAccumulator):
            return self.accumulator.id_in_flight(named)
        return named

    def _batch_of(self, sequence_id: int) -> Batch | None:
        """The batch in flight that has this sequence id, or a chunk with it."""
        batch = self.accumulator.in_flight.get(sequence_id) or self.accumulator.in_chunks
        if batch is not None and batch.chunks and sequence_id not in batch.chunks.sequence_ids:
            return None
        return batch

    def _number(self, batch: Batch) -> None:
        """Put a batch in flight. It gets its id only now, since ids must rise as they are sent."""
        batch.sequence_id, batch.id_form = self._next_sequence_id, self._batch_id_form
        if batch.sequence_ids:
            batch.sequence_id = batch.sequence_ids[-1]
        elif batch.options is not None and batch.is_chunked:
            self._begin_chunks(batch)
        self._next_sequence_id = batch.sequence_id + 1
        if not self.accumulator.in_flight:
            self._receipt_timer.note_progress()
        self.accumulator.in_flight[batch.sequence_id] = batch

    def _begin_chunks(self, batch: Batch) -> None:
        assert self.connection is not None
        assert batch.options is not None
        assert batch.options.packed is not None
        limit = self.connection.max_message_bytes - self._encoder.overhead
        most_bytes = self._context.size_limit.chunk_bytes(batch, limit)
        batch.chunks = Chunks(batch.options.packed, most_bytes, self._next_sequence_id)
        # Consumers judge by its time whether an incomplete message will ever be completed.
        batch.sequence_id, batch.publish_ms = batch.chunks.last_id, 0
        batch.id_form = id_form(self.segment, is_batch=False)
        self.accumulator.put_on_trial(batch)

    def _count_write(self, batch: Batch) -> None:
        if not batch.writes:
            batch.stored_after = self._last_position
        else:
            self.highest_resent = max(self.highest_resent, batch.sequence_id)
            if not self._deduplicates:
                self._context.pending_sends.possible_duplicates += len(batch.values)
        batch.writes += 1
        if (transaction := batch.transaction) is not None:
            transaction.segments.add(self.segment.id)
        # An earlier run's last writes may yet raise the mark, and the broker then drops this one.
        tests_the_mark = batch.sequence_ids and batch.writes == 1 and not self._is_mark_proven
        if transaction is not None or tests_the_mark or self._context.size_limit.needs_trial(batch):
            self.accumulator.put_on_trial(batch)

    def _encode(self, batch: Batch, sequence_id: int) -> Frame | None:
        """The frame for a batch or one of its chunks, or None if this broker would not take it."""
        assert self.connection is not None
        if not isinstance(version := self._schemas.version_for(batch), bytes):
            self._give_up(batch, version)
            return None
        if (transaction := batch.transaction) and (transaction.error or self.segment._is_partition):
            self._give_up(batch, transaction.error or DagwatchError(NO_TRANSACTIONS_ON_CLASSIC))
            return None
        entry = self._encoder.encode(batch, sequence_id, version)
        limit = self.connection.max_message_bytes
        if batch.options and batch.options.packed and batch.chunks is None:
            limit += USABLE_PADDING_BYTES
        if len(entry) > limit:  # this broker has a lower limit than the one that the call knew of
            too_large = f"{self.connection.address} takes entries of {limit:,} bytes at most"
            self._on_too_large(batch, DagwatchError(too_large))
            return None
        return Frame(send_command(batch, self._producer_id, sequence_id), entry)

    def _on_frame(self, connection: Connection, frame: Frame) -> None:
        match frame.command:
            case schema.SendReceipt() as receipt:
                stored_at, has_id = receipt.message_id, receipt.HasField("message_id")
                entry_id = (stored_at.ledgerId, stored_at.entryId) if has_id else _NO_ENTRY
                self._on_receipts(
                    ReceiptRun(receipt.producer_id, [entry_id], [receipt.sequence_id])
                )
            case schema.SendError() as error:
                error.sequence_id = self._id_in_flight(error.sequence_id)
                self._on_send_error(connection, error)
            case schema.CloseProducer(producer_id=self._producer_id):
                self.restart("the broker closed it, as it does to seal or move a segment")
            case schema.TopicMigrated(resource_id=self._producer_id) as notice:
                self._on_cluster_move_notice(connection, notice)

    def _on_cluster_move_notice(self, connection: Connection, notice: schema.TopicMigrated) -> None:
        if self.is_attached and self.accumulator.in_flight:
            # Close this producer first, so that the last answers settle what was stored.
            self._cluster_move = partial(self.on_cluster_move, connection, notice)
            self.stop()
        else:
            self.on_cluster_move(connection, notice)

    def _on_receipts(self, run: ReceiptRun) -> None:
        if run.recipient_id == self._producer_id:
            self.served()
        for sequence_id, entry_id in zip(run.sequence_ids, run.entry_ids, strict=True):
            self._on_receipt(run.recipient_id, sequence_id, entry_id)

    def _on_receipt(self, producer_id: int, named: int, entry_id: EntryId) -> None:
        accumulator, sequence_id = self.accumulator, self._id_in_flight(named)
        # Only the oldest batch's receipt is progress. Otherwise later ones would hide its loss.
        oldest = next(iter(accumulator.in_flight), sequence_id)
        if producer_id == self._producer_id and sequence_id <= oldest:
            self._receipt_timer.note_progress()
        if (batch := self._batch_of(sequence_id)) is None:
            return
        was_held_up, position = accumulator.is_held_up, None
        if entry_id[0] >= 0:
            self._last_position, position = entry_id, (self.segment.id, *entry_id)
        if batch.chunks is not None and sequence_id != batch.sequence_id:
            batch.chunks.confirm(sequence_id)
        elif (transaction := batch.transaction) and (transaction.error or position is None):
            batch.writes = 0  # it has its answer
            dropped = f"{self.about} took it for a repeat, so another producer has the same name"
            self._give_up(batch, transaction.error or DagwatchError(dropped))
        elif batch.sequence_ids and position is None and batch.sequence_id > self._broker_mark:
            # It was dropped for its lowest id. Only the present mark tells whether all are repeats.
            batch.writes -= 1
            if producer_id == self._producer_id:
                self.restart("its mark has risen since it attached")
            return
        else:
            self._is_mark_proven |= position is not None
            accumulator.pop_in_flight(batch)
            self._context.size_limit.note_confirmed(batch)
            self._context.pending_sends.stored(batch, position)
        if was_held_up:
            self._request_write()

    def _on_send_error(self, connection: Connection, error: schema.SendError) -> None:
        cause = refusal(
            error.error, error.message, by=connection.address, of=f"a send to {self.about}"
        )
        if rejects_one_entry(cause):
            if rejected := self._batch_of(error.sequence_id):
                self._on_rejection(rejected, error.sequence_id, cause)
            return
        in_flight = self.accumulator.in_flight
        batch = in_flight.get(error.sequence_id)
        if is_terminated(cause) and batch and batch.writes == 1:
            # Its only write came after the seal, and so did those behind it. None is stored.
            for later in in_flight.values():
                if later.sequence_id >= batch.sequence_id and later.writes == 1:
                    later.writes = 0
        if error.producer_id != self._producer_id:
            return
        if is_segment_closing(cause):
            self.restart(str(cause))
        else:
            self.refused(cause)

    def _on_rejection(self, batch: Batch, sequence_id: int, cause: DagwatchError) -> None:
        """The broker has refused this one entry, and goes on storing the others."""
        if sequence_id == batch.sequence_id:
            batch.writes -= 1
        if is_too_large(cause):
            self._on_too_large(batch, cause)
        else:  # a resend would land behind later messages of its keys
            self._give_up(batch, cause)
        self._request_write()

    def _on_too_large(self, batch: Batch, cause: DagwatchError) -> None:
        self._context.size_limit.note_refused(batch)
        may_be_cut = batch.is_chunked or (self._context.options.chunking and not batch.transaction)
        if len(batch.values) == 1 and not (may_be_cut and cut_smaller(batch)):
            self._give_up(batch, cause)
            return
        # The broker checks the size first, so it may refuse the copy of a batch that it has stored.
        if batch.writes and batch.sequence_id <= self._broker_mark:
            self._context.pending_sends.possible_duplicates += len(batch.values)
        self.accumulator.hold_refused(batch, cause)

    def _give_up(self, batch: Batch, cause: DagwatchError) -> None:
        self.accumulator.pop_in_flight(batch)
        if batch.sequence_ids:
            self._context.pending_sends.fail(batch, passed_over(cause))
            self._context.memory.admit_waiters()
        else:
            self._fail([batch], cause)

    def _fail(self, batches: list[Batch], cause: DagwatchError) -> None:
        for batch in batches:
            self._context.pending_sends.fail(batch, Failure(str(cause), cause, cause.retryable))
        self._context.memory.admit_waiters()


MakeSegmentProducer = Callable[
    [DagWatch, Segment, ProducerContext, Callable[[], None]], SegmentProducer
]
