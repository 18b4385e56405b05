"""Which producers a log admits: the four access modes, and the topic epoch.

    Shared                 Refused while the log is held.
    Exclusive              Refused while it has any producer, and for an epoch below the log's.
    WaitForExclusive       Queued while it has any producer. Its epoch is then never checked.
    ExclusiveWithFencing   Evicts all producers and waiters, and only then has its epoch checked.

An exclusive producer stores the epoch that it names, or else the last one plus 1. The epoch
outlives an unload, and belongs to this log alone: a segment's children begin with none.

A log counts as held from the moment that it admits an exclusive producer, until any producer
leaves. That has two consequences:

- If the attach fails afterwards, as it does on a sealed log, the log stays held in that producer's
  name until it is unloaded.
- An evicted producer stays until the writes under way are stored. Its leaving then ends the hold of
  the one that evicted it, and shared producers can attach beside that one.
"""

from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from dagwatch._protocol import schema
from dagwatch._protocol.codes import ProducerAccessMode, ServerError

from .errors import RefusalError
from .storage import Writer


class Waiter(NamedTuple):
    """A WaitForExclusive request in a log's queue."""

    command: schema.Producer
    has_left: Callable[[], bool]
    # Is told of its refusal, or None once the log is held for it.
    on_turn: Callable[[RefusalError | None], None]


class Exclusivity:
    """A log's holder, epoch and waiters. `producers` are those attached to the log."""

    def __init__(self, producers: Mapping[str, Writer]) -> None:
        self.epoch: int | None = None
        self.holder: str | None = None
        self.waiters: deque[Waiter] = deque()
        self._producers = producers

    def must_wait(self, command: schema.Producer) -> bool:
        is_in_use = self.holder is not None or bool(self._producers)
        return is_in_use and command.producer_access_mode == ProducerAccessMode.WAIT_FOR_EXCLUSIVE

    def admit(self, command: schema.Producer) -> None:
        """Let in a producer that need not wait, or raise RefusalError."""
        mode = command.producer_access_mode
        if mode == ProducerAccessMode.EXCLUSIVE_WITH_FENCING:
            self._evict_all()
        elif self.holder is not None:
            is_shared = mode == ProducerAccessMode.SHARED
            code = ServerError.ProducerBusy if is_shared else ServerError.ProducerFenced
            raise RefusalError(code, f"Topic has an existing exclusive producer: {self.holder}")
        elif mode == ProducerAccessMode.SHARED:
            return
        elif self._producers:
            raise _fenced("Topic has existing shared producers")
        if command.HasField("topic_epoch") and command.topic_epoch < (self.epoch or 0):
            epochs = f"Current epoch: {self.epoch}, Producer epoch: {command.topic_epoch}"
            raise _fenced(f"Topic epoch has already moved. {epochs}")
        self._hold_for(command)

    def note_departure(self) -> None:
        """A producer has left. If the log was held or is now empty, the first waiter gets it."""
        if self._producers and self.holder is None:
            return
        self.holder = None
        while self.waiters and self.holder is None:
            if not (waiter := self.waiters.popleft()).has_left():
                self._hold_for(waiter.command)
                waiter.on_turn(None)

    def unload(self) -> None:
        """Forget all but the epoch. The waiters are told to look the log up again."""
        self.holder = None
        self._refuse_waiters(
            RefusalError(ServerError.ServiceNotReady, "Topic is temporarily unavailable")
        )

    def _hold_for(self, command: schema.Producer) -> None:
        self.holder = command.producer_name
        if command.HasField("topic_epoch"):
            self.epoch = command.topic_epoch
        else:
            self.epoch = 0 if self.epoch is None else self.epoch + 1

    def _evict_all(self) -> None:
        self._refuse_waiters(_fenced("Fenced out"))
        for producer in list(self._producers.values()):
            producer.evict()

    def _refuse_waiters(self, refusal: RefusalError) -> None:
        while self.waiters:
            if not (waiter := self.waiters.popleft()).has_left():
                waiter.on_turn(refusal)


def _fenced(reason: str) -> RefusalError:
    return RefusalError(ServerError.ProducerFenced, reason)
