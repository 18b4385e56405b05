"""Notices a layout that never comes. A push can be lost while its connection lives on."""

from collections.abc import Callable

from .._link.timers import Timer, Timers

# How long a broker's other words may run ahead of the layout that explains them.
LAYOUT_OVERDUE_SECONDS = 1.0


class Overdue:
    def __init__(self, timers: Timers, refresh: Callable[[str], None]) -> None:
        self._timers, self._refresh = timers, refresh
        self._awaited: dict[str, Callable[[], bool]] = {}
        self._timer = Timer()

    def expect(self, why: str, has_come: Callable[[], bool]) -> None:
        if why not in self._awaited and not has_come():
            self._awaited[why] = has_come
            self._look_after(LAYOUT_OVERDUE_SECONDS)

    def stop(self) -> None:
        self._timer.cancel()

    def _look_after(self, delay: float) -> None:
        def look() -> None:
            self._awaited = {why: test for why, test in self._awaited.items() if not test()}
            if self._awaited:
                # Ever more rarely: a classic topic that was terminated has an end and no seal.
                self._look_after(2 * delay)
                self._refresh(next(iter(self._awaited)))

        self._timer.cancel()
        self._timer = self._timers.call_later(delay, look)
