"""The public `Watch` and `NamespaceWatch`, each a resource around one session."""

from collections.abc import AsyncIterator, Mapping
from typing import Generic, TypeVar

import trio

from .._model.errors import ClosedError
from .._model.layout import Layout
from .._model.names import TopicName
from .._session.lifecycle import Resource
from .._session.pool import ConnectionPool
from .dag_watch import DagWatch
from .namespace_watch import NamespaceSession

T = TypeVar("T")


class BaseWatch(Resource, Generic[T]):
    """A resource that follows a value.

    It keeps only the newest, so a slow reader costs no memory and skips ahead.
    """

    _value: T

    def __aiter__(self) -> AsyncIterator[T]:
        """Yield the current value, then each different one, until the watch is closed."""
        return _WatchIterator(self)

    async def _open_with_retries(self) -> None:
        """Wait for the first value even with `fail_fast=False`, since `_value` must be set."""
        await self._open()
        self._status.check_open()

    async def _next_after(self, seen: T | None) -> T:
        """See `next_value`."""
        await trio.lowlevel.checkpoint()
        await self._status.wait_until(lambda: self._status.is_closed or self._value != seen)
        self._status.check_open()
        return self._value

    def _publish(self, value: T) -> None:
        self._value = value
        self._status.wake()


async def next_value(watch: BaseWatch[T], seen: T | None) -> T:
    """Wait until a watch's value differs from `seen`, and return it.

    It raises ClosedError once the watch is closed, or the fatal error that has stopped it.
    """
    return await watch._next_after(seen)


class _WatchIterator(AsyncIterator[T]):
    """One loop over a watch. Each remembers what it has seen, so several can run at once."""

    def __init__(self, watch: BaseWatch[T]) -> None:
        self._watch = watch
        self._seen: T | None = None

    async def __anext__(self) -> T:
        try:
            self._seen = value = await next_value(self._watch, self._seen)
        except ClosedError:
            raise StopAsyncIteration from None
        return value


class Watch(BaseWatch[Layout]):
    """Follows a topic's layout through any disconnect. Get one from `Client.open_watch`.

    Iterating gives the current `Layout`, and then each different one, until the watch is closed. A
    slow reader skips ahead to the newest. Outages are retried in the background and never raised.
    Iteration raises only a fatal error, such as `TopicNotFoundError` for a deleted topic.

    Example:
        Print the active segments after each split or merge::

            async with client.open_watch("orders") as watch:
                async for layout in watch:
                    print(layout.epoch, [segment.id for segment in layout.active])
    """

    _session: DagWatch

    def __init__(self, pool: ConnectionPool, topic: TopicName, *, create: bool) -> None:
        super().__init__(pool, "watch", str(topic))
        self._session = DagWatch(pool, self._status, topic, create=create, on_layout=self._publish)

    @property
    def layout(self) -> Layout:
        """The newest layout. It stays readable while reconnecting, and after a failure."""
        return self._value

    @property
    def session_id(self) -> int:
        """The id under which the broker knows this watch, the same for its whole life."""
        return self._session.id


class NamespaceWatch(BaseWatch[frozenset[str]]):
    """Follows a namespace's scalable topics. Get one from `Client.open_namespace_watch`.

    Iterating gives the current frozenset of full topic names, and then each different one, until
    the watch is closed. A slow reader skips ahead to the newest. Outages are retried in the
    background and never raised. Iteration raises only a fatal error, such as `AuthError`.

    Example:
        Print the topics whenever one is created or deleted::

            async with client.open_namespace_watch("public/default") as watch:
                async for names in watch:
                    print(sorted(names))
    """

    def __init__(self, pool: ConnectionPool, namespace: str, properties: Mapping[str, str]) -> None:
        super().__init__(pool, "namespace_watch", namespace)
        self._session = NamespaceSession(pool, self._status, namespace, properties, self._publish)

    @property
    def names(self) -> frozenset[str]:
        """The newest set of full topic names. It stays readable while reconnecting."""
        return self._value
