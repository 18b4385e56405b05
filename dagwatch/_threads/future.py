"""The three ways in which one thread tells another: a result, a wake-up, and a queue of items.

The standard library's counterparts hold a lock across Python code, which Ctrl-C can leave held for
good and which a signal handler can meet on its own thread. These take none.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar, cast

import trio

from .host import Gate

T = TypeVar("T")


class Future(Generic[T]):
    """The outcome of work on the I/O thread, as other threads see it."""

    def __init__(self) -> None:
        self.is_done = False
        self.scope: trio.CancelScope | None = None  # once its task has been started
        self.error: BaseException | None = None
        self.timed_out = False
        self.was_cancelled = False  # by its caller, or by the portal's end
        self.is_abandoned = False  # nobody will read its outcome
        self._value: T | None = None
        self._callbacks: deque[Callable[[], object]] = deque()

    def finish(self, value: T | None = None, error: BaseException | None = None) -> None:
        self._value, self.error, self.is_done = value, error, True
        while self._callbacks:
            try:
                callback = self._callbacks.popleft()
            except IndexError:  # `when_done` has taken it back
                return
            callback()

    def when_done(self, callback: Callable[[], object]) -> None:
        """Call it once: on the thread that finishes this future, or right here if that is past."""
        self._callbacks.append(callback)
        if self.is_done:
            try:
                self._callbacks.remove(callback)
            except (ValueError, IndexError):  # `finish` has it, or is about to take it
                return
            callback()

    def wait(self, timeout: float = math.inf) -> bool:
        """Block this thread. Returns whether the future is done."""
        if not self.is_done:
            gate = Gate()
            self.when_done(gate.open)
            gate.wait(timeout)
        return self.is_done

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return cast(T, self._value)


class Wakeup:
    """Has a function called on another thread, once for any number of requests.

    Leave the work where the function finds it, and then `request` unless one is `pending`.
    """

    def __init__(
        self, schedule: Callable[[Callable[[], None]], object], function: Callable[[], object]
    ) -> None:
        self.pending: list[bool] = []  # emptied as the function begins
        self._schedule, self._function = schedule, function

    def request(self) -> None:
        def run() -> None:
            pending.clear()
            self._function()

        # Published last, so that an interrupt cannot leave one pending that was never scheduled.
        pending = [True]
        self._schedule(run)
        self.pending = pending


class Channel(Generic[T]):
    """A queue into which any thread may put, and from which one thread takes."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._readers: deque[Gate] = deque()  # at most one

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T) -> None:
        self._items.append(item)
        if self._readers:
            try:
                gate = self._readers.popleft()
            except IndexError:  # another thread was quicker
                return
            gate.open()

    def wait(self, timeout: float = math.inf) -> bool:
        """Block until there is an item. Returns whether there is."""
        while not self._items:
            self._readers.clear()
            self._readers.append(gate := Gate())
            if not self._items:
                gate.wait(timeout)
            if gate in self._readers:  # nobody has opened it, so the time is up
                break
        return bool(self._items)

    def get(self) -> T:
        while not self.wait():
            pass
        return self._items.popleft()
