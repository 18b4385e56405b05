"""The two watches, for plain code."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TypeVar

from .._model.errors import ClosedError
from .._model.layout import Layout
from .._model.statistics import Statistics
from .._threads.portal import Portal
from .._topic import watches
from ._waiting import CallTimeout, Closable, wait_for

T = TypeVar("T")


class _Values(Iterator[T]):
    """One iteration over a watch. It is no generator, which an interrupt would end for good."""

    def __init__(self, portal: Portal, next_after: Callable[[T | None], Awaitable[T]]) -> None:
        self._portal, self._next_after = portal, next_after
        self._seen: T | None = None

    def __next__(self) -> T:
        future = self._portal.start(partial(self._next_after, self._seen))
        try:
            self._seen = wait_for(self._portal, future, CallTimeout(None, ""))
        except ClosedError:
            raise StopIteration from None
        return self._seen


class Watch(Closable[watches.Watch]):
    """Follows a topic's layout through any disconnect. Get one from `Client.open_watch`.

    `for layout in watch` gives the current layout and then each different one, until the watch
    is closed. A slow reader skips to the newest.
    """

    @property
    def layout(self) -> Layout:
        """The newest layout. It stays readable while reconnecting, and after a failure."""
        self._portal.refuse_if_inherited()
        return self._core.layout

    @property
    def session_id(self) -> int:
        """The id under which the broker knows this watch, the same for its whole life."""
        return self._core.session_id

    def statistics(self) -> Statistics:
        """Return a snapshot of the watch's state: whether it is connected, and if not, why."""
        return self._portal.call(self._core.statistics)

    def __iter__(self) -> Iterator[Layout]:
        return _Values(self._portal, partial(watches.next_value, self._core))


class NamespaceWatch(Closable[watches.NamespaceWatch]):
    """Follows a namespace's scalable topics. Get one from `Client.open_namespace_watch`.

    `for names in watch` gives the current set and then each different one, until the watch is
    closed.
    """

    @property
    def names(self) -> frozenset[str]:
        """The newest set of full topic names."""
        self._portal.refuse_if_inherited()
        return self._core.names

    def statistics(self) -> Statistics:
        """Return a snapshot of the watch's state: whether it is connected, and if not, why."""
        return self._portal.call(self._core.statistics)

    def __iter__(self) -> Iterator[frozenset[str]]:
        return _Values(self._portal, partial(watches.next_value, self._core))
