"""What a consumer waits for, and since when."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from .._session.status import Wait

if TYPE_CHECKING:
    from .consumer import Consumer


class Health:
    """Finds the waits of a consumer that its sessions' status does not show."""

    def __init__(self, consumer: "Consumer") -> None:
        self._consumer = consumer

    def start(self) -> None:
        """Begin to watch. The consumer is opening, and may have no topic yet."""

    def stop(self) -> None:
        """End its timers. It may be repeated."""

    def note_eviction(self, reason: str) -> None:
        """The consumer is about to give up what it holds."""

    def waits(self) -> Iterator[Wait]:
        return iter(())

    def explain(self) -> str | None:
        """The sentence for `waiting_for`."""
        if self._consumer._is_paused:
            return "it is paused"
        return next(filter(None, (topic.waiting_for for topic in self._consumer._topics)), None)
