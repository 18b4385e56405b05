"""The one place that turns a broker's error code into an exception, and says if it may pass."""

import re

from .._model.errors import AuthError, BrokerError, DagwatchError, TopicNotFoundError
from .codes import ServerError

# Everything else is worth another attempt, unknown codes included.
_FINAL = {
    ServerError.IncompatibleSchema,
    ServerError.InvalidTopicName,
    ServerError.NotAllowedError,
    ServerError.ProducerFenced,
    ServerError.UnsupportedVersionError,
}
ASK_FOR_PERMISSION = "have an administrator grant your role the permission, or use another role"
_JAVA_CLASS_PREFIXES = re.compile(r"^(?:[a-z]+(?:\.[\w$]+)+: )+")


def refusal(number: int, reason: str, *, by: object, of: str) -> DagwatchError:
    """The error for a refusal `by` the broker at some address `of` some request."""
    code = ServerError(number)
    reason = _JAVA_CLASS_PREFIXES.sub("", reason)
    message = f"{by} refused {of}: {reason or 'no reason given'} ({code.name})"
    if code is ServerError.TopicNotFound:
        return TopicNotFoundError(message)
    # The broker reports a failure of its own permission check as a denial with this text.
    check_failed = reason.startswith("Exception occurred")
    if code is ServerError.AuthorizationError and not check_failed:
        return AuthError(f"{message}; {ASK_FOR_PERMISSION}")
    if code is ServerError.AuthenticationError:
        return AuthError(message)
    return BrokerError(message, code=code.name, reason=reason, retryable=code not in _FINAL)


def has_code(error: DagwatchError, *codes: ServerError) -> bool:
    return isinstance(error, BrokerError) and ServerError[error.code] in codes
