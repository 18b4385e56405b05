"""All matching of a broker's error codes and texts.

A refusal is a code and a reason in free text. The code alone is often not enough: ConsumerBusy, for
one, means both that another consumer holds an exclusive subscription and that a limit is reached.
So the reasons are matched too. They are no part of the protocol and may change with a release of
Pulsar, which is why no other file looks at either.

    refusal, migration, admin_refusal   turn a broker's answer into one of our exceptions
    is_*, and the other predicates      answer the questions that the client asks of that exception
    _POLICIES                           lists the reasons that name a policy, each with a remedy

What to do about a refusal is for the caller to decide. This file only says what it means.
"""

import re
from typing import NamedTuple

from .._model.errors import (
    AdminError,
    AuthError,
    BrokerError,
    ConnectError,
    DagwatchError,
    SchemaError,
    TopicExistsError,
    TopicNotFoundError,
)
from . import schema
from .codes import ServerError

NO_REASON = "no reason given"

# The codes that are not retryable. Any other is worth another attempt, unknown codes included.
_FINAL_CODES = {
    ServerError.InvalidTopicName,
    ServerError.NotAllowedError,
    ServerError.ProducerFenced,
    ServerError.UnsupportedVersionError,
}
_ASK_FOR_PERMISSION = "have an administrator grant your role the permission, or use another role"
_NO_NAMESPACE = "Namespace not found"
_JAVA_CLASS_PREFIXES = re.compile(r"^(?:[a-z]+(?:\.[\w$]+)+: )+")
# A definition that does not parse, or has a default of the wrong type, can come as UnknownError.
_BAD_DEFINITION = re.compile(
    r"org\.apache\.avro\.|InvalidSchemaDataException|Invalid schema definition"
    r"|Invalid default for field|deserialize ProtobufNative Schema"
)
_MAX_SCHEMA_REASON_CHARACTERS = 300
_EXCLUSIVE_HOLDER = re.compile(r"Topic has an existing exclusive producer: (.*)", re.DOTALL)
_MOVED_EPOCH = re.compile(r"Topic epoch has already moved\. Current epoch: (\d+)")


class Policy(NamedTuple):
    """A policy of a namespace or topic, or a setting of the broker, under its name in Pulsar.

    A refusal's code says little about it. One code covers both a limit that lifts when another
    client leaves and a rule that only an administrator can change.
    """

    name: str
    text: str  # a part of the reason that the broker gives
    # Whether the same request can succeed later, with no change by an administrator.
    can_pass: bool
    remedy: str

    def __str__(self) -> str:
        return f"that is the policy {self.name}, so {self.remedy}"


# From a broker's answer to an exception.


def refusal(number: int, reason: str, *, by: object, of: str) -> DagwatchError:
    """Return the error for a code and a reason.

    Its message reads "`by` refused `of`", where `by` is the broker's address and `of` the request.
    """
    code = ServerError(number)
    is_bad_definition = code is ServerError.UnknownError and _BAD_DEFINITION.search(reason)
    reason = _JAVA_CLASS_PREFIXES.sub("", reason)
    if code is ServerError.IncompatibleSchema or is_bad_definition:
        return _schema_refusal(code, reason, f"{by} refused {of}")
    if "Stacktrace:" in reason:  # the broker quotes a failed call to its own admin service
        reason = " ".join(reason.partition("Stacktrace:")[0].split())
    message = f"{by} refused {of}: {reason or NO_REASON} ({code.name})"
    if code is ServerError.ProducerBusy and _EXCLUSIVE_HOLDER.match(reason):
        message += "; no shared producer can send until that one has closed"
    if policy := _policy_in(reason):
        message = f"{message}; {policy}"
        if code is ServerError.AuthorizationError:
            return AuthError(message)
        return BrokerError(message, code=code.name, reason=reason, retryable=policy.can_pass)
    if code is ServerError.TopicNotFound:
        return TopicNotFoundError(message)
    # The broker reports a failure of its own permission check as a denial with this text.
    check_failed = reason.startswith("Exception occurred")
    if code is ServerError.AuthorizationError and not check_failed:
        return permission_error(message)
    if code is ServerError.AuthenticationError:
        return AuthError(message)
    return BrokerError(
        message, code=code.name, reason=reason, retryable=_is_retryable(code, reason)
    )


