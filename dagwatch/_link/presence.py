"""The client's own session, which keeps the service connection up while nothing else needs it."""

from collections.abc import Callable

from .connection import Connection
from .health import Health
from .session import Session
from .supervisor import Supervisor
from .timers import Timer


class Presence(Session):
    def __init__(
        self, supervisor: Supervisor, health: Health, is_alone: Callable[[], bool]
    ) -> None:
        super().__init__(supervisor, health, "the client")
        self._is_alone = is_alone
        self._lasted = Timer()

    def attach(self, connection: Connection) -> None:
        self.attached()
        # A handshake proves little. With no watch to be served, the proof is a lasting connection.
        longest_delay = self.supervisor.settings.backoff.maximum
        self._lasted = self.supervisor.timers.call_later(longest_delay, self._on_lasted)

    def detach(self, connection: Connection) -> None:
        self._lasted.cancel()

    def _on_lasted(self) -> None:
        if self._is_alone():
            self.served()
