"""A consumer on one log: its permits, and the entries that it has yet to acknowledge."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from dagwatch._protocol.frames import Command

# Pulsar's default for maxUnackedMessagesPerConsumer.
_MAX_UNACKNOWLEDGED = 50_000


class Client(Protocol):
    def send(self, command: Command, entry: bytes = b"") -> None: ...


@dataclass(eq=False)
class Consumer:
    client: Client
    id: int
    name: str
    on_evicted: Callable[[], None]
    epoch: int | None = None
    gets_entry_index: bool = False
    # A batch costs a permit for each message, so the balance can go below zero.
    permits: int = 0
    # The next three are kept for Shared and Key_Shared only.
    held: set[int] = field(default_factory=set)
    unacknowledged: int = 0
    blocked: bool = False

    @property
    def is_ready(self) -> bool:
        return self.permits > 0 and not self.blocked

    def count_unacknowledged(self, change: int) -> None:
        """Once at the limit, a consumer gets nothing until it is down to half of it."""
        self.unacknowledged += change
        if self.unacknowledged >= _MAX_UNACKNOWLEDGED:
            self.blocked = True
        elif self.unacknowledged <= _MAX_UNACKNOWLEDGED // 2:
            self.blocked = False
