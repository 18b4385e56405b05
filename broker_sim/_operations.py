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


class Operable:
    _history: History

    def _call(self, action: Callable[[], T]) -> T:
        return action()

    def _require_running(self) -> None:
        """A simulator that is closed can still be read."""


OperableT = TypeVar("OperableT", bound=Operable)


def unrecorded_operation(
    method: Callable[Concatenate[OperableT, P], T],
) -> Callable[Concatenate[OperableT, P], T]:
    """For one that is no fault, and so stays out of the history."""

    def call(self: OperableT, /, *arguments: P.args, **options: P.kwargs) -> T:
        return self._call(lambda: method(self, *arguments, **options))

    wraps(method)(call)
    return call


def operation(
    method: Callable[Concatenate[OperableT, P], T],
) -> Callable[Concatenate[OperableT, P], T]:
    def call(self: OperableT, /, *arguments: P.args, **options: P.kwargs) -> T:
        self._require_running()
        outcome = method(self, *arguments, **options)
        self._history.note(_format_call(method.__name__, arguments, options))
        return outcome

    wraps(method)(call)
    return unrecorded_operation(call)


def block_operation(
    method: Callable[Concatenate[OperableT, P], Iterator[None]],
) -> Callable[Concatenate[OperableT, P], AbstractContextManager[None]]:
    """For a generator that begins a fault, yields, and ends it."""
    fault = contextmanager(method)

    def call(
        self: OperableT, /, *arguments: P.args, **options: P.kwargs
    ) -> AbstractContextManager[None]:
        what, ending = _format_call(method.__name__, arguments, options), ExitStack()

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
            self._call(begin)
            try:
                yield
            finally:
                self._call(end)

        unused = f"{what} has done nothing, since it acts only in a `with` statement"
        warning = weakref.finalize(it := block(), warnings.warn, unused, RuntimeWarning)
        return it

    wraps(method)(call)
    return call


def _format_call(name: str, arguments: Sequence[object], options: Mapping[str, object]) -> str:
    parts = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in options.items())]
    return f"{name.lstrip('_')}({', '.join(parts)})"
