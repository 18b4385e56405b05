"""Test aids that work against the simulator and against a real broker."""

from collections.abc import Awaitable
from functools import partial
from typing import TypeAlias, overload

import trio

from . import aio, blocking
from ._checkpoint.consumer import CheckpointConsumer
from ._consume.subscription_consumers import QueueConsumer, StreamConsumer
from ._model.errors import ConnectError
from ._produce.producer import Producer
from ._topic.watches import NamespaceWatch, Watch

__all__ = ["force_close"]

_Core: TypeAlias = (
    Watch | NamespaceWatch | Producer | QueueConsumer | StreamConsumer | CheckpointConsumer
)
_Aio: TypeAlias = (
    aio.Watch
    | aio.NamespaceWatch
    | aio.Producer
    | aio.QueueConsumer
    | aio.StreamConsumer
    | aio.CheckpointConsumer
)
_Blocking: TypeAlias = (
    blocking.Watch
    | blocking.NamespaceWatch
    | blocking.Producer
    | blocking.QueueConsumer
    | blocking.StreamConsumer
    | blocking.CheckpointConsumer
)


@overload
def force_close(target: _Core | _Aio) -> Awaitable[None]: ...
@overload
def force_close(target: _Blocking) -> None: ...
def force_close(target: _Core | _Aio | _Blocking) -> Awaitable[None] | None:
    """Close the connection under the target's watch, which the client's other watches share.

    Await it, unless the target is from `dagwatch.blocking`. It returns once the loss is recorded,
    and before the reconnect. In an outage it changes nothing.
    """
    if isinstance(target, _Core):
        return _abort(target)
    if isinstance(target, _Aio):
        return target._run(partial(_abort, target._core))
    if isinstance(target, _Blocking):
        return target._run(partial(_abort, target._core), None, "it was not closed")
    raise TypeError(f"target must be a watch, producer or consumer, not {type(target).__name__}")


async def _abort(target: _Core) -> None:
    await trio.lowlevel.checkpoint()
    target._status.check_open()
    if connection := target._pool.service.connection:
        connection.abort(ConnectError(f"the connection to {connection.address} was forced closed"))
