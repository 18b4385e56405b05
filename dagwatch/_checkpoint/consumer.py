"""The public checkpoint consumer."""

import trio

from .._consume.consumer import Consumer
from .._consume.options import ConsumerOptions
from .._model.names import TopicName
from .._model.statistics import ConsumerStatistics
from .._session.pool import ConnectionPool
from .._topic.segment import SegmentJobs
from .checkpoint import Checkpoint
from .start import Probe, Start, Starts
from .topic_reader import CheckpointEngine


class CheckpointConsumer(Consumer):
    """Reads a whole topic, each key in order, and leaves no trace on the broker.

    Get one from `Client.open_checkpoint_consumer`. It keeps no message alive, so the topic's
    retention must outlast any downtime.
    """

    _engine: CheckpointEngine

    def __init__(
        self,
        pool: ConnectionPool,
        topic: TopicName,
        options: ConsumerOptions,
        *,
        create: bool,
        start: Start,
        stop_at_end: bool,
    ) -> None:
        super().__init__(pool, topic, create=create)
        self._engine = CheckpointEngine(self._session, options)
        self._start, self._stop_at_end = start, stop_at_end
        self._probe = Probe()

    @trio.lowlevel.enable_ki_protection
    def checkpoint(self) -> Checkpoint:
        """Covers every message returned so far, so take it after processing. It never raises."""
        if not self._engine.has_begun and isinstance(self._start, Checkpoint):
            return self._start
        is_latest = not self._engine.has_begun and self._start == "latest"
        return Checkpoint(self._engine.snapshot()._replace(is_latest=is_latest))

    def statistics(self) -> ConsumerStatistics:
        return ConsumerStatistics(
            **self._consumer_statistics(),
            probe_attempts=self._probe.attempts,
            probe_seconds=self._probe.seconds,
            probe_fell_back=self._probe.fell_back,
        )

    async def _open(self) -> None:
        await super()._open()
        layout = self._session.layout
        assert layout is not None
        starts = Starts(SegmentJobs(self._session, self._settle), layout, self._engine.reads)
        state = await starts.resolve(self._start)
        self._probe, bounds = starts.probe, None
        if self._stop_at_end:  # a sealed segment tells of its own end
            bounds = await starts.ends([segment.id for segment in layout.active])
        self._engine.begin_at(state, layout, bounds)
        await self._settle()
