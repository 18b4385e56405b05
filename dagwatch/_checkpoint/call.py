"""The base of the client's calls that look into a topic once, such as `fetch`."""

from collections.abc import Iterable
from dataclasses import fields
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import trio

from .._consume.inbox import Delivery, MessageSource
from .._consume.options import ConsumerOptions
from .._consume.received_entry import ReceivedEntry
from .._consume.writer_schemas import WriterSchemas
from .._model.entry_info import EntryInfo
from .._model.errors import DagwatchError, RequestTimeoutError
from .._model.layout import Layout, Segment
from .._model.message import Message, make_messages
from .._model.names import TopicName
from .._net.connection import Connection
from .._session.lifecycle import Resource
from .._session.pool import ConnectionPool
from .._session.reconnect import GracePeriod
from .._topic.dag_watch import DagWatch
from .._topic.segment import Job, JobSession, SegmentSession

T = TypeVar("T")

# A long job may be cut off a few times without being hopeless.
_LEAST_RUNS = 5

_plain_part = attrgetter(*(field.name for field in fields(EntryInfo)))


class TopicCall(Resource):
    """One call, which watches its topic and runs jobs on the segments.

    It is a resource so that it is cancelled and closed as the others are, also with its client. It
    fails fast whatever the client's setting is, since a caller waits for the result.
    """

    def __init__(
        self, pool: ConnectionPool, source: str, topic: TopicName, options: ConsumerOptions
    ) -> None:
        super().__init__(pool, source, str(topic))
        self._options = options
        self._session = self._watch = DagWatch(
            pool, self._status, topic, create=False, on_layout=lambda _: None
        )
        self._schemas = (
            None if options.schema is None else WriterSchemas(self._watch, options.schema)
        )
        self._jobs: list[JobSession[Any]] = []

    @property
    def layout(self) -> Layout:
        assert self._watch.layout is not None
        return self._watch.layout

    async def _open_with_retries(self) -> None:
        await self._pool.started.wait()
        self._status.fails_fast = True
        await self._open()

    async def run_on_segments(self, segments: Iterable[Segment], job: Job[T]) -> dict[int, T]:
        """Run the job on all the segments at once, and return its results by segment id.

        A segment that is pruned meanwhile has no result.
        """

        def have_ended() -> bool:
            return all(each.has_ended for each in jobs)

        self._status.check_open()
        self._status.fails_fast = True
        jobs = [
            JobSession(self._watch, each, self._limit(job), self._status.wake) for each in segments
        ]
        self._jobs += jobs
        for each in jobs:
            each.start()
        while not have_ended():
            # While a job is attached, it keeps its own time limits. Otherwise an open's apply.
            with trio.move_on_after(self._pool.settings.connect_timeout):
                await self._status.wait_until(lambda: have_ended() or self._status.is_closed)
            await self._wait_for_sessions()
        return {each.segment.id: each.result for each in jobs if each.result is not None}

    def _limit(self, job: Job[T]) -> Job[T]:
        """End a job that keeps failing after it has attached, which resets an open's time limit."""
        settings, failing = self._pool.settings, GracePeriod()
        timeout = settings.connect_timeout + settings.request_timeout
        runs, cause = 0, "the broker closed it, or its connection was lost"

        async def run(session: SegmentSession, connection: Connection) -> T:
            nonlocal runs, cause
            runs += 1
            if runs > 1 and failing.has_lasted(timeout) and runs > _LEAST_RUNS:
                raise RequestTimeoutError(f"{session.about} has failed {runs - 1} times: {cause}")
            try:
                return await job(session, connection)
            except DagwatchError as error:
                cause = str(error)
                raise

        return run

    async def decode(self, segment: Segment, entry: ReceivedEntry) -> list[Message[Any]]:
        """Make all the messages of an entry, or raise UnreadableEntryError."""
        options = self._options
        keys, payloads, extras = entry.decode(options.decryptor, options.max_message_bytes)
        if self._schemas is not None:
            version = entry.metadata.schema_version
            while (decoder := self._schemas.decoder_for(version, segment, lambda: None)) is None:
                await self._wait_for_sessions()
            entry.decoder = decoder
        # Only the plain part of a delivery is kept, so that the messages lead back to no session.
        source = cast(MessageSource, SimpleNamespace(status=self._status, segment=segment))
        delivery = Delivery(source, entry, 0)
        info = EntryInfo(*_plain_part(delivery))
        return make_messages(payloads, keys, extras, info)

    def _release(self, cause: DagwatchError) -> None:
        for job in self._jobs:
            job.stop()
        if self._schemas is not None:
            self._schemas.stop()
        self._status.wake()
