"""Entries: what a log stores, and how the simulator writes, reads and damages one itself.

An entry is one message, one batch, or one chunk of a large message. A broker stores and delivers
its bytes unchanged, and reads only its metadata. It trusts that metadata without a check, so a
damaged entry is delivered like any other and costs the permits that it claims.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Self, TypeAlias, get_args

from dagwatch._protocol import schema
from dagwatch._protocol.codes import Compression
from dagwatch._protocol.compression import compress
from dagwatch._protocol.entries import (
    UnreadableEntryError,
    decode_batch,
    encode_batch,
    pack_entry,
    unpack_entry,
)

from .coordinator import TxnId
from .errors import ChangeError
from .hashing import bucket_hash, set_entry_hash_range, sticky_key

# A cursor keeps a bit for each message of an entry, so an absurd claim must be capped.
_MAX_MESSAGE_COUNT = 2**20
_BROKER_METADATA_MAGIC = b"\x0e\x02"
Damage: TypeAlias = Literal[
    "checksum", "payload", "count_high", "count_low", "count_zero", "size", "chunked", "encrypted"
]
# How many messages too many "count_high" claims. It is enough to starve a consumer that gives back
# permits only for the messages that it could parse.
_SURPLUS_CLAIM = 1000
_CHECKSUM_OFFSET = 2


class Position(NamedTuple):
    """Where an entry is stored: the id of its ledger, and its number within that ledger."""

    ledger: int
    # Pulsar's entry id. -1 means before the ledger's first entry.
    number: int

    @classmethod
    def of(cls, message_id: schema.MessageIdData) -> Self:
        return cls(message_id.ledgerId, message_id.entryId)

    @property
    def id(self) -> schema.MessageIdData:
        return schema.MessageIdData(ledgerId=self.ledger, entryId=self.number)


NO_POSITION = Position(-1, -1)


class Content(NamedTuple):
    """An entry's bytes, and the facts that a broker takes from their metadata."""

    data: bytes
    claimed_count: int = 1
    is_batch: bool = False
    publish_ms: int = 0
    deliver_at_ms: int = 0
    # A hash from 0 to 65535, which decides the entry's bucket.
    bucket_hash: int = 0
    # The key by which a Key_Shared subscription with AUTO_SPLIT picks the consumer.
    sticky_key: bytes = b""
    is_parsable: bool = True
    # Only a chunk has these. The chunks of one message share the uuid.
    uuid: str | None = None
    is_first_chunk: bool = False
    is_last_chunk: bool = False
    # The transaction that its metadata names. Only by this does an abort hide the entry.
    txn_id: TxnId | None = None

    @classmethod
    def of(cls, data: bytes, metadata: schema.MessageMetadata) -> Self:
        chunks = metadata.num_chunks_from_msg
        return cls(
            data,
            metadata.num_messages_in_batch,
            metadata.HasField("num_messages_in_batch"),
            metadata.publish_time,
            metadata.deliver_at_time,
            bucket_hash(metadata),
            sticky_key(metadata),
            uuid=metadata.uuid if chunks > 1 and metadata.HasField("uuid") else None,
            is_first_chunk=chunks > 0 and metadata.chunk_id == 0,
            is_last_chunk=metadata.chunk_id == chunks - 1,
            txn_id=TxnId.of(metadata),
        )

    @property
    def message_count(self) -> int:
        """The claimed count, brought within the range that a cursor can track."""
        return min(max(self.claimed_count, 1), _MAX_MESSAGE_COUNT)


class Entry(NamedTuple):
    """A stored entry: its content and its place in the log."""

    position: Position
    # The number of its messages when it was stored. Later damage to the content does not change it.
    messages: int
    # How many messages the log has had in earlier entries.
    preceding: int
    content: Content

    @property
    def indexed_data(self) -> bytes:
        """The bytes behind broker entry metadata, which gives the index of the last message."""
        about = schema.BrokerEntryMetadata(index=self.preceding + self.messages - 1)
        head = about.SerializeToString()
        return b"".join((_BROKER_METADATA_MAGIC, len(head).to_bytes(4), head, self.content.data))


def count_messages(entries: Sequence[Entry], before: int | None = None) -> int:
    """How many messages a log has ever stored, or has stored before the entry at `before`."""
    end = len(entries) if before is None else before
    return entries[end - 1].preceding + entries[end - 1].messages if end else 0


def make_batch(
    keys: Sequence[str | None],
    values: Sequence[bytes | None],
    sequence_id: int,
    publish_ms: int,
    *,
    extras: Mapping[int, bytes],
    max_bytes: int,
    set_partition_key: bool = False,
) -> Content:
    """Build a batch as a producer would.

    `extras` has the results of `encode_extras`, by message index. With `set_partition_key`, a batch
    whose messages all have one key carries that key in its own metadata too, which Key_Shared on a
    classic topic needs.
    """
    payload = encode_batch(keys, values, extras)
    metadata = schema.MessageMetadata(
        producer_name="broker_sim",
        sequence_id=sequence_id,
        publish_time=publish_ms,
        num_messages_in_batch=len(values),
        uncompressed_size=len(payload),
    )
    set_entry_hash_range(metadata, keys)
    if set_partition_key and keys[0] is not None and len(set(keys)) == 1:
        metadata.partition_key = keys[0]
    data = pack_entry(metadata, payload)
    if len(data) > max_bytes:
        raise ChangeError(f"An entry can have {max_bytes:,} bytes at most")
    return Content.of(data, metadata)


def damage(content: Content, kind: Damage) -> Content:
    """Return a copy of an intact entry with one kind of damage."""
    if kind not in get_args(Damage):
        raise ChangeError(f"kind must be one of {', '.join(get_args(Damage))}, not {kind!r}")
    try:
        metadata, payload = unpack_entry(content.data)
        is_opaque = content.uuid is not None or metadata.HasField("encryption_param")
        intact = None if is_opaque else decode_batch(metadata, payload)
    except UnreadableEntryError:
        raise ChangeError("That entry is corrupt already") from None
    if kind == "checksum":
        # It is packed anew, because the producer may have sent it without a checksum.
        data = bytearray(pack_entry(metadata, payload))
        data[_CHECKSUM_OFFSET] ^= 1
        return content._replace(data=bytes(data))
    if intact is None:
        raise ChangeError("A chunk or an encrypted entry can be damaged only in its checksum")
    # Rebuild it as a plain, uncompressed batch, so that the damage is its only flaw.
    payload, count = encode_batch(intact.keys, intact.values, {}), len(intact.values)
    # One fewer than one would be "count_zero", so a lone message is doubled first.
    if kind == "count_low" and count == 1:
        payload, count = payload * 2, 2
    metadata.ClearField("compression")
    metadata.num_messages_in_batch, metadata.uncompressed_size = count, len(payload)
    match kind:
        case "payload":
            metadata.compression, payload = Compression.ZLIB, b"\xff" * len(payload)
        case "count_high":
            metadata.num_messages_in_batch += _SURPLUS_CLAIM
        case "count_low":
            metadata.num_messages_in_batch -= 1
        case "count_zero":
            metadata.num_messages_in_batch = 0
        case "size":
            metadata.compression, metadata.uncompressed_size = Compression.ZLIB, 2**30
            payload = compress(Compression.ZLIB, payload)
        case "chunked":
            metadata.num_chunks_from_msg = 2
        case "encrypted":
            metadata.encryption_keys.add(key="key", value=b"wrapped")
    return Content.of(pack_entry(metadata, payload), metadata)
