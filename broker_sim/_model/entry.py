"""What a log stores: one message or one batch, and the little that a broker knows of it."""

from collections.abc import Sequence
from typing import NamedTuple

from dagwatch._protocol import schema


class Entry(NamedTuple):
    ledger: int
    number: int
    messages: int
    # How many messages the log holds in earlier entries.
    preceding: int
    # From 0 to 65535. It decides the entry's bucket.
    bucket_point: int
    data: bytes

    @property
    def id(self) -> schema.MessageIdData:
        return schema.MessageIdData(ledgerId=self.ledger, entryId=self.number)


def count_messages(entries: Sequence[Entry], before: int | None = None) -> int:
    """In a whole log, or in its entries before an index."""
    end = len(entries) if before is None else before
    return entries[end - 1].preceding + entries[end - 1].messages if end else 0
