"""Finds a dead connection: a ping after one interval without life, and the end after a second.

A connection that carries sends can be silent and alive. A broker stops reading it to enforce a
publish rate, and buffers on a slow way there can hold megabytes unseen. It is given more time
while other connections show that the broker and the network are up. A broker sends its own pings
at a fixed rate, even on a connection that it does not read, so that time ends when one is overdue.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

import trio

from .._model.errors import ConnectError
from .dial import KeptAliveStream

# Pings other connections to the same broker and returns their streams, or none if that cannot help.
AskOthers = Callable[[], Awaitable[Sequence[KeptAliveStream]]]

# Pulsar's default keepAliveIntervalSeconds.
_BROKER_PING_SECONDS = 30.0
# As long as a broker gives a client to answer, when it checks on that client's connection.
_PING_GRACE_SECONDS = 5.0
_LAST_LOOK = 0.01  # of an interval


class Keepalive:
    """It is a task of its own, because a timeout around every read would be dear."""

    def __init__(
        self,
        stream: KeptAliveStream,
        interval: float,
        ping: Callable[[], None],
        ask_others: AskOthers,
    ) -> None:
        self._stream, self._interval = stream, interval
        self._ping, self._ask_others = ping, ask_others
        self._broker_pinged_at, self._broker_period = stream.opened_at, _BROKER_PING_SECONDS

    def note_brokers_ping(self) -> None:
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
        stream, interval = self._stream, self._interval
        alive_at, pinged_at = stream.alive_at, trio.current_time()
        due = pinged_at + interval
        last_due = due + _BROKER_PING_SECONDS
        overdue_at = self._broker_pinged_at + self._broker_period + _PING_GRACE_SECONDS
        # If it has outlived an overdue ping, then this broker pings less often.
        if alive_at < overdue_at:
            last_due = min(last_due, overdue_at)
        while True:
            await trio.sleep_until(due - interval / 2)
            asked_at = trio.current_time()
            others: Sequence[KeptAliveStream] = ()
            if stream.alive_at == alive_at and due < last_due:
                with trio.move_on_at(due - interval * _LAST_LOOK):
                    others = await self._ask_others()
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
        await trio.sleep_until(moment - self._interval * _LAST_LOOK)
        await trio.sleep(self._interval * _LAST_LOOK)
