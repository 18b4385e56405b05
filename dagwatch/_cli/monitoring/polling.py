"""Asks the admin service for a watched topic's rates, again and again.

No failure ends the watch. Each is reported as `Unavailable`, and so is an answer that is late, so
that old figures never pass for new ones.
"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

import click
import trio

from ..._admin.client import Admin
from ..._admin.rates import History, Rates
from ..._admin.samples import take_sample
from ..._model.errors import DagwatchError
from ..._model.events import Event
from ..._model.layout import Layout
from ..._model.names import TopicName
from ..._topic.watches import Watch
from .lag import narrow_to

_FIRST_INTERVAL_SECONDS = 1
_LATE_SECONDS = 5
_ONCE_SECONDS = 15


@dataclass(frozen=True, slots=True)
class Unavailable:
    """The admin service gives no statistics at present."""

    cause: str


Update = Layout | Event | Rates | Unavailable
Send = Callable[[Update], None]


class Poller:
    """Samples one topic at an interval, for all its subscriptions or for one."""

    def __init__(
        self,
        opening: AbstractAsyncContextManager[Admin],
        subscription: str | None,
        interval: float,
        send: Send,
    ) -> None:
        self._opening, self._send = opening, send
        self._subscription, self._interval = subscription, interval
        self._history = History()
        self.failure: Unavailable | None = None

    async def run(self, watch: Watch) -> None:
        async with self._opening as admin:
            while True:
                began = trio.current_time()
                rates = await self._poll(admin, watch)
                pause = self._interval
                if rates is not None and not rates.seconds:
                    pause = min(pause, _FIRST_INTERVAL_SECONDS)
                # A slow service, or one with many segments, is left alone for half of the time.
                await trio.sleep(max(pause, trio.current_time() - began) if rates else pause)

    async def run_once(self, watch: Watch) -> None:
        """Take the two samples that the first rates need, or stop at a failure."""
        async with self._opening as admin:
            for pause in (0, self._interval):
                await trio.sleep(pause)
                with trio.move_on_after(_ONCE_SECONDS):  # by then it has been reported as late
                    await self._poll(admin, watch)
                if self.failure:
                    return

    async def _poll(self, admin: Admin, watch: Watch) -> Rates | None:
        def fail(cause: str) -> None:
            if self.failure != (failure := Unavailable(cause)):
                self.failure = failure
                self._send(failure)

        async def report_lateness() -> None:
            await trio.sleep(_LATE_SECONDS)
            if self.failure is None:
                fail(f"the admin service has not answered within {_LATE_SECONDS} s")

        layout, rates = watch.layout, None
        async with trio.open_nursery() as nursery:
            nursery.start_soon(report_lateness)
            try:
                topic = TopicName.parse(layout.topic)
                sample = await take_sample(admin, topic, classic=layout.classic, exact=False)
                rates = self._history.add(narrow_to(self._subscription, sample))
            except (DagwatchError, click.ClickException) as error:
                self._history = History()  # or the next rates would be averaged over the outage
                fail(str(error))
            else:
                self.failure = None
                self._send(rates)
            nursery.cancel_scope.cancel()
        return rates
