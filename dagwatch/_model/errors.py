"""Every error that dagwatch raises, apart from ValueError and TypeError for wrong arguments."""

import copyreg
from typing import Any, TypeVar

ErrorT = TypeVar("ErrorT", bound=BaseException)


class DagwatchError(Exception):
    """The base class. `retryable` says whether the same call may succeed later."""

    retryable: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls __init__ with `args` alone, which would fail on keyword-only facts.
        return copyreg.__newobj__, (type(self), *self.args), self.__dict__  # type: ignore[attr-defined]


def _restore(cls: type[DagwatchError], args: tuple[object, ...]) -> DagwatchError:
    """Pickles of release 0.1.0 name this function."""
    return cls.__new__(cls, *args)


def first_error(group: BaseExceptionGroup[ErrorT]) -> ErrorT:
    error = group.exceptions[0]
    return first_error(error) if isinstance(error, BaseExceptionGroup) else error


class ConnectError(DagwatchError):
    """A broker could not be reached, or the connection to it was lost."""

    retryable = True


class AuthError(DagwatchError):
    """The broker wants credentials, or denies the operation."""


class UnsupportedBrokerError(DagwatchError):
    """The broker offers no scalable topics."""


class ProtocolError(DagwatchError):
    """The peer sent something truncated, oversized, undecodable or invalid."""

    retryable = True


class RequestTimeoutError(DagwatchError):
    """The broker did not answer within `request_timeout`."""

    retryable = True


class BrokerError(DagwatchError):
    """Any other refusal. `code` is Pulsar's name for it, and `reason` the broker's own text."""

    def __init__(self, message: str, *, code: str, reason: str, retryable: bool) -> None:
        super().__init__(message)
        self.code, self.reason, self.retryable = code, reason, retryable


class TopicNotFoundError(DagwatchError):
    """The topic does not exist, or no longer does."""


class TopicExistsError(DagwatchError):
    """A topic of that name exists already."""


class TopicReplacedError(DagwatchError):
    """The topic was deleted and created again, so a consumer's positions mean nothing."""


class SendError(DagwatchError):
    """A message was not confirmed. Unless `maybe_stored` is true, it is certainly not stored."""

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
    """Acknowledgements were not confirmed, so their messages may be delivered again."""


class GapError(DagwatchError):
    """Messages of a segment were deleted unread, or may have been. The next call goes on."""

    def __init__(self, message: str, *, segment_id: int, certain: bool) -> None:
        super().__init__(message)
        self.segment_id, self.certain = segment_id, certain


class CorruptError(DagwatchError):
    """A stored entry cannot be read. The next call goes on with whatever it does not hold back."""

    def __init__(self, message: str, *, segment_id: int, position: str, reason: str) -> None:
        super().__init__(message)
        self.segment_id, self.position, self.reason = segment_id, position, reason


class CheckpointError(DagwatchError):
    """A checkpoint is damaged, of a newer version, or from another topic."""


class EndOfStream(DagwatchError):  # noqa: N818 (an end, and no failure)
    """The consumer was stopped, or has reached the end that was asked for."""


class AdminError(DagwatchError):
    """The admin service refused a call. `status` is the HTTP status, `reason` its own text."""

    def __init__(self, message: str, *, status: int, reason: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason
        self.retryable = status in (429, 502, 503, 504)


class ClosedError(DagwatchError):
    """The object has been closed."""
