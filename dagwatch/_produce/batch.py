"""Messages for one bucket of one segment. They are written together and share one fate."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import trio

from .._model.errors import DagwatchError
from .._model.routing import BUCKET_POINT_MASK, hash_key
from .._protocol import schema
from .._protocol.batches import join_messages
from .._protocol.codes import Compression
from .._protocol.compression import compress
from .._protocol.entries import pack_entry

MAX_BATCH_BYTES = 128 * 1024
MAX_BATCH_MESSAGES = 1000

# More than an entry's checksum and metadata can take, with the longest producer name.
ENTRY_HEADER_BYTES = 2048
# A key up to this long fits in there too.
ENTRY_KEY_BYTES = 512
# More than a member's header can take beyond its key and extras.
MESSAGE_HEADER_BYTES = 18

# What Python's objects cost in memory beyond the bytes that they hold.
MESSAGE_OVERHEAD_BYTES = 200
EXTRAS_OVERHEAD_BYTES = 120
BATCH_OVERHEAD_BYTES = 1024
# A new batch takes this much room, since as much again is held back: a split can make two of it.
BATCH_ROOM_BYTES = 2 * BATCH_OVERHEAD_BYTES

# What a batch's messages have in common: their bucket, or on a classic topic perhaps their key.
Group: TypeAlias = int | bytes | None

# A checked message: value, encoded key, its hash, encoded extras, and its size in a batch.
# A plain tuple, because one is made for every call and any class costs several times as much.
OutgoingMessage: TypeAlias = tuple[bytes | None, bytes | None, int | None, bytes, int]


def key_as_given(key: bytes | None) -> str | None:
    return None if key is None else key.decode()


@dataclass(slots=True)
class Failure:
    why: str
    cause: DagwatchError | None
    retryable: bool
    # The messages whose failure some call has raised.
    raised: set[int] = field(default_factory=set)
    on_raised: Callable[["Batch"], None] = lambda _: None


class Batch:
    __slots__ = (
        "deadline",
        "deliver_at_ms",
        "done",
        "entry_bytes",
        "extras",
        "failure",
        "greatest_point",
        "group",
        "held_back",
        "inherits_doubt",
        "keys",
        "least_point",
        "make_ready",
        "moved_to",
        "position",
        "publish_ms",
        "sequence_id",
        "size",
        "stored_after",
        "values",
        "waiters",
        "writes",
    )

    def __init__(
        self, group: Group, deadline: float, make_ready: Callable[["Batch"], None] | None
    ) -> None:
        self.values: list[bytes | None] = []
        self.keys: list[bytes | None] = []
        self.least_point, self.greatest_point = BUCKET_POINT_MASK, 0
        self.extras: dict[int, bytes] = {}
        self.size = 0
        self.entry_bytes = 0  # as last encoded
        self.group = group
        self.held_back = BATCH_OVERHEAD_BYTES  # room for the batches that it may be divided into
        self.deliver_at_ms: int | None = None
        self.deadline = deadline  # that of its oldest message
        self.make_ready: Callable[[Batch], None] | None = make_ready  # None once it is due

        # Fixed by its first write, so that a broker that deduplicates recognises the next.
        self.sequence_id = self.publish_ms = 0
        # The segment's last position known at that time, from which to look for it.
        self.stored_after: tuple[int, int] | None = None
        self.writes = 0  # that may have been stored
        self.inherits_doubt = False  # some of its messages may be stored under another id

        # When done, it has a failure, or each message has moved, or else it is stored.
        self.done = False
        self.failure: Failure | None = None
        self.moved_to: list[tuple[Batch, int]] | None = None
        self.position: tuple[int, int, int] | None = None  # segment, ledger and entry
        self.waiters: trio.Event | None = None

    @property
    def maybe_stored(self) -> bool:
        return self.writes > 0 or self.inherits_doubt

    @property
    def memory(self) -> int:
        messages = len(self.values) * MESSAGE_OVERHEAD_BYTES
        return (
            self.size + messages + len(self.extras) * EXTRAS_OVERHEAD_BYTES + BATCH_OVERHEAD_BYTES
        )

    def flush(self) -> None:
        """Stop lingering."""
        if self.make_ready is not None:
            make_ready, self.make_ready = self.make_ready, None
            make_ready(self)

    async def wait(self) -> None:
        if not self.done:
            self.flush()
            if self.waiters is None:
                self.waiters = trio.Event()
            await self.waiters.wait()

    def drafts(self) -> Iterator[OutgoingMessage]:
        for index, (value, key) in enumerate(zip(self.values, self.keys, strict=True)):
            extras = self.extras.get(index, b"")
            size = len(value or b"") + len(key or b"") + len(extras) + MESSAGE_HEADER_BYTES
            yield value, key, None if key is None else hash_key(key), extras, size

    def encode(
        self, producer_name: str, compression: Compression, schema_version: bytes, *, classic: bool
    ) -> bytes:
        """Done anew for each write, so that no message is held in memory twice."""
        self.publish_ms = self.publish_ms or time.time_ns() // 1_000_000
        plain = join_messages(self.keys, self.values, self.extras)
        payload = compress(compression, plain)
        if len(payload) >= len(plain):
            compression, payload = Compression.NONE, plain
        metadata = schema.MessageMetadata(
            producer_name=producer_name,
            sequence_id=self.sequence_id,
            publish_time=self.publish_ms,
            compression=compression or None,
            uncompressed_size=len(plain),
            num_messages_in_batch=len(self.values),
            schema_version=schema_version or None,
            deliver_at_time=self.deliver_at_ms,
            # A broker gives the whole entry to the consumer that owns this bucket.
            entry_hash_min=self.least_point,
            entry_hash_max=self.greatest_point,
        )
        # On a classic topic, a Key_Shared subscription goes by the entry's own key instead.
        if classic and (key := self.keys[0]) is not None and len(set(self.keys)) == 1:
            metadata.partition_key = key.decode()
        entry = pack_entry(metadata, payload)
        self.entry_bytes = len(entry)
        return entry
