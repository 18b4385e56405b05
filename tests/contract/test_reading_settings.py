"""The admin service's routes that tell which policies are in force."""

from dagwatch._admin import settings
from dagwatch._admin.settings import Quota, Setting, SettingsReader
from dagwatch._model.names import TopicName
from tests.support.raw_policies import post

EVICTS = "consumer_backlog_eviction"
POLICIES = [
    (settings.TTL_SECONDS, "messageTTL", 60, 0, 60),
    (settings.EXPIRY_MINUTES, "subscriptionExpirationTime", 5, 0, 5),
    (settings.DEDUPLICATION, "deduplication", True, False, True),
    (
        settings.SIZE_QUOTA,
        "backlogQuota",
        {"limitSize": 2048, "policy": EVICTS},
        Quota(-1, "producer_request_hold"),
        Quota(2048, EVICTS),
    ),
]


async def test_a_policy_is_the_topics_or_the_namespaces_or_the_brokers(backend, admin, namespace):
    topic = TopicName(namespace, "t")
    await backend.rest("PUT", f"persistent/{topic.path}")

    def read(policy):
        return SettingsReader(admin, namespace).in_force(policy, topic)

    for policy, route, body, default, value in POLICIES:
        assert await read(policy) == Setting(default, "broker")
        await post(backend, f"namespaces/{namespace}/{route}", body)
        assert await read(policy) == Setting(value, "namespace")
    await backend.rest("POST", f"persistent/{topic.path}/messageTTL?messageTTL=0")
    assert await read(settings.TTL_SECONDS) == Setting(0, "topic")
    assert await SettingsReader(admin, namespace).keeps_acks_within_batches()
