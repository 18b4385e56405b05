"""The DAG watch: the session through which a client learns of a topic's splits and merges.

A scalable topic's *layout* is a DAG of segments, each of which owns a range of key hashes. The
watch sends a lookup, and the broker answers with the layout and then pushes each new one. Every
`Watch`, producer and consumer has a DAG watch. A classic topic is given a layout too, with one
segment for each partition.

A name may mean a scalable topic, a classic one, or none. The first attach asks in that order, and
creates the topic last, if it was asked to. In any other order a broker would make up a layout for a
missing classic topic, or hide a classic topic behind a new scalable one.

Pushes alone cannot be relied on. The first answer to a lookup can, so the watch attaches again
(`refresh`) whenever it has reason to doubt its layout:

    a push goes backwards, or repeats an epoch with other content   `DagWatch._may_follow`
    a segment has ended or is missing, and no push says so          `ExpectedLayouts`
    a classic topic's number of partitions has changed              `PartitionPoll`
"""

import enum
from collections.abc import Callable, Sequence
from functools import partial

from .._model.errors import DagwatchError, ProtocolError, TopicNotFoundError
from .._model.layout import Layout
from .._model.names import TopicName
from .._net.connection import Connection
from .._net.timers import Timer, Timers
from .._protocol import schema
from .._protocol.frames import Frame
from .._protocol.layouts import decode_layout
from .._protocol.refusals import refusal
from .._session.pool import ConnectionPool
from .._session.reconnect import GracePeriod, Verdict
from .._session.session import Session
from .._session.status import Status

# How long a broker's other commands may run ahead of the layout that explains them.
LAYOUT_OVERDUE_SECONDS = 1.0
_POLL_SECONDS = 30


class _LookupKind(enum.Enum):
    """What a lookup takes the topic's name to mean."""

    SCALABLE = enum.auto()
    CLASSIC = enum.auto()
    NEW = enum.auto()  # a topic that this lookup creates


class DagWatch(Session):
    """Follows one topic's layout, and calls `on_layout` with each that differs from the last."""

    def __init__(
        self,
        pool: ConnectionPool,
        status: Status,
        topic: TopicName,
        *,
        create: bool,
        on_layout: Callable[[Layout], None],
    ) -> None:
        super().__init__(pool, status, f"the watch of {topic}")
        self.id = pool.new_id()  # the session id, the same at every attach
        self.layout: Layout | None = None
        self._topic, self._create, self._on_layout = topic, create, on_layout
        self._untried: list[_LookupKind] = []
        self._last_dag = b""  # serialized, so that a repeat need not be decoded
        self._missing = GracePeriod()
        self._expected_layouts = ExpectedLayouts(pool.timers, self.refresh)
        self._partition_poll = PartitionPoll(self)
        # If the topic must be created, it is made classic where all these watches' topics are.
        self.same_kind_as: Sequence[DagWatch] = ()
        self._creates_classic = False

    def stop(self) -> None:
        self._expected_layouts.stop()
        super().stop()

    def expect(self, why: str, explains: Callable[[Layout], bool]) -> None:
        """Refresh the watch, unless a layout for which `explains` is true comes soon.

        `why` says what a broker has reported, and tells one expectation from another.
        """
        self._expected_layouts.expect(
            why, lambda: self.layout is not None and explains(self.layout)
        )

    def refresh(self, why: str) -> None:
        """Attach again, to get a fresh layout or to learn of a deletion, which is never pushed."""
        if self.is_attached:
            self.restart(why)

    def classic_topic_question(self) -> schema.PartitionedMetadata:
        """A request that succeeds exactly when a classic topic of this name exists.

        If this watch is to create one, the request succeeds during the open as well, and the first
        producer then makes the topic.
        """
        creates = self._creates_classic and not self.status.has_opened
        name = self._topic.classic
        return schema.PartitionedMetadata(topic=name, metadata_auto_creation_enabled=creates)

    def attach(self, connection: Connection) -> None:
        if self.layout is None:
            self._untried = [
                _LookupKind.SCALABLE,
                _LookupKind.CLASSIC,
                *[_LookupKind.NEW] * self._create,
            ]
        elif self.layout.classic:
            self._untried = [_LookupKind.CLASSIC, _LookupKind.SCALABLE]
        else:
            self._untried = [_LookupKind.SCALABLE]
        self._try_next_lookup(connection)

    def detach(self, connection: Connection) -> None:
        self._partition_poll.stop()
        # Without this, the next lookup under our id would leave two watches pushing.
        connection.stop_listening(self.id)
        connection.send(schema.ScalableTopicClose(session_id=self.id))

    def classify(self, error: DagwatchError) -> Verdict:
        if self.status.fails_fast or not isinstance(error, TopicNotFoundError):
            self._missing.reset()
            return super().classify(error)
        # A broker also says "not found" for passing failures, such as while it starts.
        is_deleted = self._missing.has_lasted(self.pool.settings.request_timeout)
        return Verdict.FATAL if is_deleted else Verdict.RETRY

    def _try_next_lookup(self, connection: Connection) -> None:
        kind = self._untried.pop(0)
        others = self.same_kind_as if kind is _LookupKind.NEW else ()
        if others and all(other.layout is None or other.layout.classic for other in others):
            if unknown := next((other for other in others if other.layout is None), None):
                self.restart(f"it is to be created, of the same kind as {unknown.status.topic}")
                return
            self._creates_classic, kind = True, _LookupKind.CLASSIC
        if kind is not _LookupKind.CLASSIC:
            self._send_lookup(connection, str(self._topic), create=kind is _LookupKind.NEW)
            return
        # A lookup of a classic name yields a layout even where no topic exists, so ask first.
        self.request(
            connection,
            self.classic_topic_question(),
            schema.PartitionedMetadataResponse,
            on_reply=lambda _: self._send_lookup(connection, self._topic.classic, create=False),
            on_error=self._lookup_refused,
        )

    def _send_lookup(self, connection: Connection, name: str, *, create: bool) -> None:
        connection.listen(self.id, self._on_frame)
        connection.send(
            schema.ScalableTopicLookup(session_id=self.id, topic=name, create_if_missing=create)
        )

    def _lookup_refused(self, error: DagwatchError) -> None:
        """After "not found", try the next kind of lookup. Anything else ends the attempt."""
        connection = self.connection
        if connection is None or not isinstance(error, TopicNotFoundError):
            self.refused(error)
        elif self._untried:
            self.detach(connection)
            self._try_next_lookup(connection)
        elif self.layout is None and not self._create:
            advice = "check the name, or create it with create=True or Admin.create"
            self.refused(TopicNotFoundError(f"{connection.address} has no {self._topic}; {advice}"))
        elif self.layout is None:
            cause = "the policy autoTopicCreation may forbid that, so have the topic created"
            self.refused(TopicNotFoundError(f"{error}; it was to be created, but {cause}"))
        else:
            self.refused(error)

    def _on_frame(self, frame: Frame) -> None:
        update, connection = frame.command, self.connection
        if not isinstance(update, schema.ScalableTopicUpdate) or connection is None:
            return
        if update.HasField("error"):
            error = refusal(update.error, update.message, by=connection.address, of=self.about)
            self._lookup_refused(error)
            return
        dag = update.dag.SerializePartialToString()
        if self.layout is None or dag != self._last_dag:
            try:
                layout = decode_layout(self._topic, update.dag)
            except ProtocolError as error:
                self.refused(ProtocolError(f"bad data from {connection.address}: {error}"))
                return
            if self.is_attached and not self._may_follow(layout):
                self.restart(f"a push of epoch {layout.epoch} contradicts the last layout")
                return
            self._last_dag = dag
            self._adopt(layout)
        self._untried.clear()
        self._missing.reset()
        self.served()
        self._partition_poll.follow(connection, self.layout)

    def _may_follow(self, pushed: Layout) -> bool:
        """Whether a pushed layout can be believed without asking again.

        Nothing orders a broker's pushes, so one that is not plainly newer may be stale.
        """
        assert self.layout is not None
        migrated = self.layout.classic and not pushed.classic
        return pushed.epoch > self.layout.epoch or migrated or pushed == self.layout

    def _adopt(self, layout: Layout) -> None:
        if layout != self.layout:
            self.layout = layout
            self._on_layout(layout)


