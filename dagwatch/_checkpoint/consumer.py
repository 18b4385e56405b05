"""The public checkpoint consumer."""

import math
from datetime import timedelta
from functools import partial

import trio

from .._consume.consumer import Consumer
from .._consume.options import ConsumerOptions
from .._consume.topic_consumer import TopicConsumer
from .._model.errors import DagwatchError
from .._model.generics import ValueT_co
from .._model.names import TopicName
from .._model.statistics import ConsumerStatistics
from .._model.times import now_ms, time_from_ms, time_or_age_to_ms
from .._session.pool import ConnectionPool
from .._topic.segment import SegmentJobs
from .checkpoint import Checkpoint
from .segment_reader import SegmentReader
from .start import Probe, Start, StartResolver, Until, until_to_ms
from .store import not_in_a_group
from .topic_reader import TopicReader


class CheckpointConsumer(Consumer[ValueT_co]):
    """Reads a whole topic, each key in order, and leaves no trace on the broker.

    Get one from `Client.open_checkpoint_consumer`. It has no subscription and takes no acks: save
    a `checkpoint()`, and pass that as `start=` to go on from there. It keeps no message alive, so
    the topic's retention must outlast any downtime. As a member of a group it reads its share of
    the topic, and `save()` takes the place of `checkpoint()`.

    Example:
        start = Checkpoint.from_bytes(saved) if saved else "earliest"
        async with client.open_checkpoint_consumer("orders", start=start) as consumer:
            while batch := await consumer.receive_batch():
                store(batch, consumer.checkpoint().to_bytes())  # in one transaction
    """

    def __init__(
        self,
        pool: ConnectionPool,
        topic: TopicName,
        options: ConsumerOptions,
        *,
        create: bool,
        start: Start,
        stop_at_end: bool,
        until: Until | None = None,
    ) -> None:
        super().__init__(pool, str(topic), options)
        self._until_ms = until_to_ms(until)
        self._reader = TopicReader(self._shared, topic, create=create, until_ms=self._until_ms)
        self._session = self._reader.watch
        if isinstance(start, timedelta):  # it counts from now, however long the open takes
            start = time_from_ms(time_or_age_to_ms("start", start))
        self._start, self._stop_at_end = start, stop_at_end
        self._waiting_for_until = trio.CancelScope()
        self._probe = Probe()

    @property
    def _topics(self) -> tuple[TopicConsumer[SegmentReader]]:
        return (self._reader,)

    @trio.lowlevel.enable_ki_protection
    def checkpoint(self) -> Checkpoint:
        """Return the position just after every message that has been handed out so far.

        Take it when those messages are processed. Stored in one transaction with their results,
        it gives exactly once. It asks the broker nothing, and works even after a close.

        Returns:
            A value for `start=`, which stays good through any splits and merges. Its `to_bytes`
            gives the form to store.

        Raises:
            RuntimeError: The consumer is a member of a group, which has `save` instead.
        """
        # Without `fail_fast`, the caller can get here before the start has been resolved.
        has_begun = self._reader.layout is not None
        if not has_begun and isinstance(self._start, Checkpoint):
            return self._start
        is_latest = not has_begun and self._start == "latest"
        return Checkpoint(self._reader.snapshot()._replace(is_latest=is_latest))

    async def save(self) -> None:
        """In a group, store the position after every message that has been handed out so far.

        Call it when those messages are processed. It calls `store.save` once with all that has
        changed, if anything has, so that this can join your database transaction. A segment is
        released, and its children may start, at the next receive. If you roll that transaction
        back, you must close the consumer. It also works after `stop`, and while cut off.

        Raises:
            Exception: What the store raises. The next `save` includes the same changes again.
            CheckpointError: A record in the store is damaged, or is not this group's.
            ClosedError: The consumer is closed. After a fatal error, that is raised instead.
            RuntimeError: The consumer has no `group`.

        Example:
            while batch := await consumer.receive_batch():
                async with database.transaction():
                    await insert(batch)
                    await consumer.save()
        """
        raise not_in_a_group()

    def statistics(self) -> ConsumerStatistics:
        """Return a snapshot of the consumer's state and counters. It never raises.

        Its `waiting_for` explains any stall in a sentence, and its `error` is the fatal error. The
        `probe_*` fields describe the search for the newest message, if the start is a BeforeNewest.
        """
        return ConsumerStatistics(
            **self._consumer_statistics(),
            probe_attempts=self._probe.attempts,
            probe_seconds=self._probe.seconds,
            probe_fell_back=self._probe.fell_back,
        )

    def _is_exhausted(self) -> bool:
        return self._reader.is_exhausted

    async def _open(self) -> None:
        await super()._open()
        watch = self._reader.watch
        # The clock is read first, since only a layout from after that time has all that is due.
        seconds_left = math.inf if self._until_ms is None else (self._until_ms - now_ms()) / 1000
        deadline = trio.current_time() + seconds_left
        watch.start()
        await self._wait_for_sessions()
        layout = watch.layout
        assert layout is not None
        starts = StartResolver(
            SegmentJobs(watch, self._wait_for_sessions), layout, self._reader.counts.reads
        )
        state = await starts.resolve(self._start)
        self._probe, bounds = starts.probe, None
        if self._stop_at_end or seconds_left <= 0:
            # Only active segments need a bound, since the broker reports a sealed one's end.
            bounds = await starts.ends([segment.id for segment in layout.active])
        self._reader.begin_at(state, layout, bounds)
        await self._wait_for_sessions()
        if bounds is None and self._until_ms is not None:
            self._pool.start_soon(partial(self._stop_at_end_from, deadline))

    @trio.lowlevel.enable_ki_protection
    async def _stop_at_end_from(self, deadline: float) -> None:
        """Wait for the time `until`, and then end at what the topic holds."""
        watch = self._reader.watch
        with self._waiting_for_until:
            await trio.sleep_until(deadline)
            # A split just before that time may not have been pushed yet, or its push may be lost.
            watch.refresh("the time to end at has come")
            await self._status.wait_until(lambda: watch.is_attached)
            self._reader.stop_at_end()

    def _release(self, cause: DagwatchError) -> None:
        self._waiting_for_until.cancel()
        super()._release(cause)
