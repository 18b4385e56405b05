"""Messages that another consumer's transaction hides from a stream's member.

A consumer that dies during a commit leaves acks pending until the broker aborts its transaction,
and even an abort takes effect only a moment after its reply. An Exclusive consumer that attaches
meanwhile is sent the later messages, with no word of the hidden ones, and does not get those after
the abort either. Two things are done about that.

They are fetched. Until an attachment has once seen no backlog, it asks the broker to start again
from the first unacknowledged entry whenever it is idle with a backlog. Entries that are on their
way just then come twice, and their second copies are dropped.

They are waited for, by a consumer that uses transactions. Each *jump* among an attachment's first
entries is a place where some may be, and `pending_acks.py` finds out. That comes before the entry
is handed out, or at the consumer's first commit if it did not yet know of its transactions then. If
anything is hidden, the segment drops all that it has, and subscribes anew after a second.
"""

from functools import partial
from itertools import count, repeat
from typing import TYPE_CHECKING

import trio

from ..._model.errors import DagwatchError
from ..._model.log import log
from ..._net.timers import Timer
from ..._protocol import schema
from ..._protocol.batches import all_bits
from ..._protocol.codes import SubType
from ..._protocol.refusals import is_forbidden
from ..._topic.readers import EntryId
from ..received_entry import ReceivedEntry
from .pending_acks import Jump, PendingAckSearch

if TYPE_CHECKING:
    from ..subscribed_segment import SubscribedSegment
    from .consumer_transactions import ConsumerTransactions

_RETRY_SECONDS = 1.0
# The aborted entries of a topic make jumps for ever, while pending acks are near the beginning.
_MAX_WATCHED_ENTRIES, _MAX_JUMPS = 10_000, 100

_WHY = "earlier messages are in another consumer's transaction, which is still open"


class HiddenMessages:
    """Looks for them on one segment, while that is held as Exclusive."""

    def __init__(self, segment: "SubscribedSegment", transactions: "ConsumerTransactions") -> None:
        self.holds_messages = False  # during a search
        self.may_exist = False  # this attachment has not yet been without a backlog
        self.entries_to_watch = 0  # `admits` is to see that many more
        self.reason: str | None = None  # while it waits for them, through all its attachments
        self._segment, self._transactions = segment, transactions
        self._last: EntryId | None = None
        self._jumps: list[Jump] = []  # those that are yet to be searched
        self._jumps_left = 0
        self._may_go_back = False  # it has asked the broker to, in this attachment
        self._first: EntryId | None = None  # the first entry since it last asked
        self._timer = Timer()

    # What the segment tells it.

    def note_attachment(self) -> None:
        segment, self._may_go_back = self._segment, False
        is_exclusive = segment.attached_as == SubType.EXCLUSIVE
        self.may_exist = is_exclusive and not segment.segment._is_partition
        if not self.may_exist:
            self.reason = None
        elif segment.last_received is None:  # or else it has kept its messages
            self._watch_from_the_mark()

    def forget_entries(self) -> None:
        """Nothing that the segment has received so far can commit any more."""
        self._timer.cancel()
        self._jumps, self.entries_to_watch = [], 0
        self.holds_messages = self._may_go_back = False
        self._segment.status.wake()

    def admits(self, entry: ReceivedEntry) -> bool:
        """Take note of an entry that has just come, and return whether it is to be buffered."""
        last, entry_id = self._last, entry.entry_id
        if last is not None and entry_id <= last:
            if self._may_go_back:
                self._pass_over(entry)
            return not self._may_go_back
        self._first, self._last = self._first or entry_id, entry_id
        self.entries_to_watch -= 1
        if entry.unacked_bits is not None or last != (entry_id[0], entry_id[1] - 1):
            self._note_jump(last, entry)
        return True

    def must_see_each(self, entry_ids: list[EntryId]) -> bool:
        """Whether `admits` could find a jump among these entries, or would stop watching."""
        if not self.entries_to_watch:
            return False
        if self._last is None or self.entries_to_watch < len(entry_ids):
            return True
        ledger, number = self._last
        return entry_ids != list(zip(repeat(ledger, len(entry_ids)), count(number + 1)))

    def note_run(self, entry_ids: list[EntryId]) -> None:
        """`admits` for entries of which it need not see each."""
        if self.entries_to_watch:
            self._last = entry_ids[-1]
            self.entries_to_watch -= len(entry_ids)

    def note_backlog(self, entries: int) -> None:
        """The segment is idle with all acknowledged, and the broker has this many entries left."""
        segment, self.reason = self._segment, None
        self.may_exist = self.may_exist and entries > 0
        if not self.may_exist:
            self._jumps.clear()
            self.entries_to_watch = 0
        elif segment.connection is not None:
            segment.connection.send(schema.Redeliver(consumer_id=segment.consumer_id))
            self._may_go_back = True
            self._watch_from_the_mark()

    def _watch_from_the_mark(self) -> None:
        self._first = self._last = None
        self.entries_to_watch, self._jumps_left = _MAX_WATCHED_ENTRIES, _MAX_JUMPS

    def _pass_over(self, entry: ReceivedEntry) -> None:
        """The broker has gone back, after it had sent later entries."""
        segment = self._segment
        if self._first is not None and entry.entry_id < self._first:
            segment.transactions.rewind("the broker has gone back to earlier messages")
        else:
            segment.prefetch.charge(entry.permits)
            segment.grant_permits()

    def _note_jump(self, last: EntryId | None, entry: ReceivedEntry) -> None:
        size, left_out = max(entry.metadata.num_messages_in_batch, 1), 0
        if entry.unacked_bits is not None:
            left_out = all_bits(size) & ~entry.unacked_bits
            if known := self._segment.acks.find(entry.entry_id):
                left_out &= known.unacked_bits()
        if self._jumps_left and len(self._jumps) < _MAX_JUMPS:
            self._jumps_left -= 1
            self._jumps.append(Jump(last, entry.entry_id, size, left_out))
            self._start_search()

    # The search.

    async def search(self) -> None:
        """Wait until the jumps so far are searched. If one hides messages, that aborts."""
        self._start_search()
        await self._segment.status.wait_until(lambda: not self.holds_messages)

    def _start_search(self) -> None:
        if self._jumps and not self.holds_messages and self._transactions.coordinator is not None:
            self.holds_messages = True
            self._segment.pool.start_soon(partial(self._search, self._jumps))

    @trio.lowlevel.enable_ki_protection
    async def _search(self, jumps: list[Jump]) -> None:
        """It is never cancelled, since it may have a transaction of its own to end."""
        segment, coordinator = self._segment, self._transactions.coordinator
        assert coordinator is not None
        why = None
        await segment.status.wait_until(lambda: segment.is_attached or jumps is not self._jumps)
        if jumps is not self._jumps:
            return
        try:
            if await PendingAckSearch(segment, coordinator).finds_any(jumps):
                why = _WHY
        except DagwatchError as error:
            if is_forbidden(error):
                log.warning("%s cannot look for hidden messages: %s", segment.about, error)
                jumps.clear()
            else:
                why = f"a look for hidden messages has failed: {error}"
        if jumps is not self._jumps:
            return
        self.holds_messages = False
        self.reason = why and f"segment {segment.segment.id} waits, since {why}"
        segment.status.wake()
        if why is None:
            self._start_search()
            if segment.has_entries:
                segment.context.inbox.announce(segment)
        else:
            segment.discard()
            segment.transactions.invalidate(why)
            retry = partial(segment.transactions.rewind, why)
            self._timer = segment.pool.timers.call_later(_RETRY_SECONDS, retry)
