"""The one redial loop of a broker, shared by every session that needs that broker."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Protocol

import tenacity
import trio

from .._model.addresses import Address
from .._model.errors import AuthError, ConnectError, DagwatchError, ProtocolError
from .._model.log import log
from .._net.auth.tokens import Token
from .._net.connection import Connection, FindWitnesses, Purpose
from .._net.dial import summarize_failures
from .._net.proxy import ANY_BROKER, ProxyFoundError, ProxyTarget, blame_old_proxy
from .._net.timers import Timer, Timers
from .reconnect import Delays, Retry, Route
from .settings import Settings

# How long a connection that nothing uses stays open, for the next segment or lookup to reuse it.
_IDLE_SECONDS = 30.0


class LinkUser(Protocol):
    """A session, as its link sees it."""

    def link_opened(self, connection: Connection) -> None: ...

    def link_failed(self, cause: DagwatchError) -> None: ...

    def link_retries(self, retry: Retry) -> None: ...

    def begin_attempt(self) -> None: ...


class Link:
    def __init__(
        self,
        route: Route,
        purpose: Purpose,
        settings: Settings,
        timers: Timers,
        find_witnesses: FindWitnesses,
        on_unused: Callable[[], object] | None,
    ) -> None:
        """`on_unused` is told when the link has ended for lack of passengers. None keeps it."""
        self.connection: Connection | None = None
        self.failure: DagwatchError | None = None
        self._name = ",".join(map(str, route.addresses))
        self.route, self.purpose = route, purpose
        self._addresses = deque(route.addresses)
        self._proxy_to: ProxyTarget | None = route.proxy_to
        self._settings, self._timers, self._on_unused = settings, timers, on_unused
        self._find_witnesses = find_witnesses
        self._scope, self._idle_timer = trio.CancelScope(), Timer()
        self._delays = Delays(settings.backoff)
        self._users: dict[LinkUser, None] = {}
        self._awaiting_user = trio.lowlevel.ParkingLot()
        self._dial_now = trio.Event()
        self._first_served_at: float | None = None

    @property
    def has_found_proxy(self) -> bool:
        """Whether its connections are bridged to a broker of a proxy's choice."""
        return self._proxy_to == ANY_BROKER

    def join(self, user: LinkUser) -> None:
        self._users[user] = None
        self._idle_timer.cancel()
        self._awaiting_user.unpark()

    def leave(self, user: LinkUser) -> None:
        self._users.pop(user, None)
        self._end_later_if_idle()

    def dial_now(self) -> None:
        """Cut the current delay short, for a caller that waits to open something."""
        self._dial_now.set()

    def note_service(self) -> None:
        """A session was served, so the next loss starts the backoff afresh."""
        if self._first_served_at is None:
            self._first_served_at = trio.current_time()

    def try_another_address(self, cause: DagwatchError) -> None:
        if self.connection is not None and (len(self._addresses) > 1 or self.has_found_proxy):
            self.connection.abort(ConnectError(f"{cause}; trying another broker"))

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        with self._scope:
            await tenacity.AsyncRetrying(
                # Named, because a predicate of the form "all but" would also retry a cancellation.
                retry=tenacity.retry_if_exception_type(DagwatchError),
                stop=tenacity.stop_never,
                wait=lambda _: self._delays.take(),
                sleep=self._sleep,
            )(self._connect_while_needed)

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
        if not self._users:
            self.failure = None  # it would be old news to whoever comes next
        # Kept for a while with no passenger, so that those who come back meet the same backoff.
        with trio.move_on_after(2 * self._settings.backoff.maximum):
            while not self._users:
                await self._awaiting_user.park()
        if not self._users:
            if self._on_unused:
                self._on_unused()
            return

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
            patience = max(0, deadline - trio.current_time()) / untried
            failures.append(await self._try_address(address, token, patience))
        cause = summarize_failures(failures)
        self._failed(cause)
        raise cause

    async def _try_address(self, address: Address, token: Token, patience: float) -> DagwatchError:
        """Return why no connection came about. If one did, serve it and raise why it ended."""
        deadline = trio.current_time() + patience
        failure = await self._serve(address, self._proxy_to, token, patience)
        if not isinstance(failure, ProxyFoundError):
            return failure
        version, patience = failure.version, max(0, deadline - trio.current_time())
        failure = await self._serve(address, ANY_BROKER, token, patience)
        return blame_old_proxy(failure, address, version)

    async def _serve(
        self, address: Address, proxy_to: ProxyTarget | None, token: Token, patience: float
    ) -> DagwatchError:
        connection = Connection(
            address,
            self._settings,
            self._timers,
            token,
            proxy_to=proxy_to,
            purpose=self.purpose,
            find_witnesses=self._find_witnesses,
            on_open=self._opened,
            on_loss=self._lost,
        )
        cause = await connection.run(patience)
        if connection.was_opened:
            raise cause.with_traceback(None)
        return cause

    async def _sleep(self, delay: float) -> None:
        assert self.failure is not None
        retry = Retry(float(delay), self.failure)
        if self._users:
            log.info("reconnecting to %s in %.2f s: %s", self._name, delay, retry.cause)
        self._tell_all(lambda user: user.link_retries(retry))
        with trio.move_on_after(delay):
            await self._dial_now.wait()
        self._tell_all(lambda user: user.begin_attempt())

    def _opened(self, connection: Connection) -> None:
        log.debug("connected to %s", connection.address)
        self.connection, self.failure = connection, None
        self._proxy_to = connection.proxy_to  # so that a proxy need be found only once
        self._tell_all(lambda user: user.link_opened(connection))
        self._end_later_if_idle()

    def _lost(self, cause: DagwatchError) -> None:
        log.log(logging.WARNING if self._users else logging.DEBUG, "disconnected: %s", cause)
        served_at, self._first_served_at = self._first_served_at, None
        # A bad frame may follow the same good ones on every connection, which must not loop fast.
        proof = self._settings.backoff.maximum if isinstance(cause, ProtocolError) else 0
        if served_at is not None and trio.current_time() - served_at >= proof:
            self._delays.reset()
        self._failed(cause)

    def _failed(self, cause: DagwatchError) -> None:
        self.connection, self.failure = None, cause
        self._dial_now = trio.Event()
        self._tell_all(lambda user: user.link_failed(cause))

    def _tell_all(self, tell: Callable[[LinkUser], None]) -> None:
        for user in list(self._users):
            if user in self._users:  # one that fails takes its fellows with it
                tell(user)
