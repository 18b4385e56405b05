"""One entry, from its arrival to its acknowledgement."""

from dataclasses import dataclass
from typing import Protocol

from .._model.message import Message, Origin
from .._protocol import schema
from .._protocol.ack_sets import all_bits, from_words, to_words
from .._protocol.entries import UnreadableEntryError, decode_batch, unpack_entry

_USUAL_LARGEST_BATCH = 1000


class Source(Protocol):
    """A feed, as its deliveries see it."""

    @property
    def owner(self) -> object: ...

    def acknowledged(self, delivery: "Delivery") -> None: ...


@dataclass(slots=True, eq=False)
class Delivery(Origin):
    source: Source
    count: int = 0
    # A bit for each message that is not acknowledged yet.
    open_bits: int = 0

    def acknowledge(self, index: int) -> bool:
        """Returns whether the message was open."""
        if not self.open_bits >> index & 1:
            return False
        self.open_bits ^= 1 << index
        self.source.acknowledged(self)
        return True

    def ack_id(self) -> schema.MessageIdData:
        # Without the set, the broker takes the whole batch as acknowledged.
        ack_set = to_words(self.open_bits, self.count) if self.open_bits else None
        return schema.MessageIdData(ledgerId=self.ledger, entryId=self.entry, ack_set=ack_set)


@dataclass(slots=True)
class Arrival:
    """An entry as it came. It stays compressed and whole until a message of it is asked for."""

    command: schema.Message
    metadata: schema.MessageMetadata
    payload: bytes
    size: int
    permits: int

    def cut(self, topic: str, segment_id: int, source: Source) -> list[Message]:
        """Its unacknowledged messages; or UnreadableEntryError."""
        keys, values, extras = decode_batch(self.metadata, self.payload)
        command, count = self.command, len(keys)
        open_bits = all_bits(count)
        if command.ack_set:
            open_bits &= from_words(command.ack_set)
        delivery = Delivery(
            topic=topic,
            segment_id=segment_id,
            ledger=command.message_id.ledgerId,
            entry=command.message_id.entryId,
            publish_ms=self.metadata.publish_time,
            redelivery_count=command.redelivery_count,
            extras=extras,
            source=source,
            count=count,
            open_bits=open_bits,
        )
        if not open_bits:
            source.acknowledged(delivery)
        return [
            Message(values[i], keys[i], delivery, i) for i in range(count) if open_bits >> i & 1
        ]


def permits_charged_for_damaged(command: schema.Message, entry: bytes) -> int:
    """Too low a guess would stall the segment, since the broker would wait for more permits."""
    try:
        return permits_charged(command, unpack_entry(entry, verify=False)[0])
    except UnreadableEntryError:
        return _USUAL_LARGEST_BATCH


def permits_charged(command: schema.Message, metadata: schema.MessageMetadata) -> int:
    """What the broker took from the balance: the claimed count, even if that is false."""
    if command.ack_set:
        return from_words(command.ack_set).bit_count()
    return max(metadata.num_messages_in_batch, 1)