def _schema_refusal(code: ServerError, reason: str, refused: str) -> SchemaError:
    """The reason can quote two whole definitions twice, so the message has only its beginning."""
    gist = reason.partition(" caused by ")[0].partition("\n")[0][:_MAX_SCHEMA_REASON_CHARACTERS]
    message = f"{refused}: {gist.rstrip(': ') or NO_REASON} ({code.name})"
    if policy := _policy_in(reason):
        message = f"{message}; {policy}"
    return SchemaError(message, code=code.name, reason=reason, retryable=False)


def _is_retryable(code: ServerError, reason: str) -> bool:
    # A reserved subscription name gets the same code as a name in use, but never becomes free.
    return code not in _FINAL_CODES and "reserved subscription name" not in reason


def cluster_move(notice: schema.TopicMigrated, *, by: object, of: str) -> BrokerError:
    """Return the final error for a notice that a topic has moved to another cluster."""
    named = filter(None, [notice.brokerServiceUrl, notice.brokerServiceUrlTls])
    urls = " or ".join(map(repr, named))
    reason = f"the topic has moved to the cluster at {urls or 'an address that was not given'}"
    message = f"{by} no longer serves {of}: {reason}; open a client there (TopicMigrated)"
    return BrokerError(message, code="TopicMigrated", reason=reason, retryable=False)


def permission_error(fault: str) -> AuthError:
    return AuthError(f"{fault}; {_ASK_FOR_PERMISSION}")


def admin_refusal(status: int, reason: str, *, by: object, of: str) -> DagwatchError:
    """Return the error for an HTTP status and reason of the admin service. See `refusal`."""
    message = f"{by} refused {of}: {reason} (HTTP {status})"
    if status in (401, 403):
        return permission_error(message)
    # The reason is needed too: a broker without these routes also answers 404, and 409 is also
    # the answer to a migration while classic clients are attached.
    if status == 404 and re.search(r"topic (not found|does not exist)", reason, re.IGNORECASE):
        return TopicNotFoundError(message)
    if status == 409 and "already" in reason:
        return TopicExistsError(message)
    if status == 409 and "still attached" in reason:
        # The broker counts a client once for each partition, and a forced migration strands them.
        message += "; close the classic clients first, while those of dagwatch can stay"
    if status == 500 and "Failed to deserialize payload for key '/topics/" in reason:
        # A load report that is written during a delete creates the topic's key again, empty.
        message += (
            "; a delete can leave that key empty, and then the name cannot be used until an"
            " administrator removes the key and its children from the metadata store"
        )
    return AdminError(message, status=status, reason=reason)


# Questions about an answer of the admin service.


def admin_cause(reason: str) -> str:
    """Return the cause alone. With HTTP 500, the reason is a stack trace that has it on a line."""
    cause = re.search(r"^Message: (.*)", reason, re.MULTILINE)
    return cause[1] if cause else reason


def admin_rejects_credentials(status: int, reason: str) -> bool:
    # Some routes also answer 401 to a known role that lacks a permission, but they give a reason.
    return status == 401 and reason == NO_REASON


def admin_finds_no_topic(status: int, reason: str) -> bool:
    """Whether the namespace exists and has no such topic."""
    return status == 404 and _NO_NAMESPACE not in reason


# Questions about any request.


def is_forbidden(error: DagwatchError) -> bool:
    """Whether a policy or a permission is in the way, so that asking again soon is of no use."""
    if policy_of(error) or _has_code(error, ServerError.NotAllowedError):
        return True
    return isinstance(error, AuthError) and not error.retryable


def lacks_permission(error: DagwatchError) -> bool:
    """Whether the credentials were accepted, and their role may not do this."""
    return isinstance(error, AuthError) and _ASK_FOR_PERMISSION in str(error)


