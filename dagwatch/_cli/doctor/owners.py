"""Looks names up and connects to the brokers that own them, without attaching anything there."""

from ..._model.errors import DagwatchError
from ..._net.connection import Connection
from ..._protocol.refusals import is_segment_unavailable, policy_of
from ..._session.lifecycle import Resource, opened
from ..._session.pool import ConnectionPool
from ..._session.reconnect import Verdict
from ..._session.session import Session
from ..._session.status import Status


async def find_owners(pool: ConnectionPool, names: list[str]) -> list[str]:
    """Return the brokers as `host:port`, or raise as the open of a producer would."""
    async with opened(_Lookups(pool, names)) as lookups:
        return sorted({each.owner for each in lookups.sessions})


class _Lookup(Session):
    """A session that is done as soon as it has a connection to the owner."""

    def __init__(self, pool: ConnectionPool, status: Status, name: str) -> None:
        super().__init__(pool, status, f"the lookup of {name}")
        self.owner, self._name = "", name

    def locate(self) -> str:
        return self._name

    def attach(self, connection: Connection) -> None:
        self.owner = (connection.proxy_to or connection.address).authority
        self.stop()

    def detach(self, connection: Connection) -> None:
        """Do nothing, since the broker keeps nothing for this session."""

    def classify(self, error: DagwatchError) -> Verdict:
        is_moving = is_segment_unavailable(error) and not policy_of(error)
        return Verdict.RETRY if is_moving else super().classify(error)


class _Lookups(Resource):
    """Several lookups at once. It is open when all of them are done."""

    def __init__(self, pool: ConnectionPool, names: list[str]) -> None:
        super().__init__(pool, "lookup", None)
        self.sessions = [_Lookup(pool, self._status, name) for name in names]
        self._session = self.sessions[0]

    async def _open(self) -> None:
        for session in self.sessions:
            if not self._status.is_closed:
                session.start()
        await self._wait_for_sessions()

    def _release(self, cause: DagwatchError) -> None:
        for session in self.sessions:
            session.stop()
