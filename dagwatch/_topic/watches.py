"""The two public watches."""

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


class Newest(Resource, Generic[T]):
    """Keeps only the newest value, so a slow reader costs no memory and skips ahead."""

    _value: T

    def __aiter__(self) -> AsyncIterator[T]:
        """The current value, then each different one, until the watch is closed."""
        return _Reader(self)

    async def _open_patiently(self) -> None:
        """A watch is of no use before its first value."""
        await self._open()
        self._status.check_open()

    async def _next_after(self, seen: T | None) -> T:
        """Raises ClosedError at the end."""
        await trio.lowlevel.checkpoint()
        await self._status.wait_until(lambda: self._status.is_closed or self._value != seen)
        self._status.check_open()
        return self._value

    def _publish(self, value: T) -> None:
        self._value = value
        self._status.wake()


async def next_value(watch: Newest[T], seen: T | None) -> T:
    """Wait until the watch's value differs from `seen`. Raises ClosedError once it is closed."""
    return await watch._next_after(seen)


class _Reader(AsyncIterator[T]):
    def __init__(self, watch: Newest[T]) -> None:
        self._watch = watch
        self._seen: T | None = None

    async def __anext__(self) -> T:
        try:
            self._seen = value = await next_value(self._watch, self._seen)
        except ClosedError:
            raise StopAsyncIteration from None
        return value


class Watch(Newest[Layout]):
    """Follows a topic's layout through any disconnect. Get one from `Client.open_watch`."""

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


class NamespaceWatch(Newest[frozenset[str]]):
    """Follows a namespace's scalable topics. Get one from `Client.open_namespace_watch`."""

    def __init__(self, pool: ConnectionPool, namespace: str, properties: Mapping[str, str]) -> None:
        super().__init__(pool, "namespace_watch", namespace)
        self._session = NamespaceSession(pool, self._status, namespace, properties, self._publish)

    @property
    def names(self) -> frozenset[str]:
        """The newest set of full topic names."""
        return self._value
