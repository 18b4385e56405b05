"""An entry as it came. It stays compressed and whole until a message of it is asked for."""

from .._protocol import schema
from .._protocol.ack_sets import from_words
from .._protocol.entries import (
    Contents,
    UnreadableEntryError,
    broker_index,
    decode_batch,
    open_entry,
)

# What an entry costs in memory beyond its bytes.
_OVERHEAD_BYTES = 1024
_USUAL_LARGEST_BATCH = 1000


class ReceivedEntry:
    __slots__ = (
        "_damage",
        "_entry",
        "_payload_start",
        "broker_index",
        "command",
        "entry_id",
        "metadata",
        "open_bits",
        "permits",
        "size",
    )

    def __init__(self, command: schema.Message, entry: bytes) -> None:
        self.command, self._entry = command, entry
        found_at, ack_set = command.message_id, command.ack_set
        self.entry_id = found_at.ledgerId, found_at.entryId
        self.open_bits = from_words(ack_set) if ack_set else None  # if some are acknowledged
        self.size = len(entry) + _OVERHEAD_BYTES
        self.broker_index = broker_index(entry)
        self._damage: str | None = None
        try:
            self.metadata, self._payload_start = open_entry(entry)
        except UnreadableEntryError as error:
            # It waits for its turn like any other, so that all before it are delivered.
            self._damage = str(error)
            self.metadata, self._payload_start = _salvage_metadata(entry), 0
        # What the broker took from the balance: the claimed count, even if that is false.
        if self.open_bits is not None:
            self.permits = self.open_bits.bit_count()
        else:
            self.permits = max(self.metadata.num_messages_in_batch, 1)

    @property
    def is_damaged(self) -> bool:
        return self._damage is not None

    def decode(self) -> Contents:
        """All its messages, or UnreadableEntryError."""
        if self._damage is not None:
            raise UnreadableEntryError(self._damage)
        return decode_batch(self.metadata, self._entry, self._payload_start)


def _salvage_metadata(entry: bytes) -> schema.MessageMetadata:
    try:
        return open_entry(entry, verify=False)[0]
    except UnreadableEntryError:
        # Too low a guess would stall the segment, since the broker would wait for more permits.
        return schema.MessageMetadata(num_messages_in_batch=_USUAL_LARGEST_BATCH)
