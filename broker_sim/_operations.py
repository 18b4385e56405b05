"""The decorators that make a method of `Simulator` an *operation*, which a test can call.

An operation runs on the simulator's own thread, whichever thread calls it, because the model has no
locks. Most are also recorded in the history, as they were written, once they have succeeded.

`Simulator` gets its operations from a chain of classes, each with one subject:

    Operable            the hooks that the decorators use
      Faults            crashes, and faults of the network             _faults.py
        Administration  what an operator does to topics                _administration.py
          Simulator     the URLs, the stored messages, and chaos       _simulator.py
"""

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
    """What the decorators need of a simulator. The threaded simulator overrides both methods."""

    _history: History

    def _call(self, action: Callable[[], T]) -> T:
        """Run `action` on the simulator's thread, and return its result."""
        return action()

    def _require_running(self) -> None:
        """Raise ValueError if the simulator is closed and can tell.

        Only recorded operations ask, so that a closed simulator can still be read.
        """


OperableT = TypeVar("OperableT", bound=Operable)


def unrecorded_operation(
    method: Callable[Concatenate[OperableT, P], T],
) -> Callable[Concatenate[OperableT, P], T]:
    """Make an operation that is not recorded by its call, such as one that only reads."""

    def call(self: OperableT, /, *arguments: P.args, **options: P.kwargs) -> T:
        return self._call(lambda: method(self, *arguments, **options))

    wraps(method)(call)
    return call


def operation(
    method: Callable[Concatenate[OperableT, P], T],
) -> Callable[Concatenate[OperableT, P], T]:
    """Make an operation that acts once, and is recorded in the history."""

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
    """Make an operation for a `with` statement from a generator that begins, yields and ends.

    Its beginning and its end are both recorded. A call whose result is never entered does nothing,
    so it gives a RuntimeWarning.
    """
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
