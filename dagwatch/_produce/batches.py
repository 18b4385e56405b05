"""Turns queued sends into entries."""

import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .._model.routing import bucket_point
from .._protocol import schema
from .._protocol.entries import encode_batch, pack_entry
from .sends import Send

_MAX_BATCH_BYTES = 128 * 1024
_MAX_BATCH_MESSAGES = 1000

# More than an entry's checksum and metadata can take, with the longest producer name.
ENTRY_OVERHEAD_BYTES = 2048


@dataclass(slots=True, eq=False)
class Batch:
    """Once made it is resent unchanged, so that a broker that deduplicates can recognise it."""

    sequence_id: int
    sends: list[Send]
    entry: bytes


def group_for_batches(
    sends: Iterable[Send], bucket_splits: tuple[int, ...], max_bytes: int
) -> Iterator[list[Send]]:
    """No group spans two buckets, because a broker gives a whole entry to one bucket's owner."""
    max_bytes = min(max_bytes, _MAX_BATCH_BYTES)
    groups: dict[int, list[Send]] = {}
    sizes: dict[int, int] = {}
    for send in sends:
        bucket = bisect_right(bucket_splits, _point(send))
        group = groups.setdefault(bucket, [])
        if group and (sizes[bucket] + send.size > max_bytes or len(group) == _MAX_BATCH_MESSAGES):
            yield group
            group = groups[bucket] = []
        sizes[bucket] = send.size + (sizes[bucket] if group else 0)
        group.append(send)
    yield from groups.values()


def make_batch(
    sends: list[Send], producer_name: str, sequence_id: int, schema_version: bytes
) -> Batch:
    payload = encode_batch((send.header, send.value) for send in sends)
    points = [_point(send) for send in sends]
    metadata = schema.MessageMetadata(
        producer_name=producer_name,
        sequence_id=sequence_id,
        publish_time=time.time_ns() // 1_000_000,
        uncompressed_size=len(payload),
        num_messages_in_batch=len(sends),
        schema_version=schema_version or None,
        entry_hash_min=min(points),
        entry_hash_max=max(points),
    )
    return Batch(sequence_id, sends, pack_entry(metadata, payload))


def _point(send: Send) -> int:
    return bucket_point(send.key_hash or 0)
