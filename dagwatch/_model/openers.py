"""Errors that say what to type, for an `open_*` call that is used without `async with`.

Python's errors for a wrong `await`, `with` or `async for` name the object's class, so the advice is
that class's name. Methods such as `__await__` could word it better, but `inspect.isawaitable` and
the abstract base classes would take them at their word, and so mislead the frameworks that ask.
"""

from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

OpenerT = TypeVar("OpenerT", bound=Callable[..., AbstractAsyncContextManager[Any]])


def opener(function: OpenerT) -> OpenerT:
    """Mark a public function or method whose result is only for `async with`."""
    name = function.__name__
    receiver, noun = "client." if "." in function.__qualname__ else "", name.rpartition("_")[2]
    # Python quotes only the first 100 characters of a class's name.
    advice = f"unopened {noun} (write `async with {receiver}{name}(...) as {noun}:`)"
    unopened = type(advice, (_Unopened,), {})

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return unopened(function(*arguments, **options))

    return cast(OpenerT, call)


class _Unopened:
    """An async context manager that stands in for another."""

    def __init__(self, block: AbstractAsyncContextManager[Any]) -> None:
        self._block = block

    # These two are not async, so that they add no frame in which Ctrl-C could strike.
    def __aenter__(self) -> Coroutine[Any, Any, Any]:
        return self._block.__aenter__()

    def __aexit__(self, *outcome: Any) -> Coroutine[Any, Any, bool | None]:
        return self._block.__aexit__(*outcome)

    def __getattr__(self, name: str) -> NoReturn:
        # Python 3.11's own error would cut the class's name at 50 characters.
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
