"""Every error that dagwatch raises, apart from ValueError and TypeError for wrong arguments."""

import copyreg
from typing import Any, TypeVar

ErrorT = TypeVar("ErrorT", bound=BaseException)


class DagwatchError(Exception):
    """The base class of dagwatch's errors. They can all be pickled.

    Attributes:
        retryable: Whether the same call may succeed later.
    """

    retryable: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain unpickling calls __init__ with `args` alone, which fails on keyword arguments.
        return copyreg.__newobj__, (type(self), *self.args), self.__dict__  # type: ignore[attr-defined]


def _restore(cls: type[DagwatchError], args: tuple[object, ...]) -> DagwatchError:
    """Rebuild an error from a pickle of release 0.1.0, which names this function."""
    return cls.__new__(cls, *args)


def first_error(group: BaseExceptionGroup[ErrorT]) -> ErrorT:
    """Return the first exception in a group, however deeply it is nested."""
    error = group.exceptions[0]
    return first_error(error) if isinstance(error, BaseExceptionGroup) else error


class ConnectError(DagwatchError):
    """A broker could not be reached, or the connection to it was lost. It is retryable."""

    retryable = True


class AuthError(DagwatchError):
    """The broker wants credentials, rejects those given, or denies the role this operation."""


class UnsupportedBrokerError(DagwatchError):
    """The broker, or the proxy in front of it, offers no scalable topics."""


class ProtocolError(DagwatchError):
    """The other side sent something truncated, oversized, undecodable or invalid."""

    retryable = True


class RequestTimeoutError(DagwatchError):
    """The broker did not answer in time. It may have carried out the request all the same."""

    retryable = True


class BrokerError(DagwatchError):
    """The broker refused a request, for a reason that has no error class of its own.

    Attributes:
        code: Pulsar's name for the refusal, such as "ConsumerBusy". "TopicMigrated" means that
            the topic has moved to another cluster.
        reason: The broker's own text.
        retryable: Whether the same call may succeed later.
    """

    def __init__(self, message: str, *, code: str, reason: str, retryable: bool) -> None:
        super().__init__(message)
        self.code, self.reason, self.retryable = code, reason, retryable


class SchemaError(BrokerError):
    """The broker refuses a schema, or the lack of one, because of the topic's own schemas.

    It comes from the opening, or is the fatal error of a producer or consumer that attaches to a
    segment later. The text names the field that differs, where that can be told.
    """


class ProducerFencedError(BrokerError):
    """Another producer holds the topic exclusively, or has taken it from this one. It is final."""


class DecodeError(DagwatchError, ValueError):
    """A message's bytes do not fit its schema. It is raised by `message.value`.

    It concerns that one message, whose bytes are still in `message.data`.
    """


class MessageNotFoundError(DagwatchError):
    """The topic has no message of that id, or no longer does."""


class TopicNotFoundError(DagwatchError):
    """The topic does not exist, or no longer does."""


class TopicExistsError(DagwatchError):
    """A topic of that name exists already, whether scalable or classic."""


class TopicReplacedError(DagwatchError):
    """The topic was deleted and created again, so a consumer's positions mean nothing."""


class SendError(DagwatchError):
    """The broker did not confirm that it has stored a message.

    Attributes:
        key: The message's key, which for a binary one is its base64.
        value: The message's value, as bytes even if the producer has a schema.
        maybe_stored: Whether it may be stored nevertheless, so that sending it again could
            duplicate it. If this is false, it is certainly not stored.
        retryable: Whether sending it again may succeed.
    """

    def __init__(
        self,
        message: str,
        *,
        key: str | None,
        value: bytes | None,
        maybe_stored: bool,
        retryable: bool,
    ) -> None:
        super().__init__(message)
        self.key, self.value, self.maybe_stored = key, value, maybe_stored
        self.retryable = retryable


class CommitError(DagwatchError):
    """A commit or a close has unconfirmed acks, so their messages may be delivered again."""


class TransactionAbortedError(DagwatchError):
    """A transaction was aborted, so none of its sends and acks has taken effect. It is retryable.

    Attributes:
        reason: Why it was aborted, in words that are not stable.
    """

    retryable = True

    def __init__(self, message: str, *, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


class TransactionUnknownError(DagwatchError):
    """A commit went unanswered, so either all of the transaction has taken effect or none of it."""


class GapError(DagwatchError):
    """Messages were deleted before this consumer read them, or may have been.

    It is raised under `on_gap="raise"`, once for each gap. The next call goes on after the gap.

    Attributes:
        topic: The full name of the topic.
        segment_id: The segment that had the messages.
        certain: Whether messages are known to be lost. If this is false, they only may be.
    """

    topic: str | None = None  # a pickle of release 0.1.0 has none

    def __init__(
        self, message: str, *, segment_id: int, certain: bool, topic: str | None = None
    ) -> None:
        super().__init__(message)
        self.topic, self.segment_id, self.certain = topic, segment_id, certain


class CorruptError(DagwatchError):
    """A stored entry cannot be read.

    The next call goes on with whatever the entry does not hold back.

    Attributes:
        topic: The full name of the topic.
        segment_id: The segment that has the entry.
        position: The entry's place in that segment, as "ledger:entry".
        reason: What is wrong with it.
    """

    topic: str | None = None  # a pickle of release 0.1.0 has none

    def __init__(
        self, message: str, *, segment_id: int, position: str, reason: str, topic: str | None = None
    ) -> None:
        super().__init__(message)
        self.topic, self.segment_id, self.position, self.reason = (
            topic,
            segment_id,
            position,
            reason,
        )


class CheckpointError(DagwatchError):
    """A checkpoint is damaged, of a newer version, or from another topic."""


class EndOfStream(DagwatchError):  # noqa: N818 (an end, and no failure)
    """The consumer was stopped, or has reached the end that was asked for. It is no failure."""


class AdminError(DagwatchError):
    """The admin service refused a call, for a reason that has no error class of its own.

    Attributes:
        status: The HTTP status.
        reason: The service's own text.
        retryable: Whether the status is 429, 502, 503 or 504.
    """

    def __init__(self, message: str, *, status: int, reason: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason
        self.retryable = status in (429, 502, 503, 504)


class ClosedError(DagwatchError):
    """The client, or the object on which the call was made, has been closed."""
