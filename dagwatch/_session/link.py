"""A link: the connection on one route, which is dialled again for as long as anything uses it.

    no users --join--> dialling --handshake--> connected
                        ^    |                     |
                        |    | all addresses fail  | lost
                        |    v                     |
                        +- delay <-----------------+

This module has the mechanics: taking the addresses in turn, finding out that one is a proxy, and
telling the users. `reconnect.py` decides the delays.
"""

import logging
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Protocol

import trio

from .._model.addresses import Address
from .._model.errors import AuthError, ConnectError, DagwatchError
from .._model.log import log
from .._net.auth.tokens import Token
from .._net.connection import Connection, FindOtherConnections, Purpose
from .._net.dial import summarize_failures
from .._net.handshake import ANY_BROKER, ProxyFoundError, ProxyTarget, blame_old_proxy
from .._net.timers import Timer, Timers
from .lookup import Route
from .reconnect import RedialLoop, Retry
from .settings import Settings

# How long a connection that nothing uses stays open, for the next segment or lookup to reuse it.
_IDLE_SECONDS = 30.0


class LinkUser(Protocol):
    """What a link calls on the sessions that have joined it."""

    def link_opened(self, connection: Connection) -> None:
        """A connection has completed its handshake."""

    def link_failed(self, cause: DagwatchError) -> None:
        """The connection was lost, or no address could be dialled."""

    def link_retries(self, retry: Retry) -> None:
        """The link has chosen the delay before its next dial."""

    def begin_attempt(self) -> None:
        """The delay is over. The link dials if any user is still with it after this call."""


