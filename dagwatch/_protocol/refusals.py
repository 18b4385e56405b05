"""The one place that turns a broker's error code into an exception, and says if it may pass."""

import re

from .._model.errors import AuthError, BrokerError, ConnectError, DagwatchError, TopicNotFoundError
from . import schema
from .codes import ServerError
from .policies import Policy, policy_in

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
    if "Stacktrace:" in reason:  # the broker quotes a failed call to its own admin service
        reason = " ".join(reason.partition("Stacktrace:")[0].split())
    message = f"{by} refused {of}: {reason or 'no reason given'} ({code.name})"
    if policy := policy_in(reason):
        message = f"{message}; {policy}"
        if code is ServerError.AuthorizationError:
            return AuthError(message)
        return BrokerError(message, code=code.name, reason=reason, retryable=policy.can_pass)
    if code is ServerError.TopicNotFound:
        return TopicNotFoundError(message)
    # The broker reports a failure of its own permission check as a denial with this text.
    check_failed = reason.startswith("Exception occurred")
    if code is ServerError.AuthorizationError and not check_failed:
        return AuthError(f"{message}; {ASK_FOR_PERMISSION}")
    if code is ServerError.AuthenticationError:
        return AuthError(message)
    return BrokerError(message, code=code.name, reason=reason, retryable=_can_pass(code, reason))


def _can_pass(code: ServerError, reason: str) -> bool:
    # A subscription's name that the broker keeps for itself gets the code of a name in use.
    return code not in _FINAL and "reserved subscription name" not in reason


def migration(notice: schema.TopicMigrated, *, by: object, of: str) -> BrokerError:
    """The error for a broker's word that the topic `of` some session is now on another cluster."""
    named = filter(None, [notice.brokerServiceUrl, notice.brokerServiceUrlTls])
    urls = " or ".join(map(repr, named))
    reason = f"the topic has moved to the cluster at {urls or 'an address that was not given'}"
    message = f"{by} no longer serves {of}: {reason}; open a client there (TopicMigrated)"
    return BrokerError(message, code="TopicMigrated", reason=reason, retryable=False)


def has_code(error: DagwatchError, *codes: ServerError) -> bool:
    return isinstance(error, BrokerError) and any(error.code == code.name for code in codes)


def is_forbidden(error: DagwatchError) -> bool:
    """Whether a policy or a permission is in the way, so that asking again soon is of no use."""
    if policy_of(error) or has_code(error, ServerError.NotAllowedError):
        return True
    return isinstance(error, AuthError) and not error.retryable


def is_held_by_another(error: DagwatchError) -> bool:
    """Whether another consumer of the subscription excludes ours. Limits have the same code."""
    codes = ServerError.ConsumerBusy, ServerError.ConsumerAssignError
    return has_code(error, *codes) and not policy_of(error)


def is_of_another_type(error: DagwatchError) -> bool:
    """Whether the subscription's consumers are of another type than the one that was refused."""
    is_busy = has_code(error, ServerError.ConsumerBusy)
    return is_busy and "Subscription is of different" in str(error)


def policy_of(error: DagwatchError) -> Policy | None:
    """The policy that caused a refusal, if one did."""
    return policy_in(error.reason) if isinstance(error, BrokerError) else None


def _is_policy(error: BaseException, name: str) -> bool:
    policy = policy_of(error) if isinstance(error, DagwatchError) else None
    return policy is not None and policy.name == name


# Connecting and looking up.


def rejects_credentials(answer: schema.Error) -> bool:
    return answer.error == ServerError.AuthenticationError


def is_at_connection_limit(error: DagwatchError) -> bool:
    return isinstance(error, BrokerError) and "maximum number of connections" in error.reason


def is_unknown_listener(error: DagwatchError) -> bool:
    """Whether the broker has no such advertised listener. Its code is that of "not ready"."""
    return isinstance(error, BrokerError) and "listener configured" in error.reason


