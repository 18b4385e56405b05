"""The DAG watch: the only way a client learns of splits and merges."""

import enum
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import trio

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
from .._session.session import Session, Verdict
from .._session.status import Status


class _Guess(enum.Enum):
    """What a name may mean. Asked in the wrong order, a broker invents or hides a topic."""

    SCALABLE = enum.auto()
    CLASSIC = enum.auto()
    NEW = enum.auto()


class DagWatch(Session):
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
        self.id = pool.new_id()
        self.layout: Layout | None = None
        self._topic, self._create, self._on_layout = topic, create, on_layout
        self._guesses: list[_Guess] = []
        self._last_dag = b""
        self._missing_since: float | None = None
        self._overdue = Overdue(pool.timers, self.refresh)
        self._partition_poll = PartitionPoll(self)
        # If the topic must be created, it is made classic where this other watch's topic is.
        self.same_kind_as: DagWatch | None = None
        self._creates_classic = False

    def stop(self) -> None:
        self._overdue.stop()
        super().stop()

    def expect(self, why: str, explains: Callable[[Layout], bool]) -> None:
        """Refresh the watch unless a layout comes soon that explains what a broker has said."""
        self._overdue.expect(why, lambda: self.layout is not None and explains(self.layout))

    def refresh(self, why: str) -> None:
        """Open the watch anew, since a broker pushes nothing when a topic is deleted."""
        if self.is_attached:
            self.restart(why)

    def classic_topic_question(self) -> schema.PartitionedMetadata:
        """A request that succeeds exactly when a classic topic of this name exists.

        While one is being created it succeeds beforehand, and the first producer makes the topic.
        """
        creates = self._creates_classic and not self.status.has_opened
        name = self._topic.classic
        return schema.PartitionedMetadata(topic=name, metadata_auto_creation_enabled=creates)

    def attach(self, connection: Connection) -> None:
        if self.layout is None:
            self._guesses = [_Guess.SCALABLE, _Guess.CLASSIC, *[_Guess.NEW] * self._create]
        elif self.layout.classic:
            self._guesses = [_Guess.CLASSIC, _Guess.SCALABLE]
        else:
            self._guesses = [_Guess.SCALABLE]
        self._try_next_guess(connection)

    def detach(self, connection: Connection) -> None:
        self._partition_poll.stop()
        # Without this, the next lookup under our id would leave two watches pushing.
        connection.stop_listening(self.id)
        connection.send(schema.ScalableTopicClose(session_id=self.id))

    def classify(self, error: DagwatchError) -> Verdict:
        if self.status.fails_fast or not isinstance(error, TopicNotFoundError):
            self._missing_since = None
            return super().classify(error)
        # A broker also says "not found" for passing failures, such as while it starts.
        now = trio.current_time()
        if self._missing_since is None:
            self._missing_since = now
        gone = now - self._missing_since >= self.pool.settings.request_timeout
        return Verdict.FATAL if gone else Verdict.RETRY

    def _try_next_guess(self, connection: Connection) -> None:
        guess = self._guesses.pop(0)
        if guess is _Guess.NEW and (model := self.same_kind_as) is not None:
            if model.layout is None:
                self.restart(f"it is to be created, of the same kind as {model.status.topic}")
                return
            if model.layout.classic:
                self._creates_classic, guess = True, _Guess.CLASSIC
        if guess is not _Guess.CLASSIC:
            self._send_lookup(connection, str(self._topic), create=guess is _Guess.NEW)
            return
        # A lookup of a classic name yields a layout even where no topic exists, so ask first.
        self.request(
            connection,
            self.classic_topic_question(),
            schema.PartitionedMetadataResponse,
            on_reply=lambda _: self._send_lookup(connection, self._topic.classic, create=False),
            on_error=self._guess_refused,
        )

    def _send_lookup(self, connection: Connection, name: str, *, create: bool) -> None:
        connection.listen(self.id, self._on_frame)
        connection.send(
            schema.ScalableTopicLookup(session_id=self.id, topic=name, create_if_missing=create)
        )

    def _guess_refused(self, error: DagwatchError) -> None:
        connection = self.connection
        if connection is None or not isinstance(error, TopicNotFoundError):
            self.refused(error)
        elif self._guesses:
            self.detach(connection)
            self._try_next_guess(connection)
        elif self.layout is None and not self._create:
            advice = "check the name, or ask for it to be created"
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
            self._guess_refused(error)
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
        self._guesses.clear()
        self._missing_since = None
        self.served()
        self._partition_poll.follow(connection, self.layout)

    def _may_follow(self, pushed: Layout) -> bool:
        """Nothing orders pushes, so any but these is checked against a fresh watch's first."""
        assert self.layout is not None
        migrated = self.layout.classic and not pushed.classic
        return pushed.epoch > self.layout.epoch or migrated or pushed == self.layout

    def _adopt(self, layout: Layout) -> None:
        if layout != self.layout:
            self.layout = layout
            self._on_layout(layout)


# Notices a layout that never comes. A push can be lost while its connection lives on.


# How long a broker's other words may run ahead of the layout that explains them.
LAYOUT_OVERDUE_SECONDS = 1.0


class Overdue:
    def __init__(self, timers: Timers, refresh: Callable[[str], None]) -> None:
        self._timers, self._refresh = timers, refresh
        self._awaited: dict[str, Callable[[], bool]] = {}
        self._timer = Timer()

    def expect(self, why: str, has_come: Callable[[], bool]) -> None:
        if why not in self._awaited and not has_come():
            self._awaited[why] = has_come
            self._look_after(LAYOUT_OVERDUE_SECONDS)

    def stop(self) -> None:
        self._timer.cancel()

    def _look_after(self, delay: float) -> None:
        def look() -> None:
            self._awaited = {why: test for why, test in self._awaited.items() if not test()}
            if self._awaited:
                # Ever more rarely: a classic topic that was terminated has an end and no seal.
                self._look_after(2 * delay)
                self._refresh(next(iter(self._awaited)))

        self._timer.cancel()
        self._timer = self._timers.call_later(delay, look)


# Notices partitions that are added to a classic topic, of which a broker tells no watch.


if TYPE_CHECKING:
    pass

_POLL_SECONDS = 30


class PartitionPoll:
    """Asks for the number of partitions now and then, and refreshes the watch if it differs."""

    def __init__(self, watch: "DagWatch") -> None:
        self._watch = watch
        self._timer = Timer()

    def follow(self, connection: Connection, layout: Layout | None) -> None:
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
