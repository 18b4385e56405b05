"""Each cure that `dagwatch doctor` prints clears its finding, and the doctor changes nothing."""

import json

import pytest

import dagwatch
from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.http import HttpClient
from tests.support.doctor import apply, examine, urls_of
from tests.support.raw_policies import post

NO_RETENTION = {"retentionTimeInMinutes": 0, "retentionSizeInMB": 0}
EVICTS = {"limitSize": 60_000, "limitTime": -1, "policy": "consumer_backlog_eviction"}
EVICTS_BY_AGE = EVICTS | {"limitSize": -1, "limitTime": 3 * 86400}
BY_AGE = "backlogQuota?backlogQuotaType=message_age"


@pytest.fixture(params=["sim-pulsar", pytest.param("real", marks=pytest.mark.pulsar)])
def backend_choice(request):
    """The settings do not depend on the wire."""
    return request.getfixturevalue("standalone") if request.param == "real" else request.param


async def cure_all(backend, topic, expected):
    """Returns what the doctor finds afterwards, which must be no risk."""
    arguments = f"{topic} {urls_of(backend)}"
    risks = [each for each in await examine(arguments, 1) if each.status == "risk"]
    assert [each.check for each in risks] == expected
    for risk in risks:
        await apply(risk.cure, backend.rest)
    return await examine(arguments, 0)


async def test_the_cures_of_a_namespace_and_its_subscriptions(backend, admin, namespace):
    policies = {"retention": NO_RETENTION, "messageTTL": 3600, "backlogQuota": EVICTS}
    expected = ["retention", "message TTL", "size quota"]
    if not backend.sim:  # the simulator has no quota of age
        policies[BY_AGE] = EVICTS_BY_AGE
        expected.append("age quota")
    for route, value in (policies | {"subscriptionExpirationTime": 90}).items():
        await post(backend, f"namespaces/{namespace}/{route}", value)
    orders = (await admin.create(f"{namespace}/orders")).topic
    for other in ("orders-dead", "orders-deadline", "refunds-dead"):
        await admin.create(f"{namespace}/{other}")
    await admin.create_subscription(orders, "registered")
    async with dagwatch.open_client(backend.url) as client:
        async with client.open_queue_consumer(orders, "-it's $bare"):
            pass
    await admin.split(orders, 0)

    expected += ["expiry", "deduplication", "subscriptions", "dead letters"]
    findings = await cure_all(backend, orders, expected)
    assert findings.checks("unchecked") == [*["subscriptions"] * 2, *["dead letters"] * 2]
    assert findings.of("controller").status == "ok"
    unsure = (each for each in findings if each.check == "subscriptions")
    assert all(each.message.endswith("with --mode stream if it is one:") for each in unsure)
    assert "the namespace's policy" in findings.of("retention").message

    await admin.set_retention(namespace, seconds=None)
    findings = await examine(f"{orders} {urls_of(backend)}", 0)
    assert findings.checks("unchecked") == ["dead letters"]  # those under other names


async def test_the_cures_of_a_classic_topics_own_policies(backend, admin, namespace):
    await admin.set_retention(namespace, seconds=3600)
    await post(backend, f"namespaces/{namespace}/deduplication", True)
    topic = f"persistent/{namespace}/c"
    await backend.rest("PUT", f"{topic}/partitions", b"2")
    await post(backend, f"{topic}/retention", NO_RETENTION)
    await post(backend, f"{topic}/backlogQuota", EVICTS)
    await backend.rest("POST", f"{topic}/subscriptionExpirationTime?subscriptionExpirationTime=5")
    # The simulator has no global policies, so for it this is the topic's own.
    await backend.rest("POST", f"{topic}/messageTTL?messageTTL=60&isGlobal=true")
    expected = ["retention", "message TTL", "size quota", "expiry"]
    if not backend.sim:
        await post(backend, f"{topic}/deduplicationEnabled", False)
        await backend.rest("PUT", f"{topic}-billing-DLQ")
        expected += ["deduplication", "dead letters"]
    findings = await cure_all(backend, f"{namespace}/c", expected)
    assert findings.of("retention").message.endswith("for 1d (the topic's policy)")


async def test_the_cure_of_a_missing_topic(backend, namespace):
    arguments = f"{namespace}/t {urls_of(backend)}"
    findings = await examine(arguments, 1)
    assert findings.checks("broken") == ["watch"]
    await apply(findings.of("watch").cure, backend.rest)
    assert not (await examine(arguments, 1)).checks("broken")


async def test_it_creates_nothing_where_a_first_use_would(
    backend, tap, admin, namespace, monkeypatch
):
    creating = {"allowAutoTopicCreation": True, "topicType": "non-partitioned"}
    await post(backend, f"namespaces/{namespace}/autoTopicCreation", creating)
    await admin.create(f"{namespace}/t", 2)
    await admin.create(f"{namespace}/t-dead")
    await backend.rest("PUT", f"persistent/{namespace}/c/partitions", b"2")
    http = HttpClient(parse_admin_url(backend.admin_url), 30, 30)

    async def get(path):
        return await http.request("GET", f"/admin/v2/{path}")

    async def state():
        lists = ["scalable/{}", "persistent/{}", "persistent/{}/partitioned"]
        lists += ["persistent/{}/c/subscriptions"]
        return (
            [sorted(json.loads((await get(each.format(namespace))).body)) for each in lists],
            [await admin.backlog(f"{namespace}/{name}") for name in ("t", "t-dead")],
            [(await get(f"schemas/{namespace}/{name}/schema")).status for name in "tc"],
        )

    before, methods, request = await state(), set(), HttpClient.request

    def note_the_method(self, method, *rest):
        methods.add(method)
        return request(self, method, *rest)

    monkeypatch.setattr(HttpClient, "request", note_the_method)
    for name in ("", "/t", "/c", "/missing"):
        await examine(f"{namespace}{name} --url {tap.url} --admin-url {backend.admin_url}", 1)
    await examine(f"{namespace}/missing --admin-url {backend.admin_url}", 1)
    assert await state() == before
    assert methods == {"GET"}
    sent = {type(command).__name__ for line in tap.lines for command in line.requests}
    assert sent - {"Ping", "Pong"} == {
        *("Connect", "Lookup", "PartitionedMetadata", "ScalableTopicLookup", "ScalableTopicClose"),
        *("WatchScalableTopics", "WatchScalableTopicsClose"),
    }
