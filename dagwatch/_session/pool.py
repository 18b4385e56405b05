"""The connection pool: all the links of one client, and the tasks that run them.

A client keeps different traffic on different connections, so that one kind cannot stall another:

    service      One to the service URL, for watches and lookups. No flood of messages delays it.
    lookups      Behind a proxy only, one more to the service URL (see `_net/handshake.py`).
    general      One to each broker, for its consumers and for lookups that are redirected there.
    publishing   Up to `MAX_SLOTS` to each broker, for producers (see `PublishingSlots`).

All but the first are made when they are needed, and end when they have been idle for a while.
"""

import itertools
import math
from collections.abc import Awaitable, Callable, Container
from functools import partial

import trio

from .._model.errors import DagwatchError
from .._net.connection import Connection, Purpose
from .._net.timers import Timers
from .link import Link, borrow_connection
from .lookup import LookupService, Route
from .settings import Settings

# The most connections for sends that a client opens to one broker.
MAX_SLOTS = 8


class ConnectionPool:
    """What all the sessions of a client share: its settings, links, timers, ids and nursery."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.timers = Timers()
        self.lookup_service = LookupService(
            service_addresses=settings.addresses,
            requires_tls=settings.security.requires_tls,
            listener=settings.listener,
        )
        self.quick_close_expired_at = -math.inf  # see `closing_limit`
        # Watches, producers and consumers share one series of ids, so an id alone routes a frame.
        self.new_id: Callable[[], int] = partial(next, itertools.count(1))
        self.service = self._make_link(Route(settings.addresses), Purpose.GENERAL, None)
        # `process` tells each of these the topic, the subscription and the seconds of every
        # attempt. It does so on the handler's side, since they run the application's code.
        self.on_attempt: list[Callable[[str, str, float], None]] = []
        self.slots = PublishingSlots(self._find_backed_up_slots)
        self._broker_links: dict[tuple[Route, Purpose, int], Link] = {}
        # Shielded, so that a body that was cancelled can still flush on its way out.
        self._scope = trio.CancelScope(shield=True)
        self.started, self._stopped = trio.Event(), trio.Event()
        self._nursery: trio.Nursery | None = None

    def start_soon(self, task: Callable[[], Awaitable[None]]) -> None:
        """Run a task in the background, until it returns or the client is closed."""
        assert self._nursery is not None
        self._nursery.start_soon(task)

    @property
    def lookups(self) -> Link:
        """The link for lookups, which behind a proxy cannot be the bridged one of the watches."""
        if self.service.has_found_proxy:
            return self.link_to(Route(self.settings.addresses), Purpose.LOOKUPS)
        return self.service

    def link_to(self, route: Route, purpose: Purpose = Purpose.GENERAL, slot: int = 0) -> Link:
        """The link for this route, purpose and publishing slot, which is made if there is none."""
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
        """Run the timers and links until `stop`.

        An exception in one of the tasks is a bug. It ends them all and goes to `on_crash`, so that
        it does not cancel the application's code.
        """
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
        find_others = partial(self._find_other_connections, route)
        return Link(route, purpose, self.settings, self.timers, find_others, on_unused)

    def _find_backed_up_slots(self) -> set[int]:
        return {
            slot
            for (_, purpose, slot), link in self._broker_links.items()
            if purpose is Purpose.PUBLISHING and link.connection and link.connection.pings.are_late
        }

    async def _find_other_connections(self, route: Route, silent: Connection) -> list[Connection]:
        """Connections whose pongs would show that the network and `silent`'s broker are up."""
        service = self.service.connection
        # A newer connection proves nothing: the network may have dropped all the older ones.
        if service is None or not service.has_outlasted(silent):
            return []
        if service.address == silent.address and not self.service.has_found_proxy:
            return [service]
        try:
            async with borrow_connection(self.link_to(route)) as to_same_broker:
                return [service, to_same_broker]
        except DagwatchError:
            return []


class PublishingSlots:
    """Decides which of a client's connections to a broker carries a topic's sends.

    A broker enforces a publish rate by not reading the whole connection. So each topic has a slot
    of its own, which stands for one connection to each broker, until the slots run out and topics
    share. A topic keeps its slot while it has a session, so that a resend cannot overtake the first
    attempt. A producer that can share no connection gets a further slot from `take_own`.
    """

    def __init__(self, find_backed_up: Callable[[], Container[int]]) -> None:
        self._find_backed_up = find_backed_up
        self._slot_of: dict[str | None, int] = {}
        self._sessions_of: dict[str | None, set[object]] = {}
        self._topics_in = [0] * MAX_SLOTS
        self._new_own_slots = itertools.count(-1, -1)
        self._free_own_slots: list[int] = []

    def take(self, topic: str | None, session: object) -> int:
        """Return the topic's slot, which the session holds until `release`. It may be repeated.

        A new topic gets the slot with the fewest topics. It avoids a slot whose connection a broker
        has stopped reading, unless all are like that.
        """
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

    def take_own(self) -> int:
        """Return a slot that nobody else gets until `release_own`."""
        return self._free_own_slots.pop() if self._free_own_slots else next(self._new_own_slots)

    def release_own(self, slot: int) -> None:
        """Leave the slot's connections to the next producer, which would otherwise add its own."""
        self._free_own_slots.append(slot)
