"""What a producer's and a consumer's session on one segment have in common."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Generic, TypeVar

import tenacity
import trio

from .._model.errors import DagwatchError, TopicNotFoundError
from .._model.layout import Segment
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.codes import MANAGED_MARKER, SubType
from .._protocol.frames import Frame
from .._protocol.refusals import (
    is_namespace_missing,
    is_one_subscription_too_many,
    is_reader_in_the_way,
    is_segment_unavailable,
    is_terminated,
    migration,
    policy_of,
)
from .._session.session import Session, Verdict
from .dag_watch import LAYOUT_OVERDUE_SECONDS, DagWatch

_LASTING_SECONDS = 1.0


class SegmentSession(Session):
    def __init__(self, watch: DagWatch, segment: Segment) -> None:
        super().__init__(watch.pool, watch.status, f"segment {segment.id} of {watch.status.topic}")
        self.segment = segment
        # For its temporary readers: how their names begin without `reader_prefix`, and their type.
        self.reader_stem, self.reader_type = "dagwatch", SubType.EXCLUSIVE
        self._watch = watch
        self.creates_partition = self._lacks_partition = False
        self._unexplained_since: float | None = None

    @property
    def metadata(self) -> list[schema.KeyValue]:
        return [schema.KeyValue(**MANAGED_MARKER)] if self.segment._is_partition else []

    @property
    def is_sealed(self) -> bool:
        assert self._watch.layout is not None
        return self._watch.layout.segments.get(self.segment.id, self.segment).sealed

    @property
    def may_grow(self) -> bool:
        assert self._watch.layout is not None
        return self._watch.layout.segments.get(self.segment.id, self.segment)._may_grow

    def expect_seal(self) -> None:
        number = self.segment.id
        self._watch.expect(
            f"{self.about} has ended, and no layout says so",
            lambda layout: all(segment.id != number for segment in layout.active),
        )

    def listen(
        self,
        connection: Connection,
        consumer_id: int,
        on_frame: Callable[[Frame], None] = lambda _: None,
    ) -> None:
        """Hear what comes for a short-lived consumer, which may be told of a migration instead."""

        def sort(frame: Frame) -> None:
            if isinstance(frame.command, schema.TopicMigrated):
                self.on_migrated(connection, frame.command)
            else:
                on_frame(frame)

        connection.listen(consumer_id, sort)

    async def subscribe(self, connection: Connection, command: schema.Subscribe) -> None:
        """A reader that we have just closed still counts as a subscription for a moment."""
        await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(is_one_subscription_too_many),
            wait=tenacity.wait_exponential(0.02, exp_base=5),
            stop=tenacity.stop_after_attempt(4),
            sleep=trio.sleep,
            reraise=True,
        )(connection.call, command, self.about, schema.Success)

    def on_migrated(self, connection: Connection, notice: schema.TopicMigrated) -> None:
        """The topic has moved to another cluster, which this client has no address for."""
        self.refused(migration(notice, by=connection.address, of=self.about))

    def locate(self) -> str:
        return self.segment._name

    def run_in_attempt(self, steps: Callable[[], Awaitable[None]]) -> None:
        """First, if the partition was missing, see whether this attempt may create it again.

        By default a broker deletes a partition that has no subscription and no producer, and keeps
        the partitioned topic. But a topic that was deleted as a whole must not come back.
        """

        async def go_on() -> None:
            self.creates_partition = False
            if self._lacks_partition and self.connection is not None:
                self._lacks_partition, question = False, self._watch.classic_topic_question()
                expected = schema.PartitionedMetadataResponse
                reply = await self.connection.call(question, self.about, expected)
                self.creates_partition = self.segment.id < reply.partitions
            await steps()

        super().run_in_attempt(go_on)

    def attached(self) -> None:
        if not self.is_attached:
            self._unexplained_since = None
            super().attached()
            # Attaching proves little. A receipt does, and so does staying attached.
            self.served_after(_LASTING_SECONDS)

    def classify(self, error: DagwatchError) -> Verdict:
        if policy := policy_of(error):
            # Its code may be one that otherwise passes in a moment, which an open would wait for.
            return (
                Verdict.RETRY if policy.can_pass and not self.status.fails_fast else Verdict.FATAL
            )
        missing = isinstance(error, TopicNotFoundError)
        self._lacks_partition = missing and self.segment._is_partition and not self.is_sealed
        if self.status.fails_fast and is_namespace_missing(error):
            return Verdict.FATAL
        if missing or is_terminated(error):
            return self._await_layout(error)
        if is_segment_unavailable(error):
            return Verdict.RETRY
        # Another consumer is finding out whether the subscription is new, which takes a moment.
        if is_reader_in_the_way(error):
            return Verdict.RETRY_QUIETLY
        return super().classify(error)

    def _await_layout(self, error: DagwatchError) -> Verdict:
        # A seal or a pruning can reach us just before its push. A deletion is never pushed.
        now = trio.current_time()
        if self._unexplained_since is None:
            self._unexplained_since = now
        if now - self._unexplained_since < LAYOUT_OVERDUE_SECONDS:
            return Verdict.RETRY_QUIETLY
        self._watch.refresh(str(error))
        return Verdict.RETRY


# One-off jobs on segments, with the lookups and retries of any other session.


T = TypeVar("T")
Job = Callable[[SegmentSession, Connection], Awaitable[T]]


class SegmentJobs:
    """Runs jobs while an object opens. `settle` waits for its sessions, or raises."""

    def __init__(self, watch: DagWatch, settle: Callable[[], Awaitable[None]]) -> None:
        self._watch, self._settle = watch, settle

    async def run(self, segments: Iterable[Segment], job: Job[T]) -> dict[int, T]:
        """The results by segment id, without those of segments that were pruned meanwhile."""
        results: dict[int, T] = {}
        jobs = [_JobSession(self._watch, segment, job, results) for segment in segments]
        try:
            for session in jobs:
                session.start()
            await self._settle()
        finally:
            for session in jobs:
                session.stop()
        return results


class _JobSession(SegmentSession, Generic[T]):
    def __init__(
        self, watch: DagWatch, segment: Segment, job: Job[T], results: dict[int, T]
    ) -> None:
        super().__init__(watch, segment)
        self._job, self._results = job, results

    def attach(self, connection: Connection) -> None:
        self.run_in_attempt(partial(self._run, connection))

    def detach(self, connection: Connection) -> None:
        """A job that is cancelled closes what it has opened."""

    def classify(self, error: DagwatchError) -> Verdict:
        assert self._watch.layout is not None
        if self.segment.id not in self._watch.layout.segments:
            self.stop()
            return Verdict.FINISHED
        return super().classify(error)

    async def _run(self, connection: Connection) -> None:
        self._results[self.segment.id] = await self._job(self, connection)
        self.stop()
