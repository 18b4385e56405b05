"""Small entries that came in a row, as one item of a segment's buffer; see segment_runs.py."""

import math
from collections.abc import Sequence
from operator import add

from .._model.entry_info import IdsByIndex
from .._protocol.entries import Contents, without_broker_metadata
from .._protocol.entry_runs import RunMetadata, decode_run, open_run
from .._protocol.frame_runs import MessageRun
from .._topic.readers import EntryId
from .inbox import MESSAGE_BYTES
from .received_entry import ENTRY_OVERHEAD_BYTES, USUAL_METADATA_BYTES, ReceivedEntry

_MOST_MESSAGES = 200  # making many more at once would start a garbage collection each time


def runs_of(frames: MessageRun, most_bytes: int) -> "list[ReceivedRun]":
    """All the entries, as runs that are small enough to decode at once, or else none of them."""
    # Only a checkpoint needs what a broker adds, and a reader takes its entries one by one.
    entry_ids, entries = frames.entry_ids, without_broker_metadata(frames.entries)
    metadata = open_run(entries)
    if metadata is None or len(set(metadata.schema_versions)) > 1:
        return []
    if len(set(entry_ids)) < len(entry_ids):  # copies of one entry must share their acks
        return []
    return ReceivedRun(entry_ids, entries, metadata).divide(most_bytes)


class ReceivedRun:
    """Entries whose checksums and metadata have been read, and whose messages have not.

    `permits` and `size` are as for a `ReceivedEntry`, summed up.
    """

    def __init__(
        self, entry_ids: list[EntryId], entries: list[bytes], metadata: RunMetadata
    ) -> None:
        self.entry_ids, self._entries, self.metadata = entry_ids, entries, metadata
        self.counts = [count or 1 for count in metadata.batch_counts]
        self.permits = sum(self.counts)
        sizes, starts = list(map(len, entries)), metadata.payload_starts
        if max(starts) > USUAL_METADATA_BYTES:  # the names in it are held both raw and parsed
            sizes = list(map(add, sizes, starts))
        self.size = sum(sizes) + len(sizes) * ENTRY_OVERHEAD_BYTES
        self.first_size = sizes[0] + ENTRY_OVERHEAD_BYTES
        self.largest_size = max(sizes) + ENTRY_OVERHEAD_BYTES

    @property
    def schema_version(self) -> bytes:
        return self.metadata.schema_versions[0]

    def divide(self, most_bytes: int) -> "list[ReceivedRun]":
        """Runs that each take about that much memory once decoded, or none if one entry is more."""
        count, expanded = len(self.counts), sum(filter(None, self.metadata.expanded_sizes))
        memory = self.size + self.permits * MESSAGE_BYTES + expanded
        parts = math.ceil(max(memory / most_bytes, self.permits / _MOST_MESSAGES))
        if parts == 1 or count == 1:
            return [self] if memory <= most_bytes else []
        runs, step = [], math.ceil(count / parts)
        for part in (slice(start, start + step) for start in range(0, count, step)):
            metadata = RunMetadata._make(column[part] for column in self.metadata)
            run = ReceivedRun(self.entry_ids[part], self._entries[part], metadata)
            if not (divided := run.divide(most_bytes)):
                return []
            runs += divided
        return runs

    def take_apart(self) -> list[ReceivedEntry]:
        return list(map(ReceivedEntry, self.entry_ids, self._entries))

    def decode(self) -> tuple[Contents, Sequence[IdsByIndex | int]] | None:
        """All its messages and each entry's sequence ids, or None if an entry is unreadable."""
        return decode_run(self._entries, self.metadata)
