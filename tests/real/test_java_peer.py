"""A broker never looks inside a batch, so only Pulsar's own client can vouch for ours."""

import pytest

import dagwatch
from tests.support.pulsar import java_peer
from tests.support.traffic import KEYS, send_to_all_keys
from tests.support.waiting import take

pytestmark = pytest.mark.pulsar


async def test_java_reads_what_we_send(standalone):
    topic = "topic://public/default/to-java"
    async with dagwatch.open_client(standalone.url) as client:
        async with client.open_producer(topic, create=True) as producer:
            await send_to_all_keys(producer, b"batched")
            await producer.send(None, key="é", properties={"colour": "red"})
    options = ["--mode", "queue", "--subscription", "java", "--count", len(KEYS) + 1, "--idle", 60]
    *lines, _ = await java_peer("consume", standalone.url, topic, *options)
    assert {line["key"]: (line["value"], line["properties"]) for line in lines} == {
        **dict.fromkeys(KEYS, ("batched", {})),
        "é": (None, {"colour": "red"}),
    }


async def test_we_read_what_java_sends_and_expect_each_key_where_java_put_it(standalone):
    async with dagwatch.open_admin(standalone.admin_url) as admin:
        layout = await admin.create("from-java", 5)
    options = ["--count", 500, "--keys", 100, "--size", 2000, "--compression", "zlib"]
    await java_peer("produce", standalone.url, layout.topic, *options)
    async with dagwatch.open_client(standalone.url) as client:
        async with client.open_queue_consumer("from-java", "python") as consumer:
            received = await take(consumer, 500)
    assert {(m.key, m.value) for m in received} == {
        (f"k{n % 100}", (b"%d " % n).ljust(2000, b"x")) for n in range(500)
    }
    assert all(str(m.id).startswith(f"{layout.segment_for(m.key).id}:") for m in received)
