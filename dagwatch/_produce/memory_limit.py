"""Counts a producer's memory against `max_buffer_bytes`.

The budget is divided in three:

    used       what the batches without an outcome occupy, including Python's own overhead
    reserved   what they may come to need, and what is promised to a waiting asyncio task
    free       the rest

Memory is reserved because a batch can multiply after its messages were accepted: a split of its
segment makes two batches of it. Accepted messages are never refused later, so that memory must be
there already.

Nobody knows beforehand whether a message will join a batch or begin one. So it is let in only if
the worst case fits, and is then counted at what it really takes. Its memory is released when its
batch is stored or has failed.

This module only counts. The callers that wait for memory are in buffer.py.
"""

from collections.abc import Callable

# What Python's objects cost in memory beyond the bytes that they hold.
MESSAGE_OVERHEAD_BYTES = 200
EXTRAS_OVERHEAD_BYTES = 120
BATCH_OVERHEAD_BYTES = 1024
# A new batch uses its overhead, and reserves as much again for a split.
NEW_BATCH_BYTES = 2 * BATCH_OVERHEAD_BYTES
# The most that one message can add to the memory in use, beyond its size.
MOST_OVERHEAD_BYTES = MESSAGE_OVERHEAD_BYTES + EXTRAS_OVERHEAD_BYTES + BATCH_OVERHEAD_BYTES


class MemoryLimit:
    """The memory accounts of one producer. Only the I/O thread may use them."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = self.reserved = 0
        # Whoever releases memory calls this, as soon as it is safe to add messages to batches.
        self.admit_waiters: Callable[[], None] = lambda: None

    @property
    def free(self) -> int:
        return self.budget - self.used - self.reserved

    def has(self, size: int) -> bool:
        return self.used + self.reserved + size <= self.budget
