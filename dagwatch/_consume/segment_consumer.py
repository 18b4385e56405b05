"""What every kind of consumer does on one segment: grant permits, buffer entries, decode them.

To a broker each segment is a topic of its own, so a dagwatch consumer has one Pulsar consumer on
each segment that it reads. `SegmentConsumer` is the part of that which does not depend on who keeps
the position. It has two subclasses: `SubscribedSegment`, where the broker keeps the position in a
subscription, and `SegmentReader`, where the client keeps it for a checkpoint.

An entry's way in:

    MESSAGE frame -> _on_frame -> _on_entry -> Prefetch, and a turn in the Inbox
    a receive -> Inbox.fill -> decode_next_entry -> _make_messages -> Inbox.ready

Both steps end by granting the permits that are due; see `flow.py`. Small entries that come in a row
may take both steps together; see `segment_runs.py`.

An attachment is the time from one SUBSCRIBE to its close or to the loss of its connection.
`Session` attaches again whenever one ends. Each attachment has a new consumer id, so nothing that
the broker still sends for an earlier one can be taken for the present one's.
"""

from abc import abstractmethod
from functools import partial
from typing import NamedTuple

from .._model.entry_info import ValueDecoder
from .._model.errors import CorruptError, DagwatchError
from .._model.layout import Segment
from .._model.message import Message
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.entries import Contents, UnreadableEntryError
from .._protocol.frame_runs import MessageRun
from .._protocol.frames import Frame
from .._protocol.refusals import is_storage_failure
from .._session.reconnect import Verdict
from .._topic.dag_watch import DagWatch
from .._topic.readers import EntryId
from .._topic.segment import SegmentSession
from .dispatch_workarounds import LastEntryWatchdog
from .flow import Budget, Prefetch, flow_frames
from .handed_out import HandedOut
from .handler_statistics import HandlerStatistics
from .inbox import Decoded, Inbox
from .losses import LossReporter
from .options import ConsumerOptions
from .overflow import Overflow
from .received_entry import ReadStatistics, ReceivedEntry
from .writer_schemas import WriterSchemas


class ConsumerContext(NamedTuple):
    """What the segment consumers of one topic share."""

    watch: DagWatch
    inbox: Inbox
    budget: Budget
    losses: LossReporter
    reads: ReadStatistics
    handlers: HandlerStatistics
    handed_out: HandedOut
    options: ConsumerOptions
    writer_schemas: WriterSchemas | None  # None without `schema=`


