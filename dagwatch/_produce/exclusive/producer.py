"""The `Producer` for every access but "shared". It adds nothing to the path of a message."""

from typing import Any

from ..._model.errors import DagwatchError
from ..._model.generics import ValueT
from ..._model.layout import Layout
from ..._model.names import TopicName
from ..._session.pool import ConnectionPool
from ..options import ProducerOptions
from ..producer import Producer
from ..segment_producer import MakeSegmentProducer
from .claim import Claim
from .names import with_unique_name
from .opening import Opening
from .segment import ExclusiveSegmentProducer


class ExclusiveProducer(Producer[ValueT]):
    """A producer that has its topic to itself, until it closes or another takes it."""

    def __init__(
        self, pool: ConnectionPool, topic: TopicName, options: ProducerOptions, *, create: bool
    ) -> None:
        super().__init__(pool, topic, with_unique_name(options), create=create)
        self._claim = Claim(self._session, self._context.options)
        self._opening = Opening(self._claim, self._wait_for_sessions, self._note_rival)
        self._waiting_for: str | None = None
        self._has_slot = True

    def _segment_producer_factory(self) -> MakeSegmentProducer:
        return lambda *arguments: ExclusiveSegmentProducer(self._claim, *arguments)

    def _follow(self, layout: Layout) -> None:
        self._claim.follow(layout)
        super()._follow(layout)
        self._status.wake()

    async def _open(self) -> None:
        await super()._open()
        await self._opening.run()
        self._note_rival(None)

    async def _open_with_retries(self) -> None:
        if self._claim.options.access == "wait":  # its caller goes on only as the holder
            await self._open()
        else:
            await super()._open_with_retries()

    def _note_rival(self, sentence: str | None) -> None:
        self._waiting_for, self._is_standing_by = sentence, sentence is not None

    def _basic_statistics(self) -> dict[str, Any]:
        basics = super()._basic_statistics()
        if self._is_standing_by and not (self._status.in_outage or self._status.is_closed):
            basics["waiting_for"] = self._waiting_for
        return basics

    async def _flush_and_stop(self) -> None:
        await super()._flush_and_stop()
        # Until the closes are answered, a broker may yet cut the connection for a fenced send.
        if self._has_slot and not self._status.unanswered_closes:
            self._has_slot = False
            self._pool.slots.release_own(self._claim.slot)

    def _release(self, cause: DagwatchError) -> None:
        self._claim.stop()
        super()._release(cause)
