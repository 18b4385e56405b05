"""Nacks: messages that are to come again after a delay.

A broker knows no delay, and redelivers only whole entries. So the delay is kept here, and when it
is over a message comes again in one of two ways:

- From the broker, if every unacknowledged message of its entry is nacked and due. Any consumer of
  the subscription may then get it, so this way is preferred, and a message waits up to half a
  second longer for the rest of its entry to become due.
- From this consumer's own inbox otherwise, with its redelivery count raised here. Asking the broker
  would also repeat those messages of the batch that the application is still working on.

An entry that has once gone the second way keeps to it, because the broker's count does not include
those retries and would seem to fall. A partly acknowledged batch goes the second way too if the
broker drops the acks within a batch, since it would deliver the acknowledged messages again.

A nacked message stays outstanding while it waits. If its attachment ends meanwhile, the broker
delivers it again by itself, and the nack is forgotten.
"""

from copy import copy
from dataclasses import dataclass, field
from functools import partial

import trio

from .._model.message import Message
from .._net.timers import Timer, Timers
from .acks import ACKED, DELIVERED, EntryAcks
from .batch_index_acks import BatchIndexAcks
from .subscribed_segment import delivery_of

# A message waits this much longer if its whole entry can then go back to the broker.
_SLACK_SECONDS = 0.5
_PROBE_POLL_SECONDS = 0.01


@dataclass
class _Waiting:
    """The nacked messages of one entry, by their index, each with the time at which it is due."""

    messages: dict[int, tuple[float, Message]] = field(default_factory=dict)
    timer: Timer = field(default_factory=Timer)
    timer_due: float = 0
    has_probed: bool = False  # it has had `BatchIndexAcks` look into the broker's setting


class Nacks:
    """A queue consumer's nacked messages, until they are due."""

    def __init__(self, timers: Timers, batch_index_acks: BatchIndexAcks) -> None:
        self._timers, self._batch_index_acks = timers, batch_index_acks
        self._entries: dict[EntryAcks, _Waiting] = {}

    def add(self, message: Message, delay: float) -> None:
        """Nack a message. That does nothing if it is acknowledged, or is nacked already."""
        delivery, index = delivery_of(message), message._index
        if not delivery.is_current:
            delivery.source.take_back(message)
        elif delivery.entry_acks.states[index] >= DELIVERED:
            waiting = self._entries.setdefault(delivery.entry_acks, _Waiting())
            due = trio.current_time() + delay
            if earlier := waiting.messages.get(index):
                if delivery_of(earlier[1]).is_current:
                    return
                delivery.source.take_back(earlier[1])
            waiting.messages[index] = due, message
            if not waiting.timer.pending or due < waiting.timer_due:
                self._review_at(delivery.entry_acks, waiting, due)

    def _review_at(self, entry_acks: EntryAcks, waiting: _Waiting, due: float) -> None:
        waiting.timer.cancel()
        waiting.timer_due = due
        review = partial(self._review, entry_acks, waiting)
        waiting.timer = self._timers.call_later(due - trio.current_time(), review)

    def _review(self, entry_acks: EntryAcks, waiting: _Waiting) -> None:
        """Redeliver what is due of one entry, and set the timer for the rest."""
        now, messages = max(trio.current_time(), waiting.timer_due), waiting.messages
        states = entry_acks.states
        for index, (_, message) in list(messages.items()):
            if states[index] < DELIVERED or not delivery_of(message).is_current:
                delivery_of(message).source.take_back(messages.pop(index)[1])
        last_due = max((due for due, _ in messages.values()), default=now)
        is_all_nacked = len(messages) == len(states) - states.count(ACKED)
        is_for_broker = bool(messages) and is_all_nacked and not entry_acks.retried_locally
        if is_for_broker and ACKED in states:
            if not waiting.has_probed:
                waiting.has_probed = True
                segment = delivery_of(next(iter(messages.values()))[1]).source
                self._batch_index_acks.find_out(segment, entry_acks.entry_id)
            if self._batch_index_acks.is_probing:
                self._review_at(entry_acks, waiting, now + _PROBE_POLL_SECONDS)
                return
            is_for_broker = not self._batch_index_acks.are_dropped
        if is_for_broker:
            if last_due <= now:
                self._return_to_broker(entry_acks, [message for _, message in messages.values()])
                messages.clear()
            elif last_due <= now + _SLACK_SECONDS:
                self._review_at(entry_acks, waiting, last_due)
                return
        for index in [index for index, (due, _) in messages.items() if due <= now]:
            self._retry_locally(messages.pop(index)[1])
        if messages:
            self._review_at(entry_acks, waiting, min(due for due, _ in messages.values()))
        else:
            del self._entries[entry_acks]

    def _return_to_broker(self, entry_acks: EntryAcks, messages: list[Message]) -> None:
        segment = delivery_of(messages[0]).source
        for message in messages:
            segment.take_back(message)
        segment.redeliver([entry_acks])
        segment.acks.forget_if_settled(entry_acks)

    def _retry_locally(self, message: Message) -> None:
        # The rest of the batch shares the old delivery, and must keep its count.
        again = copy(delivery_of(message))
        again.redelivery_count += 1
        again.entry_acks.retried_locally = True
        context = again.source.context
        message = Message(message._payload, message.key, again, message._index, message._extras)
        context.handed_out.note_redelivery(message)
        context.inbox.redeliver(message)
