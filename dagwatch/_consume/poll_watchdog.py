"""`max_poll_interval`. No broker evicts a consumer that answers pings and does no work."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import trio

from .._net.timers import Timer, Timers

# Looking now and then, and not on every receive, keeps the clock off the path of each message.
_LOOKS_PER_INTERVAL = 10


class Stall(NamedTuple):
    """Something waits for the application. `progress` changes whenever that does its part."""

    what: str
    progress: Hashable


class PollWatchdog:
    def __init__(
        self,
        timers: Timers,
        interval: float,
        find_stalls: Callable[[], Iterable[Stall]],
        on_expiry: Callable[[str], None],
    ) -> None:
        self._timers, self._interval = timers, interval
        self._find_stalls, self._on_expiry = find_stalls, on_expiry
        self._since: dict[Stall, float] = {}
        self._timer = Timer()

    def start(self) -> None:
        self._timer = self._timers.call_later(self._interval / _LOOKS_PER_INTERVAL, self._look)

    def stop(self) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        now = trio.current_time()
        self._since = {stall: self._since.get(stall, now) for stall in self._find_stalls()}
        self.start()
        for stall, since in self._since.items():
            if now - since >= self._interval:
                self._since = {}
                self._on_expiry(f"{stall.what} for {self._interval:g} s")
                return
