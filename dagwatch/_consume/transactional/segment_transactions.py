"""What one segment and the transactions that have its messages must know of each other.

A copy of a message is *valid* for a transaction while the broker counts it as this consumer's. That
ends with the attachment, with a rewind and with an eviction, but not when a hand-over begins. The
segment's transactions then abort, unless their COMMIT is under way.

Until those have ended, and those whose acks the broker has yet to drop, the segment is *held back*:
it fetches nothing, and is not handed over. Otherwise it would get the same messages again before
their fate is known, or later ones first. Afterwards it subscribes anew.
"""

from collections import deque
from functools import partial
from typing import TYPE_CHECKING

import trio

from ..._net.timers import Timer
from ..._protocol.codes import SubType
from ..._topic.readers import EntryId
from ..._transactions.transaction import Stage
from ..acks import EntryAcks, indexes_of
from ..handed_out import Copies
from ..releasable_segment import Phase

if TYPE_CHECKING:
    from ..subscribed_segment import SubscribedSegment
    from .participant import TransactionalAcks

# A broker that crashes forgets the acks of its last moments, although it has confirmed them.
_REMEMBER_SECONDS = 5.0
_MAX_REMEMBERED_ENTRIES = 10_000


class SegmentTransactions:
    """The transactions that have marked messages of one segment, or sent acks to it."""

    def __init__(self, segment: "SubscribedSegment") -> None:
        self.first_valid = 0  # the number of a delivery, in the order of handing out
        self.why_invalid = ""
        self.awaited: dict[TransactionalAcks, None] = {}  # those that hold it back
        # What was committed just before a connection was lost, and is dropped if it comes again.
        self.remembered: dict[EntryId, EntryAcks] = {}
        self._segment = segment
        self._participants: dict[TransactionalAcks, None] = {}
        self._closed_for: set[TransactionalAcks] = set()
        self._committed: deque[tuple[float, EntryAcks]] = deque(maxlen=_MAX_REMEMBERED_ENTRIES)
        self._must_subscribe = False
        self._is_fresh = False  # nothing has made the present attachment's copies invalid
        self._timer = Timer()

    # What the segment asks and tells.

    @property
    def must_stay_closed(self) -> bool:
        return bool(self._closed_for)

    def may_fetch(self) -> bool:
        """It has a new attachment. If that may not fetch, another follows when the time comes."""
        self._must_subscribe, self._is_fresh = bool(self.awaited), True
        return not self.awaited

    def invalidate(self, why: str) -> None:
        """The broker no longer counts what was delivered so far as this consumer's."""
        self.first_valid = self._segment.context.handed_out.new_number()
        if self._is_fresh:
            self._is_fresh, self.why_invalid = False, why
        self._segment.hidden.forget_entries()
        self.awaited |= self._participants
        for participant in list(self._participants):
            reason = f"its messages of {self._segment.about} come again, since {why}"
            participant.transaction._abort(reason)

    def note_shared_batch(self) -> None:
        """A nack has sent back a batch whose rest is in use here, and may go to another consumer.

        Both could commit that rest, since a broker misses conflicts in the last part of a batch.
        """
        if self._segment.context.handed_out.has_transactions:
            rewind = partial(self.rewind, "a nack has given a batch back")
            self._segment.pool.timers.call_later(0, rewind)

    def note_lost_connection(self) -> None:
        self._forget_old()
        self.remembered |= {each.entry_id: each for _, each in self._committed}
        self.remembered = dict(list(self.remembered.items())[-_MAX_REMEMBERED_ENTRIES:])

    def note_broker_close(self) -> None:
        for participant in list(self._participants):
            participant.note_broker_close(self._segment)

    def forget_committed(self) -> None:
        """What comes again from now on may be wanted, by an operator's seek."""
        self._committed.clear()
        self.remembered.clear()

    def explain(self) -> str | None:
        if participant := next(iter(self.awaited), None):
            transaction = participant.transaction._id
            return f"segment {self._segment.segment.id} waits for transaction {transaction} to end"
        return None

    # What a transaction asks and tells.

    def join(self, participant: "TransactionalAcks") -> None:
        self._participants[participant] = None

    @property
    def has_one_in_doubt(self) -> bool:
        """Whether the application has gone on from a commit that may yet turn out aborted."""
        transactions = (participant.transaction for participant in self._participants)
        return any(t._block_has_ended and t._stage is Stage.COMMITTING for t in transactions)

    def hold_back_for(self, participant: "TransactionalAcks") -> None:
        self.awaited[participant] = None

    def leave(self, participant: "TransactionalAcks", *, delay: float = 0) -> None:
        """It has no more messages here, and after the delay it holds the segment back no more."""
        self._participants.pop(participant, None)
        if delay and not self._segment.status.is_closed:
            self._segment.pool.timers.call_later(delay, partial(self.leave, participant))
            return
        self.awaited.pop(participant, None)
        self._closed_for.discard(participant)
        if self._must_subscribe or self._segment.phase is not Phase.HOLDING:
            self._resume_soon()

    def acknowledge(self, marked: dict[EntryAcks, int]) -> None:
        """Acknowledge plainly what has committed, in case the broker has forgotten its acks."""
        segment, now = self._segment, trio.current_time()
        self._forget_old()
        for entry_acks, bits in marked.items():
            self._committed.append((now, entry_acks))
            segment.acks.unmark(entry_acks, bits)
            segment.acknowledge_all(entry_acks, indexes_of(bits))
        segment.send_acks()

    def rewind(self, why: str = "a transaction with an earlier message was aborted") -> None:
        """Hand out nothing more of this attachment, and get all that is unacknowledged again."""
        self._must_subscribe = True
        self._segment.discard()
        self.invalidate(why)
        self._resume_soon()

    def take_back(self, copies: Copies) -> None:
        """Stop waiting for the acks of copies that the application has given up."""
        segment = self._segment
        for index in segment.context.handed_out.give_back(copies):
            segment.acks.take_back(copies.entry_acks, index)
        if segment.is_releasing:
            self._resume_soon()

    @property
    def must_close(self) -> bool:
        """Whether the consumer must be gone before an ABORT that has acks here.

        Pulsar 5.0.1 can deadlock if it hands the messages back to a Shared subscription while it
        reads for that. On Key_Shared a close would let the other members overtake those messages,
        and their reads would go on anyway.
        """
        return self._segment.attached_as == SubType.SHARED

    def close_for_abort(self, participant: "TransactionalAcks") -> None:
        self._closed_for.add(participant)
        self._segment.close_until_wanted()

    def _forget_old(self) -> None:
        committed, oldest = self._committed, trio.current_time() - _REMEMBER_SECONDS
        while committed and committed[0][0] < oldest:
            committed.popleft()

    def _resume_soon(self) -> None:
        # An abort can come in the middle of anything, such as the loss of this very connection.
        if not self._timer.pending:
            self._timer = self._segment.pool.timers.call_later(0, self._resume)

    def _resume(self) -> None:
        segment = self._segment
        if self.awaited or segment.status.is_closed:
            return
        if self._must_subscribe and segment.phase is Phase.HOLDING and segment.connection:
            self._must_subscribe = False
            segment.subscribe_again(keep_messages=False)
        segment.step()
