"""The way from a message of a queue or stream back to its segment and the acks of its entry."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, cast

from .._model.message import Message
from .acks import DELIVERED, IN_TRANSACTION, EntryAcks
from .inbox import Delivery
from .received_entry import ReceivedEntry

if TYPE_CHECKING:
    from .subscribed_segment import SubscribedSegment


class AckableDelivery(Delivery):
    """A delivery on a subscription, with all that an ack or a nack of its messages needs."""

    __slots__ = ("entry_acks", "generation")

    source: "SubscribedSegment"
    entry_acks: EntryAcks

    def __init__(
        self, source: "SubscribedSegment", entry: ReceivedEntry, entry_acks: EntryAcks
    ) -> None:
        Delivery.__init__(self, source, entry, entry.redelivery_count)
        self.entry_acks = entry_acks
        self.generation = source.delivery_generation

    @property
    def is_current(self) -> bool:
        """Whether the broker still counts the entry as being with this consumer.

        If not, it delivers the entry again by itself, here or elsewhere.
        """
        return self.generation == self.source.delivery_generation


def delivery_of(message: Message) -> AckableDelivery:
    return cast(AckableDelivery, message._info)


def as_sent(message: Message, delivery: AckableDelivery) -> Message:
    """A copy for that delivery, with nothing that the application has assigned or changed."""
    extras = message._extras and message._extras_as_sent()
    return Message(message._payload, message._key, delivery, message._index, extras)


def is_only_copy(message: Message) -> bool:
    """Whether it is outstanding, and no other copy of it is."""
    return delivery_of(message).entry_acks.states[message._index] == DELIVERED


def is_in_transaction(message: Message) -> bool:
    return delivery_of(message).entry_acks.states[message._index] >= IN_TRANSACTION


def by_delivery(messages: Iterable[Message]) -> Iterator[tuple[AckableDelivery, list[int]]]:
    """For each run of messages from one delivery, that delivery and the messages' indexes."""
    for delivery, run in groupby(messages, attrgetter("_info")):
        yield delivery, [message._index for message in run]
