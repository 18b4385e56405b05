"""Tells whether what a broker has not delivered is acknowledged, or only pending in a transaction.

No command says so. Before an attachment's first entry, the subscription's mark shows it, since that
stops at the first entry that is not acknowledged. Further on, and within a batch, only a *trial*
does: an ack in a transaction that is opened for this, and always aborted. The broker answers with a
conflict either way, and its text names the cause.

A trial also ends a wait that nothing else would. An ack that came after its transaction's end stays
pending until another transaction with an ack for this subscription ends, and a consumer that waits
for hidden messages commits none. So there is one even where the mark has told enough.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, NamedTuple

import trio

from ..._model.errors import DagwatchError
from ..._protocol import schema
from ..._protocol.batches import all_bits, to_words
from ..._protocol.codes import AckType
from ..._protocol.refusals import is_pending_ack, is_transaction_conflict
from ..._topic.readers import EntryId, get_last_message_id, last_message_id_at, message_id
from ..._transactions.coordinator import Coordinator, Request, TxnId
from ..acks import indexes_of

if TYPE_CHECKING:
    from ..subscribed_segment import SubscribedSegment

# The mark follows a moment after the aborted entries that a broker skips.
_MARK_DELAYS_SECONDS = 0.02, 0.2
_TRIAL_LIFETIME_SECONDS = 10.0
# A broker logs each conflict. Of a longer jump, the last messages are the likeliest to be pending.
_MAX_TRIALS_PER_JUMP = 32


class Jump(NamedTuple):
    """An entry that does not follow the previous one, or of which the broker left out a part."""

    previous: EntryId | None  # None for an attachment's first
    entry_id: EntryId
    batch_size: int
    left_out: int  # a bit set


def ack_in(txn_id: TxnId, consumer_id: int, ack_id: schema.MessageIdData) -> schema.Ack:
    """The command for one id. A conflict would refuse any others, and leave them stuck."""
    return schema.Ack(
        consumer_id=consumer_id,
        ack_type=AckType.INDIVIDUAL,
        message_id=[ack_id],
        txnid_most_bits=txn_id.most_bits,
        txnid_least_bits=txn_id.least_bits,
    )


def id_for(entry_id: EntryId, batch_size: int, bits: int) -> schema.MessageIdData:
    """The id by which a transaction acknowledges these messages of an entry.

    Unlike that of a plain ack, it must cover no message that is acknowledged already.
    """
    ack_id = message_id(entry_id)
    if rest := all_bits(batch_size) ^ bits:
        ack_id.ack_set.extend(to_words(rest, batch_size))
        ack_id.batch_size = batch_size  # without it, the broker misses conflicts
    return ack_id


@asynccontextmanager
async def open_trial(
    segment: "SubscribedSegment", coordinator: Coordinator
) -> AsyncIterator[TxnId]:
    """A transaction that is aborted when its block ends."""
    about = f"a trial transaction for {segment.about}"
    with trio.move_on_after(segment.pool.settings.request_timeout) as limit:
        txn_id, _ = await coordinator.begin(Request(about), _TRIAL_LIFETIME_SECONDS)
    if limit.cancelled_caught:
        raise DagwatchError(f"{about} could not be begun in time")
    try:
        yield txn_id
    finally:
        await coordinator.try_to_abort(about, txn_id, _TRIAL_LIFETIME_SECONDS)


class PendingAckSearch:
    """One look, through a segment's present attachment."""

    def __init__(self, segment: "SubscribedSegment", coordinator: Coordinator) -> None:
        assert segment.connection is not None
        self._segment, self._coordinator = segment, coordinator
        self._connection = segment.connection
        self._consumer_id: int = segment.consumer_id

    async def finds_any(self, jumps: list[Jump]) -> bool:
        """Take the jumps from the list, and return whether one of them hides a message."""
        trials = []
        while jumps:
            previous, entry_id, batch_size, left_out = jumps.pop(0)
            if previous is None and await self._is_mark_before(entry_id):
                await self._try([id_for(entry_id, batch_size, 0)])  # an ack of no message
                return True
            ids = list(map(message_id, await self._between(previous, entry_id))) if previous else []
            last = indexes_of(left_out)[-_MAX_TRIALS_PER_JUMP:]
            trials += [*ids, *(id_for(entry_id, batch_size, 1 << index) for index in last)]
        return bool(trials) and await self._try(trials)

    async def _is_mark_before(self, first: EntryId) -> bool:
        """Whether an entry before this one is not acknowledged."""
        before = first[0], first[1] - 1
        for delay in 0, *_MARK_DELAYS_SECONDS:
            await trio.sleep(delay)
            reply = await get_last_message_id(self._segment, self._connection, self._consumer_id)
            if reply.mark < before and not (first[1] or delay):
                before = await self._end_before(first[0])
            if reply.mark >= before or before[1] < 0:
                return False
        return True

    async def _between(self, previous: EntryId, entry_id: EntryId) -> list[EntryId]:
        """The last few entries between these two."""
        spans = [(entry_id[0], previous[1] + 1, entry_id[1])]
        if previous[0] != entry_id[0]:
            ledger, last = await self._end_before(entry_id[0])
            start = previous[1] + 1 if ledger == previous[0] else 0
            spans = [(ledger, start, last + 1), (entry_id[0], 0, entry_id[1])]
        return [
            (ledger, number)
            for ledger, start, end in spans
            for number in range(start, end)[-_MAX_TRIALS_PER_JUMP:]
        ]

    async def _end_before(self, ledger: int) -> EntryId:
        """The stored entry before this ledger. If there is none, its number is -1."""
        return (await last_message_id_at(self._segment, self._connection, (ledger, 0))).mark

    async def _try(self, ack_ids: list[schema.MessageIdData]) -> bool:
        async with open_trial(self._segment, self._coordinator) as txn_id:
            for ack_id in reversed(ack_ids):
                if not await self._is_acknowledged(ack_in(txn_id, self._consumer_id, ack_id)):
                    return True
        return False

    async def _is_acknowledged(self, trial: schema.Ack) -> bool:
        if self._segment.consumer_id != self._consumer_id or not self._segment.is_attached:
            raise DagwatchError("its consumer was closed")  # which would get no answer
        try:
            await self._connection.call(trial, self._segment.about, schema.AckResponse)
        except DagwatchError as error:
            if not is_transaction_conflict(error):
                raise
            return not is_pending_ack(error)
        return False  # it was hidden when the broker passed it, and has been released since
