"""The admin client, for plain code."""

import ssl
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Literal, TypeVar

from .._admin import client as core
from .._model.layout import Layout
from .._net.auth.oauth2 import OAuth2
from .._threads.handle import build
from ._waiting import Closable, open_face

T = TypeVar("T")


def open_admin(
    url: str,
    *,
    token: str | OAuth2 | Callable[[], str] | None = None,
    ssl_context: ssl.SSLContext | None = None,
    connect_timeout: float = 10,
    request_timeout: float = 30,
) -> "Admin":
    """As `dagwatch.open_admin`."""
    opening = build(
        core.open_admin,
        url,
        token=token,
        ssl_context=ssl_context,
        connect_timeout=connect_timeout,
        request_timeout=request_timeout,
    )
    return open_face(opening, Admin, None)


class Admin(Closable[core.Admin]):
    """As `dagwatch.Admin`. A change that times out may still be made."""

    def create(
        self,
        topic: str,
        segments: int = 1,
        *,
        properties: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Layout:
        create = partial(self._core.create, topic, segments, properties=properties)
        return self._ask(create, timeout)

    def delete(self, topic: str, *, timeout: float | None = None) -> None:
        self._ask(partial(self._core.delete, topic), timeout)

    def topics(
        self,
        namespace: str,
        *,
        properties: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> list[str]:
        return self._ask(partial(self._core.topics, namespace, properties=properties), timeout)

    def layout(self, topic: str, *, timeout: float | None = None) -> Layout:
        return self._ask(partial(self._core.layout, topic), timeout)

    def split(self, topic: str, segment_id: int, *, timeout: float | None = None) -> Layout:
        return self._ask(partial(self._core.split, topic, segment_id), timeout)

    def merge(self, topic: str, a: int, b: int, *, timeout: float | None = None) -> Layout:
        return self._ask(partial(self._core.merge, topic, a, b), timeout)

    def rebucket(
        self, topic: str, segment_id: int, buckets: int, *, timeout: float | None = None
    ) -> Layout:
        return self._ask(partial(self._core.rebucket, topic, segment_id, buckets), timeout)

    def migrate(self, topic: str, *, timeout: float | None = None) -> Layout:
        return self._ask(partial(self._core.migrate, topic), timeout)

    def create_subscription(
        self,
        topic: str,
        subscription: str,
        *,
        mode: Literal["queue", "stream"] = "queue",
        timeout: float | None = None,
    ) -> None:
        self._ask(partial(self._core.create_subscription, topic, subscription, mode=mode), timeout)

    def delete_subscription(
        self, topic: str, subscription: str, *, timeout: float | None = None
    ) -> None:
        self._ask(partial(self._core.delete_subscription, topic, subscription), timeout)

    def backlog(self, topic: str, *, timeout: float | None = None) -> dict[str, int]:
        return self._ask(partial(self._core.backlog, topic), timeout)

    def _ask(self, work: Callable[[], Awaitable[T]], timeout: float | None) -> T:
        return self._run(work, timeout, "the admin service did not answer")
