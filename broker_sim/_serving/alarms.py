"""Calls at a later time. One task makes them all, which is far cheaper than a task for each."""

import heapq
import itertools
import math
from collections.abc import Callable

import trio


class Alarms:
    def __init__(self) -> None:
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._sleep = trio.CancelScope()

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        when = trio.current_time() + delay
        heapq.heappush(self._due, (when, next(self._order), callback))
        if when < self._sleep.deadline:
            self._sleep.deadline = when

    async def run(self) -> None:
        due = self._due
        while True:
            with trio.move_on_at(due[0][0] if due else math.inf) as self._sleep:
                await trio.sleep_forever()
            now = trio.current_time()
            while due and due[0][0] <= now:
                heapq.heappop(due)[2]()
