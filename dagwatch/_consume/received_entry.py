"""An entry as it came from the broker, and the statistics of all that a consumer has read.

An entry is the unit that a broker stores and delivers: one message, or a batch of them. It stays
whole and compressed until the application needs one of its messages, so that a full buffer costs no
more memory than its bytes on the wire, and a little for each entry.
"""

from collections import Counter

from .._model.entry_info import IdsByIndex, ValueDecoder
from .._protocol import schema
from .._protocol.batches import from_words
from .._protocol.encryption import Decryptor, recipients
from .._protocol.entries import (
    MAX_EXPANDED_BYTES,
    Contents,
    UnreadableEntryError,
    UnsupportedEntryError,
    broker_index,
    decode_payload,
    open_entry,
)
from .._topic.readers import EntryId

# What an entry costs in memory beyond its bytes.
ENTRY_OVERHEAD_BYTES = 1024
USUAL_METADATA_BYTES, _PROPERTY_BYTES = 256, 64
_USUAL_LARGEST_BATCH = 1000


class ReceivedEntry:
    """One entry whose checksum and metadata have been read, and whose messages have not.

    Attributes:
        entry_id: Its ledger, and its number there.
        redelivery_count: How often the broker has delivered it again after a nack.
        metadata: What its producer wrote about it. For a damaged entry this is a best guess.
        broker_index: The number of its last message within the segment, if the broker records it.
        unacked_bits: If the broker knows a part of the batch to be acknowledged, a bit for each
            message that is not. Otherwise None.
        is_chunk: Whether it is one of several entries that hold one message; see `assembly.py`.
        permits: How many permits the broker has charged for it.
        size: The bytes that it counts for in the budget.
        count, value_bytes, extras_bytes: Once it is decoded, the number of its messages, the size
            of their values, and the memory of their properties and long keys.
        sequence_ids: Once it is decoded, those of its messages.
        decoder: What its values are read with, if the consumer has a schema.
    """

    __slots__ = (
        "_damage",
        "_data",
        "_payload_start",
        "broker_index",
        "count",
        "decoder",
        "entry_id",
        "extras_bytes",
        "is_chunk",
        "metadata",
        "permits",
        "redelivery_count",
        "sequence_ids",
        "size",
        "unacked_bits",
        "value_bytes",
    )

    other_chunks: tuple[EntryId, ...] = ()  # only a `JoinedEntry` has any

    def __init__(
        self,
        entry_id: EntryId,
        data: bytes,
        redelivery_count: int = 0,
        unacked_bits: int | None = None,
    ) -> None:
        self.entry_id, self._data = entry_id, data
        self.redelivery_count, self.unacked_bits = redelivery_count, unacked_bits
        self.count = self.value_bytes = self.extras_bytes = 0
        self.sequence_ids: IdsByIndex | int = 0
        self.decoder: ValueDecoder | None = None
        self.broker_index = broker_index(data)
        self._damage: str | None = None
        try:
            metadata, start = open_entry(data)
        except UnreadableEntryError as error:
            # The damage is reported only by `decode`, so that all entries before it are delivered.
            self._damage = str(error)
            metadata, start = _salvage_metadata(data), 0
        self.metadata, self._payload_start = metadata, start
        self.is_chunk = metadata.num_chunks_from_msg > 1
        # The metadata, which has a single message's properties, is held both raw and parsed.
        self.size = len(data) + ENTRY_OVERHEAD_BYTES
        if start > USUAL_METADATA_BYTES:
            self.size += start + _PROPERTY_BYTES * len(metadata.properties)
        # The broker charges the count that the metadata claims, even if that count is false.
        if unacked_bits is not None:
            self.permits = unacked_bits.bit_count()
        else:
            claimed = metadata.num_messages_in_batch
            self.permits = claimed if claimed > 0 else 1

    @classmethod
    def of(cls, command: schema.Message, data: bytes) -> "ReceivedEntry":
        """The entry of one MESSAGE frame."""
        message_id, ack_set = command.message_id, command.ack_set
        entry_id, bits = (
            (message_id.ledgerId, message_id.entryId),
            from_words(ack_set) if ack_set else None,
        )
        return cls(entry_id, data, command.redelivery_count, bits)

    @property
    def first_size(self) -> int:
        """Its size, by the name under which a `ReceivedRun` gives that of its first entry."""
        return self.size

    @property
    def is_damaged(self) -> bool:
        """Whether its checksum or its metadata is bad. A bad payload shows only in `decode`."""
        return self._damage is not None

    @property
    def reported_id(self) -> EntryId:
        """The id by which it is named if it cannot be read."""
        return self.entry_id

    @property
    def payload(self) -> memoryview:
        """What follows its metadata, as it is stored."""
        return memoryview(self._data)[self._payload_start :]

    def require_intact(self) -> None:
        if self._damage is not None:
            raise UnreadableEntryError(self._damage)

    def plain_payload(self, decryptor: Decryptor | None) -> bytes | memoryview:
        """Its payload, decrypted if need be. Raises UnsupportedEntryError if it cannot be."""
        if not self.metadata.encryption_keys:
            return self.payload
        if decryptor is None:
            raise UnsupportedEntryError(
                f"it is encrypted for {recipients(self.metadata)}; pass a private key as decrypt="
            )
        return decryptor.decrypt(self.metadata, self.payload)

    def decode(
        self, decryptor: Decryptor | None = None, max_message_bytes: int = MAX_EXPANDED_BYTES
    ) -> Contents:
        """Decrypt, decompress and split it into all its messages, or raise UnreadableEntryError."""
        if self._damage is not None:
            raise UnreadableEntryError(self._damage)
        if self.is_chunk:
            raise UnsupportedEntryError("it is a chunk, and so only a part of a message")
        # A batch holds many messages, so a low limit for one of them does not apply to it.
        limit = max_message_bytes if max_message_bytes > MAX_EXPANDED_BYTES else MAX_EXPANDED_BYTES
        if self.metadata.encryption_keys:
            return self._split(bytes(self.plain_payload(decryptor)), 0, limit)
        return self._split(self._data, self._payload_start, limit)

    def _split(self, data: bytes, start: int, max_expanded_bytes: int) -> Contents:
        metadata = self.metadata
        try:
            contents, self.sequence_ids = decode_payload(metadata, data, start, max_expanded_bytes)
        except UnreadableEntryError:
            # A producer that chunks writes one such entry if a huge value compresses well enough.
            size, is_batch = metadata.uncompressed_size, metadata.HasField("num_messages_in_batch")
            if size > max_expanded_bytes and metadata.compression and not is_batch:
                raise UnsupportedEntryError(
                    f"it claims to expand to {size:,} bytes, which is over max_message_bytes"
                ) from None
            raise
        _, values, extras = contents
        count = self.count = len(values)
        # For one message, making the iterators would cost more than all the rest.
        self.value_bytes = (
            len(values[0] or b"") if count == 1 else sum(map(len, filter(None, values)))
        )
        if extras:
            self.extras_bytes = sum([each.size for each in extras.values()])
        return contents


def _salvage_metadata(data: bytes) -> schema.MessageMetadata:
    """Guess at a damaged entry's metadata, for the number of permits that it has cost."""
    try:
        return open_entry(data, verify=False)[0]
    except UnreadableEntryError:
        # Too low a guess would stall the segment, since the broker would wait for more permits.
        return schema.MessageMetadata(num_messages_in_batch=_USUAL_LARGEST_BATCH)


class ReadStatistics:
    """What a consumer's reading has cost. A read is one entry as it comes, still compressed."""

    def __init__(self) -> None:
        self.bytes = 0
        self.cut_short = 0  # entries that could not be decoded
        self.storage_errors = 0
        self.sizes: Counter[int] = Counter()  # by the least power of two that holds them

    def count(self, size: int) -> None:
        self.bytes += size
        self.sizes[1 << (size and size - 1).bit_length()] += 1

    def count_all(self, entries: list[bytes]) -> None:
        sizes = list(map(len, entries))
        self.bytes += sum(sizes)
        powers = [(size and size - 1).bit_length() for size in sizes]
        for power in set(powers):
            self.sizes[1 << power] += powers.count(power)