class ExpectedLayouts:
    """Notices a layout that never comes, since a push can be lost while its connection lives on."""

    def __init__(self, timers: Timers, refresh: Callable[[str], None]) -> None:
        self._timers, self._refresh = timers, refresh
        self._expected: dict[str, Callable[[], bool]] = {}
        self._timer = Timer()

    def expect(self, why: str, has_come: Callable[[], bool]) -> None:
        if why not in self._expected and not has_come():
            self._expected[why] = has_come
            self._check_after(LAYOUT_OVERDUE_SECONDS)

    def stop(self) -> None:
        self._timer.cancel()

    def _check_after(self, delay: float) -> None:
        def check() -> None:
            self._expected = {why: test for why, test in self._expected.items() if not test()}
            if self._expected:
                # The delay doubles, because the layout may never come: a classic topic that was
                # terminated has an end and no seal.
                self._check_after(2 * delay)
                self._refresh(next(iter(self._expected)))

        self._timer.cancel()
        self._timer = self._timers.call_later(delay, check)


class PartitionPoll:
    """Notices partitions that are added to a classic topic, of which a broker tells no watch.

    It asks for their number now and then, and refreshes the watch if that differs.
    """

    def __init__(self, watch: DagWatch) -> None:
        self._watch = watch
        self._timer = Timer()

    def follow(self, connection: Connection, layout: Layout | None) -> None:
        """Schedule the next poll if the layout is a classic topic's, and otherwise stop polling."""
        self.stop()
        if layout is not None and layout.classic and self._watch.is_attached:
            ask = partial(self._ask, connection, layout)
            self._timer = self._watch.pool.timers.call_later(_POLL_SECONDS, ask)

    def stop(self) -> None:
        self._timer.cancel()

    def _ask(self, connection: Connection, layout: Layout) -> None:
        watch = self._watch

        def on_reply(reply: schema.PartitionedMetadataResponse) -> None:
            # A topic that is not partitioned has 0 partitions, and one segment.
            if watch.layout is layout and max(reply.partitions, 1) != len(layout.active):
                watch.refresh(f"the topic now has {reply.partitions} partitions")
            else:
                self.follow(connection, watch.layout)

        def on_error(error: DagwatchError) -> None:
            if isinstance(error, TopicNotFoundError):
                watch.refresh(str(error))
            else:  # the layout that we have is still good
                self.follow(connection, watch.layout)

        question = watch.classic_topic_question()
        watch.request(connection, question, schema.PartitionedMetadataResponse, on_reply, on_error)
