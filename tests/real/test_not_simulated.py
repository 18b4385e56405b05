"""What the client relies on in namespaces, quotas and schemas, which the simulator lacks."""

import json

import pytest

import dagwatch
from dagwatch._protocol.codes import ServerError
from tests.contract.conftest import admin, backend, client, line, namespace, tap, topic
from tests.support.raw_consuming import first_segment

__all__ = ["admin", "backend", "client", "line", "namespace", "tap", "topic"]

pytestmark = pytest.mark.pulsar


@pytest.fixture
def backend_choice(standalone):
    return standalone


async def test_a_topic_can_be_created_in_a_missing_namespace_but_takes_no_producer(client, topic):
    with pytest.raises(dagwatch.TopicNotFoundError, match="Namespace not found"):
        async with client.open_producer(f"public/{topic}/t", create=True):
            pass


@pytest.mark.parametrize(
    ("policy", "code"),
    [
        ("producer_request_hold", ServerError.ProducerBlockedQuotaExceededError),
        ("producer_exception", ServerError.ProducerBlockedQuotaExceededException),
    ],
)
async def test_a_full_backlog_refuses_a_producer_with_the_code_of_its_policy(
    backend, admin, line, namespace, policy, code
):
    quota = json.dumps({"limitSize": 1000, "policy": policy}).encode()
    await backend.rest("POST", f"namespaces/{namespace}/backlogQuota", quota)
    await admin.create(f"{namespace}/t")
    await admin.create_subscription(f"{namespace}/t", "idle")
    await line.publish(first_segment("t", namespace), None, None, payload=bytes(2000))
    assert (await line.try_to_produce(first_segment("t", namespace)))[1].error == code


async def test_a_topic_with_a_schema_takes_a_producer_without_one(backend, client, admin, topic):
    await admin.create(topic)
    text = b'{"type": "STRING", "schema": "", "properties": {}}'
    await backend.rest("POST", f"schemas/public/default/{topic}/schema", text)
    async with client.open_producer(topic) as producer:
        assert await producer.send(b"text")
