"""One consumer's acks in one transaction.

                 ack                       COMMIT is answered
    DELIVERED ---------> IN_TRANSACTION ------------------------> ACKED, and a plain ack is sent
              <---------
                abort

An ack only marks its message, which stays outstanding, so a hand-over waits for the outcome. The
marks become ACK commands at the commit. An ordinary abort therefore has none at the broker, where
it could deadlock a Shared subscription.

The mark is also what keeps two copies of a message from both committing. Only a copy that the
broker still counts as this consumer's can take it, and only if the message is neither marked nor
acknowledged. Any other ack aborts its transaction. Between consumers the broker does the same, by
answering with a conflict.

A broker that reloads a segment forgets the pending acks, and commits all the same. So an
attachment that ends aborts the transaction, and if it is too late for that, the plain acks follow.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import trio

from ..._model.errors import (
    BrokerError,
    DagwatchError,
    TransactionAbortedError,
    UnsupportedBrokerError,
)
from ..._model.message import Message
from ..._protocol import schema
from ..._protocol.batches import all_bits
from ..._transactions.participant import Outcome, Participant
from ..._transactions.transaction import Stage, Transaction
from ..ackable_delivery import AckableDelivery
from ..acks import DELIVERED, IN_TRANSACTION, EntryAcks, indexes_of
from ..batch_index_acks import DROPPED
from ..handed_out import Copies, Place
from .aborted_inputs import Inputs, is_overtaking
from .pending_acks import ack_in, id_for

if TYPE_CHECKING:
    from ..subscribed_segment import SubscribedSegment
    from .consumer_transactions import ConsumerTransactions

# A broker releases the pending acks a moment after it has answered ABORT.
_RELEASE_SECONDS = 0.1
# Messages are decoded ahead up to this part of `max_buffer_bytes`.
_AHEAD_DIVISOR = 4


class TransactionalAcks(Participant):
    """The messages that a consumer has acknowledged in one transaction."""

    def __init__(self, owner: "ConsumerTransactions", transaction: Transaction) -> None:
        self.transaction = transaction
        self.takes_acks = True  # until they are sent
        self.inputs = Inputs(owner.consumer)
        self.covered_through: Place | None = None  # by an `ack_through`
        self.when_ended: list[Callable[[], None]] = []
        self._owner, self._consumer = owner, owner.consumer
        self._status, self._handed_out = owner.consumer._status, owner.consumer._shared.handed_out
        self._last_delivery: object = None  # of which it has marked messages
        # The messages that it has marked, as a bit set for each entry.
        self._marked: dict[SubscribedSegment, dict[EntryAcks, int]] = {}
        self._sent_to: list[SubscribedSegment] = []
        self._unanswered: Counter[SubscribedSegment] = Counter()  # it has no count of 0
        self._may_come_late = False  # an unanswered ack, which hides its message after ABORT
        self._is_aborted = self._is_undone = False

    # Taking acks.

    def add(self, copies: Copies, messages: list[Message] | None = None) -> str | None:
        """Mark some messages of one delivery. Returns why not, if the transaction must abort.

        Either way they come again after an abort, which is cheaper if `messages` are given.
        """
        number, segment, entry_acks, indexes = copies
        fresh = self.inputs.add(copies, messages)
        if self._is_aborted or not fresh:
            return None
        if len(indexes) != fresh.bit_count():
            indexes = indexes_of(fresh)
        marked = self._marked.get(segment)
        if marked and marked.get(entry_acks, 0) & fresh:
            self.inputs.to_rewind[segment] = None  # or both copies would come again
            return f"it has two copies of a message of {segment.about}"
        if number < segment.transactions.first_valid:
            why = segment.transactions.why_invalid
            return f"a message of {segment.about} comes again, since {why}"
        is_held = self._handed_out.holds(number, indexes)
        if not (is_held and segment.acks.mark(entry_acks, indexes)):
            return f"a message of {segment.about} {entry_acks.explain_conflict(indexes)}"
        if marked is None:
            marked = self._marked[segment] = {}
            segment.transactions.join(self)
        marked[entry_acks] = marked.get(entry_acks, 0) | fresh
        self._last_delivery = messages[0]._info if messages else None
        return None

    def add_another(self, message: Message) -> bool:
        """As `add` in fewer steps, for one more message of the last delivery. False if not."""
        delivery: AckableDelivery = message._info  # type: ignore[assignment]  # a cast costs a call
        if delivery is not self._last_delivery:
            return False
        entry_acks, index = delivery.entry_acks, message._index
        if entry_acks.states[index] != DELIVERED or not self._handed_out.is_held(message):
            return False
        entry_acks.states[index] = DELIVERED + IN_TRANSACTION
        self._marked[delivery.source][entry_acks] |= 1 << index
        self._handed_out.progress += 1
        self.inputs.add_another(message, delivery.number)
        return True

    # The commit.

    async def send_acks(self) -> None:
        self._consumer._apply_queued_acks()
        self.takes_acks = False
        for segment in list(self._marked):
            if self._is_aborted:
                break
            await self._check(segment)
        # An attachment that has kept its messages may just be giving way to the next.
        await self._status.wait_until(lambda: all(each.is_attached for each in self._marked))
        for segment, marked in list(self._marked.items()):
            if not self._is_aborted:
                self._send(segment, marked)
        await self._status.wait_until(lambda: not self._unanswered)

    async def _check(self, segment: "SubscribedSegment") -> None:
        """Abort if a commit would overtake earlier messages, or the broker would drop its acks."""
        if self._consumer._mode == "stream" and self._consumer._processing is None:
            await self._status.wait_until(lambda: not segment.transactions.has_one_in_doubt)
            if is_overtaking(self._consumer, segment):
                segment.transactions.rewind()
        await segment.hidden.search()
        setting, marked = self._consumer._batch_index_acks, self._marked.get(segment, {})
        if part := next((each for each, bits in marked.items() if _is_a_part(each, bits)), None):
            setting.find_out(segment, part.entry_id)
            await self._status.wait_until(lambda: not setting.is_probing)
            if setting.are_dropped:
                # An abort alone would only bring the same messages again, for ever.
                text = f"a transaction cannot acknowledge part of a batch: {DROPPED}"
                self._status.fail(UnsupportedBrokerError(text))

    def _send(self, segment: "SubscribedSegment", marked: dict[EntryAcks, int]) -> None:
        connection, txn_id = segment.connection, self.transaction._id
        assert connection is not None
        self._sent_to.append(segment)
        for entry_acks, bits in list(marked.items()):
            whole = None if _is_a_part(entry_acks, bits) else entry_acks
            on_outcome = partial(self._on_response, segment, whole)
            for ack_id in _ack_ids(entry_acks, bits):
                command = ack_in(txn_id, segment.consumer_id, ack_id)
                self._unanswered[segment] += 1
                connection.request(command, segment.about, schema.AckResponse, on_outcome)

    def _on_response(
        self, segment: "SubscribedSegment", whole: EntryAcks | None, outcome: object
    ) -> None:
        self._unanswered[segment] -= 1
        if self._unanswered[segment] <= 0:
            del self._unanswered[segment]
        if isinstance(outcome, DagwatchError):
            self._may_come_late |= not isinstance(outcome, BrokerError)
            if whole is not None:
                segment.refused_batches.note(whole, outcome)
            self.transaction._abort(f"an ack has failed: {outcome}", outcome)
        elif not self._unanswered:
            segment.served()
        if not self._unanswered:
            self._status.wake()

    def use_the_wait(self) -> None:
        """Decode as many messages as it has marked, since the next receive will want them."""
        inbox, is_processing = self._consumer._inbox, self._consumer._processing is not None
        # Messages that are held back must stay so until a receive, and `process` decodes by itself.
        if self._marked and inbox.is_open and not (inbox.held_back or is_processing):
            marked = (bits for entries in self._marked.values() for bits in entries.values())
            inbox.fill(sum(map(int.bit_count, marked)), inbox.max_bytes // _AHEAD_DIVISOR)

    # The abort.

    def note_abort(self, error: TransactionAbortedError) -> None:
        self._undo()

    def note_broker_close(self, segment: "SubscribedSegment") -> None:
        """Stop waiting for that segment's responses: an ack that crossed the close gets none."""
        if self._unanswered.pop(segment, 0):
            self._may_come_late = True
            self.transaction._abort(f"the broker has closed its consumer of {segment.about}")
            self._status.wake()

    async def prepare_abort(self) -> None:
        """Wait for the acks' responses, since one that came after ABORT would hide its message."""
        shared = [each for each in self._sent_to if each.transactions.must_close]
        for segment in shared:
            segment.transactions.close_for_abort(self)
        with trio.move_on_after(self._consumer._pool.settings.request_timeout):
            await self._status.wait_until(
                lambda: not self._unanswered and all(each.is_idle for each in shared)
            )

    def bring_again(self) -> None:
        """Have the messages come again that were added since the abort."""
        if self._is_undone:
            self.inputs.bring_again({})

    def _undo(self) -> None:
        if self._is_aborted:
            return
        self._is_aborted = True
        self._consumer._apply_queued_acks()
        marked, self._marked = self._marked, {}
        for segment, entries in marked.items():
            for entry_acks, bits in entries.items():
                segment.acks.unmark(entry_acks, bits)
            if segment not in self._sent_to:
                segment.transactions.leave(self)
        for segment in self._sent_to:
            self.inputs.to_rewind[segment] = None
            segment.transactions.hold_back_for(self)
        self._is_undone = True
        self.inputs.bring_again(marked)

    # The end.

    def end(self, outcome: Outcome) -> None:
        if outcome is Outcome.COMMITTED:
            for segment, marked in self._marked.items():
                segment.transactions.acknowledge(marked)
            self._marked, self.inputs = {}, Inputs(self._consumer)
        else:  # if it is unknown, the broker delivers the messages again or does not, as is right
            self._undo()
            if (self._may_come_late or self._unanswered) and not self._status.is_closed:
                self.transaction._abort_again_later()
        delay = 0 if outcome is Outcome.COMMITTED else _RELEASE_SECONDS
        for segment in self._sent_to:
            segment.transactions.leave(self, delay=delay)
        self._sent_to.clear()
        self._owner.forget(self)
        while self.when_ended:
            self.when_ended.pop(0)()
        self._status.wake()

    def has(self, delivery: AckableDelivery, index: int) -> bool:
        """Whether it has marked that message, and is undecided."""
        return bool(self._marked.get(delivery.source, {}).get(delivery.entry_acks, 0) >> index & 1)

    @property
    def is_undecided(self) -> bool:
        return not self._is_aborted and self.transaction._stage is not Stage.ENDED


def copies_of(delivery: AckableDelivery, indexes: list[int]) -> Copies:
    return Copies(delivery.number, delivery.source, delivery.entry_acks, indexes)


def _is_a_part(entry_acks: EntryAcks, bits: int) -> bool:
    return bits != all_bits(len(entry_acks.states))


def _ack_ids(entry_acks: EntryAcks, bits: int) -> Iterator[schema.MessageIdData]:
    yield from entry_acks.chunk_ids()
    yield id_for(entry_acks.entry_id, len(entry_acks.states), bits)
