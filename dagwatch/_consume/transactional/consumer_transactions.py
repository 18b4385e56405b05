"""A queue or stream consumer's transactions, and the way of an ack into one.

Every call makes an `AckCall`, on the caller's thread. Under trio that is applied at once. On the
other faces it joins the queue of plain acks, so that the two kinds keep their order, and a
transaction empties that queue before it commits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import TYPE_CHECKING

import trio

from ..._model.errors import DagwatchError
from ..._model.message import Message
from ..._transactions.coordinator import Coordinator
from ..._transactions.transaction import Stage, Transaction, require_transaction
from ..ackable_delivery import by_delivery, delivery_of
from ..acks import IN_TRANSACTION, bits_of
from ..handed_out import FIRST_PLACE, Copies, Place
from ..inbox import place_of
from .aborted_inputs import Inputs, hand_out_again
from .participant import TransactionalAcks, copies_of

if TYPE_CHECKING:
    from ..subscribed_segment import SubscribedSegment
    from ..subscription import AckRuns, Subscriber

_MAX_REFUSED_DELIVERIES = 1000
_OPEN = Stage.OPEN  # it is compared for every ack, and looking up an enum's member is slow


@dataclass(slots=True, eq=False)
class AckCall:
    """One call of `ack`, `ack_all` or `ack_through` with a transaction, and valid arguments."""

    transaction: Transaction
    messages: list[Message]
    runs: "AckRuns"  # the same, by delivery
    is_through: bool
    was_open: bool  # its transaction was, at the call
    with_handlers: list[Message]  # those of the messages whose handlers `process` is running
    error: Exception | None = None  # what the call is to raise, once it has been applied


class ConsumerTransactions:
    """The transactions in which a consumer has acknowledged messages, until they end."""

    def __init__(self, consumer: "Subscriber") -> None:
        self.consumer = consumer
        self.coordinator: Coordinator | None = None  # from its first transaction on
        self.participants: dict[Transaction, TransactionalAcks] = {}
        self.returned: set[Place] = set()  # which of the inbox's held-back messages come again
        # The copies that no transaction can take and one has refused, as a bit set by delivery.
        self._refused: dict[int, int] = {}
        self._latest: TransactionalAcks | None = None
        consumer._inbox.on_release = self._hand_out_again

    # Any thread may call these.

    def check(self, transaction: object, messages: list[Message], is_through: bool) -> AckCall:
        """Check the arguments of an ack."""
        consumer = self.consumer
        transaction = require_transaction(transaction, consumer._pool)
        if len(messages) == 1 or (runs := consumer._runs_of(messages)) is None:
            runs = [(consumer._delivery_of(each), [each._index]) for each in messages]
        for delivery, _ in runs:
            _require_scalable(delivery.source)
        processing = consumer._processing
        running = processing.note_transaction(messages, transaction) if processing else []
        consumer._shared.handed_out.has_transactions = True
        return AckCall(
            transaction, messages, runs, is_through, transaction._stage is _OPEN, running
        )

    def will_apply(self, call: AckCall) -> bool:
        """Whether a call that has just been queued is sure to be applied before the commit.

        It is false too if the call may be a hopeless retry, whose ValueError the caller must get.
        """
        transaction, refused = call.transaction, self._refused
        if refused and any(delivery.number in refused for delivery, _ in call.runs):
            return False
        is_open = transaction._stage is _OPEN and not transaction._why_given_up
        return is_open and transaction in self.participants

    # The rest is for the client's loop alone.

    def try_to_add(self, transaction: Transaction, message: Message) -> bool:
        """Spare an ack its checks, if it follows one of the same delivery in the same transaction.

        Whatever could make those fail since then, such as a close, has aborted the transaction.
        """
        latest = self._latest
        return (
            latest is not None
            and latest.transaction is transaction
            and transaction._stage is _OPEN
            and not (transaction._why_given_up or self.consumer._processing)
            and isinstance(message, Message)
            and latest.add_another(message)
        )

    @trio.lowlevel.enable_ki_protection
    def apply(self, call: AckCall) -> None:
        """Put the messages into their transaction, or else set the call's `error`."""
        is_single = len(call.messages) == 1 and not call.is_through
        if is_single and self.try_to_add(call.transaction, call.messages[0]):
            return
        transaction, status = call.transaction, self.consumer._status
        transaction._abort_if_given_up()
        participant = self.participants.get(transaction)
        is_in_time = transaction._stage is _OPEN or (
            call.was_open and participant is not None and participant.takes_acks
        )
        # After an abort in the background they must come again too, or the caller would lose them.
        if is_in_time or (transaction._error is not None and not transaction._block_has_ended):
            if status.is_closing:
                transaction._abort(f"{status.name} was closed", status.error)
            else:
                self._add(call, participant or self._join(transaction))
        if transaction._error is not None or not is_in_time:
            try:
                transaction._check_open()
            except DagwatchError as error:
                call.error = call.error or error

    def _join(self, transaction: Transaction) -> TransactionalAcks:
        self.coordinator = transaction._coordinator
        participant = transaction._join(self, partial(TransactionalAcks, self, transaction))
        if transaction._stage is not Stage.ENDED:
            self.participants[transaction] = participant
        return participant

    def _add(self, call: AckCall, participant: TransactionalAcks) -> None:
        self._latest = participant
        handed_out, reason = self.consumer._shared.handed_out, None
        handed_out.progress += 1
        participant.inputs.with_handlers.update(map(place_of, call.with_handlers))
        runs: list[tuple[Copies, list[Message] | None]] = []
        if call.is_through:
            runs += [(each, None) for each in self._covered(call.messages[0], participant)]
            if handed_out.has_lost_copies:
                handed_out.has_lost_copies = False
                reason = "it may cover a message that another consumer has acknowledged meanwhile"
        messages = iter(call.messages)
        for delivery, indexes in call.runs:
            runs.append((copies_of(delivery, indexes), list(islice(messages, len(indexes)))))
        for copies, kept in runs:
            try:
                _require_scalable(copies.segment)
            except ValueError as error:
                call.error, reason = error, str(error)
                continue
            if (conflict := participant.add(copies, kept)) and not reason:
                reason, call.error = conflict, self._note_refusal(copies, conflict)
        if reason and participant.is_undecided:
            call.transaction._abort(reason)
        else:
            participant.bring_again()

    def _covered(self, message: Message, participant: TransactionalAcks) -> list[Copies]:
        """What was handed out before a message, and is in no transaction yet."""
        first, last = participant.covered_through or FIRST_PLACE, place_of(message)
        participant.covered_through = max(first, last)
        return self.consumer._shared.handed_out.covered_between(first, last)

    def _note_refusal(self, copies: Copies, conflict: str) -> ValueError | None:
        """Returns an error if these copies were refused before, since retries would never end."""
        number, _, entry_acks, indexes = copies
        if any(entry_acks.states[index] >= IN_TRANSACTION for index in indexes):  # which may abort
            return None
        bits, earlier = bits_of(indexes), self._refused.pop(number, 0)
        self._refused[number] = bits | earlier
        if len(self._refused) > _MAX_REFUSED_DELIVERIES:
            del self._refused[next(iter(self._refused))]
        if not bits & earlier:
            return None
        return ValueError(
            f"this retry can never commit: {conflict}; after an abort, go on with what the next "
            "receive returns"
        )

    def _hand_out_again(self, decode: Callable[[], object]) -> None:
        returned, self.returned = self.returned, set()
        hand_out_again(self.consumer, returned, decode)

    def apply_queued(self, acks: list[Message | AckCall]) -> None:
        """Apply the acks that other threads have queued, of both kinds."""
        for is_call, group in groupby(acks, lambda each: type(each) is AckCall):
            if is_call:
                for call in group:
                    self.apply(call)  # type: ignore[arg-type]
            else:
                self.consumer._apply_acks(by_delivery(group))  # type: ignore[arg-type]

    @property
    def has_undecided(self) -> bool:
        return any(each.is_undecided for each in self.participants.values())

    def deciding(self, message: Message) -> TransactionalAcks | None:
        """The undecided transaction that has this message, if one does."""
        delivery = delivery_of(message)
        having = (each for each in self.participants.values() if each.has(delivery, message._index))
        return next(having, None)

    def take_over(self, transaction: Transaction, message: Message) -> bool:
        """`process` has done with a message. Returns False if the transaction had refused it."""
        if participant := self.deciding(message):
            participant.inputs.with_handlers.discard(place_of(message))
        elif transaction._error is not None:  # just after the handler had returned
            inputs = Inputs(self.consumer)
            inputs.add(copies_of(delivery_of(message), [message._index]), [message])
            inputs.bring_again({})
        return participant is not None or transaction._error is not None

    def note_end_of_process(self) -> None:
        for participant in self.participants.values():
            participant.inputs.with_handlers.clear()

    def forget(self, participant: TransactionalAcks) -> None:
        self.participants.pop(participant.transaction, None)
        self._latest = None

    def abort_all(self, reason: str, cause: BaseException | None = None) -> None:
        for transaction in list(self.participants):
            transaction._abort(reason, cause)


def _require_scalable(segment: "SubscribedSegment") -> None:
    # Such a topic listens to another coordinator, so the ack would stay pending for ever.
    if segment.segment._is_partition:
        raise ValueError(
            f"a transaction cannot acknowledge a message of {segment.about}, which is a classic "
            "topic or a partition from before a migration; acknowledge it without transaction="
        )
