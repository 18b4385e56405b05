"""A call at a later time, which can be called off."""

from collections.abc import Callable

from .world import World


class Timer:
    def __init__(self, world: World) -> None:
        self._world = world
        self._pending: object | None = None

    def start(self, delay: float, callback: Callable[[], None]) -> None:
        """This replaces any call that is pending."""
        self._pending = ticket = object()

        def fire() -> None:
            if self._pending is ticket:
                callback()

        self._world.call_later(delay, fire)

    def cancel(self) -> None:
        self._pending = None
