"""Connects to the brokers that own names, or to a controller, without attaching anything there."""

from collections.abc import Sequence
from functools import partial

from ..._consume.membership import find_controller
from ..._model.errors import DagwatchError, ProtocolError
from ..._model.layout import Layout
from ..._net.connection import Connection
from ..._protocol.refusals import is_segment_unavailable, policy_of
from ..._session.lifecycle import Resource, opened
from ..._session.pool import ConnectionPool
from ..._session.reconnect import Verdict
from ..._session.session import Session
from ..._session.status import Status


async def find_owners(pool: ConnectionPool, names: list[str]) -> list[str]:
    """Return the brokers as `host:port`, or raise as the open of a producer would."""
    visits = _Visits(pool, None)
    visits.sessions = [_Lookup(pool, visits._status, name) for name in names]
    return sorted(set(await visits.make()))


async def reach_controller(pool: ConnectionPool, layout: Layout) -> str | None:
    """Return a topic's controller as `host:port`, or raise as the open of a stream would.

    Returns None if only a join could show which broker it is.
    """
    visits = _Visits(pool, layout.topic)
    visits.sessions = [_ControllerSearch(pool, visits._status, layout)]
    return next(iter(await visits.make()), None)


class _Visit(Session):
    """A session that is done as soon as it has a connection to its broker."""

    reached: str | None = None

    def attach(self, connection: Connection) -> None:
        self.reached = (connection.proxy_to or connection.address).authority
        self.stop()

    def detach(self, connection: Connection) -> None:
        """Do nothing, since the broker keeps nothing for this session."""

    def classify(self, error: DagwatchError) -> Verdict:
        is_moving = is_segment_unavailable(error) and not policy_of(error)
        return Verdict.RETRY if is_moving else super().classify(error)


class _Lookup(_Visit):
    """A visit to the owner of a name."""

    def __init__(self, pool: ConnectionPool, status: Status, name: str) -> None:
        super().__init__(pool, status, f"the lookup of {name}")
        self._name = name

    def locate(self) -> str:
        return self._name


class _ControllerSearch(_Visit):
    """A visit to a controller, which it searches for as a stream's member does."""

    def __init__(self, pool: ConnectionPool, status: Status, layout: Layout) -> None:
        super().__init__(pool, status, f"the controller of {layout.topic}")
        self._layout, self._is_redirected = layout, False

    def begin_attempt(self) -> None:
        self._is_redirected = False
        super().begin_attempt()

    def attach(self, connection: Connection) -> None:
        if self._is_redirected:
            super().attach(connection)
        else:
            self.run_in_attempt(partial(self._search, connection))

    async def _search(self, connection: Connection) -> None:
        try:
            candidates = await find_controller(self, connection, self._layout)
        except ValueError as error:
            raise ProtocolError(f"{connection.address} named no controller: {error}") from None
        if candidates.is_certain:
            self._is_redirected = True
            self.redirect(candidates.routes[0])
        else:
            self.stop()


class _Visits(Resource):
    """Several visits at once. It is open when all of them are done."""

    def __init__(self, pool: ConnectionPool, topic: str | None) -> None:
        super().__init__(pool, "lookup", topic)
        self.sessions: Sequence[_Visit] = ()

    async def make(self) -> list[str]:
        """Return the brokers that were reached."""
        self._session = self.sessions[0]
        async with opened(self):
            return [each.reached for each in self.sessions if each.reached]

    async def _open(self) -> None:
        for session in self.sessions:
            if not self._status.is_closed:
                session.start()
        await self._wait_for_sessions()

    def _release(self, cause: DagwatchError) -> None:
        for session in self.sessions:
            session.stop()
