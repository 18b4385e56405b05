"""A trio client for Apache Pulsar 5 scalable topics. Start with `open_client`.

`dagwatch.aio` and `dagwatch.blocking` offer the same for asyncio and for plain code.
"""

import importlib
import logging
from typing import TYPE_CHECKING

from ._admin.client import Admin, open_admin
from ._checkpoint.checkpoint import BeforeNewest, Checkpoint
from ._checkpoint.consumer import CheckpointConsumer
from ._checkpoint.store import CheckpointStore
from ._client import Client, open_client
from ._consume.subscription_consumers import QueueConsumer, StreamConsumer
from ._model.dead_letter import DeadLetter
from ._model.errors import (
    AdminError,
    AuthError,
    BrokerError,
    CheckpointError,
    ClosedError,
    CommitError,
    ConnectError,
    CorruptError,
    DagwatchError,
    DecodeError,
    EndOfStream,
    GapError,
    MessageNotFoundError,
    ProducerFencedError,
    ProtocolError,
    RequestTimeoutError,
    SchemaError,
    SendError,
    TopicExistsError,
    TopicNotFoundError,
    TopicReplacedError,
    TransactionAbortedError,
    TransactionUnknownError,
    UnsupportedBrokerError,
)
from ._model.events import (
    Assigned,
    Corrupt,
    DeadLettered,
    Disconnected,
    Event,
    Evicted,
    Failed,
    Gap,
    Reconnected,
    Reconnecting,
    Revoked,
    SendFailed,
    TopicAdded,
    TopicRemoved,
)
from ._model.exports import claim_exports as _claim_exports
from ._model.layout import Layout, LayoutChange, Segment
from ._model.message import Message
from ._model.message_id import MessageId
from ._model.retention import Retention
from ._model.retries import Reject, RetryLater
from ._model.schema_version import SchemaVersion
from ._model.sources import Namespace
from ._model.statistics import ConsumerStatistics, ProducerStatistics, Statistics
from ._model.version import __version__
from ._net.auth.oauth2 import OAuth2
from ._produce.producer import Producer, Receipt
from ._session.reconnect import Backoff
from ._topic.watches import NamespaceWatch, Watch
from ._transactions.transaction import Transaction

__all__ = [
    "Admin",
    "AdminError",
    "Assigned",
    "AuthError",
    "Backoff",
    "BeforeNewest",
    "BrokerError",
    "Checkpoint",
    "CheckpointConsumer",
    "CheckpointError",
    "CheckpointStore",
    "Client",
    "ClosedError",
    "CommitError",
    "ConnectError",
    "ConsumerStatistics",
    "Corrupt",
    "CorruptError",
    "DagwatchError",
    "DeadLetter",
    "DeadLettered",
    "DecodeError",
    "Disconnected",
    "EndOfStream",
    "Event",
    "Evicted",
    "Failed",
    "Gap",
    "GapError",
    "Layout",
    "LayoutChange",
    "Message",
    "MessageId",
    "MessageNotFoundError",
    "Namespace",
    "NamespaceWatch",
    "OAuth2",
    "Producer",
    "ProducerFencedError",
    "ProducerStatistics",
    "ProtocolError",
    "QueueConsumer",
    "Receipt",
    "Reconnected",
    "Reconnecting",
    "Reject",
    "RequestTimeoutError",
    "Retention",
    "RetryLater",
    "Revoked",
    "SchemaError",
    "SchemaVersion",
    "Segment",
    "SendError",
    "SendFailed",
    "Statistics",
    "StreamConsumer",
    "TopicAdded",
    "TopicExistsError",
    "TopicNotFoundError",
    "TopicRemoved",
    "TopicReplacedError",
    "Transaction",
    "TransactionAbortedError",
    "TransactionUnknownError",
    "UnsupportedBrokerError",
    "Watch",
    "__version__",
    "open_admin",
    "open_client",
    "testing",
]
_claim_exports(globals())

logging.getLogger("dagwatch").addHandler(logging.NullHandler())

# Hidden from type checkers, which would otherwise accept any attribute of the package.
if not TYPE_CHECKING:

    def __getattr__(name):
        # These modules are imported on first use, so that a program pays only for what it needs.
        if name in ("aio", "blocking", "otel", "prometheus", "schemas", "testing"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
