"""The policies of namespaces and topics, under Pulsar's names and in its units.

This module only checks and stores their values. `_serving/policy_checks.py` refuses commands by
them, and `monitor.py` enforces those that act with time.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from dagwatch._protocol.codes import SubType
from dagwatch._protocol.frames import DEFAULT_MAX_MESSAGE_BYTES

from .errors import ChangeError

QuotaPolicy: TypeAlias = Literal[
    "producer_request_hold", "producer_exception", "consumer_backlog_eviction"
]

SUBSCRIPTION_TYPES: dict[int, str] = {
    SubType.EXCLUSIVE: "Exclusive",
    SubType.SHARED: "Shared",
    SubType.FAILOVER: "Failover",
    SubType.KEY_SHARED: "Key_Shared",
}
_STRATEGIES = (
    "ALWAYS_COMPATIBLE",
    "ALWAYS_INCOMPATIBLE",
    "BACKWARD",
    "BACKWARD_TRANSITIVE",
    "FORWARD",
    "FORWARD_TRANSITIVE",
    "FULL",
    "FULL_TRANSITIVE",
)


class _Kind(NamedTuple):
    """The values that a policy takes: a test for them, and a description for error messages."""

    description: str
    accepts: Callable[[Any], bool]


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


_COUNT = _Kind("a whole number, 0 or more", _is_count)
_SWITCH = _Kind("True or False", lambda value: isinstance(value, bool))
_SIZE = _Kind(
    f"a number of bytes from 0 to {DEFAULT_MAX_MESSAGE_BYTES:,}",
    lambda value: _is_count(value) and value <= DEFAULT_MAX_MESSAGE_BYTES,
)
_AUTH_MODE = _Kind("'Prefix' or 'None'", lambda value: value in ("Prefix", "None"))
_STRATEGY = _Kind(f"one of {', '.join(_STRATEGIES)}", lambda value: value in _STRATEGIES)
_TYPES = _Kind(
    f"a list of some of {', '.join(SUBSCRIPTION_TYPES.values())}",
    lambda value: (
        isinstance(value, list | tuple | set | frozenset)
        and all(each in SUBSCRIPTION_TYPES.values() for each in value)
    ),
)
_RATE = _Kind(
    "(count, seconds), two whole numbers above 0",
    lambda value: _is_pair(value) and all(_is_count(each) and each > 0 for each in value),
)
_QUOTA = _Kind(
    f"(bytes, policy), where the policy is one of {', '.join(get_args(QuotaPolicy))}",
    lambda value: _is_pair(value) and _is_count(value[0]) and value[1] in get_args(QuotaPolicy),
)
_RETENTION = _Kind(
    "(minutes, megabytes), where -1 is no limit, and either both are 0 or neither is",
    lambda value: (
        _is_pair(value)
        and all(type(each) is int and each >= -1 for each in value)
        and (value[0] == 0) == (value[1] == 0)
    ),
)


def _policy(kind: _Kind, default: object) -> Any:
    return field(default=default, metadata={"kind": kind})


@dataclass(frozen=True, slots=True, kw_only=True)
class Policies:
    """The policies in force for one log. The defaults are Pulsar's, and a limit of 0 means none."""

    max_message_size: int = _policy(_SIZE, 0)
    encryption_required: bool = _policy(_SWITCH, False)
    max_producers_per_topic: int = _policy(_COUNT, 0)
    backlog_quota: tuple[int, QuotaPolicy] | None = _policy(_QUOTA, None)
    delayed_delivery: bool = _policy(_SWITCH, True)
    max_delivery_delay_in_millis: int = _policy(_COUNT, 0)
    # In seconds.
    message_ttl: int = _policy(_COUNT, 0)
    # It is only stored. Messages go when a test trims or prunes them.
    retention: tuple[int, int] = _policy(_RETENTION, (0, 0))

    # An empty list enables all.
    subscription_types_enabled: tuple[str, ...] = _policy(_TYPES, ())
    subscription_auth_mode: str = _policy(_AUTH_MODE, "None")
    auto_subscription_creation: bool = _policy(_SWITCH, True)
    # In minutes.
    subscription_expiration_time: int = _policy(_COUNT, 0)
    max_subscriptions_per_topic: int = _policy(_COUNT, 0)
    max_consumers_per_topic: int = _policy(_COUNT, 0)
    max_consumers_per_subscription: int = _policy(_COUNT, 0)
    max_unacked_messages_per_consumer: int = _policy(_COUNT, 50_000)
    max_unacked_messages_per_subscription: int = _policy(_COUNT, 200_000)
    acknowledgment_at_batch_index_level_enabled: bool = _policy(_SWITCH, True)
    subscribe_rate: tuple[int, int] | None = _policy(_RATE, None)
    dispatch_rate: tuple[int, int] | None = _policy(_RATE, None)

    schema_compatibility_strategy: str = _policy(_STRATEGY, "FULL")
    is_allow_auto_update_schema: bool = _policy(_SWITCH, True)
    # Both refuse a producer without a schema. The first does so once the topic has one, as Pulsar
    # does, and the second always, which spares a test the registering of a schema.
    is_schema_validation_enforced: bool = _policy(_SWITCH, False)
    schema_validation_enforced: bool = _policy(_SWITCH, False)

    auto_topic_creation: bool = _policy(_SWITCH, True)
    max_topics_per_namespace: int = _policy(_COUNT, 0)


