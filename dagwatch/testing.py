"""Test aids that work against the simulator and against a real broker."""

import trio

from ._consume.consumer import Consumer
from ._model.errors import ConnectError
from ._produce.producer import Producer
from ._watch.watches import NamespaceWatch, Watch

__all__ = ["force_close"]


async def force_close(target: Watch | NamespaceWatch | Producer | Consumer) -> None:
    """Close the connection under the target's watch, which the client's other watches share.

    Returns once the loss is recorded, and before the reconnect. In an outage it changes nothing.
    """
    if not isinstance(target, Watch | NamespaceWatch | Producer | Consumer):
        raise TypeError(
            f"target must be a watch, producer or consumer, not {type(target).__name__}"
        )
    await trio.lowlevel.checkpoint()
    target._check_open()
    if connection := target._supervisor.service.connection:
        connection.abort(ConnectError(f"the connection to {connection.address} was forced closed"))
