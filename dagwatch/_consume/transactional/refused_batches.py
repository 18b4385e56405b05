"""Having the broker deliver a batch again whose ack it has refused.

On Shared and Key_Shared, Pulsar 5.0.1 forgets that a consumer has an entry as soon as a transaction
acknowledges all of it, and looks for a conflict only then. If just a part of the batch was taken
already, the rest is now with nobody: neither a nack nor a close brings it again, until the segment
has had no consumer at all.

An abort does, for each entry that its transaction has an ack for. So a trial transaction sends one
that covers no message, which cannot conflict. It is not the refused transaction that does so, since
the broker fails on such an ack if the entry is pending whole, and then on the abort too.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

import trio

from ..._model.errors import DagwatchError
from ..._model.log import log
from ..._protocol import schema
from ..._protocol.refusals import is_pending_ack
from ..._transactions.coordinator import Coordinator, TxnId
from ..acks import EntryAcks
from .pending_acks import ack_in, id_for, open_trial

if TYPE_CHECKING:
    from ..subscribed_segment import SubscribedSegment

# An entry that is pending whole gets no answer, and needs none: that transaction decides on it.
_ANSWER_SECONDS = 2.0


class _Batch(NamedTuple):
    segment: "SubscribedSegment"
    entry_acks: EntryAcks


class RefusedBatches:
    """Those of one transaction."""

    def __init__(self) -> None:
        self._batches: list[_Batch] = []

    def note(
        self, segment: "SubscribedSegment", entry_acks: EntryAcks, error: DagwatchError
    ) -> None:
        """An ack for all of this entry has failed."""
        if segment.prefetch.is_shared and len(entry_acks.states) > 1 and is_pending_ack(error):
            self._batches.append(_Batch(segment, entry_acks))

    @asynccontextmanager
    async def coming_again(self, coordinator: Coordinator) -> AsyncIterator[None]:
        """They come again when the block ends, in which their consumers may be closed."""
        async with AsyncExitStack() as stack:
            if self._batches:
                try:
                    trial = open_trial(self._batches[0].segment, coordinator)
                    await self._acknowledge_nothing(await stack.enter_async_context(trial))
                except DagwatchError as error:
                    log.warning("a refused batch may wait until its consumers have left: %s", error)
            yield

    async def _acknowledge_nothing(self, txn_id: TxnId) -> None:
        with trio.move_on_after(_ANSWER_SECONDS):
            async with trio.open_nursery() as nursery:
                for batch in self._batches:
                    nursery.start_soon(_send_empty_ack, txn_id, batch)


@trio.lowlevel.enable_ki_protection
async def _send_empty_ack(txn_id: TxnId, batch: _Batch) -> None:
    segment, entry_acks = batch
    await segment.status.wait_until(lambda: segment.is_attached)
    assert segment.connection is not None
    nothing = id_for(entry_acks.entry_id, len(entry_acks.states), 0)
    with suppress(DagwatchError):  # a conflict means that all of it is acknowledged by now
        command = ack_in(txn_id, segment.consumer_id, nothing)
        await segment.connection.call(command, segment.about, schema.AckResponse)
