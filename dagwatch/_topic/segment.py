"""Sessions on one segment of a topic: what they all share, and the kind that runs a single job.

A segment is a topic of its own to the broker that owns it. It can be sealed by a split or a merge,
pruned once it has been read, or moved to another broker. A session usually hears of that twice: as
a refusal on its own connection, and as a new layout on the topic's DAG watch, in either order. So
after a refusal it retries quietly for a moment, and leaves it to the layout to say what happened.
"""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Generic, TypeVar

import tenacity
import trio

from .._model.errors import DagwatchError, TopicNotFoundError
from .._model.layout import Segment
from .._net.connection import Connection, Purpose
from .._protocol import schema
from .._protocol.codes import MANAGED_MARKER, SubType
from .._protocol.frames import Frame
from .._protocol.refusals import (
    cluster_move,
    exclusive_holder_in,
    is_namespace_missing,
    is_one_subscription_too_many,
    is_reader_in_the_way,
    is_segment_unavailable,
    is_terminated,
    policy_of,
)
from .._session.link import Link
from .._session.lookup import Route
from .._session.reconnect import LASTING_ATTACHMENT_SECONDS, GracePeriod, Verdict, default_verdict
from .._session.session import Session
from .dag_watch import LAYOUT_OVERDUE_SECONDS, DagWatch

# The name under which an exclusive producer asks for an epoch, or evicts, for one round trip.
SURVEYOR = "dagwatch-survey"


class SegmentSession(Session):
    """The base of a segment's producer, its consumers, and the short sessions that inspect it.

    `segment` is as it was when the session was made. `is_sealed` and `may_grow` go by the newest
    layout.
    """

    def __init__(self, watch: DagWatch, segment: Segment) -> None:
        super().__init__(watch.pool, watch.status, f"segment {segment.id} of {watch.status.topic}")
        self.segment = segment
        # For its temporary readers: how their names begin without `reader_prefix`, and their type.
        self.default_reader_prefix, self.reader_type = "dagwatch", SubType.EXCLUSIVE
        self._watch = watch
        self.creates_partition = False  # whether this attempt may create a missing partition
        self._lacks_partition = False  # whether the last attempt found the partition missing
        self._awaiting_layout = GracePeriod()
        self._has_refreshed_the_watch = False  # see `is_still_active`
        self.own_slot: int | None = None  # a publishing slot apart from those of shared producers

    @property
    def metadata(self) -> list[schema.KeyValue]:
        """For PRODUCER and SUBSCRIBE: on a classic partition, the marker that allows migration."""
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
        """The broker says that the segment has ended. Refresh the watch unless a layout agrees."""
        number = self.segment.id
        self._watch.expect(
            f"{self.about} has ended, and no layout says so",
            lambda layout: all(segment.id != number for segment in layout.active),
        )

    def is_still_active(self, error: DagwatchError, *, after: float) -> bool:
        """Whether the segment is active by a layout fetched that long after the first refusal.

        A sealed segment stays held by the first exclusive producer that tries it, and then refuses
        all others as if it were active. So they retry until this is true.
        """
        if self._has_refreshed_the_watch:
            return self._watch.is_attached
        if self._awaiting_layout.has_lasted(after):
            self._has_refreshed_the_watch = True
            self._watch.refresh(str(error))
        return False

    async def require_partition(self, connection: Connection) -> None:
        """Raise if the segment is of a deleted classic topic, which PRODUCER would create again."""
        if self.segment._is_partition:
            question = self._watch.classic_topic_question()
            await connection.call(question, self.about, schema.PartitionedMetadataResponse)

    def listen(
        self,
        connection: Connection,
        consumer_id: int,
        on_frame: Callable[[Frame], None] = lambda _: None,
    ) -> None:
        """Listen for a temporary consumer's frames. TOPIC_MIGRATED goes to `on_cluster_move`."""

        def dispatch(frame: Frame) -> None:
            if isinstance(frame.command, schema.TopicMigrated):
                self.on_cluster_move(connection, frame.command)
            else:
                on_frame(frame)

        connection.listen(consumer_id, dispatch)

    async def subscribe(self, connection: Connection, command: schema.Subscribe) -> None:
        """Send SUBSCRIBE, and repeat it for a moment if the topic has too many subscriptions.

        A reader that this client has just closed still counts against that limit for a moment.
        """
        await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(is_one_subscription_too_many),
            wait=tenacity.wait_exponential(0.02, exp_base=5),
            stop=tenacity.stop_after_attempt(4),
            sleep=trio.sleep,
            reraise=True,
        )(connection.call, command, self.about, schema.Success)

    def on_cluster_move(self, connection: Connection, notice: schema.TopicMigrated) -> None:
        """End the attempt: the topic has moved to a cluster that this client has no address for."""
        self.refused(cluster_move(notice, by=connection.address, of=self.about))

    def locate(self) -> str:
        return self.segment._name

    def run_in_attempt(self, steps: Callable[[], Awaitable[None]]) -> None:
        """Run `steps`, after checking whether a partition that was missing may be created again.

        By default a broker deletes a partition that has no subscription and no producer, and keeps
        the partitioned topic. But a topic that was deleted as a whole must not come back.
        """

        async def check_and_run() -> None:
            self.creates_partition = False
            if self._lacks_partition and self.connection is not None:
                self._lacks_partition, question = False, self._watch.classic_topic_question()
                expected = schema.PartitionedMetadataResponse
                reply = await self.connection.call(question, self.about, expected)
                self.creates_partition = self.segment.id < reply.partitions
            await steps()

        super().run_in_attempt(check_and_run)

    def attached(self) -> None:
        if not self.is_attached:
            self._awaiting_layout.reset()
            self._has_refreshed_the_watch = False
            super().attached()
            self.served_after(LASTING_ATTACHMENT_SECONDS)

    def classify(self, error: DagwatchError) -> Verdict:
        if policy := policy_of(error):
            # This comes first, because a policy may refuse with the code of a segment that is
            # still loading, which an open would wait for.
            return default_verdict(retryable=policy.can_pass, fails_fast=self.status.fails_fast)
        missing = isinstance(error, TopicNotFoundError)
        self._lacks_partition = missing and self.segment._is_partition and not self.is_sealed
        if self.status.fails_fast and is_namespace_missing(error):
            return Verdict.FATAL
        if missing or is_terminated(error):
            return self._await_layout(error)
        if (holder := exclusive_holder_in(error)) is not None:  # see `is_still_active`
            if holder == SURVEYOR or not self.status.fails_fast:
                return self._await_layout(error)
            return Verdict.FATAL if self.is_still_active(error, after=0) else Verdict.RETRY_QUIETLY
        if is_segment_unavailable(error):  # even a fail-fast open waits for it
            return Verdict.RETRY
        # Another consumer is finding out whether the subscription is new, which takes a moment.
        if is_reader_in_the_way(error):
            return Verdict.RETRY_QUIETLY
        return super().classify(error)

    def _link_to_attach_on(self, route: Route) -> Link:
        if self.own_slot is None:
            return super()._link_to_attach_on(route)
        return self.pool.link_to(route, Purpose.PUBLISHING, self.own_slot)

    def _await_layout(self, error: DagwatchError) -> Verdict:
        """The verdict on a segment that is missing or may have ended, while no layout says so."""
        # A seal or a pruning can reach us just before its push. A deletion is never pushed.
        if not self._awaiting_layout.has_lasted(LAYOUT_OVERDUE_SECONDS):
            return Verdict.RETRY_QUIETLY
        self._watch.refresh(str(error))
        return Verdict.RETRY


