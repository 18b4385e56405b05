"""How the messages of an aborted transaction come again.

There are two ways, and each segment takes one:

- From memory. The transaction has kept its messages, and they return to the inbox. The broker
  learns nothing, and the segment's buffer stays.
- From the broker, by a *rewind*: the segment drops its buffer and subscribes anew. This is needed
  if an ack has reached the broker, or if some message that must come again was not kept.

More must come again than the transaction has acknowledged. An abort can strike halfway through a
batch, whose rest the application then abandons, and on a stream no later message may go first:

    a stream     every unacknowledged message that was handed out after the transaction's first
    a queue      the same, but only within its `receive_batch`, and only if the consumer is in no
                 other transaction, which would suggest that other tasks are working on the rest
    `process`    nothing more, since it abandons no message; and it tries a handler's own again

Returned messages wait in `Inbox.held_back` until the next receive, and on a stream all that was
decoded waits behind them. So one that the application acknowledges or nacks first, even on another
thread, does not come again.
"""

from collections.abc import Callable, Collection, Iterable
from copy import copy
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING

from ..._model.message import Message
from ..ackable_delivery import as_sent, delivery_of
from ..acks import EntryAcks, bits_of, indexes_of
from ..handed_out import LAST_PLACE, Copies, Place
from ..inbox import memory_of, memory_of_all, place_of

if TYPE_CHECKING:
    from ..subscribed_segment import SubscribedSegment
    from ..subscription import Subscriber

# A transaction keeps messages up to this part of `max_buffer_bytes`.
_BUDGET_DIVISOR = 4


class Inputs:
    """The copies of messages that were passed to one transaction, whether it took them or not."""

    def __init__(self, consumer: "Subscriber") -> None:
        self.to_rewind: dict[SubscribedSegment, None] = {}
        self.with_handlers: set[Place] = set()  # `process` has them, and decides what follows
        self._consumer = consumer
        self._bits: dict[int, int] = {}  # by the number of their delivery
        self._kept: list[Message] = []
        self._room = consumer._inbox.max_bytes // _BUDGET_DIVISOR
        self._end_of_batch: Place | None = None

    def add(self, copies: Copies, messages: list[Message] | None) -> int:
        """Note some messages of one delivery, and return the bits of those that are new."""
        if not self._bits:
            self._end_of_batch = self._find_end_of_batch((copies.number, copies.indexes[0]))
        bits, known = bits_of(copies.indexes), self._bits.get(copies.number, 0)
        self._bits[copies.number] = known | bits
        if messages and self._room > 0:
            self._room -= memory_of_all(messages)
            if self._room > 0:
                self._kept += messages
        return bits & ~known

    def add_another(self, message: Message, number: int) -> None:
        """As `add`, for one message of a delivery that it knows."""
        self._bits[number] |= 1 << message._index
        self._room -= memory_of(message)
        if self._room > 0:
            self._kept.append(message)

    def _find_end_of_batch(self, place: Place) -> Place | None:
        if (batch := self._consumer._inbox.last_batch) is None:
            return None
        first, last = ((delivery.number, index) for delivery, index in batch)
        return last if first <= place <= last else None

    def bring_again(self, marked: "dict[SubscribedSegment, dict[EntryAcks, int]]") -> None:
        """Have them come again. `marked` is what the transaction had taken, and has let go."""
        consumer = self._consumer
        inbox, handed_out = consumer._inbox, consumer._shared.handed_out
        is_stream, is_processing = consumer._mode == "stream", consumer._processing is not None
        if consumer._status.is_closed:
            return
        if is_processing:
            self._leave_to_handlers()
        if is_stream and not is_processing and self._bits:
            inbox.hold_back_all()  # first, so that no other thread takes a later message meanwhile
        held = self._find_held()
        # Under `process`, later messages of a stream wait outside the inbox too.
        kept = {} if is_stream and is_processing else {place_of(m): m for m in self._kept}
        to_rewind = self.to_rewind
        if is_stream and not is_processing:
            to_rewind |= dict.fromkeys(self._find_overtaken(marked))
        for number, segment, _, indexes in held:
            is_kept = handed_out.holds(number, indexes) and all(
                (number, index) in kept for index in indexes
            )
            if number >= segment.transactions.first_valid and not (
                is_kept and segment.is_delivering
            ):
                to_rewind[segment] = None
        self.to_rewind, self._bits, self._kept = {}, {}, []
        for segment in to_rewind:
            segment.transactions.rewind()
        returned = []
        for copies in held:
            if copies.number < copies.segment.transactions.first_valid:
                copies.segment.transactions.take_back(copies)
            else:
                returned += [kept[copies.number, index] for index in copies.indexes]
        return_to_inbox(consumer, returned)

    def _leave_to_handlers(self) -> None:
        for number, index in self.with_handlers:
            if bits := self._bits.pop(number, 0) & ~(1 << index):
                self._bits[number] = bits

    def _find_held(self) -> list[Copies]:
        """What the application has, of all that must come again."""
        consumer, handed_out = self._consumer, self._consumer._shared.handed_out
        if not self._bits:
            return []
        number = min(self._bits)
        first = number, indexes_of(self._bits[number])[0]
        if consumer._processing is None and consumer._mode == "stream":
            return handed_out.held_between(first, LAST_PLACE)
        wanted = {number: set(indexes_of(bits)) for number, bits in self._bits.items()}
        if self._end_of_batch and not (
            consumer._processing or consumer._transactions.has_undecided
        ):
            for rest in handed_out.held_between(first, self._end_of_batch):
                wanted.setdefault(rest.number, set()).update(rest.indexes)
        return handed_out.held_among(wanted)

    def _find_overtaken(
        self, marked: "dict[SubscribedSegment, dict[EntryAcks, int]]"
    ) -> Iterable["SubscribedSegment"]:
        """The segments on which another transaction has a later message than this one's first."""
        for segment, entries in marked.items():
            first = min((each.entry_id, indexes_of(bits)[0]) for each, bits in entries.items())
            if segment.acks.has_marked_after(*first):
                yield segment