def is_outage(error: DagwatchError) -> bool:
    """Whether the network, a broker or the metadata store is at fault, and not the request."""
    is_unreachable = isinstance(error, ConnectError)
    return is_unreachable or is_busy(error) or _has_code(error, ServerError.MetadataError)


def is_transient(error: DagwatchError) -> bool:
    """Whether it is retryable, or is an internal error of the admin service, which may pass too."""
    return error.retryable or (isinstance(error, AdminError) and error.status == 500)


def can_pass(error: DagwatchError) -> bool:
    """Whether it is an outage, and no refusal by a policy or for lack of a permission."""
    return is_transient(error) and not is_forbidden(error)


def is_busy(error: DagwatchError) -> bool:
    """Whether a broker or proxy cannot take the request just now."""
    return _has_code(error, ServerError.ServiceNotReady, ServerError.TooManyRequests)


def is_not_ready(error: DagwatchError) -> bool:
    return _has_code(error, ServerError.ServiceNotReady)


def is_segment_unavailable(error: DagwatchError) -> bool:
    """Whether it is one of the answers of a healthy cluster that is loading or moving a segment."""
    return is_busy(error) or _has_code(error, ServerError.MetadataError) or is_unexplained(error)


def is_storage_failure(error: DagwatchError) -> bool:
    return _has_code(error, ServerError.PersistenceError)


def is_unexplained(error: DagwatchError) -> bool:
    """Whether the broker gave the code that it uses for any exception that it does not know."""
    return _has_code(error, ServerError.UnknownError) and not isinstance(error, SchemaError)


def policy_of(error: DagwatchError) -> Policy | None:
    """Return the policy that caused a refusal, if one did."""
    return _policy_in(error.reason) if isinstance(error, BrokerError) else None


# Questions about connecting and looking up.


def rejects_credentials(answer: schema.Error) -> bool:
    return answer.error == ServerError.AuthenticationError


def is_at_connection_limit(error: DagwatchError) -> bool:
    return "maximum number of connections" in _reason_of(error)


def is_unknown_listener(error: DagwatchError) -> bool:
    """Whether the broker has no such advertised listener. Its code is that of "not ready"."""
    return "listener configured" in _reason_of(error)


def is_namespace_missing(error: DagwatchError) -> bool:
    return isinstance(error, TopicNotFoundError) and _NO_NAMESPACE in str(error)


# Questions about producing.


def is_terminated(error: DagwatchError) -> bool:
    """Whether the segment is sealed, or the classic topic terminated."""
    return _has_code(error, ServerError.TopicTerminatedError)


def is_segment_closing(error: DagwatchError) -> bool:
    """Whether a send failed as those in flight at a seal or an unload do, which is in no order."""
    return is_terminated(error) or is_storage_failure(error)


def rejects_one_entry(error: DagwatchError) -> bool:
    """Whether a send's error is about that entry alone, so the broker stores the later ones."""
    is_rejected = _has_code(error, ServerError.ChecksumError, ServerError.NotAllowedError)
    return is_rejected or (policy_of(error) is not None and not error.retryable)


def is_too_large(error: DagwatchError) -> bool:
    return _is_policy(error, "maxMessageSize")


def requires_a_schema(error: DagwatchError) -> bool:
    """Whether a producer was refused for having no schema, on a topic that has one."""
    return _is_policy(error, "schemaValidationEnforced")


def is_backlog_quota_exceeded(error: DagwatchError) -> bool:
    """Whether a full backlog asks for sends to fail, rather than to wait."""
    return _has_code(error, ServerError.ProducerBlockedQuotaExceededException)


def is_fenced(error: DagwatchError) -> bool:
    """Whether an exclusive producer was refused because of another producer, present or past."""
    return _has_code(error, ServerError.ProducerFenced)


def exclusive_holder_in(error: DagwatchError) -> str | None:
    """Return the name of the exclusive producer that is in the way, if one is."""
    found = _EXCLUSIVE_HOLDER.match(_reason_of(error))
    return found[1] if found else None


