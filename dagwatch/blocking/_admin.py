"""The admin client, for plain code."""

import ssl
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, Literal, TypeVar

from .._admin import client as core
from .._model.layout import Layout
from .._model.retention import Retention
from .._model.schema_version import SchemaVersion
from .._net.auth.oauth2 import OAuth2
from .._schemas.base import Schema
from .._threads.callbacks import as_plain_function
from .._threads.handle import check_and_prepare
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
    """Open a client of the admin service at `http://host:8080`. Close it, or use it in `with`.

    The options are those of `dagwatch.open_admin`.
    """
    opening = check_and_prepare(
        core.open_admin,
        url,
        token=as_plain_function(token),
        ssl_context=ssl_context,
        connect_timeout=connect_timeout,
        request_timeout=request_timeout,
    )
    return open_face(lambda: opening, Admin, None)


class Admin(Closable[core.Admin]):
    """Manages scalable topics through Pulsar's admin REST API. Get one from `open_admin`.

    A change that times out may still be made.
    """

    def create(
        self,
        topic: str,
        segments: int = 1,
        *,
        properties: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Layout:
        """Create a scalable topic with so many segments, and return its layout.

        It is `dagwatch.Admin.create`, and also raises TimeoutError after `timeout` seconds.
        """
        create = partial(self._core.create, topic, segments, properties=properties)
        return self._ask(create, timeout)

    def delete(self, topic: str, *, timeout: float | None = None) -> None:
        """Delete a topic with all its messages, even one that is in use.

        It is `dagwatch.Admin.delete`, and also raises TimeoutError after `timeout` seconds.
        """
        self._ask(partial(self._core.delete, topic), timeout)

    def topics(
        self,
        namespace: str,
        *,
        properties: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> list[str]:
        """Return the full names of the namespace's scalable topics that have all `properties`.

        It is `dagwatch.Admin.topics`, and also raises TimeoutError after `timeout` seconds.
        """
        return self._ask(partial(self._core.topics, namespace, properties=properties), timeout)

    def layout(self, topic: str, *, timeout: float | None = None) -> Layout:
        """Return a topic's current layout.

        It is `dagwatch.Admin.layout`, and also raises TimeoutError after `timeout` seconds.
        """
        return self._ask(partial(self._core.layout, topic), timeout)

    def split(self, topic: str, segment_id: int, *, timeout: float | None = None) -> Layout:
        """Split an active segment into two, and return the new layout.

        It is `dagwatch.Admin.split`, and also raises TimeoutError after `timeout` seconds.
        """
        return self._ask(partial(self._core.split, topic, segment_id), timeout)

    def merge(self, topic: str, a: int, b: int, *, timeout: float | None = None) -> Layout:
        """Merge two adjacent active segments, and return the new layout.

        It is `dagwatch.Admin.merge`, and also raises TimeoutError after `timeout` seconds.
        """
        return self._ask(partial(self._core.merge, topic, a, b), timeout)

    def rebucket(
        self, topic: str, segment_id: int, buckets: int, *, timeout: float | None = None
    ) -> Layout:
        """Replace a segment by one with that many buckets, and return the new layout.

        It is `dagwatch.Admin.rebucket`, and also raises TimeoutError after `timeout` seconds.
        """
        return self._ask(partial(self._core.rebucket, topic, segment_id, buckets), timeout)

    def migrate(self, topic: str, *, timeout: float | None = None) -> Layout:
        """Turn a classic topic into a scalable one, and return its layout.

        It is `dagwatch.Admin.migrate`, and also raises TimeoutError after `timeout` seconds.
        """
        return self._ask(partial(self._core.migrate, topic), timeout)

    def create_subscription(
        self,
        topic: str,
        subscription: str,
        *,
        mode: Literal["queue", "stream"] = "queue",
        timeout: float | None = None,
    ) -> None:
        """Register a subscription, so that the broker keeps sealed segments until it has read them.

        It is `dagwatch.Admin.create_subscription`, and also raises TimeoutError after `timeout`
        seconds.
        """
        self._ask(partial(self._core.create_subscription, topic, subscription, mode=mode), timeout)

    def delete_subscription(
        self, topic: str, subscription: str, *, timeout: float | None = None
    ) -> None:
        """Delete a subscription, and with it the backlog that it keeps.

        It is `dagwatch.Admin.delete_subscription`, and also raises TimeoutError after `timeout`
        seconds.
        """
        self._ask(partial(self._core.delete_subscription, topic, subscription), timeout)

    def backlog(self, topic: str, *, timeout: float | None = None) -> dict[str, int]:
        """Return the backlog of each subscription of a topic, by name.

        It is `dagwatch.Admin.backlog`, and also raises TimeoutError after `timeout` seconds.
        """
        return self._ask(partial(self._core.backlog, topic), timeout)

    def seek(
        self,
        topic: str,
        subscription: str,
        to: Literal["earliest", "latest"] | datetime,
        *,
        force: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Move a subscription to "earliest", "latest" or a publish time.

        It is `dagwatch.Admin.seek`, and also raises TimeoutError after `timeout` seconds.
        """
        self._ask(partial(self._core.seek, topic, subscription, to, force=force), timeout)

    def retention(self, namespace: str, *, timeout: float | None = None) -> Retention | None:
        """Return a namespace's `Retention`, or None if the brokers' default applies.

        It is `dagwatch.Admin.retention`, and also raises TimeoutError after `timeout` seconds.
        """
        return self._ask(partial(self._core.retention, namespace), timeout)

    def set_retention(
        self,
        namespace: str,
        *,
        seconds: float | None,
        max_bytes: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Set how long, and up to what size, a namespace keeps acknowledged messages.

        It is `dagwatch.Admin.set_retention`, and also raises TimeoutError after `timeout` seconds.
        """
        change = partial(self._core.set_retention, namespace, seconds=seconds, max_bytes=max_bytes)
        self._ask(change, timeout)

    def auto_scaling(self, topic: str, *, timeout: float | None = None) -> bool:
        """Return whether the broker may split and merge a topic's segments by their load.

        It is `dagwatch.Admin.auto_scaling`, and also raises TimeoutError after `timeout` seconds.
        """
        return self._ask(partial(self._core.auto_scaling, topic), timeout)

    def set_auto_scaling(
        self, topic: str, *, enabled: bool | None, timeout: float | None = None
    ) -> None:
        """Turn a topic's automatic scaling on or off, or with None remove its own setting.

        It is `dagwatch.Admin.set_auto_scaling`, and also raises TimeoutError after `timeout`
        seconds.
        """
        self._ask(partial(self._core.set_auto_scaling, topic, enabled=enabled), timeout)

    def schemas(self, topic: str, *, timeout: float | None = None) -> list[SchemaVersion]:
        """Return the versions of a topic's schema, oldest first.

        It is `dagwatch.Admin.schemas`, and also raises TimeoutError after `timeout` seconds.
        """
        return self._ask(partial(self._core.schemas, topic), timeout)

    def add_schema(self, topic: str, schema: Schema[Any], *, timeout: float | None = None) -> int:
        """Store a schema for a topic, and return its version.

        It is `dagwatch.Admin.add_schema`, and also raises TimeoutError after `timeout` seconds.
        """
        return self._ask(partial(self._core.add_schema, topic, schema), timeout)

    def check_schema(
        self, topic: str, schema: Schema[Any], *, timeout: float | None = None
    ) -> None:
        """Raise SchemaError if the topic would refuse a schema. Nothing is stored.

        It is `dagwatch.Admin.check_schema`, and also raises TimeoutError after `timeout` seconds.
        """
        self._ask(partial(self._core.check_schema, topic, schema), timeout)

    def delete_schemas(self, topic: str, *, timeout: float | None = None) -> None:
        """Delete all the versions of a topic's schema. Its messages then cannot be decoded.

        It is `dagwatch.Admin.delete_schemas`, and also raises TimeoutError after `timeout` seconds.
        """
        self._ask(partial(self._core.delete_schemas, topic), timeout)

    def _ask(self, work: Callable[[], Awaitable[T]], timeout: float | None) -> T:
        return self._run(work, timeout, "the admin service did not answer")
