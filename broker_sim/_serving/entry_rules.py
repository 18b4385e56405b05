"""The rules that a producer's entries must keep, although a real broker checks none of them.

An entry must be readable, counted rightly and routed by its keys. The chunks of a message must
agree with each other, and lie in one bucket. Of an encrypted entry only the metadata is checked.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dagwatch._protocol import schema
from dagwatch._protocol.compression import decompress
from dagwatch._protocol.entries import UnreadableEntryError, decode_batch

from .._model.coordinator import TxnId
from .._model.hashing import bucket_hash, bucket_of, find_routing_violation, routing_key
from .._model.lineage import Segment


class _Outline(NamedTuple):
    """What all the chunks of one message have in common."""

    chunks: int
    total_bytes: int
    key: bytes | None
    bucket: int


class EntryRules:
    """Checks the entries of one producer. `segment` is None on a classic topic."""

    def __init__(self, producer_name: str, segment: Segment | None) -> None:
        self._producer_name, self._segment = producer_name, segment
        # By uuid, the messages whose last chunk has not come.
        self._outlines: dict[str, _Outline] = {}

    def find_broken(
        self, command: schema.Send, metadata: schema.MessageMetadata, payload: bytes
    ) -> str | None:
        """The first rule that this entry breaks, if it breaks one."""
        is_chunk = metadata.num_chunks_from_msg > 1
        keys: Sequence[str | bytes | None]
        if is_chunk or metadata.encryption_keys:
            keys, count = [routing_key(metadata)], metadata.num_messages_in_batch
        else:
            try:
                keys = _routing_keys(metadata, payload)
            except UnreadableEntryError as error:
                return f"an entry must be readable, but {error}"
            count = len(keys)
        if command.num_messages != count:
            return "num_messages in a SEND must be the size of its batch"
        if metadata.producer_name != self._producer_name:
            return "an entry must carry its producer's name, from which deduplication is rebuilt"
        lowest, highest = _sequence_ids(metadata)
        # A mark is rebuilt from the higher id alone, so a chunk may also name its first chunk's.
        if _sequence_ids(command) != (highest if is_chunk else lowest, highest):
            return "an entry must carry the sequence ids of its SEND, for deduplication's sake"
        if TxnId.of(command) != TxnId.of(metadata):
            return (
                "a transaction's id goes in both SEND and the metadata, or an abort hides nothing"
            )
        if metadata.encryption_keys and not metadata.encryption_param:
            return "an encrypted entry must carry its nonce"
        if is_chunk and (rule := self._find_broken_by_chunk(metadata)):
            return rule
        return find_routing_violation(self._segment, metadata, keys) if self._segment else None

    def _find_broken_by_chunk(self, metadata: schema.MessageMetadata) -> str | None:
        chunks = metadata.num_chunks_from_msg
        if not (metadata.uuid and metadata.chunk_id in range(chunks)):
            return "a chunk has a uuid, and a chunk_id below num_chunks_from_msg"
        if metadata.HasField("num_messages_in_batch"):
            return "a chunk is not a batch"
        bucket = bucket_of(self._segment, bucket_hash(metadata)) if self._segment else 0
        outline = _Outline(chunks, metadata.total_chunk_msg_size, routing_key(metadata), bucket)
        if metadata.chunk_id == 0:
            self._outlines[metadata.uuid] = outline
        first = self._outlines.get(metadata.uuid, outline)
        if metadata.chunk_id == chunks - 1:
            self._outlines.pop(metadata.uuid, None)
        if outline != first:
            return "the chunks of a message have one count, total size, key and bucket"
        return None


def _sequence_ids(carrier: schema.Send | schema.MessageMetadata) -> tuple[int, int]:
    """The lowest and the highest. The highest may be left out if they are the same."""
    return carrier.sequence_id, max(carrier.sequence_id, carrier.highest_sequence_id)


def _routing_keys(metadata: schema.MessageMetadata, payload: bytes) -> Sequence[str | bytes | None]:
    """What routes each message of an entry. Raises UnreadableEntryError if it is damaged."""
    contents = decode_batch(metadata, payload)
    if not metadata.HasField("num_messages_in_batch"):
        return [routing_key(metadata)]
    # A message with a binary key or an ordering key has extras, so most batches are read only once.
    if not contents.extras:
        return contents.keys
    if metadata.compression:
        payload = bytes(decompress(metadata.compression, payload, metadata.uncompressed_size))
    return [routing_key(header) for header in _headers(payload)]


def _headers(batch: bytes) -> Iterator[schema.SingleMessageMetadata]:
    at = 0
    while at < len(batch):
        end = at + 4 + struct.unpack_from(">I", batch, at)[0]
        yield (header := schema.SingleMessageMetadata.FromString(batch[at + 4 : end]))
        at = end + header.payload_size
