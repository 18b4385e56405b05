"""What all sessions of a client share: its links, its timers, its ids and its tasks."""

import itertools
import math
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from .link import Link, Route
from .settings import Settings
from .timers import Timers


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.timers = Timers()
        self.gave_up_at = -math.inf  # when a hurried close last ran out of time
        self.new_id: Callable[[], int] = partial(next, itertools.count(1))
        # Watches and lookups have a connection of their own, which no flood of data can stall.
        self.service = Link(Route(settings.addresses), settings, self.timers, lambda: None)
        self._broker_links: dict[Route, Link] = {}
        # Shielded, so that a body that was cancelled can still flush on its way out.
        self._scope = trio.CancelScope(shield=True)
        self.started, self._stopped = trio.Event(), trio.Event()
        self._nursery: trio.Nursery | None = None

    def start_soon(self, task: Callable[[], Awaitable[None]]) -> None:
        assert self._nursery is not None
        self._nursery.start_soon(task)

    def link_to(self, route: Route) -> Link:
        if route not in self._broker_links:
            forget = partial(self._broker_links.pop, route)
            link = self._broker_links[route] = Link(route, self.settings, self.timers, forget)
            self.start_soon(link.run)
        return self._broker_links[route]

    @trio.lowlevel.enable_ki_protection
    async def run(self, on_crash: Callable[[Exception], None]) -> None:
        """Serve until `stop`. A bug of ours goes to `on_crash`, and cancels none of the caller."""
        try:
            with self._scope:
                async with trio.open_nursery() as self._nursery:
                    self._nursery.start_soon(self.timers.run)
                    self._nursery.start_soon(self.service.run)
                    self.started.set()
        except Exception as bug:
            on_crash(bug)
        finally:
            self._stopped.set()

    async def stop(self) -> None:
        self._scope.cancel()
        with trio.CancelScope(shield=True):
            await self._stopped.wait()