def newer_epoch_in(error: DagwatchError) -> int | None:
    """Return the segment's epoch, if the producer was refused only for naming a lower one."""
    found = _MOVED_EPOCH.match(_reason_of(error))
    return int(found[1]) if found else None


# Questions about subscribing.


def takes_no_more_consumers(error: DagwatchError) -> bool:
    """Whether another consumer holds the segment, or a policy allows it no more consumers."""
    return _has_code(error, ServerError.ConsumerBusy, ServerError.ConsumerAssignError)


def is_held_by_another(error: DagwatchError) -> bool:
    """Whether another consumer of the subscription excludes ours, and not a policy's limit."""
    return takes_no_more_consumers(error) and not policy_of(error)


def is_being_released(error: DagwatchError) -> bool:
    """Whether a reader was refused because the last one of its name is still being removed."""
    return is_not_ready(error) and "Subscription is fenced" in _reason_of(error)


def is_of_another_type(error: DagwatchError) -> bool:
    """Whether the subscription's consumers are of another type than the one that was refused."""
    is_taken = _has_code(error, ServerError.ConsumerBusy)
    return is_taken and "Subscription is of different" in _reason_of(error)


def is_subscription_missing(error: DagwatchError) -> bool:
    return _has_code(error, ServerError.SubscriptionNotFound)


def is_one_subscription_too_many(error: BaseException) -> bool:
    return _is_policy(error, "maxSubscriptionsPerTopic")


def is_subscription_type_disabled(error: DagwatchError) -> bool:
    return _is_policy(error, "subscriptionTypesEnabled")


def forbids_key_shared(error: DagwatchError) -> bool:
    """Whether a policy is why a Key_Shared consumer was refused its type."""
    return is_subscription_type_disabled(error) or _is_policy(error, "subscriptionKeySharedEnable")


def is_durable_cursor_in_the_way(error: DagwatchError) -> bool:
    """Whether a reader was refused because a durable subscription has its name."""
    return _has_code(error, ServerError.NotAllowedError) and "Durable sub" in _reason_of(error)


def is_reader_in_the_way(error: DagwatchError) -> bool:
    """Whether a durable subscription was refused because a reader has its name."""
    return _has_code(error, ServerError.NotAllowedError) and "NonDurable sub" in _reason_of(error)


# Questions about joining a stream subscription at its controller.


def is_from_a_follower(error: DagwatchError) -> bool:
    """Whether a join was refused because another broker is the topic's controller."""
    return "not the leader" in str(error)


def is_denied_without_reason(error: DagwatchError) -> bool:
    """Whether a denial reads like a failure of the broker's own permission check.

    `refusal` turns every other AuthorizationError code into an AuthError, so only this one has it.
    """
    return _has_code(error, ServerError.AuthorizationError)


# Questions about transactions.


def are_transactions_off(error: DagwatchError) -> bool:
    """Whether the refusal of a new transaction means that the broker has no coordinator."""
    return _has_code(error, ServerError.NotAllowedError)


def has_ended_otherwise(error: DagwatchError) -> bool:
    """Whether a commit came after an abort, or an abort after a commit."""
    return _has_code(error, ServerError.InvalidTxnStatus)


def is_unknown_transaction(error: DagwatchError) -> bool:
    """Whether the coordinator has forgotten a transaction, or never knew it."""
    return _has_code(error, ServerError.TransactionNotFound)


def is_transaction_conflict(error: DagwatchError) -> bool:
    """Whether a message is acknowledged already, or its ack is pending in a transaction."""
    return _has_code(error, ServerError.TransactionConflict)


def is_pending_ack(error: DagwatchError) -> bool:
    """Whether a conflict is with an ack that is only pending. Nothing but its text tells."""
    return is_transaction_conflict(error) and "pending ack status" in str(error)


# What the questions are made of.


def _has_code(error: DagwatchError, *codes: ServerError) -> bool:
    return isinstance(error, BrokerError) and any(error.code == code.name for code in codes)


