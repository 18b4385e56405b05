"""Work on the portal's thread, as other threads see it."""

import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar, cast

import trio

T = TypeVar("T")


class Future(Generic[T]):
    """Not a `concurrent.futures.Future`, whose lock Ctrl-C can leave held for good."""

    def __init__(self) -> None:
        self.is_done = False
        self.scope: trio.CancelScope | None = None  # once it has been started
        self.error: BaseException | None = None
        # By its timeout; or by a cancellation or the portal's end.
        self.timed_out = self.was_cut_short = False
        self._value: T | None = None
        self._callbacks: deque[Callable[[], object]] = deque()

    def finish(self, value: T | None = None, error: BaseException | None = None) -> None:
        self._value, self.error, self.is_done = value, error, True
        self._call_back()

    def when_done(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if self.is_done:
            self._call_back()

    def wait(self, timeout: float = math.inf) -> bool:
        """Block this thread. Returns whether the call is done."""
        if not self.is_done:
            gate = threading.Lock()
            gate.acquire()
            self.when_done(gate.release)
            gate.acquire(timeout=timeout if timeout < threading.TIMEOUT_MAX else -1)
        return self.is_done

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return cast(T, self._value)

    def _call_back(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.popleft()
            except IndexError:  # another thread was quicker
                return
            callback()
