"""One-off jobs on segments, with the lookups and retries of any other session."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Generic, TypeVar

from .._link.connection import Connection
from .._link.session import Verdict
from .._model.errors import DagwatchError
from .._model.layout import Segment
from .layout_session import LayoutSession
from .segment_session import SegmentSession

T = TypeVar("T")
Job = Callable[[SegmentSession, Connection], Awaitable[T]]


class Errands:
    """Runs jobs while an object opens. `settle` waits for its sessions, or raises."""

    def __init__(self, watch: LayoutSession, settle: Callable[[], Awaitable[None]]) -> None:
        self._watch, self._settle = watch, settle

    async def run(self, segments: Iterable[Segment], job: Job[T]) -> dict[int, T]:
        """The results by segment id, without those of segments that were pruned meanwhile."""
        results: dict[int, T] = {}
        errands = [_Errand(self._watch, segment, job, results) for segment in segments]
        try:
            for errand in errands:
                errand.start()
            await self._settle()
        finally:
            for errand in errands:
                errand.stop()
        return results


class _Errand(SegmentSession, Generic[T]):
    def __init__(
        self, watch: LayoutSession, segment: Segment, job: Job[T], results: dict[int, T]
    ) -> None:
        super().__init__(watch, segment)
        self._job, self._results = job, results

    def attach(self, connection: Connection) -> None:
        self.converse(partial(self._run, connection))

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
