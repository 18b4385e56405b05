"""Consumers on a broker with roles, without acks inside batches, and with a cluster to move to."""

import json
import secrets

import pytest

import dagwatch
from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.auth.security import Security
from dagwatch._net.http import HttpClient
from tests.support.peeking import peek, shown
from tests.support.waiting import take, values

pytestmark = [pytest.mark.pulsar, pytest.mark.xdist_group("strict")]

OTHER_CLUSTER = "pulsar://127.0.0.1:1"
KINDS = ("queue", "stream")


@pytest.fixture
def broker(strict_standalone):
    return strict_standalone


async def rest(broker, method, path, body):
    addresses = parse_admin_url(broker.admin_url)
    http = HttpClient(addresses, 30, 30, Security(addresses[0], broker.token("admin"), None))
    response = await http.request(method, f"/admin/v2/{path}", json.dumps(body).encode())
    assert response.status < 300, response


@pytest.fixture
async def namespace(broker):
    name = f"public/strict-{secrets.token_hex(6)}"
    await rest(broker, "PUT", f"namespaces/{name}", {"bundles": {"numBundles": 1}})
    await rest(broker, "POST", f"namespaces/{name}/permissions/billing", ["produce", "consume"])
    return name


@pytest.fixture
async def admin(broker):
    async with dagwatch.open_admin(broker.admin_url, token=broker.token("admin")) as admin:
        yield admin


@pytest.fixture
async def topic(admin, namespace):
    return (await admin.create(f"{namespace}/t")).topic


@pytest.fixture
async def client(broker):
    async with dagwatch.open_client(broker.url, token=broker.token("billing")) as client:
        yield client


async def test_all_consumers_work_where_names_must_begin_with_the_role(
    broker, admin, client, namespace, topic
):
    await rest(broker, "POST", f"namespaces/{namespace}/subscriptionAuthMode", "Prefix")
    async with client.open_producer(topic) as producer:
        await producer.send(b"old")
        await admin.split(topic, 0)
    for kind in KINDS:
        open_consumer = getattr(client, f"open_{kind}_consumer")
        async with open_consumer(topic, f"billing-{kind}") as consumer:
            assert values(await take(consumer, 1)) == [b"old"]
        with pytest.raises(dagwatch.AuthError, match="subscriptionAuthMode=Prefix"):
            async with open_consumer(topic, kind):
                pass
    with pytest.raises(dagwatch.AuthError, match="reader_prefix="):
        async with client.open_checkpoint_consumer(topic):
            pass
    options = {"token": broker.token("billing"), "reader_prefix": "billing"}
    async with (
        dagwatch.open_client(broker.url, **options) as prefixed,
        prefixed.open_checkpoint_consumer(topic, start=dagwatch.BeforeNewest(3600)) as reader,
    ):
        assert values(await take(reader, 1, ack=False)) == [b"old"]


@pytest.mark.parametrize("kind", KINDS)
async def test_acks_within_a_batch_are_not_passed_off_as_kept(admin, client, topic, kind):
    async with (
        client.open_producer(topic) as producer,
        getattr(client, f"open_{kind}_consumer")(topic, "s") as consumer,
    ):
        await producer.enqueue_many([b"good", b"bad"], keys=["k", "k"])
        await take(consumer, 1)
        with pytest.raises(dagwatch.CommitError, match="acknowledgmentAtBatchIndexLevelEnabled"):
            await consumer.commit()
        if kind == "queue":
            consumer.nack(*await take(consumer, 1, ack=False), delay=0)
        assert values(await take(consumer, 1)) == [b"bad"]
        await consumer.commit()
        assert await admin.backlog(topic) == {"s": 0}


async def test_a_move_to_another_cluster_ends_each_consumer_by_name(
    broker, client, namespace, topic
):
    urls = {"brokerServiceUrl": OTHER_CLUSTER}
    await rest(broker, "POST", "clusters/standalone/migrate?migrated=false", urls)
    async with (
        client.open_queue_consumer(topic, "queue") as queue,
        client.open_stream_consumer(topic, "stream") as stream,
        client.open_checkpoint_consumer(topic) as reader,
    ):
        await rest(broker, "POST", f"namespaces/{namespace}/migration", True)
        for consumer in (queue, stream, reader):
            with pytest.raises(dagwatch.BrokerError, match=OTHER_CLUSTER) as caught:
                await take(consumer, 1)
            assert (caught.value.code, caught.value.retryable) == ("TopicMigrated", False)
    with pytest.raises(dagwatch.BrokerError, match=OTHER_CLUSTER):
        async with client.open_queue_consumer(topic, "queue"):
            pass


async def test_a_skip_within_a_batch_is_refused_and_loses_nothing(client, topic):
    async with (
        client.open_producer(topic) as producer,
        client.open_queue_consumer(topic, "work") as consumer,
    ):
        await producer.enqueue_many([b"a", b"b"])
        await producer.flush()
        alone = await producer.send(b"c")
        _, b, _ = await take(consumer, 3, ack=False)
    with pytest.raises(dagwatch.CommitError, match="acknowledgmentAtBatchIndexLevelEnabled"):
        await client.skip(topic, "work", b.id)
    await client.skip(topic, "work", alone)
    assert shown(await peek(client, topic)) == [b"a", b"b"]