_KINDS: dict[str, _Kind] = {each.name: each.metadata["kind"] for each in fields(Policies)}
# A topic cannot have these, since they are about topics that do not exist yet.
_OF_NAMESPACES_ONLY = ("auto_topic_creation", "max_topics_per_namespace")


class PolicyStore:
    """The policies that have been set, by scope: a namespace, or a topic's name with its scheme."""

    def __init__(self) -> None:
        self._by_scope: dict[str, dict[str, Any]] = {}

    def update(self, scope: str, changes: Mapping[str, object]) -> None:
        """Set policies, or lift those whose value is None. If any is invalid, nothing changes."""
        for name, value in changes.items():
            _check(name, value)
            if name in _OF_NAMESPACES_ONLY and "://" in scope:
                raise ChangeError(f"{name} is a policy of a namespace, and {scope} is a topic")
        merged = self._by_scope.get(scope, {}) | dict(changes)
        if _quota_exceeds_retention(merged.get("backlog_quota"), merged.get("retention")):
            raise ChangeError(
                "Retention Quota must exceed configured backlog quota for namespace."
                if "retention" in changes
                else "Backlog Quota exceeds configured retention quota for namespace."
            )
        self._by_scope[scope] = {
            name: tuple(value) if isinstance(value, list | set | frozenset) else value
            for name, value in merged.items()
            if value is not None
        }

    def forget(self, scope: str) -> None:
        self._by_scope.pop(scope, None)

    def has_anywhere(self, name: str, value: object) -> bool:
        return any(policies.get(name) == value for policies in self._by_scope.values())

    def set_on(self, scope: str) -> Mapping[str, object]:
        return self._by_scope.get(scope, {})

    def in_force(self, namespace: str, topic: str = "") -> Policies:
        """The policies of a namespace, overridden by those that the topic has of its own."""
        return Policies(**self._by_scope.get(namespace, {}) | self._by_scope.get(topic, {}))


def _quota_exceeds_retention(quota: Any, retention: Any) -> bool:
    return bool(quota and retention and 0 < retention[1] * 1024 * 1024 <= quota[0])


def _check(name: str, value: object) -> None:
    if name not in _KINDS:
        nearest = get_close_matches(name, _KINDS)
        raise ChangeError(f"{name} is not a simulated policy; try {', '.join(nearest or _KINDS)}")
    if value is not None and not _KINDS[name].accepts(value):
        raise ChangeError(f"{name} must be {_KINDS[name].description}, not {value!r}")
