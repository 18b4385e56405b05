"""Packs a message that has come from a topic into an entry of its own, as tightly as need be.

The message may be as large as a broker takes, or have come compressed, and it has gained a few
properties since. Three limits bear on its entry:

    the broker's maxMessageSize   Java and pulsar-client discard an entry with a longer *payload*.
    a frame                       This is all that a broker enforces, and is 10 KiB more.
    the policy maxMessageSize     It counts the whole entry, and shows only in a refusal.

So the usual form is an entry that is no batch. Its payload is just the value, and its key and
properties lie in the metadata, which may use the frame's padding. If that is too large, the value
is compressed. A batch of one message is tried too, since only that compresses keys and properties.
"""

from collections.abc import AsyncGenerator, Mapping
from functools import partial
from typing import NamedTuple

import trio

from .._net import worker_threads
from .._protocol import schema
from .._protocol.batches import encode_extras, join_messages
from .._protocol.codes import Compression
from .._protocol.compression import compress
from .._protocol.entries import MAX_EXPANDED_BYTES, MAX_EXPANDED_HEADER_BYTES, key_values
from .._protocol.frames import FRAME_PADDING_BYTES

# What an entry may take of a frame's padding. The rest is for the commands that carry it to a
# broker, a bookie and a consumer, and for what a broker may put in front of it.
USABLE_PADDING_BYTES = FRAME_PADDING_BYTES - 1024
# More than the checksum and the producer's own fields of the metadata take.
_PRODUCER_FIELDS_BYTES = 192
_USUAL_ZSTD_LEVEL = 3
# Each with its level, if it is zstd. The cheapest come first. Whichever made the message fit its
# topic is among them.
_QUICK_CODECS = (
    (Compression.ZSTD, _USUAL_ZSTD_LEVEL),
    (Compression.LZ4, 0),
    (Compression.SNAPPY, 0),
)
_SLOW_CODECS = ((Compression.ZLIB, 0), (Compression.ZSTD, 9), (Compression.ZSTD, 19))
# On more than this, the slow ones would hold the client's loop up, so they run in a thread.
_MOST_BYTES_FOR_THE_LOOP = 256 * 1024


class PackedMessage(NamedTuple):
    """An entry that lacks only what its producer adds to the metadata."""

    metadata: schema.MessageMetadata
    payload: bytes

    @property
    def size(self) -> int:
        return self.metadata.ByteSize() + len(self.payload) + _PRODUCER_FIELDS_BYTES


class Packer:
    """Makes the forms of one message. An `event_ms` of 0 means that it has no event time."""

    def __init__(
        self, value: bytes | None, key: str | None, properties: Mapping[str, str], event_ms: int
    ) -> None:
        self._value, self._key, self._properties, self._event_ms = value, key, properties, event_ms
        metadata = schema.MessageMetadata(
            partition_key=key,
            properties=key_values(properties),
            event_time=event_ms or None,
            null_value=value is None or None,
            uncompressed_size=len(value or b""),
        )
        self._plain = PackedMessage(metadata, value or b"")
        self.least_size = self._plain.size  # of the forms that have been made

    async def forms(
        self, limit: int, threads: trio.CapacityLimiter
    ) -> AsyncGenerator[PackedMessage, None]:
        """Yield the forms that fit a broker of that limit, each smaller than the one before.

        Ask for the next only if a policy has refused the last.
        """
        best, refused = self._plain, None
        if best.size <= limit:
            yield best
            refused = best
        originals = [self._plain, *self._as_a_batch()]
        for codec, level in (*_QUICK_CODECS, *_SLOW_CODECS):
            if level > _USUAL_ZSTD_LEVEL and self.least_size > 0.99 * self._plain.size:
                break  # these take seconds, and the others have hardly made it smaller
            for original in originals:
                work = partial(_compressed, original, codec, level)
                is_long = len(original.payload) > _MOST_BYTES_FOR_THE_LOOP
                in_thread = is_long and (codec, level) in _SLOW_CODECS
                form = await worker_threads.run(work, threads) if in_thread else work()
                self.least_size = min(self.least_size, form.size)
                best = min(best, form, key=lambda each: (len(each.payload) > limit, each.size))
                await trio.lowlevel.checkpoint()
            fits = len(best.payload) <= limit and best.size <= limit + USABLE_PADDING_BYTES
            if fits and best is not refused:
                yield best
                refused = best
        # Other clients cannot read this, but then neither could they read the message itself.
        if refused is None and self._plain.size <= limit + USABLE_PADDING_BYTES:
            yield self._plain

    def _as_a_batch(self) -> list[PackedMessage]:
        """The message as a batch of one, unless that cannot help or could not be read again."""
        key = None if self._key is None else self._key.encode()
        header_bytes = self._plain.metadata.ByteSize()
        if not _PRODUCER_FIELDS_BYTES * 4 < header_bytes < MAX_EXPANDED_HEADER_BYTES:
            return []
        extras = encode_extras(self._properties, self._event_ms or None)
        payload = join_messages([key], [self._value], {0: extras})
        if len(payload) > MAX_EXPANDED_BYTES:
            return []
        metadata = schema.MessageMetadata(num_messages_in_batch=1, uncompressed_size=len(payload))
        # On a classic topic, a Key_Shared subscription goes by the entry's own key.
        if key is not None and len(key) <= _PRODUCER_FIELDS_BYTES * 4:
            metadata.partition_key = key.decode()
        return [PackedMessage(metadata, payload)]


def _compressed(original: PackedMessage, codec: Compression, level: int) -> PackedMessage:
    metadata = schema.MessageMetadata(compression=codec)
    metadata.MergeFrom(original.metadata)
    return PackedMessage(metadata, compress(codec, original.payload, zstd_level=level))
