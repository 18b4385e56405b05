"""Messages that the transaction of a dead consumer keeps from its successor on a stream.

A consumer that dies during a commit leaves acks pending until the broker aborts its transaction.
An Exclusive consumer that attaches meanwhile is sent the later messages, with no word of the hidden
ones, and does not get those after the abort either. Two things are done about that.

They are fetched. Until an attachment has once seen no backlog, it asks the broker to start again
from the first unacknowledged entry whenever it is idle with a backlog.

They are waited for, by a consumer that uses transactions. It checks each attachment's first entry
before it hands that out, or at its first commit if it did not yet know of its transactions then:

    the subscription's mark is not just before that entry     whole entries are hidden
    the entry is a batch of which the broker leaves out a     that part is hidden if a trial ack, in
    part, which this consumer has not acknowledged            a transaction of its own, is "pending"

If anything is hidden it hands out nothing, and tries a new attachment every second. One transaction
at a time always begins at the mark. Several at once can also hide messages further on, which are
not waited for.
"""

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import trio

from ..._model.errors import DagwatchError
from ..._model.log import log
from ..._net.connection import Connection
from ..._net.timers import Timer
from ..._protocol import schema
from ..._protocol.batches import all_bits, to_words
from ..._protocol.codes import AckType, SubType, TxnAction
from ..._protocol.refusals import is_forbidden, is_transaction_conflict
from ..._topic.readers import EntryId, get_last_message_id, last_message_id_at, message_id
from ..._transactions.coordinator import Request
from ..received_entry import ReceivedEntry

if TYPE_CHECKING:
    from ..subscribed_segment import SubscribedSegment
    from .consumer_transactions import ConsumerTransactions

_RETRY_SECONDS = 1.0
# The mark follows a moment after the aborted entries that a broker skips.
_MARK_DELAYS_SECONDS = 0.02, 0.2
_TRIAL_LIFETIME_SECONDS = 10.0


class _First(NamedTuple):
    """An attachment's first entry, and which of its messages others have acknowledged or hidden."""

    entry_id: EntryId
    batch_size: int
    left_out: int


