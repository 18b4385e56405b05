"""Fetches a sealed segment's last entry, where the broker has forgotten to send it.

An entry that is stored in the very moment of the seal may not wake a read that waits for it. Pulsar
5.0.1 then sends neither that entry nor the end, and the segment's children wait for ever. A new
attachment starts a new read. Only a read from before the seal is at risk, so once is enough.
"""

from collections.abc import Callable

from .._net.timers import Timer, Timers

_SILENCE_SECONDS = 5.0


class LastEntry:
    def __init__(
        self, timers: Timers, is_waiting: Callable[[], bool], attach_again: Callable[[], None]
    ) -> None:
        self._timers, self._is_waiting, self._attach_again = timers, is_waiting, attach_again
        self._is_at_risk = self._was_waiting = self._has_attached_again = False
        self._timer = Timer()

    def note_attachment(self, *, may_grow: bool) -> None:
        self._is_at_risk = may_grow and not self._has_attached_again

    def note_arrival(self) -> None:
        self._was_waiting = False

    def note_seal(self) -> None:
        if self._is_at_risk:
            self._is_at_risk = self._was_waiting = False
            self._look()

    def stop(self) -> None:
        self._is_at_risk = False
        self._timer.cancel()

    def _look(self) -> None:
        is_waiting = self._is_waiting()
        if is_waiting and self._was_waiting:
            self._has_attached_again = True
            self._attach_again()
        else:
            self._was_waiting = is_waiting
            self._timer = self._timers.call_later(_SILENCE_SECONDS, self._look)