T = TypeVar("T")
Job = Callable[[SegmentSession, Connection], Awaitable[T]]


class SegmentJobs:
    """Runs a job on each of several segments while a resource opens, such as to find their ends.

    Each job has a session of its own, and so gets the lookups and retries of any other. A job may
    therefore run more than once. `wait_for_sessions` is the resource's, and raises if its open
    fails.
    """

    def __init__(self, watch: DagWatch, wait_for_sessions: Callable[[], Awaitable[None]]) -> None:
        self._watch, self._wait_for_sessions = watch, wait_for_sessions

    async def run_on_segments(self, segments: Iterable[Segment], job: Job[T]) -> dict[int, T]:
        """Run the job on all the segments at once, and return its results by segment id.

        A segment that is pruned meanwhile has no result.
        """
        jobs = [JobSession(self._watch, segment, job) for segment in segments]
        try:
            for session in jobs:
                session.start()
            await self._wait_for_sessions()
        finally:
            for session in jobs:
                session.stop()
        return {each.segment.id: each.result for each in jobs if each.result is not None}


class JobSession(SegmentSession, Generic[T]):
    """A session whose attach is one job, and which ends when that has succeeded.

    It also ends if the segment is pruned, and then has no `result`. Either way it calls `on_end`.
    """

    def __init__(
        self,
        watch: DagWatch,
        segment: Segment,
        job: Job[T],
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(watch, segment)
        self.result: T | None = None
        self.has_ended = False
        self._job, self._on_end = job, on_end

    def attach(self, connection: Connection) -> None:
        self.run_in_attempt(partial(self._run, connection))

    def detach(self, connection: Connection) -> None:
        """Do nothing, since a job that is cancelled closes what it has opened."""

    def classify(self, error: DagwatchError) -> Verdict:
        assert self._watch.layout is not None
        if self.segment.id not in self._watch.layout.segments:
            self._end()
            return Verdict.FINISHED
        return super().classify(error)

    async def _run(self, connection: Connection) -> None:
        self.result = await self._job(self, connection)
        self._end()

    def _end(self) -> None:
        self.has_ended = True
        self.stop()
        self._on_end()
