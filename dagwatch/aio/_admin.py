"""The admin client, for asyncio."""

from collections.abc import Awaitable, Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from .._admin import client as core
from ._client import for_asyncio
from ._waiting import Closable

P = ParamSpec("P")
T = TypeVar("T")


def _across(
    method: Callable[Concatenate[core.Admin, P], Awaitable[T]],
) -> Callable[Concatenate["Admin", P], Coroutine[Any, Any, T]]:
    """Make a method of the core's admin into one that runs it on the I/O thread."""

    async def call(self: "Admin", /, *arguments: P.args, **options: P.kwargs) -> T:
        return await self._run(lambda: method(self._core, *arguments, **options))

    wraps(method)(call)
    return call


class Admin(Closable[core.Admin]):
    """Manages scalable topics through Pulsar's admin REST API. Get one from `open_admin`.

    Each call has the arguments and errors of its namesake in `dagwatch.Admin`.
    """

    create = _across(core.Admin.create)
    """Create a scalable topic with so many segments, and return its layout."""

    delete = _across(core.Admin.delete)
    """Delete a topic with all its messages, even one that is in use."""

    topics = _across(core.Admin.topics)
    """Return the full names of the namespace's scalable topics that have all `properties`."""

    layout = _across(core.Admin.layout)
    """Return a topic's current layout."""

    split = _across(core.Admin.split)
    """Split an active segment into two, and return the new layout."""

    merge = _across(core.Admin.merge)
    """Merge two adjacent active segments, and return the new layout."""

    rebucket = _across(core.Admin.rebucket)
    """Replace a segment by one with that many buckets, and return the new layout."""

    migrate = _across(core.Admin.migrate)
    """Turn a classic topic into a scalable one, and return its layout."""

    create_subscription = _across(core.Admin.create_subscription)
    """Register a subscription, so that the broker keeps sealed segments until it has read them."""

    delete_subscription = _across(core.Admin.delete_subscription)
    """Delete a subscription, and with it the backlog that it keeps."""

    backlog = _across(core.Admin.backlog)
    """Return the backlog of each subscription of a topic, by name."""

    seek = _across(core.Admin.seek)
    """Move a subscription to "earliest", "latest" or a publish time."""

    retention = _across(core.Admin.retention)
    """Return a namespace's `Retention`, or None if the brokers' default applies."""

    set_retention = _across(core.Admin.set_retention)
    """Set how long, and up to what size, a namespace keeps acknowledged messages."""

    auto_scaling = _across(core.Admin.auto_scaling)
    """Return whether the broker may split and merge a topic's segments by their load."""

    set_auto_scaling = _across(core.Admin.set_auto_scaling)
    """Turn a topic's automatic scaling on or off, or with None remove its own setting."""

    schemas = _across(core.Admin.schemas)
    """Return the versions of a topic's schema, oldest first."""

    add_schema = _across(core.Admin.add_schema)
    """Store a schema for a topic, and return its version."""

    check_schema = _across(core.Admin.check_schema)
    """Raise SchemaError if the topic would refuse a schema. Nothing is stored."""

    delete_schemas = _across(core.Admin.delete_schemas)
    """Delete all the versions of a topic's schema, without which its messages cannot be decoded."""


open_admin = for_asyncio(core.open_admin, Admin)
"""Open a client of the admin service at `http://host:8080`, for use in `async with`.

The options are those of `dagwatch.open_admin`.
"""