class Link:
    """Keeps at most one connection open on a route, for the users that have joined it.

    A link that has had no user for a while ends, and calls `on_unused`. If `on_unused` is None, as
    for the service URL, an idle connection stays open.
    """

    def __init__(
        self,
        route: Route,
        purpose: Purpose,
        settings: Settings,
        timers: Timers,
        find_others: FindOtherConnections,
        on_unused: Callable[[], object] | None,
    ) -> None:
        self.connection: Connection | None = None
        self.failure: DagwatchError | None = None  # why there is no connection
        self._name = ",".join(map(str, route.addresses))
        self.route, self.purpose = route, purpose
        self._addresses = deque(route.addresses)
        self._proxy_to: ProxyTarget | None = route.proxy_to
        self._settings, self._timers, self._on_unused = settings, timers, on_unused
        self._find_others = find_others
        self._scope, self._idle_timer = trio.CancelScope(), Timer()
        self.redial = RedialLoop(
            settings.backoff, before_delay=self._announce_retry, after_delay=self._begin_attempts
        )
        self._users: dict[LinkUser, None] = {}
        self._awaiting_user = trio.lowlevel.ParkingLot()

    @property
    def has_found_proxy(self) -> bool:
        """Whether the route leads to a proxy, which bridges the connection to a broker it picks."""
        return self._proxy_to == ANY_BROKER

    def join(self, user: LinkUser) -> None:
        self._users[user] = None
        self._idle_timer.cancel()
        self._awaiting_user.unpark()

    def leave(self, user: LinkUser) -> None:
        self._users.pop(user, None)
        self._end_later_if_idle()

    def try_another_address(self, cause: DagwatchError) -> None:
        """Drop the connection, if dialling again could lead to a different broker."""
        if self.connection is not None and (len(self._addresses) > 1 or self.has_found_proxy):
            self.connection.abort(ConnectError(f"{cause}; trying another broker"))

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        with self._scope:
            await self.redial.run(self._connect_while_needed)

    def _end_later_if_idle(self) -> None:
        if self._on_unused and self.connection is not None and not self._users:
            self._idle_timer.cancel()
            self._idle_timer = self._timers.call_later(_IDLE_SECONDS, self._end_if_idle)

    def _end_if_idle(self) -> None:
        if self.connection is None or self.connection.has_open_requests:
            self._end_later_if_idle()
            return
        assert self._on_unused is not None
        self._on_unused()
        self.connection.abort(ConnectError(f"nothing uses the connection to {self._name}"))
        self._scope.cancel()

    async def _connect_while_needed(self) -> None:
        """Make one attempt: dial each address in turn, and serve the first connection that opens.

        It raises why the attempt failed or the connection ended, and returns only if no user comes.
        """
        if not self._users:
            self.failure = None  # it would be out of date by the time the next user joins
        with trio.move_on_after(self.redial.retention_seconds):
            while not self._users:
                await self._awaiting_user.park()
        if not self._users:
            if self._on_unused:
                self._on_unused()
            return  # which ends the redial loop

        try:
            token = await self._settings.security.tokens.fetch(self._settings.connect_timeout)
        except AuthError as error:
            self._failed(error)
            raise

        failures = []
        deadline = trio.current_time() + self._settings.connect_timeout
        for untried in range(len(self._addresses), 0, -1):
            address = self._addresses[0]
            self._addresses.rotate(-1)  # after a loss, the next address comes first
            time_left = max(0, deadline - trio.current_time()) / untried
            failures.append(await self._try_address(address, token, time_left))
        cause = summarize_failures(failures)
        self._failed(cause)
        raise cause

    async def _try_address(self, address: Address, token: Token, time_left: float) -> DagwatchError:
        """Run `_serve` on one address, and again with a bridge if it turns out to be a proxy."""
        deadline = trio.current_time() + time_left
        failure = await self._serve(address, self._proxy_to, token, time_left)
        if not isinstance(failure, ProxyFoundError):
            return failure
        version, time_left = failure.version, max(0, deadline - trio.current_time())
        failure = await self._serve(address, ANY_BROKER, token, time_left)
        return blame_old_proxy(failure, address, version)

    async def _serve(
        self, address: Address, proxy_to: ProxyTarget | None, token: Token, time_left: float
    ) -> DagwatchError:
        """Run one connection. Return why it did not open or, if it did open, raise why it ended."""
        connection = Connection(
            address,
            self._settings,
            self._timers,
            token,
            proxy_to=proxy_to,
            purpose=self.purpose,
            find_others=self._find_others,
            on_open=self._opened,
            on_loss=self._lost,
        )
        cause = await connection.run(time_left)
        if connection.was_opened:
            raise cause.with_traceback(None)
        return cause

    def _announce_retry(self, delay: float) -> None:
        assert self.failure is not None
        retry = Retry(delay, self.failure)
        if self._users:
            log.info("reconnecting to %s in %.2f s: %s", self._name, delay, retry.cause)
        self._tell_all(lambda user: user.link_retries(retry))

    def _begin_attempts(self) -> None:
        self._tell_all(lambda user: user.begin_attempt())

    def _opened(self, connection: Connection) -> None:
        log.debug("connected to %s", connection.address)
        self.connection, self.failure = connection, None
        self._proxy_to = connection.proxy_to  # so that a proxy need be found only once
        self._tell_all(lambda user: user.link_opened(connection))
        self._end_later_if_idle()

    def _lost(self, cause: DagwatchError) -> None:
        log.log(logging.WARNING if self._users else logging.DEBUG, "disconnected: %s", cause)
        self.redial.note_loss(cause)
        self._failed(cause)

    def _failed(self, cause: DagwatchError) -> None:
        self.connection, self.failure = None, cause
        self.redial.note_failure()
        self._tell_all(lambda user: user.link_failed(cause))

    def _tell_all(self, tell: Callable[[LinkUser], None]) -> None:
        for user in list(self._users):
            if user in self._users:  # a fatal error in one session stops the others of its resource
                tell(user)


@asynccontextmanager
async def borrow_connection(link: Link) -> AsyncIterator[Connection]:
    """Let a task use a link's connection for a few requests.

    If there is none, the link dials once without delay, and a failure of that dial is raised.
    """
    borrower = _Borrower()
    link.join(borrower)
    try:
        if link.connection is None:
            link.redial.dial_now()
            await borrower.dialled.wait()
        if link.connection is None:
            assert borrower.failure is not None
            raise borrower.failure.with_traceback(None)
        yield link.connection
    finally:
        link.leave(borrower)


class _Borrower:
    """A user of a link that waits for the outcome of one dial."""

    def __init__(self) -> None:
        self.dialled = trio.Event()
        self.failure: DagwatchError | None = None

    def link_opened(self, connection: Connection) -> None:
        self.dialled.set()

    def link_failed(self, cause: DagwatchError) -> None:
        self.failure = cause
        self.dialled.set()

    def link_retries(self, retry: Retry) -> None:
        """Do nothing, since the session that the task works for reports its own retries."""

    def begin_attempt(self) -> None:
        """Do nothing, and so stay with the link for the dial that follows."""
