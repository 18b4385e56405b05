"""Policies that need a broker whose periodic checks run every second."""

import json
import secrets
from datetime import UTC, datetime, timedelta

import pytest

import dagwatch
from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.http import HttpClient
from tests.support.waiting import until

pytestmark = [pytest.mark.pulsar, pytest.mark.xdist_group("strict")]

OTHER_CLUSTER = "pulsar://127.0.0.1:1"


@pytest.fixture
def broker(strict_standalone):
    return strict_standalone


@pytest.fixture
async def client(broker):
    async with dagwatch.open_client(broker.url) as client:
        yield client


async def rest(broker, method, path, body=None):
    http = HttpClient(parse_admin_url(broker.admin_url), 30, 30)
    content = b"" if body is None else json.dumps(body).encode()
    response = await http.request(method, f"/admin/v2/{path}", content)
    assert response.status < 300, response


async def new_namespace(broker):
    name = f"public/policies-{secrets.token_hex(6)}"
    await rest(broker, "PUT", f"namespaces/{name}", {"bundles": {"numBundles": 1}})
    return name


async def refusal_to_open(client, topic):
    with pytest.raises(dagwatch.BrokerError) as caught:
        async with client.open_producer(topic):
            pass
    return caught.value


async def test_a_move_to_another_cluster_ends_a_producer_by_name(broker, client):
    namespace = await new_namespace(broker)
    topic, urls = f"{namespace}/t", {"brokerServiceUrl": OTHER_CLUSTER}
    await rest(broker, "POST", "clusters/standalone/migrate?migrated=false", urls)
    async with client.open_producer(topic, create=True) as producer:
        await producer.send(b"before")
        await rest(broker, "POST", f"namespaces/{namespace}/migration", True)
        await until(lambda: producer.statistics().error)
        with pytest.raises(dagwatch.BrokerError) as caught:
            await producer.send(b"after")
    for error in (caught.value, await refusal_to_open(client, topic)):
        assert (error.code, error.retryable) == ("TopicMigrated", False)
        assert OTHER_CLUSTER in str(error)


async def test_a_full_backlog_holds_a_producer_by_name(broker, client):
    namespace = await new_namespace(broker)
    topic, path = f"{namespace}/t", f"namespaces/{namespace}/backlogQuota"
    async with client.open_producer(topic, create=True, send_timeout=None) as producer:
        async with client.open_queue_consumer(topic, "work"):
            pass
        await producer.send(bytes(5000))
        await rest(broker, "POST", path, {"limitSize": 1000, "policy": "producer_request_hold"})
        await until(lambda: "policy backlogQuota" in str(producer.statistics().waiting_for))
        held = await producer.enqueue(b"held")
        error = await refusal_to_open(client, topic)
        assert (error.retryable, "policy backlogQuota" in str(error)) == (True, True)
        await rest(broker, "DELETE", path)
        assert await held.wait()


async def test_a_terminated_topic_refuses_a_producer_for_good(broker, client):
    topic = f"{await new_namespace(broker)}/t"
    await rest(broker, "PUT", f"persistent/{topic}")
    async with client.open_producer(topic) as producer:
        await producer.send(b"last")
    await rest(broker, "POST", f"persistent/{topic}/terminate")
    error = await refusal_to_open(client, topic)
    assert (error.code, error.retryable) == ("TopicTerminatedError", False)


async def test_a_limit_on_delays_and_an_enforced_schema_are_named(broker, client):
    namespace = await new_namespace(broker)
    topic, delays = f"{namespace}/t", {"active": True, "maxDeliveryDelayInMillis": 5000}
    await rest(broker, "POST", f"namespaces/{namespace}/delayedDelivery", delays)
    await rest(broker, "POST", f"namespaces/{namespace}/schemaValidationEnforced", True)
    async with client.open_producer(topic, create=True) as producer:
        with pytest.raises(dagwatch.SendError, match="policy delayedDelivery"):
            await producer.send(b"", deliver_at=datetime.now(UTC) + timedelta(days=1))
        await producer.send(b"next")
    await rest(broker, "POST", f"schemas/{topic}/schema", {"type": "STRING", "schema": ""})
    error = await refusal_to_open(client, topic)
    assert (error.retryable, "policy schemaValidationEnforced" in str(error)) == (False, True)
