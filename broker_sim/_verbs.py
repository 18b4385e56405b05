"""Makes each verb act on the simulator's own thread, wherever it is called, and be remembered."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from ._history import History

P = ParamSpec("P")
T = TypeVar("T")


class Actor:
    _history: History

    def _act(self, action: Callable[[], T]) -> T:
        return action()

    def _require_running(self) -> None:
        """A simulator that is closed can still be read."""


ActorT = TypeVar("ActorT", bound=Actor)


def quiet_verb(
    method: Callable[Concatenate[ActorT, P], T],
) -> Callable[Concatenate[ActorT, P], T]:
    """For one that is no fault, and so stays out of the history."""

    def call(self: ActorT, /, *arguments: P.args, **options: P.kwargs) -> T:
        return self._act(lambda: method(self, *arguments, **options))

    wraps(method)(call)
    return call


def verb(method: Callable[Concatenate[ActorT, P], T]) -> Callable[Concatenate[ActorT, P], T]:
    def call(self: ActorT, /, *arguments: P.args, **options: P.kwargs) -> T:
        self._require_running()
        outcome = method(self, *arguments, **options)
        self._history.note(_as_written(method.__name__, arguments, options))
        return outcome

    wraps(method)(call)
    return quiet_verb(call)


def lasting_verb(
    method: Callable[Concatenate[ActorT, P], Iterator[None]],
) -> Callable[Concatenate[ActorT, P], AbstractContextManager[None]]:
    """For a generator that begins a fault, yields, and ends it."""
    fault = contextmanager(method)

    def call(
        self: ActorT, /, *arguments: P.args, **options: P.kwargs
    ) -> AbstractContextManager[None]:
        what, ending = _as_written(method.__name__, arguments, options), ExitStack()

        def begin() -> None:
            self._require_running()
            ending.enter_context(fault(self, *arguments, **options))
            self._history.note(f"{what} begins")

        def end() -> None:
            ending.close()
            self._history.note(f"{what} ends")

        @contextmanager
        def block() -> Iterator[None]:
            warning.detach()
            self._act(begin)
            try:
                yield
            finally:
                self._act(end)

        unused = f"{what} has done nothing, since it acts only in a `with` statement"
        warning = weakref.finalize(it := block(), warnings.warn, unused, RuntimeWarning)
        return it

    wraps(method)(call)
    return call


def _as_written(name: str, arguments: Sequence[object], options: Mapping[str, object]) -> str:
    parts = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in options.items())]
    return f"{name.lstrip('_')}({', '.join(parts)})"
