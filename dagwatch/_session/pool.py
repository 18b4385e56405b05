"""What all sessions of a client share: its links, its timers, its ids and its tasks."""

import itertools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import asynccontextmanager
from functools import partial

import trio

from .._model.errors import DagwatchError
from .._net.connection import Connection, Purpose
from .._net.timers import Timers
from .link import Link
from .reconnect import Retry, Route
from .settings import Settings


class ConnectionPool:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.timers = Timers()
        self.gave_up_at = -math.inf  # when a hurried close last ran out of time
        self.new_id: Callable[[], int] = partial(next, itertools.count(1))
        # Watches and lookups have a connection of their own, which no flood of data can stall.
        self.service = self._make_link(Route(settings.addresses), Purpose.GENERAL, None)
        self.slots = PublishingSlots(self._find_backed_up_slots)
        self._broker_links: dict[tuple[Route, Purpose, int], Link] = {}
        # Shielded, so that a body that was cancelled can still flush on its way out.
        self._scope = trio.CancelScope(shield=True)
        self.started, self._stopped = trio.Event(), trio.Event()
        self._nursery: trio.Nursery | None = None

    def start_soon(self, task: Callable[[], Awaitable[None]]) -> None:
        assert self._nursery is not None
        self._nursery.start_soon(task)

    @property
    def lookups(self) -> Link:
        """The link for lookups, which behind a proxy cannot be the bridged one of the watches."""
        if self.service.has_found_proxy:
            return self.link_to(Route(self.settings.addresses), Purpose.LOOKUPS)
        return self.service

    def link_to(self, route: Route, purpose: Purpose = Purpose.GENERAL, slot: int = 0) -> Link:
        key = route, purpose, slot
        if key not in self._broker_links:
            forget = partial(self._broker_links.pop, key)
            link = self._broker_links[key] = self._make_link(route, purpose, forget)
            self.start_soon(link.run)
        return self._broker_links[key]

    def is_down(self, route: Route) -> bool:
        """Whether the route's general link has failed, and has not connected since."""
        link = self._broker_links.get((route, Purpose.GENERAL, 0))
        return link is not None and link.failure is not None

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

    def _make_link(
        self, route: Route, purpose: Purpose, on_unused: Callable[[], object] | None
    ) -> Link:
        find_witnesses = partial(self._find_witnesses, route)
        return Link(route, purpose, self.settings, self.timers, find_witnesses, on_unused)

    def _find_backed_up_slots(self) -> set[int]:
        return {
            slot
            for (_, purpose, slot), link in self._broker_links.items()
            if purpose is Purpose.PUBLISHING and link.connection and link.connection.pings.are_late
        }

    async def _find_witnesses(self, route: Route, silent: Connection) -> list[Connection]:
        """Connections whose answers would show that the network and the route's broker are up."""
        service = self.service.connection
        # A newer connection proves nothing: the network may have dropped all the older ones.
        if service is None or not service.has_outlasted(silent):
            return []
        if service.address == silent.address and not self.service.has_found_proxy:
            return [service]
        try:
            async with visit(self.link_to(route)) as to_same_broker:
                return [service, to_same_broker]
        except DagwatchError:
            return []


# Which of a client's connections to a broker carries a topic's sends.
#
# A broker enforces a publish rate by not reading the whole connection. So each topic has a slot of
# its own, which stands for one connection to each broker, until the slots run out and topics share.
# A topic keeps its slot while it has a session, so that a resend cannot overtake the first attempt.


MAX_SLOTS = 8


class PublishingSlots:
    def __init__(self, find_backed_up: Callable[[], Container[int]]) -> None:
        self._find_backed_up = find_backed_up
        self._slot_of: dict[str | None, int] = {}
        self._sessions_of: dict[str | None, set[object]] = {}
        self._topics_in = [0] * MAX_SLOTS

    def take(self, topic: str | None, session: object) -> int:
        """The topic's slot, which the session holds from now on. It may be repeated."""
        if topic not in self._slot_of:
            backed_up = self._find_backed_up()
            slot = min(range(MAX_SLOTS), key=lambda n: (n in backed_up, self._topics_in[n]))
            self._slot_of[topic], self._sessions_of[topic] = slot, set()
            self._topics_in[slot] += 1
        self._sessions_of[topic].add(session)
        return self._slot_of[topic]

    def release(self, topic: str | None, session: object) -> None:
        if sessions := self._sessions_of.get(topic):
            sessions.discard(session)
            if not sessions:
                del self._sessions_of[topic]
                self._topics_in[self._slot_of.pop(topic)] -= 1


# The use of a link's connection by a task, for a few requests.


@asynccontextmanager
async def visit(link: Link) -> AsyncIterator[Connection]:
    """Yield the link's connection, dialling once if it has none. Raises if that dial fails."""
    visitor = _Visitor()
    link.join(visitor)
    try:
        if link.connection is None:
            link.dial_now()
            await visitor.dialled.wait()
        if link.connection is None:
            assert visitor.failure is not None
            raise visitor.failure.with_traceback(None)
        yield link.connection
    finally:
        link.leave(visitor)


class _Visitor:
    """A passenger that waits for the outcome of one dial."""

    def __init__(self) -> None:
        self.dialled = trio.Event()
        self.failure: DagwatchError | None = None

    def link_opened(self, connection: Connection) -> None:
        self.dialled.set()

    def link_failed(self, cause: DagwatchError) -> None:
        self.failure = cause
        self.dialled.set()

    def link_retries(self, retry: Retry) -> None:
        """The task's own session reports retries."""

    def begin_attempt(self) -> None:
        """It stays for the dial that follows."""
