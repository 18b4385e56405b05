"""A batch: messages that are written as one entry, and share one outcome.

A producer keeps its state by the batch and not by the message, which is most of why it is cheap.
A `Receipt` is just a batch and an index. batching.py describes the life of a batch, and chunks.py
that of a batch whose one message needs several entries.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import trio

from .._model.errors import DagwatchError, TransactionAbortedError
from .._model.message_id import MessageId
from .._model.routing import BUCKET_POINT_MASK
from .._schemas.base import SchemaInfo
from .chunks import Chunks
from .keys import Keys
from .memory_limit import BATCH_OVERHEAD_BYTES, EXTRAS_OVERHEAD_BYTES, MESSAGE_OVERHEAD_BYTES
from .messages import EntryOptions, OutgoingMessage, outgoing_message

if TYPE_CHECKING:
    from .transactional import TransactionalSends

MAX_BATCH_BYTES = 128 * 1024
MAX_BATCH_MESSAGES = 1000

# What a batch's messages have in common: their bucket, or on a classic topic perhaps a routing key.
Group: TypeAlias = int | bytes | None


@dataclass(slots=True)
class Failure:
    """Why the messages of a batch failed. A `SendError` for each is made from it on demand."""

    why: str
    cause: DagwatchError | None
    retryable: bool
    # The indexes of the messages whose failure some call has raised.
    raised: set[int] = field(default_factory=set)
    on_raised: Callable[["Batch"], None] = lambda _: None
    # For a batch of a transaction, this is raised instead.
    aborted: TransactionAbortedError | None = None


def passed_over(cause: DagwatchError) -> Failure:
    """The failure of a refused batch with the application's ids, while later ones go on."""
    why = f"{cause}; higher sequence ids may have gone ahead, so a resend needs a new id"
    return Failure(why, cause, retryable=False)


class Batch:
    """Messages for one bucket of one segment, from the first of them until their outcome.

    Only the I/O thread changes a batch. Nothing changes its outcome once `done` is set, so any
    thread may use `follow` and `message_id`, and then read `failure` and `moved_to`.
    """

    __slots__ = (
        "chunks",
        "done",
        "entry_bytes",
        "extras",
        "failure",
        "greatest_point",
        "group",
        "has_other_keys",
        "id_form",
        "inherits_doubt",
        "keys",
        "least_point",
        "make_ready",
        "moved_to",
        "options",
        "position",
        "publish_ms",
        "reserved",
        "sequence_id",
        "sequence_ids",
        "since",
        "size",
        "stored_after",
        "values",
        "waiters",
        "writes",
    )

    def __init__(
        self, group: Group, since: float, make_ready: Callable[["Batch"], None] | None
    ) -> None:
        self.values: list[bytes | None] = []
        self.keys: list[bytes | None] = []
        # The range of its keys' bucket points, which are the low 16 bits of their hashes.
        self.least_point, self.greatest_point = BUCKET_POINT_MASK, 0
        self.extras: dict[int, bytes] = {}  # by index, for the few messages that have any
        self.has_other_keys = False  # whether any routing key differs from its key
        self.sequence_ids: Sequence[int] = ()  # one for each message, if the application gives them
        self.size = 0
        self.entry_bytes = 0  # as last encoded
        self.group = group
        self.reserved = BATCH_OVERHEAD_BYTES  # memory for the batches that it may turn into
        self.options: EntryOptions | None = None
        self.since = since  # when its oldest message was sent, from which `send_timeout` counts
        self.make_ready: Callable[[Batch], None] | None = make_ready  # None once it is ready

        # Its first write fixes these, so that a broker that deduplicates recognises a resend.
        self.sequence_id = self.publish_ms = 0
        # The segment's last known entry at that time. Seal recovery reads on from there.
        self.stored_after: tuple[int, int] | None = None
        self.chunks: Chunks | None = None  # the latest attempt, if it goes in chunks
        self.writes = 0  # how many of its writes may have been stored
        self.inherits_doubt = False  # some of its messages may be stored under another id

        # A batch that is done has failed, or its messages have moved to others, or it is stored.
        self.done = False
        self.failure: Failure | None = None
        self.moved_to: list[tuple[Batch, int]] | None = None
        self.position: tuple[int, int, int] | None = None  # segment, ledger and entry
        self.id_form = 0  # what else Java's form of its ids depends on
        self.waiters: dict[Callable[[], object], None] | None = None  # called once it is done

    @property
    def maybe_stored(self) -> bool:
        return self.writes > 0 or self.inherits_doubt

    @property
    def is_chunked(self) -> bool:
        return self.options is not None and self.options.chunk_bytes is not None

    @property
    def transaction(self) -> "TransactionalSends | None":
        return None if self.options is None else self.options.transaction

    @property
    def goes_alone(self) -> bool:
        """Whether no other batch of its segment may be in flight beside it."""
        options = self.options
        return options is not None and (options.chunk_bytes, options.transaction) != (None, None)

    @property
    def writer(self) -> SchemaInfo | None:
        return None if self.options is None else self.options.writer

    @property
    def memory(self) -> int:
        messages = len(self.values) * MESSAGE_OVERHEAD_BYTES
        return (
            self.size + messages + len(self.extras) * EXTRAS_OVERHEAD_BYTES + BATCH_OVERHEAD_BYTES
        )

    def flush(self) -> None:
        """Stop lingering, and become ready to be written."""
        if self.make_ready is not None:
            make_ready, self.make_ready = self.make_ready, None
            make_ready(self)

    def when_done(self, callback: Callable[[], object]) -> None:
        """Have this called once a pending batch is done. Whoever waits ends its lingering."""
        if self.waiters is None:
            self.waiters = {}
        self.waiters[callback] = None
        self.flush()

    async def wait(self) -> None:
        """Wait until it is done."""

        def abort(_: object) -> trio.lowlevel.Abort:
            assert self.waiters is not None
            del self.waiters[wake]
            return trio.lowlevel.Abort.SUCCEEDED

        if not self.done:
            wake = partial(trio.lowlevel.reschedule, trio.lowlevel.current_task())
            self.when_done(wake)
            await trio.lowlevel.wait_task_rescheduled(abort)

    async def wait_for_message(self, index: int) -> "tuple[Batch, int]":
        """Wait until a message is stored or has failed. Returns its last batch and index there."""
        batch, index = self.follow(index)
        while not batch.done:
            await batch.wait()
            batch, index = batch.follow(index)
        return batch, index

    def follow(self, index: int) -> "tuple[Batch, int]":
        """The batch that holds a message now, after any moves, and its index there."""
        batch = self
        while batch.moved_to is not None:
            batch, index = batch.moved_to[index]
        return batch, index

    def message_id(self, index: int) -> MessageId | None:
        """The id of a stored message, or None if the broker gave none."""
        return MessageId(*self.position, index, self.id_form) if self.position else None

    def routing_keys(self) -> list[bytes | None]:
        """The routing key of each message. Few differ from the keys, so they are not stored."""
        if not self.has_other_keys:
            return self.keys
        return [
            Keys.in_extras(key, self.extras[index]).routing_key if index in self.extras else key
            for index, key in enumerate(self.keys)
        ]

    def messages(self) -> Iterator[OutgoingMessage]:
        fields = zip(self.values, self.keys, self.routing_keys(), strict=True)
        for index, (value, key, routing_key) in enumerate(fields):
            extras = self.extras.get(index, b"")
            options = self.options
            if self.sequence_ids:
                options = (options or EntryOptions())._replace(sequence_id=self.sequence_ids[index])
            yield outgoing_message(value, key, routing_key, extras, options)