def _reason_of(error: DagwatchError) -> str:
    return error.reason if isinstance(error, BrokerError) else ""


def _is_policy(error: BaseException, name: str) -> bool:
    policy = policy_of(error) if isinstance(error, DagwatchError) else None
    return policy is not None and policy.name == name


def _policy_in(reason: str) -> Policy | None:
    """Return the policy that a broker's reason names, if any."""
    return next((policy for policy in _POLICIES if policy.text in reason), None)


# The policies under which a broker refuses a client. The first that matches counts.

_RAISE_IT = "close another one or have the limit raised"
_ENCRYPT = "pass encrypt=, or have it turned off"

_POLICIES = (
    Policy("encryptionRequired", "Encryption is required", False, _ENCRYPT),
    Policy("encryptionRequired", "Messages must be encrypted", False, _ENCRYPT),
    Policy(
        "schemaValidationEnforced",
        "when SchemaValidationEnforced is enabled",
        False,
        "pass schema=, or have it turned off",
    ),
    Policy("shadowTopics", "Cannot send messages to a shadow topic", False, "send to its source"),
    Policy("maxProducersPerTopic", "reached max producers limit", True, _RAISE_IT),
    Policy("maxSameAddressProducersPerTopic", "max same address producers", True, _RAISE_IT),
    Policy(
        "backlogQuota",
        "backlog quota exceeded",
        True,
        "let the subscriptions catch up or have the quota raised",
    ),
    Policy(
        "maxMessageSize",
        "Exceed maximum message size",
        False,
        "send less in one message or have the limit raised",
    ),
    Policy(
        "delayedDelivery",
        "Exceeds max allowed delivery delay",
        False,
        "give an earlier deliver_at or have the longest delay raised",
    ),
    Policy(
        "maxTopicsPerNamespace",
        "Exceed maximum number of topics",
        False,
        "delete a topic or have the limit raised",
    ),
    # Pulsar 5.0.1 trips over a segment's name when it counts topics, whatever the limit is.
    Policy(
        "maxTopicsPerNamespace",
        "Invalid segment topic name",
        False,
        "have it lifted: under it Pulsar 5.0.1 can create no segment",
    ),
    Policy(
        "replicationClusters",
        "Namespace missing local cluster name",
        False,
        "connect to one of the namespace's clusters",
    ),
    Policy(
        "persistence",
        "Not enough non-faulty bookies",
        True,
        "bring bookies back or have the ensemble made smaller",
    ),
    Policy("maxConsumersPerTopic", "Topic reached max consumers", True, _RAISE_IT),
    Policy("maxConsumersPerSubscription", "Subscription reached max consumers", True, _RAISE_IT),
    Policy("maxSameAddressConsumersPerTopic", "max same address consumers", True, _RAISE_IT),
    # This one is retryable because readers count too, and they come and go.
    Policy(
        "maxSubscriptionsPerTopic",
        "maximum number of subscriptions",
        True,
        "delete a subscription or have the limit raised",
    ),
    Policy("subscribeRate", "subscribe rate limit", True, "wait or have the rate raised"),
    Policy(
        "subscriptionTypesEnabled",
        " sub type!",
        False,
        "have that type enabled, or use another kind of consumer or another classic_mode=",
    ),
    Policy(
        "subscriptionKeySharedEnable",
        "Key_Shared subscription is disabled",
        False,
        "run no more stream members than segments, or have it turned on",
    ),
    Policy(
        "subscriptionAuthMode=Prefix",
        "needs to be prefixed by the authentication role",
        False,
        "begin the subscription's or group's name, and reader_prefix=, with your role",
    ),
    Policy(
        "autoSubscriptionCreation",
        "Subscription does not exist",
        False,
        "have the subscription created first, or pass admin_url= and start at the earliest",
    ),
    Policy(
        "strictlyVerifySubscriptionName",
        "Please let the subscription only contains",
        False,
        "name the subscription with ASCII letters, digits and _ - = : . only",
    ),
)
