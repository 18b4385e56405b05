"""A producer's memory budget, and the line of callers who wait for some of it."""

import math
from collections import OrderedDict
from collections.abc import Callable

import trio


class MemoryLimit:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = self.reserved = 0
        self.line: OrderedDict[trio.lowlevel.Task, Callable[[], bool]] = OrderedDict()

    @property
    def free(self) -> int:
        return self.budget - self.used - self.reserved

    def has(self, size: int) -> bool:
        return self.used + self.reserved + size <= self.budget

    async def wait_in_line(
        self, try_to_enter: Callable[[], bool], deadline: float = math.inf
    ) -> None:
        """Return once `try_to_enter` has succeeded in its turn, or at a dismissal or the deadline.

        Whoever frees room calls it, and not this task later. So callers enter in order, many in one
        pass of the scheduler, and one that was cancelled has certainly not entered.
        """
        if not self.line and try_to_enter():
            return
        task = trio.lowlevel.current_task()
        self.line[task] = try_to_enter

        def leave(_: object) -> trio.lowlevel.Abort:
            del self.line[task]
            return trio.lowlevel.Abort.SUCCEEDED

        with trio.move_on_at(deadline):
            try:
                await trio.lowlevel.wait_task_rescheduled(leave)
            except BaseException:
                self.admit()  # the next in line may need less
                raise

    def admit(self) -> None:
        while self.line and next(iter(self.line.values()))():
            trio.lowlevel.reschedule(self.line.popitem(last=False)[0])

    def dismiss(self) -> None:
        while self.line:
            trio.lowlevel.reschedule(self.line.popitem(last=False)[0])
