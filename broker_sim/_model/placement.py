"""Where an entry belongs. A real broker checks none of it, although a mistake reorders keys."""

from bisect import bisect_right

import mmh3

from dagwatch._protocol import schema
from dagwatch._protocol.entries import Contents

from .lineage import Segment


def bucket_point(metadata: schema.MessageMetadata) -> int:
    """A broker trusts the stamp, and hashes the entry's own key only where there is none."""
    if metadata.HasField("entry_hash_min"):
        return metadata.entry_hash_min
    keyless = f"{metadata.producer_name}-{metadata.sequence_id}"
    key = metadata.partition_key if metadata.HasField("partition_key") else keyless
    return mmh3.hash(key, signed=False) % 65536


def find_misplacement(
    segment: Segment, metadata: schema.MessageMetadata, contents: Contents
) -> str | None:
    hashes = {key: mmh3.hash(key, signed=False) for key in contents.keys if key is not None}
    for key, key_hash in hashes.items():
        if not segment.start <= key_hash // 65536 <= segment.end:
            return f"a key goes to the segment of its hash's high 16 bits, but {key!r} came here"
    if not hashes or not metadata.HasField("num_messages_in_batch"):
        return None
    low_bits = [key_hash % 65536 for key_hash in hashes.values()]
    least, greatest = metadata.entry_hash_min, metadata.entry_hash_max
    if not metadata.HasField("entry_hash_min") or least > min(low_bits) or greatest < max(low_bits):
        return "a batch is stamped with the least and greatest low 16 bits of its keys' hashes"
    splits = segment.bucket_splits
    if bisect_right(splits, least) != bisect_right(splits, greatest):
        return "a batch holds the keys of one bucket only"
    return None
