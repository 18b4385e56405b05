"""The two watches, for plain code."""

from collections.abc import Iterator
from functools import partial
from typing import TypeVar

from .._faces.watching import FollowingLayout, FollowingNames
from .._model.errors import ClosedError
from .._model.layout import Layout
from .._watch import watches
from ._waiting import Closing

T = TypeVar("T")


def _values(watch: Closing[watches.Newest[T]]) -> Iterator[T]:
    seen: T | None = None
    while True:
        watch._portal.refuse_if_inherited()
        try:
            seen = value = watch._run(partial(watch._core._next_after, seen), None, "")
        except ClosedError:
            return
        yield value


class Watch(FollowingLayout, Closing[watches.Watch]):
    """As `dagwatch.Watch`. Closing it from another thread ends an iteration."""

    def __iter__(self) -> Iterator[Layout]:
        return _values(self)


class NamespaceWatch(FollowingNames, Closing[watches.NamespaceWatch]):
    """As `dagwatch.NamespaceWatch`."""

    def __iter__(self) -> Iterator[frozenset[str]]:
        return _values(self)
