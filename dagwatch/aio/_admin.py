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
    async def call(self: "Admin", /, *arguments: P.args, **options: P.kwargs) -> T:
        return await self._run(lambda: method(self._core, *arguments, **options))

    wraps(method)(call)
    return call


class Admin(Closable[core.Admin]):
    """As `dagwatch.Admin`."""

    create = _across(core.Admin.create)
    delete = _across(core.Admin.delete)
    topics = _across(core.Admin.topics)
    layout = _across(core.Admin.layout)
    split = _across(core.Admin.split)
    merge = _across(core.Admin.merge)
    rebucket = _across(core.Admin.rebucket)
    migrate = _across(core.Admin.migrate)
    create_subscription = _across(core.Admin.create_subscription)
    delete_subscription = _across(core.Admin.delete_subscription)
    backlog = _across(core.Admin.backlog)


open_admin = for_asyncio(core.open_admin, Admin)