class HiddenMessages:
    """Looks for them on one segment, while that is held as Exclusive."""

    def __init__(self, segment: "SubscribedSegment", transactions: "ConsumerTransactions") -> None:
        self.holds_messages = False
        self.may_exist = False  # this attachment has not yet been without a backlog
        self.watches_entries = False  # `admits` is to see the next one
        self.reason: str | None = None  # while it waits for them, through all its attachments
        self._segment, self._transactions = segment, transactions
        self._unchecked: _First | None = None
        self._is_checking = self._awaits_first = False
        self._since_request: EntryId | None = None  # the last entry, while a rewind may yet show
        self._scope, self._timer = trio.CancelScope(), Timer()

    # What the segment tells it.

    def note_attachment(self) -> None:
        segment = self._segment
        self.may_exist = (
            segment.attached_as == SubType.EXCLUSIVE and not segment.segment._is_partition
        )
        if segment.last_received is None:  # or else it has kept its messages
            self.watches_entries = self._awaits_first = self.may_exist
        if not self.may_exist:
            self.reason = None

    def forget_entries(self) -> None:
        """The segment has dropped what it had received."""
        self._scope.cancel()
        self._timer.cancel()
        self._unchecked = self._since_request = None
        self.holds_messages = self.watches_entries = self._is_checking = False
        self._segment.status.wake()

    def admits(self, entry: ReceivedEntry) -> bool:
        """Take note of an entry that has just come, and return whether it is to be buffered."""
        if self._awaits_first:
            self._awaits_first, self._unchecked = False, self._describe(entry)
            if self._transactions.coordinator is not None:
                self.holds_messages = True
                self._start_check()
            self.watches_entries = self._timer.pending
        elif self._since_request is not None and entry.entry_id <= self._since_request:
            self._segment.transactions.rewind("the broker has gone back to earlier messages")
            return False
        self._since_request = entry.entry_id
        return True

    def note_backlog(self, entries: int) -> None:
        """The segment is idle with all acknowledged, and the broker has this many entries left."""
        segment, self.reason = self._segment, None
        self.may_exist = self.may_exist and entries > 0
        if self.may_exist and segment.connection is not None:
            segment.connection.send(schema.Redeliver(consumer_id=segment.consumer_id))
            # Entries that are just on their way would come twice, and before the hidden ones.
            self.watches_entries = self._awaits_first = True
            self._timer.cancel()
            self._timer = segment.connection.set_deadline(_RETRY_SECONDS, self._stop_watching)

    def _stop_watching(self) -> None:
        self.watches_entries = self._awaits_first

    def _describe(self, entry: ReceivedEntry) -> _First:
        count, left_out = max(entry.metadata.num_messages_in_batch, 1), 0
        if entry.unacked_bits is not None:
            left_out = all_bits(count) & ~entry.unacked_bits
            if known := self._segment.acks.find(entry.entry_id):
                left_out &= known.unacked_bits()
        return _First(entry.entry_id, count, left_out)

    # The check.

    async def find_before_the_first(self) -> str | None:
        """Before a commit: why it would overtake hidden messages, or None if it would not."""
        if self._unchecked is not None and not self._is_checking:
            self._start_check()
        await self._segment.status.wait_until(lambda: not self._is_checking)
        return self.reason

    def _start_check(self) -> None:
        assert self._unchecked is not None
        self._scope.cancel()
        self._is_checking, self._scope = True, trio.CancelScope()
        self._segment.pool.start_soon(partial(self._check, self._unchecked, self._scope))

    @trio.lowlevel.enable_ki_protection
    async def _check(self, first: _First, scope: trio.CancelScope) -> None:
        segment = self._segment
        with scope:
            await segment.status.wait_until(lambda: segment.is_attached)
            await trio.lowlevel.checkpoint_if_cancelled()
            self.reason = await self._find_reason(first)
            self._unchecked, self._is_checking = None, False
            self.holds_messages = self.reason is not None
            segment.status.wake()
            if self.reason is None:
                if segment.prefetch:
                    segment.context.inbox.announce(segment)
                return
            log.debug("%s: %s", segment.status.name, self.reason)
            await trio.sleep(_RETRY_SECONDS)
            segment.transactions.rewind("earlier messages were hidden")

    async def _find_reason(self, first: _First) -> str | None:
        segment, connection = self._segment, self._segment.connection
        assert connection is not None
        try:
            if not (await self._is_mark_behind(connection, first.entry_id)) and not (
                first.left_out and await self._is_pending(connection, first)
            ):
                return None
        except DagwatchError as error:
            if not is_forbidden(error):
                return f"segment {segment.segment.id} waits for a check of its order: {error}"
            log.warning("%s goes on without a check for hidden messages: %s", segment.about, error)
            return None
        return (
            f"segment {segment.segment.id} waits for earlier messages, which another consumer has "
            "acknowledged in a transaction that is still open; if that one has died, the broker "
            "aborts it at the first sweep after its lifetime"
        )

    async def _is_mark_behind(self, connection: Connection, first: EntryId) -> bool:
        segment, (ledger, entry) = self._segment, first
        before = ledger, entry - 1
        for delay in 0, *_MARK_DELAYS_SECONDS:
            await trio.sleep(delay)
            mark = (await get_last_message_id(segment, connection, segment.consumer_id)).mark
            if mark < before and not (entry or delay):  # it is the first of its ledger
                before = (await last_message_id_at(segment, connection, first)).mark
            if mark >= before or before[1] < 0:
                return False
        return True

    async def _is_pending(self, connection: Connection, first: _First) -> bool:
        """Whether the last message that is left out is not acknowledged for good."""
        segment, coordinator = self._segment, self._transactions.coordinator
        assert coordinator is not None
        about = f"a trial transaction for {segment.about}"
        txn_id, _ = await coordinator.begin(Request(about), _TRIAL_LIFETIME_SECONDS)
        ack_id, last = message_id(first.entry_id), 1 << first.left_out.bit_length() - 1
        ack_id.ack_set.extend(to_words(all_bits(first.batch_size) ^ last, first.batch_size))
        ack_id.batch_size = first.batch_size
        command = schema.Ack(
            consumer_id=segment.consumer_id,
            ack_type=AckType.INDIVIDUAL,
            message_id=[ack_id],
            txnid_most_bits=txn_id.most_bits,
            txnid_least_bits=txn_id.least_bits,
        )
        try:
            await connection.call(command, about, schema.AckResponse)
        except DagwatchError as error:
            if not is_transaction_conflict(error):
                raise
            return "pending ack" in str(error)
        finally:
            # If this is cancelled, the broker's sweep ends the trial.
            with suppress(DagwatchError):
                await coordinator.end(Request(about), txn_id, TxnAction.ABORT)
        return True  # it was hidden when the entry was sent, and has been released since
