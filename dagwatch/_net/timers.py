"""Callbacks that run after a delay. One task serves them all, so a session needs no task."""

import heapq
import itertools
import math
from collections.abc import Callable

import trio


class Timer:
    """A callback that runs at most once. `Timer()` is not pending, and suits an initial value."""

    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], None] | None = None) -> None:
        self.callback = callback

    @property
    def pending(self) -> bool:
        return self.callback is not None

    def cancel(self) -> None:
        self.callback = None

    def fire(self) -> None:
        callback, self.callback = self.callback, None
        if callback:
            callback()


class Timers:
    """A client's timers, in a heap by due time. Those that are due together run in the order set.

    A cancelled timer stays in the heap until it reaches the top. A callback must not raise, since
    that would end the task, and with it the client.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._sleep = trio.CancelScope()

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer:
        return self.call_at(trio.current_time() + delay, callback)

    def call_at(self, due: float, callback: Callable[[], None]) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._heap, (due, next(self._order), timer))
        if due < self._sleep.deadline:
            self._sleep.deadline = due
        return timer

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        heap = self._heap
        while True:
            self._sleep = trio.CancelScope(deadline=heap[0][0] if heap else math.inf)
            with self._sleep:
                await trio.sleep_forever()
            now = trio.current_time()
            while heap and (heap[0][0] <= now or not heap[0][2].pending):
                heapq.heappop(heap)[2].fire()
