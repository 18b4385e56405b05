"""Pings as markers in a connection's traffic, and the deadlines that go by them.

Each direction of a connection is a queue, and a broker answers pings in order. So a pong proves
that the broker has read all that was written before its ping, and that all it had written by then
has arrived. Until then, a missing reply may only be stuck behind other bytes.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial

import trio

from .timers import Timer, Timers

# A ping that takes longer than this shows that the connection is backed up.
LATE_PONG_SECONDS = 1.0


class Pings:
    """The pings of one connection, numbered from 1."""

    def __init__(self, write_ping: Callable[[], None], timers: Timers) -> None:
        self.sent = self.answered = 0
        self._write_ping, self._timers = write_ping, timers
        self._unanswered_times: deque[float] = deque()
        self._last_sent_at = -math.inf
        self._newest_late = 0

    @property
    def unanswered_since(self) -> float:
        """When the oldest ping without a pong was sent, or infinity."""
        return self._unanswered_times[0] if self._unanswered_times else math.inf

    @property
    def are_late(self) -> bool:
        return self.answered < self._newest_late

    def send(self) -> None:
        self.sent += 1
        self._last_sent_at = trio.current_time()
        self._unanswered_times.append(self._last_sent_at)
        self._write_ping()

    def probe(self, max_age: float) -> int:
        """The number of a ping that is at most this old, so that many callers share one."""
        if trio.current_time() - self._last_sent_at > max_age:
            self.send()
            self._timers.call_later(LATE_PONG_SECONDS, partial(self._note_late, self.sent))
        return self.sent

    def note_pong(self) -> None:
        if self._unanswered_times:
            self._unanswered_times.popleft()
            self.answered += 1

    def _note_late(self, number: int) -> None:
        self._newest_late = number


class Deadline(Timer):
    """A timer for a reply, which stands still while that reply may be queued behind other bytes.

    Its second half passes in `steps`, each with a ping. A step ends on time if its pong has come,
    or if `is_busy` knows no reason for the delay. So a broker that answers pings and nothing else
    times out as it would by a plain timer, and so does a silent one.
    """

    __slots__ = ("_is_busy", "_ping", "_pings", "_step", "_steps_left", "_timer", "_timers")

    def __init__(
        self,
        seconds: float,
        on_expiry: Callable[[], None],
        *,
        steps: int,
        pings: Pings,
        is_busy: Callable[[], bool],
        timers: Timers,
    ) -> None:
        super().__init__(on_expiry)
        self._pings, self._is_busy, self._timers = pings, is_busy, timers
        self._step, self._steps_left, self._ping = seconds / 2 / steps, steps, 0
        self._timer = timers.call_later(seconds / 2, self._advance)

    def cancel(self) -> None:
        super().cancel()
        self._timer.cancel()

    def _advance(self) -> None:
        is_held_up = self._pings.answered < self._ping and self._is_busy()
        if not is_held_up:
            if not self._steps_left:
                self.fire()
                return
            self._steps_left -= 1
            self._ping = self._pings.probe(max_age=self._step / 2)
        self._timer = self._timers.call_later(self._step, self._advance)
