"""The client's own session, which keeps the service connection up while nothing else needs it."""

from collections.abc import Callable

from .._net.connection import Connection
from .pool import ConnectionPool
from .session import Session
from .status import Status


class Presence(Session):
    def __init__(self, pool: ConnectionPool, status: Status, is_alone: Callable[[], bool]) -> None:
        super().__init__(pool, status, "the client")
        self._is_alone = is_alone

    def attach(self, connection: Connection) -> None:
        self.attached()
        # A handshake proves little. With no watch to be served, the proof is a lasting connection.
        self.served_after(self.pool.settings.backoff.maximum)

    def detach(self, connection: Connection) -> None:
        """The broker keeps nothing for it."""

    def served(self) -> None:
        if self._is_alone():
            super().served()
