"""A consumer's session on one segment: it turns permits into entries, and those into messages."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from .._model.errors import CorruptError, DagwatchError
from .._model.layout import Segment
from .._model.message import Message
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.entries import Contents, UnreadableEntryError
from .._protocol.frames import Frame
from .._protocol.refusals import is_storage_failure
from .._session.session import Verdict
from .._topic.dag_watch import DagWatch
from .._topic.segment import SegmentSession
from .flow import Budget, Prefetch
from .inbox import Inbox
from .last_entry import LastEntry
from .losses import Losses
from .reads import Reads
from .received_entry import ReceivedEntry

_MAX_PERMITS_PER_FLOW = 2**31 - 1


class ConsumerContext(NamedTuple):
    """What all feeds of one consumer share."""

    watch: DagWatch
    inbox: Inbox
    budget: Budget
    losses: Losses
    reads: Reads


class SegmentConsumer(SegmentSession):
    def __init__(self, context: ConsumerContext, segment: Segment, *, ordered: bool) -> None:
        super().__init__(context.watch, segment)
        self.context = context
        self.prefetch = Prefetch(context.budget)
        self.held_at: CorruptError | None = None
        self.consumer_id = 0
        self.last_entry = LastEntry(
            self.pool.timers,
            lambda: self.awaits_the_broker,
            partial(self.restart, "it is sealed, and the broker sends no end"),
        )
        self._ordered = ordered
        self._is_fetching = False
        self._grants: list[int] = []  # of permits, not yet written

    # What each kind of feed supplies.

    @abstractmethod
    async def _subscribe(self, connection: Connection) -> None:
        """Subscribe under `consumer_id`, and then call `attached` and `_fetch`."""

    @abstractmethod
    def send_acks(self) -> None:
        """Send the acks that are waiting for their timer, now."""

    @abstractmethod
    def _make_messages(self, arrival: ReceivedEntry, contents: Contents) -> list[Message]:
        """The messages of the entry that are still to be delivered."""

    @abstractmethod
    def _skip(self, arrival: ReceivedEntry) -> None:
        """Pass a corrupt entry for good."""

    @abstractmethod
    def _discard(self) -> None:
        """The attachment is over. Drop whatever does not outlast it."""

    @abstractmethod
    def _on_end(self) -> None:
        """The segment is sealed, and all of it is acknowledged."""

    def _on_arrival(self, arrival: ReceivedEntry) -> None:
        self.prefetch.add(arrival)
        self.context.inbox.announce(self)
        self._grant_permits()

    # The common part.

    @property
    def has_entries(self) -> bool:
        return bool(self.prefetch)

    @property
    def awaits_entries(self) -> bool:
        """Whether it has given the broker permits, and has nothing in hand."""
        return self._is_fetching and not self.prefetch

    @property
    def awaits_the_broker(self) -> bool:
        """Whether it has done all its part, so that only an entry or the end can come next."""
        return self.awaits_entries

    def start(self) -> None:
        self.context.budget.readers.add(self)
        super().start()

    def stop(self) -> None:
        self.context.budget.readers.discard(self)
        super().stop()

    def note_seal(self) -> None:
        """Act on a layout that calls this segment sealed. It may be called for every layout."""
        # The broker reports the end only once all is acknowledged, and the children wait for it.
        self.send_acks()
        self.last_entry.note_seal()

    def attach(self, connection: Connection) -> None:
        self.consumer_id, self._grants = self.pool.new_id(), []
        connection.listen(self.consumer_id, self._on_frame)
        self.last_entry.note_attachment(may_grow=self.may_grow)
        if self.is_sealed:  # a migrated partition, for which no further layout need come
            self.last_entry.note_seal()
        self.run_in_attempt(partial(self._subscribe, connection))

    def detach(self, connection: Connection) -> None:
        self._discard()
        self.last_entry.stop()
        connection.stop_listening(self.consumer_id)
        close = schema.CloseConsumer(consumer_id=self.consumer_id)
        self.send_close(connection, close, self._on_closed)

    def decode_next_entry(self) -> list[Message]:
        try:
            # It stays in place until it is decoded, so that not even a bug can skip it.
            contents = self.prefetch.first.decode()
        except UnreadableEntryError as error:
            messages: list[Message] = []
            self._meet_corrupt(self.prefetch.pop(), error)
        else:
            messages = self._make_messages(self.prefetch.pop(), contents)
        self._grant_permits()
        return messages

    def classify(self, error: DagwatchError) -> Verdict:
        if is_storage_failure(error):
            self.context.reads.storage_errors += 1
            self.status.excuse(self)
            return Verdict.RETRY
        return super().classify(error)

    def _on_broker_close(self) -> None:
        self.restart("the broker closed it, as it does to move, prune or seek in a segment")

    def _on_active_change(self, is_active: bool) -> None:
        """Only a Failover subscription is told which of its consumers is active."""

    def _on_closed(self) -> None:
        """The broker has answered the close, or never will."""

    def _fetch(self) -> None:
        self._is_fetching, self.held_at = True, None
        self._grant_permits()

    def _stop_fetching(self) -> None:
        """Only a new attachment brings the discarded entries again."""
        self._is_fetching = False
        self.prefetch.discard()

    def _meet_corrupt(self, arrival: ReceivedEntry, error: UnreadableEntryError) -> None:
        losses = self.context.losses
        skipped = losses.skips(error)
        self.context.reads.cut_short += 1
        if skipped:
            self._skip(arrival)
        elif self._ordered:
            self._stop_fetching()
        report = losses.corrupt(self.segment.id, arrival.entry_id, error)
        if not skipped:
            self.held_at = report

    def _on_frame(self, frame: Frame) -> None:
        match frame.command:
            case schema.Message() as command:
                self.context.reads.count(len(frame.entry))
                self.last_entry.note_arrival()
                if self._is_fetching:
                    self._on_arrival(ReceivedEntry(command, frame.entry))
            case schema.ReachedEndOfTopic():
                self.expect_seal()
                self._on_end()
            case schema.CloseConsumer():
                self._on_broker_close()
            case schema.ActiveConsumerChange() as change:
                self._on_active_change(change.is_active)
            case schema.TopicMigrated() as notice if self.connection is not None:
                self.on_migrated(self.connection, notice)

    def _grant_permits(self) -> None:
        if self.connection is None or not self._is_fetching:
            return
        permits = self.prefetch.permits_to_grant()
        if permits > 0:
            if not self._grants:
                self.connection.send_from(_flows(self.consumer_id, self._grants))
            self._grants.append(permits)


def _flows(consumer_id: int, grants: list[int]) -> Iterator[Frame]:
    """The connection's writer runs this, so all that was granted until then goes as one."""
    permits = sum(grants)
    grants.clear()
    while permits > 0:
        granted = min(permits, _MAX_PERMITS_PER_FLOW)
        yield Frame(schema.Flow(consumer_id=consumer_id, messagePermits=granted))
        permits -= granted
