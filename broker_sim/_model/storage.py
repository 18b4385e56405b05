"""Sends on their way into a log, and what becomes of them when it is sealed or unloaded.

A write takes time, as it does on BookKeeper, so that a fault can catch it half done:

    submit --> under way --+-- `storage_delay` passes --> stored and confirmed
                           +-- seal ----> stored and confirmed, or failed
                           +-- unload --> stored or lost, and perhaps never answered

Writes are stored in the order of their arrival. A seal or an unload stores a random number of the
oldest and none of the rest. So a client can get an error, or no answer, for a send that was stored.

A write in a transaction is the exception. It first waits for a write of its own to the metadata
store, which takes a random time. So such writes are stored and confirmed in any order, and a later
plain one overtakes them. Pulsar does that with ZooKeeper, although a standalone broker does not.

Deduplication ignores transactions, and goes by the producer's name. A write whose sequence id is
not above the highest stored is confirmed and dropped. One that collides with a write still under
way is refused, since the outcome of that one is not known yet.

Chunks that share a sequence id say `is_chunk` in their SEND, and then only the last is tested and
counted. But a log that is loaded again takes its ids from the stored entries, so that the earlier
chunks count too. A message that was half stored then can never be completed under its id.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from dagwatch._protocol.codes import ServerError

from .coordinator import Transaction
from .entries import Content, Entry
from .environment import Environment


class Writer(Protocol):
    """A producer, as storage sees it: something to answer or to disconnect."""

    @property
    def name(self) -> str: ...

    @property
    def encrypts(self) -> bool: ...

    def confirm(self, write: "Write", entry: Entry | None) -> None:
        """Send the receipt. An `entry` of None means that the write was dropped as a duplicate."""

    def reject(self, write: "Write", code: ServerError, reason: str) -> None: ...

    def disconnect(self) -> None: ...

    def evict(self) -> None:
        """Detach it without a word, for a producer that fences the others."""


@dataclass(eq=False)
class Write:
    """One SEND that the broker has accepted and not yet answered."""

    writer: Writer
    sequence_id: int
    highest_sequence_id: int
    content: Content
    # Whether it is marked as a chunk, and is not the last of its message.
    is_early_chunk: bool = False
    transaction: Transaction | None = None
    # Whether its SEND had a `highest_sequence_id`.
    names_highest_id: bool = False


_TERMINATED = ServerError.TopicTerminatedError, "Managed ledger was terminated"
_FENCED = ServerError.PersistenceError, "Attempted to use a fenced managed ledger"
_UNDECIDED = (
    ServerError.PersistenceError,
    "Cannot determine whether the message is a duplicate at this time",
)


class Storage:
    """The writes under way to one log, and the sequence ids by which it deduplicates."""

    def __init__(
        self, append: Callable[[Content, Transaction | None], Entry], env: Environment
    ) -> None:
        self._append, self._env, self._rng = append, env, env.rng
        # The writes of transactions, until their own write to the metadata store is done.
        self._awaiting_metadata: list[Write] = []
        self._under_way: list[Write] = []
        self._when_idle: list[Callable[[], None]] = []
        # The highest sequence ids, by producer name. They belong to this log alone, so
        # deduplication starts afresh in a segment's children.
        self._highest_accepted: dict[str, int] = {}
        self._highest_stored: dict[str, int] = {}
        self._highest_with_chunks: dict[str, int] = {}

    def last_sequence_id(self, name: str) -> int:
        return self._highest_stored.get(name, -1)

    def submit(self, write: Write, *, deduplicate: bool) -> None:
        name, deduplicate = write.writer.name, deduplicate and not write.is_early_chunk
        if deduplicate and write.sequence_id <= self.last_sequence_id(name):
            # Only the sequence id counts, so this drops even content that was never stored. Its
            # receipt overtakes those of earlier writes.
            write.writer.confirm(write, None)
        elif deduplicate and write.sequence_id <= self._highest_accepted.get(name, -1):
            write.writer.reject(write, *_UNDECIDED)
        else:
            if not write.is_early_chunk:
                self._highest_accepted[name] = write.highest_sequence_id
            if write.transaction is None:
                self._begin(write)
            else:
                self._awaiting_metadata.append(write)
                delay = self._env.storage_delay * self._rng.uniform(1, 3)
                self._env.call_later(delay, partial(self._note_metadata_written, write))

    def after_writes(self, callback: Callable[[], None]) -> None:
        """Call back as soon as no write is under way."""
        if self._under_way or self._awaiting_metadata:
            self._when_idle.append(callback)
        else:
            callback()

    def seal(self, writers: list[Writer]) -> None:
        """End the writes under way as a seal does, and disconnect the producers.

        Some of the oldest are stored and confirmed. The errors for the others and the closes of the
        producers follow in random order.
        """
        stored, failed = self._interrupt()
        for write, entry in stored:
            write.writer.confirm(write, entry)
        endings: list[Callable[[], None]] = [writer.disconnect for writer in writers]
        for write in failed:
            error = self._rng.choice((_TERMINATED, _FENCED))
            endings.append(partial(write.writer.reject, write, *error))
        self._rng.shuffle(endings)
        for ending in endings:
            ending()
        self._become_idle()

    def unload(self, writers: list[Writer]) -> None:
        """End the writes under way as an unload or a crash does, and disconnect the producers.

        The closes come first. A write that was stored may then get a receipt, an error or nothing.
        """
        stored, _ = self._interrupt()
        self._highest_stored = dict(self._highest_with_chunks)
        for writer in writers:
            writer.disconnect()
        confirmed = self._rng.randint(0, len(stored))
        for write, entry in stored[:confirmed]:
            write.writer.confirm(write, entry)
        for write, _ in stored[confirmed : confirmed + self._rng.randint(0, 1)]:
            write.writer.reject(write, *_FENCED)
        self._become_idle()

    def _note_metadata_written(self, write: Write) -> None:
        # A seal or an unload may have ended it meanwhile.
        if write in self._awaiting_metadata:
            self._awaiting_metadata.remove(write)
            self._begin(write)

    def _begin(self, write: Write) -> None:
        if not self._under_way:
            self._env.call_later(self._env.storage_delay, self._commit)
        self._under_way.append(write)

    def _commit(self) -> None:
        writes, self._under_way = self._under_way, []
        for write in writes:
            write.writer.confirm(write, self._store(write))
        if not self._awaiting_metadata:
            self._become_idle()

    def _interrupt(self) -> tuple[list[tuple[Write, Entry]], list[Write]]:
        """Store a random number of the oldest writes. Returns those, and the ones not stored."""
        writes, self._under_way = self._under_way, []
        reached = self._rng.randint(0, len(writes))
        stored = [(write, self._store(write)) for write in writes[:reached]]
        self._highest_accepted = dict(self._highest_stored)
        not_begun, self._awaiting_metadata = self._awaiting_metadata, []
        return stored, writes[reached:] + not_begun

    def _store(self, write: Write) -> Entry:
        name, highest = write.writer.name, write.highest_sequence_id
        self._highest_with_chunks[name] = max(highest, self._highest_with_chunks.get(name, -1))
        if not write.is_early_chunk:
            self._highest_stored[name] = max(highest, self.last_sequence_id(name))
        return self._append(write.content, write.transaction)

    def _become_idle(self) -> None:
        callbacks, self._when_idle = self._when_idle, []
        for callback in callbacks:
            callback()
