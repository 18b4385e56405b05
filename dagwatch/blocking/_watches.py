"""The two watches, for plain code."""

from collections.abc import Iterator
from functools import partial
from typing import TypeVar

from .._model.errors import ClosedError
from .._model.layout import Layout
from .._threads.watches import FollowingLayout, FollowingNames
from .._topic import watches
from ._waiting import Closable

T = TypeVar("T")


class _Reader(Iterator[T]):
    """Not a generator, which Ctrl-C would end for good."""

    def __init__(self, watch: Closable[watches.Newest[T]]) -> None:
        self._watch = watch
        self._seen: T | None = None

    def __next__(self) -> T:
        watch = self._watch
        watch._portal.refuse_if_inherited()
        try:
            self._seen = value = watch._run(partial(watch._core._next_after, self._seen), None, "")
        except ClosedError:
            raise StopIteration from None
        return value


class Watch(FollowingLayout, Closable[watches.Watch]):
    """As `dagwatch.Watch`. Closing it from another thread ends an iteration."""

    def __iter__(self) -> Iterator[Layout]:
        return _Reader(self)


class NamespaceWatch(FollowingNames, Closable[watches.NamespaceWatch]):
    """As `dagwatch.NamespaceWatch`."""

    def __iter__(self) -> Iterator[frozenset[str]]:
        return _Reader(self)
