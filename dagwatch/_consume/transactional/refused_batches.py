"""Having the broker deliver a batch again whose ack it has refused.

On Shared and Key_Shared, Pulsar 5.0.1 forgets that a consumer has an entry as soon as a transaction
acknowledges all of it, and looks for a conflict only then. If just a part of the batch was taken
already, the rest is now with nobody: neither a nack nor a close brings it again, until the segment
has had no consumer at all.

An abort does bring again each entry that its transaction has an ack for. So a trial transaction
sends an empty ack, which covers no message and cannot conflict, and is aborted. The segment's next
attachment does that before it grants permits, since the abort can deadlock a broker that reads.

Each batch has a trial of its own. If an entry is pending whole, the broker fails on the empty ack,
and then on the abort of all that is in the same transaction.
"""

from contextlib import suppress
from typing import TYPE_CHECKING

import trio

from ..._model.errors import BrokerError, DagwatchError
from ..._model.log import log
from ..._net.connection import Connection
from ..._protocol import schema
from ..._protocol.refusals import is_pending_ack
from ..._topic.readers import EntryId
from ..acks import EntryAcks
from .pending_acks import ack_in, id_for, open_trial

if TYPE_CHECKING:
    from ..subscribed_segment import SubscribedSegment
    from .consumer_transactions import ConsumerTransactions

# An entry that is pending whole gets no answer, and needs none: that transaction decides on it.
# An ack that is only slower than this takes effect when the segment's next transaction ends.
_ANSWER_SECONDS = 5.0


class RefusedBatches:
    """Those of one segment, until the broker has taken their empty acks."""

    def __init__(self, segment: "SubscribedSegment", transactions: "ConsumerTransactions") -> None:
        self._segment, self._transactions = segment, transactions
        self._sizes: dict[EntryId, int] = {}

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def note(self, entry_acks: EntryAcks, error: DagwatchError) -> None:
        """A transaction's ack for all of this entry has failed."""
        size = len(entry_acks.states)
        if self._segment.prefetch.is_shared and size > 1 and is_pending_ack(error):
            self._sizes[entry_acks.entry_id] = size

    def give_up(self) -> None:
        if self._sizes:
            self._warn("its consumer here was closed first")
            self._sizes.clear()

    async def bring_again(self, connection: Connection) -> None:
        """Those for which it fails are kept for the next attachment."""
        async with trio.open_nursery() as nursery:
            for entry_id, size in self._sizes.items():
                nursery.start_soon(self._bring_again, connection, entry_id, size)

    @trio.lowlevel.enable_ki_protection
    async def _bring_again(self, connection: Connection, entry_id: EntryId, size: int) -> None:
        segment, coordinator = self._segment, self._transactions.coordinator
        assert coordinator is not None
        try:
            async with open_trial(segment, coordinator) as txn_id:
                empty = ack_in(txn_id, segment.consumer_id, id_for(entry_id, size, 0))
                # A conflict means that all of it is acknowledged by now.
                with trio.move_on_after(_ANSWER_SECONDS), suppress(BrokerError):
                    await connection.call(empty, segment.about, schema.AckResponse)
                self._sizes.pop(entry_id, None)
        except DagwatchError as error:
            self._warn(str(error))

    def _warn(self, why: str) -> None:
        text = "part of a refused batch may stay in the backlog until %s has had no consumer: %s"
        log.warning(text, self._segment.about, why)
