"""A trio client for Apache Pulsar 5 scalable topics. Start with `open_client`."""

import logging

from . import testing
from ._admin import Admin, open_admin
from ._client import Client, open_client
from ._consume.queue_consumer import QueueConsumer
from ._model.backoff import Backoff
from ._model.errors import (
    AdminError,
    AuthError,
    BrokerError,
    ClosedError,
    CommitError,
    ConnectError,
    DagwatchError,
    ProtocolError,
    RequestTimeoutError,
    SendError,
    TopicExistsError,
    TopicNotFoundError,
    TopicReplacedError,
    UnsupportedBrokerError,
)
from ._model.events import (
    Corrupt,
    Disconnected,
    Event,
    Failed,
    Gap,
    Reconnected,
    Reconnecting,
    SendFailed,
)
from ._model.layout import Layout, LayoutChange, Segment
from ._model.message import Message, MessageId
from ._model.statistics import ConsumerStatistics, ProducerStatistics, Statistics
from ._model.version import __version__
from ._produce.producer import Producer, Receipt
from ._watch.watches import NamespaceWatch, Watch

__all__ = [
    "Admin",
    "AdminError",
    "AuthError",
    "Backoff",
    "BrokerError",
    "Client",
    "ClosedError",
    "CommitError",
    "ConnectError",
    "ConsumerStatistics",
    "Corrupt",
    "DagwatchError",
    "Disconnected",
    "Event",
    "Failed",
    "Gap",
    "Layout",
    "LayoutChange",
    "Message",
    "MessageId",
    "NamespaceWatch",
    "Producer",
    "ProducerStatistics",
    "ProtocolError",
    "QueueConsumer",
    "Receipt",
    "Reconnected",
    "Reconnecting",
    "RequestTimeoutError",
    "Segment",
    "SendError",
    "SendFailed",
    "Statistics",
    "TopicExistsError",
    "TopicNotFoundError",
    "TopicReplacedError",
    "UnsupportedBrokerError",
    "Watch",
    "__version__",
    "open_admin",
    "open_client",
    "testing",
]

logging.getLogger("dagwatch").addHandler(logging.NullHandler())
