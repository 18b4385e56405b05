"""The status of one topic, in a consumer that reads several."""

from collections.abc import Callable

from .._model.errors import DagwatchError
from .status import Status


class TopicStatus(Status):
    """Sums up the sessions of one topic, so that each topic has its own events and outages.

    It is one of the `parts` of the consumer's status, to which it passes its counts and every
    `wake`. The other way nothing is woken, so a task that waits for a slow topic costs the messages
    of the others nothing. `on_failure` decides whom a fatal error stops.
    """

    __slots__ = ("_whole",)

    def __init__(
        self, whole: Status, topic: str, on_failure: Callable[[DagwatchError], None]
    ) -> None:
        super().__init__(whole.source, topic, whole._on_event, on_failure)
        self._whole = whole
        whole.parts[self] = None

    def leave(self) -> None:
        """Stop being a part of the consumer's status, which keeps the counts."""
        del self._whole.parts[self]

    @property
    def whole(self) -> Status:
        return self._whole

    def fail(self, error: DagwatchError, *, topic: str | None = None) -> None:
        if not self.is_closed:
            self.error = error
            self._on_failure(error)

    def count_closes(self, change: int) -> None:
        super().count_closes(change)
        self._whole.count_closes(change)

    def wake(self) -> None:
        super().wake()
        self._whole.wake()
