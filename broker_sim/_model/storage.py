"""Writes on their way into a log, and what becomes of them when it is sealed, moved or lost."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Protocol

from dagwatch._protocol.codes import ServerError

from .entries import Content, Entry


class Writer(Protocol):
    """A producer, as storage sees it."""

    @property
    def name(self) -> str: ...

    @property
    def encrypts(self) -> bool: ...

    def confirm(self, write: "Write", entry: Entry | None) -> None:
        """With no entry, it was dropped as a duplicate."""

    def reject(self, write: "Write", code: ServerError, reason: str) -> None: ...

    def disconnect(self) -> None: ...


@dataclass(eq=False)
class Write:
    writer: Writer
    sequence_id: int
    highest_sequence_id: int
    content: Content


_TERMINATED = ServerError.TopicTerminatedError, "Managed ledger was terminated"
_FENCED = ServerError.PersistenceError, "Attempted to use a fenced managed ledger"
_UNDECIDED = (
    ServerError.PersistenceError,
    "Cannot determine whether the message is a duplicate at this time",
)


class Storage:
    def __init__(
        self,
        append: Callable[[Content], Entry],
        later: Callable[[Callable[[], None]], None],
        rng: Random,
    ) -> None:
        self._append, self._later, self._rng = append, later, rng
        self._under_way: list[Write] = []
        self._when_idle: list[Callable[[], None]] = []
        # By producer name. They belong to this log alone, so a segment's children start afresh.
        self._highest_accepted: dict[str, int] = {}
        self._highest_stored: dict[str, int] = {}

    def last_sequence_id(self, name: str) -> int:
        return self._highest_stored.get(name, -1)

    def submit(self, write: Write, *, deduplicate: bool) -> None:
        name = write.writer.name
        if deduplicate and write.sequence_id <= self.last_sequence_id(name):
            # Whatever it holds, and even if it was never stored. This overtakes earlier receipts.
            write.writer.confirm(write, None)
        elif deduplicate and write.sequence_id <= self._highest_accepted.get(name, -1):
            write.writer.reject(write, *_UNDECIDED)
        else:
            self._highest_accepted[name] = write.highest_sequence_id
            if not self._under_way:
                self._later(self._commit)
            self._under_way.append(write)

    def after_writes(self, callback: Callable[[], None]) -> None:
        if self._under_way:
            self._when_idle.append(callback)
        else:
            callback()

    def seal(self, writers: list[Writer]) -> None:
        """Some first writes are stored and confirmed. Errors and closes follow, in no order."""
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
        """The closes come first. A stored write may then get a receipt, an error or nothing."""
        stored, _ = self._interrupt()
        for writer in writers:
            writer.disconnect()
        confirmed = self._rng.randint(0, len(stored))
        for write, entry in stored[:confirmed]:
            write.writer.confirm(write, entry)
        for write, _ in stored[confirmed : confirmed + self._rng.randint(0, 1)]:
            write.writer.reject(write, *_FENCED)
        self._become_idle()

    def _commit(self) -> None:
        writes, self._under_way = self._under_way, []
        for write in writes:
            write.writer.confirm(write, self._store(write))
        self._become_idle()

    def _interrupt(self) -> tuple[list[tuple[Write, Entry]], list[Write]]:
        writes, self._under_way = self._under_way, []
        reached = self._rng.randint(0, len(writes))
        stored = [(write, self._store(write)) for write in writes[:reached]]
        self._highest_accepted = dict(self._highest_stored)
        return stored, writes[reached:]

    def _store(self, write: Write) -> Entry:
        name = write.writer.name
        self._highest_stored[name] = max(write.highest_sequence_id, self.last_sequence_id(name))
        return self._append(write.content)

    def _become_idle(self) -> None:
        callbacks, self._when_idle = self._when_idle, []
        for callback in callbacks:
            callback()
