"""What the segments of one producer share, and when their lingering batches become ready."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import trio

from .._net.connection import Connection
from .._net.timers import Timer, Timers
from .batch import Batch
from .memory_limit import MemoryLimit
from .options import ProducerOptions
from .pending import PendingSends
from .size_limit import BatchDivider, SizeLimit

T = TypeVar("T")


@dataclass
class ProducerContext:
    """What all segments of a producer share, including the one timer that ends lingering."""

    options: ProducerOptions
    timers: Timers
    memory: MemoryLimit
    pending_sends: PendingSends

    def __post_init__(self) -> None:
        # A batch fails at its oldest message's deadline, so it takes none that is much younger.
        self.age_spread = self.options.linger + self.pending_sends.granularity
        if self.options.send_timeout is None:
            self.age_spread = math.inf
        self.size_limit = SizeLimit()
        self.divider = BatchDivider(self.pending_sends, self.memory)
        self.lingering: dict[Batch, None] = {}
        self.compressing = trio.CapacityLimiter(1)  # for large values, in a thread
        self.on_recovery: Callable[[int], None] = lambda _: None  # of the segment of that id
        self.is_halted = False  # the producer is about to fail, and nothing more may be written
        # Within `without_delay`, the connections whose writers are not to be woken.
        self.to_write: dict[Connection, None] | None = None
        self._linger_timer, self._holds_the_timer = Timer(), False

    def linger_on(self, batch: Batch) -> None:
        self.lingering[batch] = None
        if (transaction := batch.transaction) is not None:
            transaction.linger_on()
        elif not (self._holds_the_timer or self._linger_timer.pending):
            due = batch.since + self.options.linger  # it may have been staged for most of that
            self._linger_timer = self.timers.call_at(due, self.end_lingering)

    def without_delay(self, route: Callable[[], T]) -> T:
        """Run code that begins batches and flushes them, and then write those from this very task.

        That spares a lone send the writer's turn, and a linger timer, which wakes the thread even
        if it is cancelled. Only a producer with nothing pending writes so. Otherwise the writer's
        turn is worth waiting for, since the batches grow meanwhile. Call it from no callback of a
        producer's, because writing can fail a batch.
        """
        self._holds_the_timer = True
        to_write = self.to_write = None if self.pending_sends.pending else {}
        try:
            return route()
        finally:
            self._holds_the_timer, self.to_write = False, None
            if not self._linger_timer.pending:
                for batch in self.lingering:
                    self.linger_on(batch)
            for connection in to_write or ():
                connection.write_at_once()

    def flush_all(self) -> None:
        """Make every lingering batch ready."""
        lingering, self.lingering = self.lingering, {}
        for batch in lingering:
            batch.flush()

    def end_lingering(self) -> None:
        """Make the lingering batches ready, but for those of transactions."""
        for batch in [batch for batch in self.lingering if batch.transaction is None]:
            self.lingering.pop(batch, None)
            batch.flush()