def is_namespace_missing(error: DagwatchError) -> bool:
    return isinstance(error, TopicNotFoundError) and "Namespace not found" in str(error)


def is_not_ready(error: DagwatchError) -> bool:
    return has_code(error, ServerError.ServiceNotReady)


def is_busy(error: DagwatchError) -> bool:
    """Whether a broker or proxy cannot take the request just now."""
    return has_code(error, ServerError.ServiceNotReady, ServerError.TooManyRequests)


def is_outage(error: DagwatchError) -> bool:
    """Whether the network, a broker or the metadata store is at fault, and not the request."""
    is_unreachable = isinstance(error, ConnectError)
    return is_unreachable or is_busy(error) or has_code(error, ServerError.MetadataError)


def is_unexplained(error: DagwatchError) -> bool:
    """Whether the broker gave the code that it uses for any exception that it does not know."""
    return has_code(error, ServerError.UnknownError)


def is_segment_unavailable(error: DagwatchError) -> bool:
    """Whether it is one of the answers of a healthy cluster that is loading or moving a segment."""
    return is_busy(error) or has_code(error, ServerError.MetadataError, ServerError.UnknownError)


# Producing.


def is_terminated(error: DagwatchError) -> bool:
    """Whether the segment is sealed, or the classic topic terminated."""
    return has_code(error, ServerError.TopicTerminatedError)


def is_segment_closing(error: DagwatchError) -> bool:
    """Whether a send failed as those do that are in flight at a seal or an unload, in no order."""
    return is_terminated(error) or is_storage_failure(error)


def rejects_one_entry(error: DagwatchError) -> bool:
    """Whether a send's error is about that entry alone, so the broker stores the later ones."""
    is_rejected = has_code(error, ServerError.ChecksumError, ServerError.NotAllowedError)
    return is_rejected or (policy_of(error) is not None and not error.retryable)


def is_too_large(error: DagwatchError) -> bool:
    return _is_policy(error, "maxMessageSize")


def is_backlog_quota_exceeded(error: DagwatchError) -> bool:
    """Whether a full backlog asks for sends to fail, rather than to wait."""
    return has_code(error, ServerError.ProducerBlockedQuotaExceededException)


# Subscribing.


def is_storage_failure(error: DagwatchError) -> bool:
    return has_code(error, ServerError.PersistenceError)


def is_subscription_missing(error: DagwatchError) -> bool:
    return has_code(error, ServerError.SubscriptionNotFound)


def takes_no_more_consumers(error: DagwatchError) -> bool:
    """Whether another consumer holds the segment, or a policy allows it no more consumers."""
    return has_code(error, ServerError.ConsumerBusy, ServerError.ConsumerAssignError)


def is_one_subscription_too_many(error: BaseException) -> bool:
    return _is_policy(error, "maxSubscriptionsPerTopic")


def is_subscription_type_disabled(error: DagwatchError) -> bool:
    return _is_policy(error, "subscriptionTypesEnabled")


def is_durable_cursor_in_the_way(error: DagwatchError) -> bool:
    """Whether a reader was refused because a durable subscription has its name."""
    return has_code(error, ServerError.NotAllowedError) and "Durable sub" in _reason_of(error)


def is_reader_in_the_way(error: DagwatchError) -> bool:
    """Whether a durable subscription was refused because a reader has its name."""
    return has_code(error, ServerError.NotAllowedError) and "NonDurable sub" in _reason_of(error)


def is_denied_without_reason(error: DagwatchError) -> bool:
    """Whether it is a denial that reads like a failure of the broker's own permission check."""
    return has_code(error, ServerError.AuthorizationError)


def is_from_a_follower(error: DagwatchError) -> bool:
    """Whether a join was refused because another broker is the topic's controller."""
    return "not the leader" in str(error)


def _reason_of(error: DagwatchError) -> str:
    return error.reason if isinstance(error, BrokerError) else ""
