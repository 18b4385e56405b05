"""The admin service's routes for the policies of namespaces and of classic topics, as tables."""

from collections.abc import Callable
from typing import Any, NamedTuple


class PolicyRoute(NamedTuple):
    """A route that sets policies, mostly with POST, and lifts them with DELETE."""

    # The policies that it sets, and that a DELETE lifts.
    names: tuple[str, ...]
    # Turns the JSON of a POST into a value for each of those policies.
    read: Callable[[Any], tuple[object, ...]] = lambda value: (value,)
    has_delete: bool = True
    # Whether the value is a query parameter named like the route, and not the body.
    in_query: bool = False
    method: str = "POST"
    # Turns the value of a policy that is set into the JSON of a GET, if the route has one.
    show: Callable[[Any], object] | None = None


def _rate(count: str, default_seconds: int) -> Callable[[Any], tuple[object, ...]]:
    def read(body: Any) -> tuple[object, ...]:
        rate = body.get(count, -1), body.get("ratePeriodInSecond", default_seconds)
        return (rate if rate[0] > 0 else None,)

    return read


_RETENTION_KEYS = "retentionTimeInMinutes", "retentionSizeInMB"


def _retention(body: Any) -> tuple[object, ...]:
    minutes, megabytes = (body.get(key, 0) for key in _RETENTION_KEYS)
    for limit, value in (("size", megabytes), ("time", minutes)):
        if value < -1:
            raise ValueError(f"Invalid retention policy: {limit} limit must be >= -1")
    if (minutes == 0) != (megabytes == 0):
        raise ValueError(
            "Invalid retention policy: Setting a single time or size limit to 0 is invalid when "
            "one of the limits has a non-zero value."
        )
    return ((minutes, megabytes),)


_ON_BOTH = {
    "retention": PolicyRoute(
        ("retention",), _retention, show=lambda pair: dict(zip(_RETENTION_KEYS, pair, strict=True))
    ),
    "subscriptionTypesEnabled": PolicyRoute(("subscription_types_enabled",)),
    "maxConsumersPerSubscription": PolicyRoute(("max_consumers_per_subscription",)),
    "maxSubscriptionsPerTopic": PolicyRoute(("max_subscriptions_per_topic",)),
    "autoSubscriptionCreation": PolicyRoute(
        ("auto_subscription_creation",), lambda body: (body["allowAutoSubscriptionCreation"],)
    ),
    "subscribeRate": PolicyRoute(
        ("subscribe_rate",), _rate("subscribeThrottlingRatePerConsumer", 30)
    ),
    "dispatchRate": PolicyRoute(("dispatch_rate",), _rate("dispatchThrottlingRateInMsg", 1)),
    "backlogQuota": PolicyRoute(
        ("backlog_quota",),
        lambda body: ((body["limitSize"], body["policy"]) if body["limitSize"] >= 0 else None,),
    ),
    "delayedDelivery": PolicyRoute(
        ("delayed_delivery", "max_delivery_delay_in_millis"),
        lambda body: (body["active"], body.get("maxDeliveryDelayInMillis", 0)),
    ),
}

NAMESPACE_ROUTES = _ON_BOTH | {
    "encryptionRequired": PolicyRoute(("encryption_required",), has_delete=False),
    "subscriptionAuthMode": PolicyRoute(("subscription_auth_mode",), has_delete=False),
    "schemaValidationEnforced": PolicyRoute(("is_schema_validation_enforced",), has_delete=False),
    "isAllowAutoUpdateSchema": PolicyRoute(("is_allow_auto_update_schema",), has_delete=False),
    "schemaCompatibilityStrategy": PolicyRoute(
        ("schema_compatibility_strategy",),
        lambda name: (None if name == "UNDEFINED" else name,),
        has_delete=False,
        method="PUT",
    ),
    "maxProducersPerTopic": PolicyRoute(("max_producers_per_topic",)),
    "maxConsumersPerTopic": PolicyRoute(("max_consumers_per_topic",)),
    "maxUnackedMessagesPerConsumer": PolicyRoute(("max_unacked_messages_per_consumer",)),
    "maxUnackedMessagesPerSubscription": PolicyRoute(("max_unacked_messages_per_subscription",)),
    "subscriptionExpirationTime": PolicyRoute(("subscription_expiration_time",), show=int),
    "messageTTL": PolicyRoute(("message_ttl",), show=int),
    "maxTopicsPerNamespace": PolicyRoute(("max_topics_per_namespace",)),
    "autoTopicCreation": PolicyRoute(
        ("auto_topic_creation",), lambda body: (body["allowAutoTopicCreation"],)
    ),
}

# Pulsar 5.0.1 has these for classic topics only.
TOPIC_ROUTES = _ON_BOTH | {
    "maxMessageSize": PolicyRoute(("max_message_size",)),
    "maxProducers": PolicyRoute(("max_producers_per_topic",)),
    "maxConsumers": PolicyRoute(("max_consumers_per_topic",)),
    "maxUnackedMessagesOnConsumer": PolicyRoute(("max_unacked_messages_per_consumer",)),
    "maxUnackedMessagesOnSubscription": PolicyRoute(("max_unacked_messages_per_subscription",)),
    "subscriptionExpirationTime": PolicyRoute(
        ("subscription_expiration_time",), in_query=True, show=int
    ),
    "messageTTL": PolicyRoute(("message_ttl",), in_query=True, show=int),
}


def changes_in(route: PolicyRoute, document: object) -> dict[str, object]:
    try:
        return dict(zip(route.names, route.read(document), strict=True))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The body does not have this policy's form: {error!r}") from None
