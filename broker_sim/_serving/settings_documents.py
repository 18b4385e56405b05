"""The JSON in which the admin service gives a broker's settings and the backlog quotas."""

from .._model.cluster import Cluster
from .._model.policies import Policies


def runtime_configuration(cluster: Cluster) -> dict[str, str]:
    """The settings of broker.conf that bear on what is simulated, each as text."""
    defaults = Policies()
    # On Pulsar this is one setting of the broker, and here a policy of any namespace or topic.
    drops_acks = cluster.has_policy_anywhere("acknowledgment_at_batch_index_level_enabled", False)
    settings = {
        "acknowledgmentAtBatchIndexLevelEnabled": not drops_acks,
        "backlogQuotaDefaultLimitBytes": -1,
        "backlogQuotaDefaultLimitGB": -1.0,
        "backlogQuotaDefaultLimitSecond": -1,
        "backlogQuotaDefaultRetentionPolicy": "producer_request_hold",
        "brokerDeduplicationEnabled": cluster.env.deduplication,
        "defaultRetentionTimeInMinutes": defaults.retention[0],
        "defaultRetentionSizeInMB": defaults.retention[1],
        "scalableTopicAutoScaleEnabled": False,
        "subscriptionExpirationTimeMinutes": defaults.subscription_expiration_time,
        "ttlDurationDefaultInSeconds": defaults.message_ttl,
    }
    return {name: str(value).lower() for name, value in settings.items()}


def backlog_quotas(cluster: Cluster, scope: str) -> dict[str, object]:
    """The quotas that a namespace or a topic has of its own. Only that of size is simulated."""
    match cluster.policies_set_on(scope).get("backlog_quota"):
        case (size, policy):
            quota = {"limit": size, "limitSize": size, "limitTime": -1, "policy": policy}
            return {"destination_storage": quota}
    return {}
