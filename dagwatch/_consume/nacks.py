"""Nacks: messages that are to come again after a delay.

A broker knows no delay, and redelivers only whole entries. So the delay is kept here, and when it
is over a message comes again in one of two ways:

- From the broker, if every unacknowledged message of its entry is nacked and due. Any consumer of
  the subscription may then get it, so this way is preferred, and a message waits up to half a
  second longer for the rest of its entry to become due.
- From this consumer's own inbox otherwise, with its redelivery count raised here. Asking the broker
  would also repeat those messages of the batch that the application is still working on.

An entry that has once gone the second way keeps to it, because the broker's count does not include
those retries, and would seem to fall at another consumer. A partly acknowledged batch goes the
second way too if the broker drops the acks within a batch, since those messages would come again.

A message that is to come from the broker is *emptied*: only its id waits. The others count in the
budget, and may fill a quarter of it. Beyond that they are emptied too, and so must come from the
broker. They then wait up to five seconds longer for the rest of their entry to be settled. If the
entry comes back to this consumer, `redeliveries.py` keeps the count right and the rest from
repeating.

A nacked message stays outstanding while it waits. If its attachment ends meanwhile, the broker
delivers it again by itself, and the nack is forgotten.
"""

from copy import copy

import trio

from .._model.message import Message
from .._net.timers import Timer, Timers
from .ackable_delivery import AckableDelivery, as_sent, delivery_of
from .acks import ACKED, DELIVERED, UNDELIVERED
from .batch_index_acks import BatchIndexAcks
from .inbox import memory_of

# A message waits this much longer if its whole entry can then go back to the broker.
_SLACK_SECONDS = 0.5
_SLACK_WITHOUT_ROOM_SECONDS = 5.0
_PROBE_POLL_SECONDS = 0.01
# However small the budget, this much may wait, so that a few small messages keep to their delays.
_MIN_ROOM_BYTES = 64 * 1024


class Nacks:
    """Takes a queue consumer's nacks. Each segment keeps its own until they are due."""

    def __init__(self, timers: Timers, batch_index_acks: BatchIndexAcks) -> None:
        self._timers, self._batch_index_acks = timers, batch_index_acks

    def add(self, message: Message, delay: float) -> None:
        """Nack a message. That does nothing if it is acknowledged, or is nacked already."""
        delivery = delivery_of(message)
        if not delivery.is_current:
            delivery.source.take_back(message)
        elif delivery.entry_acks.states[message._index] >= DELIVERED:
            waiting = delivery.source.nacked.get(delivery.entry_acks)
            if not isinstance(waiting, _Waiting):
                waiting = _Waiting(delivery, self._timers, self._batch_index_acks)
            waiting.add(message, trio.current_time() + delay)


