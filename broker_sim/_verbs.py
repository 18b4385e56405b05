"""Makes each verb act on the simulator's own thread, wherever it is called."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Actor:
    def _act(self, action: Callable[[], T]) -> T:
        return action()


ActorT = TypeVar("ActorT", bound=Actor)


def verb(method: Callable[Concatenate[ActorT, P], T]) -> Callable[Concatenate[ActorT, P], T]:
    def call(self: ActorT, /, *arguments: P.args, **options: P.kwargs) -> T:
        return self._act(lambda: method(self, *arguments, **options))

    wraps(method)(call)
    return call


def lasting_verb(
    method: Callable[Concatenate[ActorT, P], Iterator[None]],
) -> Callable[Concatenate[ActorT, P], AbstractContextManager[None]]:
    """For a generator that begins a fault, yields, and ends it."""
    fault = contextmanager(method)

    @contextmanager
    def call(self: ActorT, /, *arguments: P.args, **options: P.kwargs) -> Iterator[None]:
        ending = ExitStack()
        self._act(lambda: ending.enter_context(fault(self, *arguments, **options)))
        try:
            yield
        finally:
            self._act(ending.close)

    wraps(method)(call)
    return call
