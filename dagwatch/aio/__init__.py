"""dagwatch for asyncio: the same calls, options, errors, events and values.

Each client runs the trio core on a thread of its own. Handlers and `on_event` run on your loop.
"""

from .._model.exports import claim_exports as _claim_exports
from ._admin import Admin, open_admin
from ._checkpoints import CheckpointConsumer
from ._client import Client, open_client
from ._consumers import QueueConsumer, StreamConsumer
from ._producer import Producer, Receipt
from ._transaction import Transaction
from ._watches import NamespaceWatch, Watch

__all__ = [
    "Admin",
    "CheckpointConsumer",
    "Client",
    "NamespaceWatch",
    "Producer",
    "QueueConsumer",
    "Receipt",
    "StreamConsumer",
    "Transaction",
    "Watch",
    "open_admin",
    "open_client",
]
_claim_exports(globals())