class _Waiting:
    """The nacked messages of one entry, by their index, each with the time at which it is due."""

    __slots__ = (
        "_batch_index_acks",
        "_bytes",
        "_entry_acks",
        "_has_probed",
        "_is_emptied",
        "_messages",
        "_segment",
        "_timer",
        "_timer_due",
        "_timers",
    )

    def __init__(
        self, delivery: AckableDelivery, timers: Timers, batch_index_acks: BatchIndexAcks
    ) -> None:
        self._segment, self._entry_acks = delivery.source, delivery.entry_acks
        self._timers, self._batch_index_acks = timers, batch_index_acks
        self._messages: dict[int, tuple[float, Message]] = {}
        self._bytes = 0  # what the messages count for in the budget
        self._is_emptied = False
        self._has_probed = False  # it has had `BatchIndexAcks` look into the broker's setting
        self._timer, self._timer_due = Timer(), 0.0
        self._segment.nacked[self._entry_acks] = self

    def add(self, message: Message, due: float) -> None:
        if message._index in self._messages:
            return
        if self._is_emptied:
            self._messages[message._index] = due, _only_the_id(message)
        else:
            # A copy is as it was sent, and keeps nothing alive that the application has assigned.
            self._messages[message._index] = due, as_sent(message, delivery_of(message))
            self._count(memory_of(message))
            if not self._has_room():
                self._empty()
        self._review_by(due)
        self.note_acks()

    def note_acks(self) -> None:
        # The review comes by the timer, since it may send acks and this is called while they are.
        if self._is_rest_settled():
            self._review_by(trio.current_time())

    def forget(self) -> None:
        self._timer.cancel()
        del self._segment.nacked[self._entry_acks]
        for index in list(self._messages):
            self._segment.take_back(self._remove(index))

    # When they are due.

    def _review_by(self, due: float) -> None:
        if not self._timer.pending or due < self._timer_due:
            self._timer.cancel()
            self._timer_due = due
            self._timer = self._timers.call_later(due - trio.current_time(), self._review)

    def _review(self) -> None:
        """Redeliver what is due, empty what will come from the broker, and set the timer."""
        now, messages = max(trio.current_time(), self._timer_due), self._messages
        for index in [index for index in messages if self._entry_acks.states[index] < DELIVERED]:
            self._segment.take_back(self._remove(index))
        if messages and not self._is_emptied and self._may_go_back_whole():
            if self._must_wait_for_a_probe():
                self._review_by(now + _PROBE_POLL_SECONDS)
                return
            dues = [due for due, _ in messages.values()]
            has_acks_at_risk = (
                self._batch_index_acks.are_dropped and ACKED in self._entry_acks.states
            )
            if max(dues) <= max(min(dues), now) + _SLACK_SECONDS and not has_acks_at_risk:
                self._empty()
        due_now = [index for index, (due, _) in messages.items() if due <= now]
        if not self._is_emptied:
            for index in due_now:
                self._retry_locally(self._remove(index))
        elif messages and self._next_due() <= now:
            self._return_to_broker(due_now)
        if messages:
            self._review_by(self._next_due())
        else:
            self.forget()

    def _next_due(self) -> float:
        dues = [due for due, _ in self._messages.values()]
        if not self._is_emptied:
            return min(dues)
        latest = min(dues) + _SLACK_WITHOUT_ROOM_SECONDS
        return min(max(dues), latest) if self._is_rest_settled() else latest

    def _is_rest_settled(self) -> bool:
        """Whether no message of the entry is in use, apart from those that are nacked."""
        states = self._entry_acks.states
        return len(states) - states.count(ACKED) - states.count(UNDELIVERED) <= len(self._messages)

    def _may_go_back_whole(self) -> bool:
        states = self._entry_acks.states
        is_all_nacked = len(self._messages) == len(states) - states.count(ACKED)
        return is_all_nacked and not self._entry_acks.retried_locally

    def _must_wait_for_a_probe(self) -> bool:
        if ACKED not in self._entry_acks.states:
            return False
        if not self._has_probed:
            self._has_probed = True
            self._batch_index_acks.find_out(self._segment, self._entry_acks.entry_id)
        return self._batch_index_acks.is_probing

    def _return_to_broker(self, indexes: list[int]) -> None:
        segment, entry_acks = self._segment, self._entry_acks
        for index in indexes:
            segment.take_back(self._remove(index))
        is_under_way = segment.redeliveries.is_under_way(entry_acks.entry_id)
        are_acks_at_risk = self._batch_index_acks.are_dropped and ACKED in entry_acks.states
        if is_under_way or entry_acks.has_outstanding or are_acks_at_risk:
            segment.redeliveries.note_given_back(entry_acks, indexes)
        if not is_under_way:
            segment.redeliveries.has_nacked = True
            segment.redeliver([entry_acks])
            if entry_acks.has_outstanding:
                segment.transactions.note_shared_batch()
        segment.acks.forget_if_settled(entry_acks)

    def _retry_locally(self, message: Message) -> None:
        # The rest of the batch shares the old delivery, and must keep its count.
        again = copy(delivery_of(message))
        again.redelivery_count += 1
        again.entry_acks.retried_locally = True
        self._segment.redeliveries.note_local_retry(again.entry_acks.entry_id, message._index)
        message = as_sent(message, again)
        self._segment.context.handed_out.note_redelivery(message)
        self._segment.context.inbox.redeliver(message)

    # Their memory.

    def _has_room(self) -> bool:
        budget, inbox = self._segment.context.budget, self._segment.context.inbox
        return budget.nacked <= max(budget.limit_for_nacks, _MIN_ROOM_BYTES) and inbox.load(
            budget
        ) <= max(budget.limit_for_entries, _MIN_ROOM_BYTES)

    def _empty(self) -> None:
        self._is_emptied = True
        for index, (due, message) in self._messages.items():
            self._messages[index] = due, _only_the_id(message)
        self._count(-self._bytes)

    def _remove(self, index: int) -> Message:
        message = self._messages.pop(index)[1]
        if not self._is_emptied:
            self._count(-memory_of(message))
        return message

    def _count(self, size: int) -> None:
        self._bytes += size
        self._segment.prefetch.hold_aside(size)
        self._segment.context.budget.nacked += size


def _only_the_id(message: Message) -> Message:
    return Message(None, None, message._info, message._index)
