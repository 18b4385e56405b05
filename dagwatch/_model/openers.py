"""Errors that say what to type, for an `open_*` call that is used without `async with`."""

from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

OpenerT = TypeVar("OpenerT", bound=Callable[..., AbstractAsyncContextManager[Any]])


def opener(function: OpenerT) -> OpenerT:
    """Mark a public function or method whose result is only for `async with`."""
    name = function.__name__
    receiver = "client." if "." in function.__qualname__ else ""
    usage = f"`async with {receiver}{name}(...) as {name.rpartition('_')[2]}:`"

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> _Unopened:
        return _Unopened(function(*arguments, **options), usage)

    return cast(OpenerT, call)


class _Unopened:
    """An async context manager that explains any other use of itself."""

    def __init__(self, block: AbstractAsyncContextManager[Any], usage: str) -> None:
        self._block, self._usage = block, usage

    # These two are not async, so that they add no frame in which Ctrl-C could strike.
    def __aenter__(self) -> Coroutine[Any, Any, Any]:
        return self._block.__aenter__()

    def __aexit__(self, *outcome: Any) -> Coroutine[Any, Any, bool | None]:
        return self._block.__aexit__(*outcome)

    def __await__(self) -> NoReturn:
        raise TypeError(f"this call is not awaited; write {self._usage}")

    def __aiter__(self) -> NoReturn:
        raise TypeError(f"nothing is open yet; write {self._usage}, and loop inside that block")

    def __enter__(self) -> NoReturn:
        raise TypeError(f"write {self._usage}, or use dagwatch.blocking for a plain `with`")

    def __exit__(self, *outcome: object) -> None:
        """Python looks for this before it calls `__enter__`."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(f"nothing is open yet, so there is no {name!r}; write {self._usage}")
