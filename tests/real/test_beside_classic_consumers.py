"""Stream members on a classic topic, beside pulsar-client and under the broker's own clean-up."""

import secrets
from collections import defaultdict
from contextlib import closing

import pytest
import trio

import dagwatch
from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.http import HttpClient
from tests.support.traffic import KEYS, send_to_all_keys
from tests.support.waiting import take, until

pytestmark = pytest.mark.pulsar


async def rest(broker, method, path, body=b""):
    http = HttpClient(parse_admin_url(broker.admin_url), 30, 30)
    response = await http.request(method, f"/admin/v2/persistent/public/default/{path}", body)
    assert response.status < 300, response


@pytest.fixture
async def topic(standalone):
    name = f"topic-{secrets.token_hex(6)}"
    await rest(standalone, "PUT", f"{name}/partitions", b"4")
    return name


@pytest.fixture
async def client(standalone):
    async with dagwatch.open_client(standalone.url) as client:
        yield client


@pytest.mark.parametrize(("mode", "kind"), [("failover", "Failover"), ("key_shared", "KeyShared")])
async def test_a_member_shares_a_subscription_with_a_classic_consumer(
    standalone, client, topic, mode, kind
):
    import pulsar

    handled = []

    def listen(consumer, message):
        handled.append(("old", message.partition_key(), message.data()))
        consumer.acknowledge(message)

    quiet = pulsar.ConsoleLogger(pulsar.LoggerLevel.Error)
    with closing(pulsar.Client(standalone.url, logger=quiet)) as old:
        options = {"consumer_type": getattr(pulsar.ConsumerType, kind), "consumer_name": "a"}
        old.subscribe(topic, "s", message_listener=listen, **options)
        async with (
            client.open_stream_consumer(topic, "s", name="b", classic_mode=mode) as new,
            client.open_producer(topic) as producer,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(new.process, lambda m: handled.append(("new", m.key, m.value)))
            await until(lambda: new._topics[0].segment_consumers[1].is_delivering)
            await until(lambda: new._topics[0].segment_consumers[3].is_delivering)
            for value in (b"0", b"1", b"2"):
                await send_to_all_keys(producer, value)
            await until(lambda: len(handled) >= 3 * len(KEYS))
            new.stop()
    by_key = defaultdict(list)
    for who, key, value in handled:
        by_key[key].append((who, value))
    assert {tuple(each) for each in by_key.values()} == {
        ((who, b"0"), (who, b"1"), (who, b"2")) for who in ("old", "new")
    }


@pytest.mark.parametrize("kind", ["queue", "stream", "checkpoint"])
async def test_a_partition_that_the_broker_deleted_as_inactive_is_made_again(
    standalone, client, topic, kind
):
    await rest(standalone, "DELETE", f"{topic}-partition-1")
    arguments = [topic] if kind == "checkpoint" else [topic, "s"]
    async with (
        getattr(client, f"open_{kind}_consumer")(*arguments) as consumer,
        client.open_producer(topic) as producer,
    ):
        await send_to_all_keys(producer, b"")
        assert {m.key for m in await take(consumer, len(KEYS), ack=False)} == set(KEYS)
