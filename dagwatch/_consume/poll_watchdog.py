"""Eviction by `max_poll_interval`: a consumer whose application is stuck gives up what it holds.

No broker evicts a consumer that answers pings and does no work, so the consumer does it itself.
A *stall* is anything that waits for the application, together with a value that changes whenever
the application does its part:

    what waits                                     found by             its progress
    messages that nobody receives                  Subscriber           messages taken, or handled
    a hand-over, or a sealed segment's children    StreamAssignment     the segment's acks
    a message of a segment that members share      StreamAssignment     which one is the oldest

The watchdog collects the stalls ten times in each interval. One that it finds every time for a
whole interval, with the same progress, evicts the consumer. That releases all its segments and
leaves its group (`SubscribedTopic.evict`), and the application's next receive rejoins.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import trio

from .._net.timers import Timer, Timers

# Looking now and then, and not on every receive, keeps the clock off the path of each message.
_LOOKS_PER_INTERVAL = 10


class Stall(NamedTuple):
    """Something that waits for the application. With other `progress`, it is another stall."""

    what: str  # begins the reason that is given for an eviction
    progress: Hashable


class PollWatchdog:
    """Calls `on_expiry` with a reason when one stall has lasted for `interval` seconds."""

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
