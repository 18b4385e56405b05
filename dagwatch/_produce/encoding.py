"""Makes the entries of one segment's producer: joined, compressed, described and encrypted.

An entry is made anew for each write, so no message is in memory twice.
"""

import time

from .._protocol import schema
from .._protocol.batches import join_messages
from .._protocol.compression import compress
from .._protocol.entries import pack_entry
from .batch import Batch
from .keys import Keys
from .messages import EntryOptions
from .options import ProducerOptions
from .packing import PRODUCER_FIELDS_BYTES


class EntryEncoder:
    """Encodes batches for one producer name, on a scalable or a `classic` topic."""

    def __init__(self, producer_name: str, options: ProducerOptions, *, classic: bool) -> None:
        self._producer_name, self._is_classic = producer_name, classic
        self._compression, self._encryptor = options.compression_code, options.encryptor
        # More than it adds to an entry that is packed already.
        self.overhead = (
            PRODUCER_FIELDS_BYTES + len(producer_name.encode()) + options.encryption_overhead
        )

    def encode(self, batch: Batch, sequence_id: int, schema_version: bytes) -> bytes:
        """The entry of a batch, or that of its chunk with this sequence id."""
        batch.publish_ms = batch.publish_ms or time.time_ns() // 1_000_000
        options = batch.options
        metadata = schema.MessageMetadata(
            producer_name=self._producer_name,
            sequence_id=sequence_id,
            publish_time=batch.publish_ms,
            # A broker gives the whole entry to the consumer that owns this bucket.
            entry_hash_min=batch.least_point,
            entry_hash_max=batch.greatest_point,
        )
        if schema_version:
            metadata.schema_version = schema_version
        if options is not None:
            _describe_options(options, metadata)
        if batch.sequence_ids:
            metadata.sequence_id, metadata.highest_sequence_id = batch.sequence_ids[0], sequence_id
        if options and (packed := options.packed):
            if batch.chunks is not None:
                packed = batch.chunks.chunk(sequence_id)
                if self._is_classic and batch.routing_keys() == [None]:
                    # Key_Shared finds the consumer of a keyless entry by this field, and all
                    # chunks must reach the same one. A broker deduplicates by the higher id.
                    metadata.sequence_id = batch.chunks.sequence_ids[0]
                    metadata.highest_sequence_id = sequence_id
            metadata.MergeFrom(packed.metadata)
            payload = packed.payload
        else:
            payload = self._join(batch, metadata)
        if self._encryptor is not None:
            payload = self._encryptor.encrypt(metadata, payload)
        entry = pack_entry(metadata, payload)
        batch.entry_bytes = len(entry)
        return entry

    def _join(self, batch: Batch, metadata: schema.MessageMetadata) -> bytes:
        """Make the payload, and describe it in the metadata."""
        plain = join_messages(batch.keys, batch.values, batch.extras, batch.sequence_ids)
        payload = compress(self._compression, plain) if self._compression else plain
        if len(payload) < len(plain):
            metadata.compression = self._compression
        else:
            payload = plain
        metadata.uncompressed_size, metadata.num_messages_in_batch = len(plain), len(batch.values)
        # On a classic topic, a Key_Shared subscription goes by the entry's own keys instead.
        if self._is_classic:
            _name_common_keys(batch, metadata)
        return payload


def sequence_id_in(metadata: schema.MessageMetadata) -> int:
    """The sequence id under which an entry of ours was sent."""
    return max(metadata.sequence_id, metadata.highest_sequence_id)


def is_entry_of(batch: Batch, metadata: schema.MessageMetadata) -> bool:
    """Whether an entry under a batch's sequence id is its own. An earlier run may have given it."""
    if not batch.sequence_ids:
        return True
    return (metadata.sequence_id, metadata.publish_time) == (
        batch.sequence_ids[0],
        batch.publish_ms,
    )


def send_command(batch: Batch, producer_id: int, sequence_id: int) -> schema.Send:
    """The SEND that goes with the entry of `EntryEncoder.encode`."""
    command = schema.Send(
        producer_id=producer_id, sequence_id=sequence_id, num_messages=len(batch.values)
    )
    if batch.sequence_ids:
        command.sequence_id, command.highest_sequence_id = batch.sequence_ids[0], sequence_id
    if (transaction := batch.transaction) is not None:  # this holds it back until the commit
        command.txnid_most_bits, command.txnid_least_bits = transaction.txn_id
    return command


def _describe_options(options: EntryOptions, metadata: schema.MessageMetadata) -> None:
    if options.deliver_at_ms is not None:
        metadata.deliver_at_time = options.deliver_at_ms
    if options.replicate_to:
        metadata.replicate_to.extend(options.replicate_to)
    if options.schema_id is not None:
        metadata.schema_id = options.schema_id
    if options.transaction is not None:  # this hides it after an abort
        metadata.txnid_most_bits, metadata.txnid_least_bits = options.transaction.txn_id


def _name_common_keys(batch: Batch, metadata: schema.MessageMetadata) -> None:
    """Give an entry the keys that its messages share, if they have the same routing key."""
    routing_keys = batch.routing_keys()
    if (routing_key := routing_keys[0]) is None or len(set(routing_keys)) > 1:
        return
    if not batch.has_other_keys:
        metadata.partition_key = routing_key.decode()
    elif len(set(batch.keys)) > 1:
        metadata.ordering_key = routing_key
    else:
        Keys.in_extras(batch.keys[0], batch.extras.get(0, b"")).name_in(metadata)
