"""Work-arounds for two faults in the way that Pulsar 5.0.1 dispatches entries.

Both are races in the broker between a read that waits for new entries and a change of state: a seal
in one case, and a new active Failover consumer in the other. The broker reports neither, so each
class here watches what arrives, and has the broker start a new read when that seems needed.
"""

from collections.abc import Callable

from .._net.timers import Timer, Timers
from .._topic.readers import EntryId

_SILENCE_SECONDS = 5.0
_REWIND_TIMEOUT_SECONDS = 2.0


class LastEntryWatchdog:
    """Fetches a sealed segment's last entry, where the broker has failed to send it.

    An entry that is stored in the very moment of the seal may not wake a read that waits for it.
    The broker then sends neither that entry nor the end, and the segment's children wait for ever.

    So from the seal on, this checks every five seconds whether the consumer waits only for the
    broker. If it does at two checks in a row, with no entry between them, the consumer attaches
    again, which starts a new read. Only a read from before the seal is at risk, so once is enough.
    """

    def __init__(
        self, timers: Timers, is_waiting: Callable[[], bool], attach_again: Callable[[], None]
    ) -> None:
        self._timers, self._is_waiting, self._attach_again = timers, is_waiting, attach_again
        self._is_at_risk = self._was_waiting = self._has_attached_again = False
        self._timer = Timer()

    def note_attachment(self, *, may_grow: bool) -> None:
        # No layout tells when a migrated partition has really been sealed, so `may_grow` stays true
        # for it. Without the second condition, its consumer would attach again and again.
        self._is_at_risk = may_grow and not self._has_attached_again

    def note_entry(self) -> None:
        self._was_waiting = False

    def note_seal(self) -> None:
        if self._is_at_risk:
            self._is_at_risk = self._was_waiting = False
            self._check()

    def stop(self) -> None:
        self._is_at_risk = False
        self._timer.cancel()

    def _check(self) -> None:
        is_waiting = self._is_waiting()
        if is_waiting and self._was_waiting:
            self._has_attached_again = True
            self._attach_again()
        else:
            self._was_waiting = is_waiting
            self._timer = self._timers.call_later(_SILENCE_SECONDS, self._check)


class EarlyEntries:
    """Recognises the entries that a broker sends to the next active Failover consumer too early.

    A broker waits a second before it rewinds to the first unacknowledged entry and tells the new
    active consumer. Under traffic, it may send that consumer newer entries meanwhile, and one more
    read of them after it has told it. They would overtake what the previous consumer left, so they
    are dropped until the broker is seen to have rewound.

    `first` is the id of the first early entry, while there are any. The rewind shows when an active
    consumer receives that entry again, or an older one.
    """

    def __init__(self, timers: Timers, ask_for_rewind: Callable[[], None]) -> None:
        self._timers, self._ask_for_rewind = timers, ask_for_rewind
        self.first: EntryId | None = None
        self._timer = Timer()

    def includes(self, entry_id: EntryId, *, is_standby: bool) -> bool:
        """Take note of an entry that has just come, and return whether it is early."""
        if is_standby:
            self.first = self.first or entry_id
        elif self.first is None or entry_id <= self.first:
            self.forget()
        return self.first is not None

    def note_activation(self) -> None:
        if self.first is not None and not self._timer.pending:
            self._timer = self._timers.call_later(_REWIND_TIMEOUT_SECONDS, self._give_up)

    def forget(self) -> None:
        self.first = None
        self._timer.cancel()

    def _give_up(self) -> None:
        """Stop waiting for a rewind that has not shown, and ask for one.

        Either the broker's early read still waits for an entry, or the first entry has expired.
        """
        self.forget()
        self._ask_for_rewind()
