"""Two ways to ask the admin service: for what a role may be denied, and to confirm a change."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from ..._model.errors import DagwatchError
from ..._protocol.refusals import lacks_permission

T = TypeVar("T")

_CONFIRM_PAUSES = 0, 0.1, 0.4, 1.5


async def if_permitted(call: Awaitable[T]) -> T | None:
    """Return the result of a call, or None if the role may not make it."""
    try:
        return await call
    except DagwatchError as error:
        if not lacks_permission(error):
            raise
        return None


async def confirm(read: Callable[[], Awaitable[T]], wanted: T) -> bool:
    """Whether `read` comes to give `wanted`. Another broker's cache may be a moment behind."""
    for pause in _CONFIRM_PAUSES:
        await trio.sleep(pause)
        if await read() == wanted:
            return True
    return False