def return_to_inbox(consumer: "Subscriber", messages: list[Message]) -> None:
    """Have these handed out again, unless they are settled before the next receive."""
    consumer._transactions.returned.update(map(place_of, messages))
    consumer._inbox.hold_back(messages)


def is_overtaking(consumer: "Subscriber", segment: "SubscribedSegment") -> bool:
    """Whether a transaction has a later message of this segment than one that is to come again."""
    returned, is_held = consumer._transactions.returned, consumer._shared.handed_out.is_held
    for message in consumer._inbox.held_back:
        delivery = delivery_of(message)
        if delivery.source is segment and place_of(message) in returned and is_held(message):
            return segment.acks.has_marked_after(delivery.entry_acks.entry_id, message._index)
    return False


def hand_out_again(
    consumer: "Subscriber", returned: Collection[Place], decode: Callable[[], object]
) -> None:
    """Make the held-back messages ready, with fresh copies of those that are `returned`."""
    inbox, handed_out = consumer._inbox, consumer._shared.handed_out
    messages: list[Message] = []
    for delivery, group in groupby(inbox.release(handed_out.is_held), attrgetter("_info")):
        again = copy(delivery)
        again.redelivery_count += 1
        messages += [as_sent(m, again) if place_of(m) in returned else m for m in group]
    if consumer._mode == "queue":  # or a message that is always aborted would starve all others
        decode()
    # The decoding may have emitted an event, and `on_event` may do anything.
    for message in messages:
        if not delivery_of(message).is_current:
            delivery_of(message).source.take_back(message)
    messages = [each for each in messages if delivery_of(each).is_current]
    handed_out.renumber(messages)
    inbox.append(messages)
