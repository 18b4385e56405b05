"""The protocol's enums and constants, with Pulsar's numbers.

The enums are here and not in pulsar.proto, which says why.
"""

from enum import IntEnum

PROTOCOL_VERSION = 21
# The request id of what answers no request: an error about the whole connection, or a command
# that the broker sends unasked.
NO_REQUEST_ID = 2**64 - 1

# A classic topic can be migrated only while all its clients carry this pair in their metadata.
MANAGED_MARKER = {"key": "__pulsar.v5.managed", "value": "true"}


class ServerError(IntEnum):
    """The code of a refusal. One that a newer broker has added reads as `UnknownError`."""

    UnknownError = 0
    MetadataError = 1
    PersistenceError = 2
    AuthenticationError = 3
    AuthorizationError = 4
    ConsumerBusy = 5
    ServiceNotReady = 6
    ProducerBlockedQuotaExceededError = 7
    ProducerBlockedQuotaExceededException = 8
    ChecksumError = 9
    UnsupportedVersionError = 10
    TopicNotFound = 11
    SubscriptionNotFound = 12
    ConsumerNotFound = 13
    TooManyRequests = 14
    TopicTerminatedError = 15
    ProducerBusy = 16
    InvalidTopicName = 17
    IncompatibleSchema = 18
    ConsumerAssignError = 19
    TransactionCoordinatorNotFound = 20
    InvalidTxnStatus = 21
    NotAllowedError = 22
    TransactionConflict = 23
    TransactionNotFound = 24
    ProducerFenced = 25

    @classmethod
    def _missing_(cls, value: object) -> "ServerError":
        return cls.UnknownError


class LookupResult(IntEnum):
    """A lookup's answer: ask the named broker instead, connect to it, or give up."""

    REDIRECT = 0
    CONNECT = 1
    FAILED = 2


class MetadataResult(IntEnum):
    """Whether a request for a classic topic's number of partitions succeeded."""

    SUCCESS = 0
    FAILED = 1


class SegmentState(IntEnum):
    """Whether a segment still takes messages."""

    ACTIVE = 0
    SEALED = 1


class ProducerAccessMode(IntEnum):
    """Whether a producer shares a segment, and what it does if another holds that."""

    SHARED = 0
    EXCLUSIVE = 1
    WAIT_FOR_EXCLUSIVE = 2
    EXCLUSIVE_WITH_FENCING = 3


class SubType(IntEnum):
    """A subscription's type, which says how a segment shares messages among its consumers."""

    EXCLUSIVE = 0
    SHARED = 1
    FAILOVER = 2
    KEY_SHARED = 3


class KeySharedMode(IntEnum):
    """Whether the broker divides the keys among Key_Shared consumers, or each names its ranges."""

    AUTO_SPLIT = 0
    STICKY = 1


class MemberType(IntEnum):
    """The kind of consumer that joins at a controller."""

    STREAM = 0
    CHECKPOINT = 1


class ResourceType(IntEnum):
    """Whether a notice of a topic's migration is for a producer or for a consumer."""

    PRODUCER = 0
    CONSUMER = 1


class InitialPosition(IntEnum):
    """Where a new subscription starts."""

    LATEST = 0
    EARLIEST = 1


class AckType(IntEnum):
    """Whether an ack covers only the messages that it names, or all earlier ones too."""

    INDIVIDUAL = 0
    CUMULATIVE = 1


class TxnAction(IntEnum):
    """How a transaction is to end."""

    COMMIT = 0
    ABORT = 1


class Compression(IntEnum):
    """How an entry's payload is compressed."""

    NONE = 0
    LZ4 = 1
    ZLIB = 2
    ZSTD = 3
    SNAPPY = 4


class SchemaType(IntEnum):
    """What kind of value a schema describes. The names are those of the admin service."""

    NONE = 0
    STRING = 1
    JSON = 2
    PROTOBUF = 3
    AVRO = 4
    BOOLEAN = 5
    INT8 = 6
    INT16 = 7
    INT32 = 8
    INT64 = 9
    FLOAT = 10
    DOUBLE = 11
    DATE = 12
    TIME = 13
    TIMESTAMP = 14
    KEY_VALUE = 15
    INSTANT = 16
    LOCAL_DATE = 17
    LOCAL_TIME = 18
    LOCAL_DATE_TIME = 19
    PROTOBUF_NATIVE = 20
    AUTO_CONSUME = 21
    EXTERNAL = 22
