"""The checkpoint consumer, for asyncio."""

from typing import Any

from .._checkpoint import consumer as checkpoints
from .._checkpoint.checkpoint import Checkpoint
from .._model.generics import ValueT_co
from ._consumers import BaseConsumer


class CheckpointConsumer(BaseConsumer[checkpoints.CheckpointConsumer[Any], ValueT_co]):
    """Reads a whole topic, each key in order, from a position that the application keeps.

    Get one from `Client.open_checkpoint_consumer`.
    """

    def checkpoint(self) -> Checkpoint:
        """Return the position after every message returned so far, so take it after processing."""
        return self._portal.call(self._core.checkpoint)
