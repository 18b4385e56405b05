"""The two watches, for asyncio."""

from collections.abc import AsyncIterator
from functools import partial
from typing import TypeVar

from .._model.errors import ClosedError
from .._model.layout import Layout
from .._threads.watches import FollowingLayout, FollowingNames
from .._topic import watches
from ._waiting import Closable

T = TypeVar("T")


class _Reader(AsyncIterator[T]):
    def __init__(self, watch: Closable[watches.Newest[T]]) -> None:
        self._watch = watch
        self._seen: T | None = None

    async def __anext__(self) -> T:
        watch = self._watch
        watch._portal.refuse_if_inherited()
        try:
            self._seen = value = await watch._run(partial(watch._core._next_after, self._seen))
        except ClosedError:
            raise StopAsyncIteration from None
        return value


class Watch(FollowingLayout, Closable[watches.Watch]):
    """As `dagwatch.Watch`."""

    def __aiter__(self) -> AsyncIterator[Layout]:
        return _Reader(self)


class NamespaceWatch(FollowingNames, Closable[watches.NamespaceWatch]):
    """As `dagwatch.NamespaceWatch`."""

    def __aiter__(self) -> AsyncIterator[frozenset[str]]:
        return _Reader(self)
