"""Trims, transactions and the Java client's checkpoints, on a broker that is set up for them."""

import json
import secrets

import pytest
import trio
import trio.testing

import dagwatch
from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.http import HttpClient
from tests.support.pulsar import Standalone, java_peer
from tests.support.reading import next_items, read_to_end, stored
from tests.support.traffic import KEYS
from tests.support.waiting import PATIENCE, buffered, take, values

pytestmark = [pytest.mark.pulsar, pytest.mark.xdist_group("recovery")]

LEDGER_ENTRIES = 5


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    settings = (
        f"managedLedgerMaxEntriesPerLedger={LEDGER_ENTRIES}",
        "managedLedgerMinLedgerRolloverTimeMinutes=0",
        "retentionCheckIntervalInSeconds=1",
        "brokerEntryMetadataInterceptors="
        "org.apache.pulsar.common.intercept.AppendIndexMetadataInterceptor",
        "exposingBrokerEntryMetadataToClientEnabled=true",
        "transactionCoordinatorEnabled=true",
    )
    with Standalone(tmp_path_factory.mktemp("recovery"), *settings) as broker:
        yield broker


@pytest.fixture
async def client(broker, events):
    async with dagwatch.open_client(broker.url, on_event=events) as client:
        yield client


class Topic:
    """In a namespace of its own, since that is what retention applies to."""

    def __init__(self, broker, client):
        self.namespace = f"public/{secrets.token_hex(4)}"
        self.name = f"topic://{self.namespace}/t"
        self._client, self._http = client, HttpClient(parse_admin_url(broker.admin_url), 30, 30)
        self._sent = 0

    async def rest(self, method, path, body):
        target = f"/admin/v2/namespaces/{self.namespace}{path}"
        response = await self._http.request(method, target, json.dumps(body).encode())
        assert response.status < 300, response

    async def send(self, count):
        """Each as an entry of its own, whose value is its number."""
        async with self._client.open_producer(self.name, create=True) as producer:
            for number in range(self._sent, self._sent + count):
                await producer.send(b"%d" % number)
        self._sent += count

    async def trim(self):
        """All but the ledger that is being written."""
        await self._retain(0)
        left = self._sent % LEDGER_ENTRIES
        with trio.fail_after(PATIENCE):
            while len((await read_to_end(self._client, self.name))[0]) != left:  # noqa: ASYNC110
                await trio.sleep(0.1)
        await self._retain(-1)

    async def _retain(self, amount):
        policy = {"retentionTimeInMinutes": amount, "retentionSizeInMB": amount}
        await self.rest("POST", "/retention", policy)


@pytest.fixture
async def topic(broker, client):
    topic = Topic(broker, client)
    await topic.rest("PUT", "", {"bundles": {"numBundles": 1}})
    return topic


def numbers(*ranges):
    return [b"%d" % n for n in range(*ranges)]


async def test_rollovers_are_no_gap_and_a_trim_is_one_where_it_took_something(client, topic):
    await topic.send(12)
    async with client.open_checkpoint_consumer(topic.name, on_gap="raise") as consumer:
        assert values(await take(consumer, 7, ack=False)) == numbers(7)
        inside = stored(consumer.checkpoint())
        await take(consumer, 3, ack=False)
        at_the_edge = stored(consumer.checkpoint())
    await topic.trim()
    rest = numbers(10, 12)
    assert (await read_to_end(client, topic.name, start=inside))[0] == ["certain gap", *rest]
    assert (await read_to_end(client, topic.name, start=at_the_edge))[0] == rest
    # Java's format drops what the checkpoint knew beyond its position.
    bare = dagwatch.Checkpoint.from_java(at_the_edge.to_java())
    assert (await read_to_end(client, topic.name, start=bare))[0] == ["possible gap", *rest]


async def test_a_trim_under_a_slow_reader_is_noticed(client, topic):
    await topic.send(12)
    options = {"max_buffer_bytes": 1, "on_gap": "raise"}
    async with client.open_checkpoint_consumer(topic.name, **options) as consumer:
        await buffered(consumer)
        await topic.trim()
        assert await next_items(consumer, 4) == [b"0", "certain gap", b"10", b"11"]


async def test_a_wholly_trimmed_segment_is_reported_once_and_read_on(client, topic):
    await topic.send(2)
    start = (await read_to_end(client, topic.name))[1].checkpoint()
    await topic.send(8)
    await topic.trim()
    seen, consumer = await read_to_end(client, topic.name, start=start)
    assert len(seen) == 1
    assert seen[0].endswith("gap")
    _, at_latest = await read_to_end(client, topic.name, start="latest")
    await topic.send(1)
    for resumed in (consumer, at_latest):
        assert (await read_to_end(client, topic.name, start=resumed.checkpoint()))[0] == [b"10"]


@pytest.fixture
def clock():
    """The test's trio clock, which keeps real time until its `rate` is changed."""
    return trio.testing.MockClock(rate=1)


async def test_a_window_and_the_end_are_found_behind_an_aborted_transaction(
    broker, client, topic, clock
):
    await topic.send(7)
    options = ["--count", 12, "--txn", 12, "--abort", "--no-batching"]
    await java_peer("produce", broker.url, topic.name, *options)
    # The abort returns before the segment has heard of it, and a transaction that is still open
    # costs the probe more attempts. A reader gets to the end only once the segment has heard.
    assert (await read_to_end(client, topic.name))[0] == numbers(7)
    # The probe also asks again after half a second of silence, which this makes 25 real seconds.
    clock.rate = 1 / 50
    async with client.open_checkpoint_consumer(
        topic.name, start=dagwatch.BeforeNewest(0), stop_at_end=True
    ) as consumer:
        clock.rate = 1
        seen = [message.value async for message in consumer]
    assert seen[-1] == b"6"
    assert len(seen) < 7
    assert consumer.statistics().probe_attempts <= 2
    await topic.send(1)
    assert (await read_to_end(client, topic.name, start=consumer.checkpoint()))[0] == [b"7"]


async def test_checkpoints_pass_to_java_and_back_inside_batches(standalone):
    async def java(checkpoint, count):
        options = ["--mode", "checkpoint", "--checkpoint", checkpoint.to_java().hex()]
        *lines, last = await java_peer("consume", standalone.url, topic, *options, "--count", count)
        received.extend(line["value"].encode() for line in lines)
        return dagwatch.Checkpoint.from_java(bytes.fromhex(last["checkpoint"]))

    async def python(checkpoint, count):
        async with client.open_checkpoint_consumer(topic, start=checkpoint) as consumer:
            received.extend(values(await take(consumer, count, ack=False)))
        return consumer.checkpoint()

    received = []
    async with (
        dagwatch.open_admin(standalone.admin_url) as admin,
        dagwatch.open_client(standalone.url) as client,
    ):
        topic = (await admin.create("shared-checkpoints")).topic
        async with client.open_producer(topic) as producer:
            for first in range(0, 50, 10):
                await producer.enqueue_many(numbers(first, first + 10), keys=[KEYS[0]] * 10)
                await producer.flush()
                if first == 20:
                    await admin.split(topic, 0)
        checkpoint = "earliest"
        # It changes hands inside a batch, at the end of one, and in a child.
        for reader, count in ((python, 4), (java, 9), (python, 7), (java, 14), (python, 16)):
            checkpoint = await reader(checkpoint, count)
    assert received == numbers(50)
