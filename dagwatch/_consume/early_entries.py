"""Entries that a broker sends to the next active Failover consumer too early.

A broker waits a second before it goes back to the first unacknowledged entry and tells the new
active consumer. Under traffic, Pulsar 5.0.1 may send that consumer newer entries meanwhile, and
one more read of them after it has told it. They would overtake what its predecessor left, so they
are dropped until the broker is seen to have gone back.
"""

from collections.abc import Callable

from .._net.timers import Timer, Timers
from .._topic.readers import EntryId

_PATIENCE_SECONDS = 2.0


class EarlyEntries:
    """Tells them from those that follow the rewind. `first` is the place of the first, if any."""

    def __init__(self, timers: Timers, ask_to_go_back: Callable[[], None]) -> None:
        self._timers, self._ask_to_go_back = timers, ask_to_go_back
        self.first: EntryId | None = None
        self._timer = Timer()

    def includes(self, entry_id: EntryId, *, is_standby: bool) -> bool:
        if is_standby:
            self.first = self.first or entry_id
        elif self.first is None or entry_id <= self.first:
            self.forget()
        return self.first is not None

    def note_activation(self) -> None:
        if self.first is not None and not self._timer.pending:
            self._timer = self._timers.call_later(_PATIENCE_SECONDS, self._give_up)

    def forget(self) -> None:
        self.first = None
        self._timer.cancel()

    def _give_up(self) -> None:
        """The broker's early read still waits for an entry, or the first one has expired."""
        self.forget()
        self._ask_to_go_back()