class SegmentConsumer(SegmentSession):
    """One Pulsar consumer on one segment, which turns permits into entries and those into messages.

    If it is `ordered`, it stops at an entry that can be neither decoded nor skipped, since later
    messages would overtake those in it. Otherwise it passes over that entry and leaves it
    unacknowledged. Either way `held_at` describes the entry.
    """

    def __init__(self, context: ConsumerContext, segment: Segment, *, ordered: bool) -> None:
        super().__init__(context.watch, segment)
        self.context = context
        self.prefetch = Prefetch(context.budget, context.inbox)
        self.inbox_topic = context.inbox.join(self)
        self.held_at: CorruptError | None = None
        self.overflow: Overflow | None = None  # until a subscription's dropped entries are back
        self.awaits_schema = False  # its next entry's schema is being fetched
        self.consumer_id: int = 0
        self._last_entry = LastEntryWatchdog(
            self.pool.timers,
            lambda: self.awaits_the_broker,
            partial(self.restart, "it is sealed, and the broker sends no end"),
        )
        self._ordered = ordered
        self._is_fetching = False  # while it is False, no permit is granted and entries are dropped
        self._grants: list[int] = []  # permits that are granted and not yet written

    # What each subclass supplies.

    @abstractmethod
    async def _subscribe(self, connection: Connection) -> None:
        """Subscribe under `consumer_id`, and then call `attached` and `_fetch`."""

    @abstractmethod
    def send_acks(self) -> None:
        """Send the acks that are waiting for their timer, now."""

    @abstractmethod
    def _make_messages(self, entry: ReceivedEntry, contents: Contents) -> list[Message]:
        """Make those messages of a decoded entry that are still to be delivered."""

    @abstractmethod
    def _skip(self, entry: ReceivedEntry) -> None:
        """Move the position past a corrupt entry, for good."""

    @abstractmethod
    def _discard(self) -> None:
        """Stop fetching, and drop whatever does not outlast an attachment."""

    @abstractmethod
    def _on_end(self) -> None:
        """Act on the broker's word that the segment is sealed and all of it is acknowledged."""

    # What a subclass may extend.

    def _on_entry(self, entry: ReceivedEntry) -> None:
        """Buffer an entry that has just come."""
        self.prefetch.add(entry)
        self.context.inbox.announce(self)
        self.grant_permits()

    def _on_entries(self, frames: MessageRun) -> None:
        """Buffer entries that have come in a row."""
        for entry_id, entry in zip(frames.entry_ids, frames.entries, strict=True):
            if self._is_fetching:
                self._on_entry(ReceivedEntry(entry_id, entry))

    def _assemble(self, chunk: ReceivedEntry) -> ReceivedEntry | None:
        """Take a chunk whose turn has come. Returns the entry to decode in its place, if any."""
        return chunk

    def _on_broker_close(self) -> None:
        self.restart("the broker closed it, as it does to move, prune or seek in a segment")

    def _on_active_change(self, is_active: bool) -> None:
        """Act on becoming the active consumer or a standby. Only Failover consumers are told."""

    def _on_closed(self) -> None:
        """Act on the broker's answer to our close, or on learning that none will come."""

    # What the topic's consumer and the inbox call.

    @property
    def has_entries(self) -> bool:
        """Whether `decode_next_entry` may be called."""
        return bool(self.prefetch)

    @property
    def awaits_entries(self) -> bool:
        """Whether it has granted permits, and its buffer is empty."""
        return self._is_fetching and not self.prefetch

    @property
    def awaits_the_broker(self) -> bool:
        """Whether it has done all its part, so that only an entry or the end can come next."""
        return self.awaits_entries

    def start(self) -> None:
        self.context.budget.segments.add(self.prefetch)
        super().start()

    def stop(self) -> None:
        self.context.budget.leave(self.prefetch)
        super().stop()

    def note_seal(self) -> None:
        """Act on a layout that calls this segment sealed. It may be called for every layout."""
        # The broker reports the end only once all is acknowledged, and the children wait for it.
        self.send_acks()
        self._last_entry.note_seal()

    def decode_next_entry(self) -> list[Message]:
        """Turn the oldest buffered entry into messages, unless it has to wait for its schema.

        A corrupt one is reported instead.
        """
        entry = self.prefetch.first
        if self.context.writer_schemas is not None and not entry.is_damaged:
            entry.decoder = self.find_decoder(entry.metadata.schema_version, entry.entry_id)
            if self.awaits_schema:
                return []
        # This comes second so that no joined message waits in the buffer, where an overflow or a
        # check for a seek would take its last chunk for the first entry that is not decoded.
        if entry.is_chunk:
            if (joined := self._assemble(entry)) is None:
                self.prefetch.pop()
                return []
            self.prefetch.replace_first(entry := joined)
        try:
            # The entry leaves the buffer only after it is decoded, so that not even an unexpected
            # exception can skip it.
            options = self.context.options
            contents = entry.decode(options.decryptor, options.max_message_bytes)
        except UnreadableEntryError as error:
            self._on_corrupt(self.prefetch.pop(), error)
            return []
        return self._make_messages(self.prefetch.pop(), contents)

    def decode_next_run(self) -> Decoded | None:
        """Turn the oldest entries into messages, if they are a run that can stay together."""
        return None

    def find_decoder(self, version: bytes, entry_id: EntryId) -> ValueDecoder | None:
        """The decoder for an entry, unless there is no `schema=` or this sets `awaits_schema`."""
        if (schemas := self.context.writer_schemas) is None:
            return None
        decoder = schemas.decoder_for(version, self.segment, self._on_schema_fetched, entry_id[0])
        self.awaits_schema = decoder is None
        return decoder

    def grant_permits(self) -> None:
        """Grant the permits that are due now, if any are."""
        if self.overflow is not None and self._is_fetching:
            self.overflow.ask()
        if self.connection is None or not self._is_fetching:
            return
        permits = self.prefetch.permits_to_grant()
        if permits > 0:
            self.send_permits(permits)

    def send_permits(self, permits: int) -> None:
        """Send permits that the buffer has counted as granted."""
        if permits > 0 and self.connection is not None:
            if not self._grants:
                self.connection.send_from(flow_frames(self.consumer_id, self._grants))
            self._grants.append(permits)

    # What `Session` calls.

    def attach(self, connection: Connection) -> None:
        self.consumer_id, self._grants = self.pool.new_id(), []
        connection.listen(self.consumer_id, self._on_frame)
        connection.listen_for_runs(self.consumer_id, MessageRun, self._on_run)
        self._last_entry.note_attachment(may_grow=self.may_grow)
        # A migrated partition is sealed only after the layout that says so, and no other follows.
        if self.is_sealed:
            self._last_entry.note_seal()
        self.run_in_attempt(partial(self._subscribe, connection))

    def detach(self, connection: Connection) -> None:
        self._discard()
        self._last_entry.stop()
        connection.stop_listening(self.consumer_id)
        close = schema.CloseConsumer(consumer_id=self.consumer_id)
        self.send_close(connection, close, self._on_closed)

    def classify(self, error: DagwatchError) -> Verdict:
        # A segment whose storage fails is retried alone, and does not keep a consumer from opening.
        if is_storage_failure(error):
            self.context.reads.storage_errors += 1
            self.status.open_without(self)
            return Verdict.RETRY
        return super().classify(error)

    async def subscribe(self, connection: Connection, command: schema.Subscribe) -> None:
        schemas = self.context.writer_schemas
        if schemas is None or command.consumer_id != self.consumer_id:  # or it is a probe's
            await super().subscribe(connection, command)
        else:
            await schemas.subscribe(connection, command, self.about, super().subscribe)

    # Fetching.

    def _on_schema_fetched(self) -> None:
        self.awaits_schema = False
        if self.has_entries:
            self.context.inbox.announce(self)

    def _fetch(self) -> None:
        self._is_fetching, self.held_at = True, None
        self.grant_permits()

    def _subscribe_again(self) -> None:
        """Close and subscribe in one go, which voids the permits. It is no outage and no retry."""
        assert self._link is not None
        self.redirect(self._link.route)

    def _stop_fetching(self) -> None:
        """Drop the buffered entries and all that still come. A new attachment brings them again."""
        self._is_fetching = False
        self.prefetch.discard()

    def _on_corrupt(self, entry: ReceivedEntry, error: UnreadableEntryError) -> None:
        if self.context.losses.skips(error):
            self._skip(entry)
        self.note_corrupt(entry.reported_id, error)

    def note_corrupt(self, entry_id: EntryId, error: UnreadableEntryError) -> None:
        """Report an entry that has been skipped or is to be held, as `on_corrupt` asks."""
        losses = self.context.losses
        skipped = losses.skips(error)
        self.context.reads.cut_short += 1
        if self._ordered and not skipped:
            self._stop_fetching()
        report = losses.report_corrupt(self.segment.id, entry_id, error)
        if not skipped:
            self.held_at = report

    def _on_run(self, run: MessageRun) -> None:
        self.context.reads.count_all(run.entries)
        self._last_entry.note_entry()
        if self._is_fetching:
            self._on_entries(run)

    def _on_frame(self, frame: Frame) -> None:
        match frame.command:
            case schema.Message() as command:
                self.context.reads.count(len(frame.entry))
                self._last_entry.note_entry()
                if self._is_fetching:
                    self._on_entry(ReceivedEntry.of(command, frame.entry))
            case schema.ReachedEndOfTopic():
                self.expect_seal()
                self._on_end()
            case schema.CloseConsumer():
                self._on_broker_close()
            case schema.ActiveConsumerChange() as change:
                self._on_active_change(change.is_active)
            case schema.TopicMigrated() as notice if self.connection is not None:
                self.on_cluster_move(self.connection, notice)
