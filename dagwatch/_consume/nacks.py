"""Messages that are to come again after a delay.

A broker redelivers at once, and only whole entries. So the delay is kept here, and a message whose
batch is partly still in use comes again from this consumer's own inbox.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import trio

from .._model.message import Message
from .._net.timers import Timer, Timers
from .acking_segment import delivery_of
from .acks import ACKED, DELIVERED, EntryAcks
from .batch_index_acks import BatchIndexAcks

# A message waits this much longer if its whole batch can then go back to the broker.
_SLACK_SECONDS = 0.5
_PROBE_POLL_SECONDS = 0.01


@dataclass
class _Waiting:
    messages: dict[int, tuple[float, Message]] = field(default_factory=dict)
    timer: Timer = field(default_factory=Timer)
    timer_due: float = 0
    has_asked: bool = False  # whether the broker keeps acks within a batch


class Nacks:
    def __init__(self, timers: Timers, batch_index_acks: BatchIndexAcks) -> None:
        self._timers, self._batch_index_acks = timers, batch_index_acks
        self._entries: dict[EntryAcks, _Waiting] = {}

    def add(self, message: Message, delay: float) -> None:
        delivery, index = delivery_of(message), message._index
        if not delivery.is_current:
            delivery.supplier.take_back(message)
        elif delivery.record.states[index] >= DELIVERED:
            waiting = self._entries.setdefault(delivery.record, _Waiting())
            due = trio.current_time() + delay
            if earlier := waiting.messages.get(index):
                if delivery_of(earlier[1]).is_current:
                    return
                delivery.supplier.take_back(earlier[1])
            waiting.messages[index] = due, message
            if not waiting.timer.pending or due < waiting.timer_due:
                self._look_at(delivery.record, waiting, due)

    def _look_at(self, record: EntryAcks, waiting: _Waiting, due: float) -> None:
        waiting.timer.cancel()
        waiting.timer_due = due
        look = partial(self._look, record, waiting)
        waiting.timer = self._timers.call_later(due - trio.current_time(), look)

    def _look(self, record: EntryAcks, waiting: _Waiting) -> None:
        now, messages = max(trio.current_time(), waiting.timer_due), waiting.messages
        for index, (_, message) in list(messages.items()):
            if record.states[index] < DELIVERED or not delivery_of(message).is_current:
                delivery_of(message).supplier.take_back(messages.pop(index)[1])
        last_due = max((due for due, _ in messages.values()), default=now)
        is_whole = len(messages) == len(record.states) - record.states.count(ACKED)
        if messages and is_whole and ACKED in record.states and not record.retried_locally:
            # A broker that drops the acks of the rest of the batch would deliver that again too.
            feed = delivery_of(next(iter(messages.values()))[1]).supplier
            if not waiting.has_asked:
                waiting.has_asked = True
                self._batch_index_acks.find_out(feed, record.entry_id)
            if self._batch_index_acks.is_probing:
                self._look_at(record, waiting, now + _PROBE_POLL_SECONDS)
                return
            is_whole = not self._batch_index_acks.are_dropped
        # The broker's count does not include our own retries, and must not seem to fall.
        if messages and is_whole and not record.retried_locally:
            if last_due <= now:
                self._return_to_broker(record, [message for _, message in messages.values()])
                messages.clear()
            elif last_due <= now + _SLACK_SECONDS:
                self._look_at(record, waiting, last_due)
                return
        for index in [index for index, (due, _) in messages.items() if due <= now]:
            self._retry_locally(messages.pop(index)[1])
        if messages:
            self._look_at(record, waiting, min(due for due, _ in messages.values()))
        else:
            del self._entries[record]

    def _return_to_broker(self, record: EntryAcks, messages: list[Message]) -> None:
        feed = delivery_of(messages[0]).supplier
        for message in messages:
            feed.take_back(message)
        feed.redeliver([record])
        feed.acks.forget_if_settled(record)

    def _retry_locally(self, message: Message) -> None:
        delivery = delivery_of(message)
        delivery.record.retried_locally = True
        again = replace(delivery, redelivery_count=delivery.redelivery_count + 1)
        inbox = delivery.supplier.context.inbox
        inbox.offer_again(Message(message._payload, message.key, again, message._index))
