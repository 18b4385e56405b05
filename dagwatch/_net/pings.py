"""Pings, and the two things that they tell: whether a reply is late, and whether a peer is dead.

Each direction of a connection is a queue, and a broker answers pings in order. So a pong proves
that the broker has read all that was written before its ping, and that all it had written by then
has arrived. Until then, a missing reply may only be stuck behind other bytes. `Deadline` uses that,
so that a request on a busy connection does not time out while it waits its turn.

`Keepalive` finds a dead connection: it pings after one interval without a sign of life, and gives
up after a second interval. But a connection that carries sends can be silent and alive. A broker
stops reading it to enforce a publish rate, and the buffers of a slow network can hold megabytes
unseen. Such a connection is given more time while other connections show that the broker and the
network are up. A broker sends its own pings at a fixed rate, even on a connection that it does not
read, so that extra time ends when one of those is overdue.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NoReturn

import trio

from .._model.errors import ConnectError
from .dial import KeptAliveStream
from .timers import Timer, Timers

# A ping that takes longer than this shows that the connection is backed up.
LATE_PONG_SECONDS = 1.0

# Pings other connections to the same broker and returns their streams, or none if that cannot help.
PingOthers = Callable[[], Awaitable[Sequence[KeptAliveStream]]]

# Pulsar's default keepAliveIntervalSeconds.
_BROKER_PING_SECONDS = 30.0
# As long as a broker gives a client to answer, when it checks on that client's connection.
_PING_GRACE_SECONDS = 5.0
# The fraction of an interval that is kept for reading the socket before silence is declared.
_LAST_READ_FRACTION = 0.01


class Pings:
    """Counts the pings of one connection, which are numbered from 1, and their pongs."""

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
        """Whether a `probe` has had no pong for `LATE_PONG_SECONDS`, and still has none."""
        return self.answered < self._newest_late

    def send(self) -> None:
        self.sent += 1
        self._last_sent_at = trio.current_time()
        self._unanswered_times.append(self._last_sent_at)
        self._write_ping()

    def probe(self, max_age: float) -> int:
        """Ping, unless the last ping is at most `max_age` old, and return the last ping's number.

        Many callers thus share one ping.
        """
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


class Keepalive:
    """Watches a stream for silence, and raises ConnectError from `run` when it is dead.

    It is a task of its own, because a timeout around every read would be expensive.
    """

    def __init__(
        self,
        stream: KeptAliveStream,
        interval: float,
        ping: Callable[[], None],
        ping_others: PingOthers,
    ) -> None:
        self._stream, self._interval = stream, interval
        self._ping, self._ping_others = ping, ping_others
        self._broker_pinged_at, self._broker_period = stream.opened_at, _BROKER_PING_SECONDS

    def note_broker_ping(self) -> None:
        now = trio.current_time()
        # The longest gap counts, since a broker also sends pings out of turn.
        self._broker_period = max(self._broker_period, now - self._broker_pinged_at)
        self._broker_pinged_at = now

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> NoReturn:
        stream = self._stream
        while True:
            alive_at = stream.alive_at
            await self._sleep_until(alive_at + self._interval)
            if stream.alive_at == alive_at:
                self._ping()
                await self._require_life()
            elif trio.current_time() - stream.written_at >= self._interval:
                # The broker's own ping may be stuck behind prefetched messages, and it closes a
                # connection on which it hears nothing.
                self._ping()

    async def _require_life(self) -> None:
        """After a ping, return if the stream shows life in time, and raise if it does not.

        Halfway through each interval it pings the other connections. If they all answer, the silent
        one gets another interval, up to `last_due`.
        """
        stream, interval = self._stream, self._interval
        alive_at, pinged_at = stream.alive_at, trio.current_time()
        due = pinged_at + interval
        last_due = due + _BROKER_PING_SECONDS
        overdue_at = self._broker_pinged_at + self._broker_period + _PING_GRACE_SECONDS
        # If the connection was alive after the broker's ping was overdue, then this broker pings
        # less often than assumed, and a missing ping shows nothing.
        if alive_at < overdue_at:
            last_due = min(last_due, overdue_at)
        while True:
            await trio.sleep_until(due - interval / 2)
            asked_at = trio.current_time()
            others: Sequence[KeptAliveStream] = ()
            if stream.alive_at == alive_at and due < last_due:
                with trio.move_on_at(due - interval * _LAST_READ_FRACTION):
                    others = await self._ping_others()
            await self._sleep_until(due)
            if stream.alive_at != alive_at:
                return
            if not others or any(other.alive_at < asked_at for other in others):
                raise ConnectError(
                    f"{stream.address} went silent and answered no ping in {due - pinged_at:.4g} s"
                )
            due = min(due + interval, last_due)

    async def _sleep_until(self, moment: float) -> None:
        # In two steps, so that what came while the application blocked the loop is read in time.
        await trio.sleep_until(moment - self._interval * _LAST_READ_FRACTION)
        await trio.sleep(self._interval * _LAST_READ_FRACTION)
