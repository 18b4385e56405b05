"""A broker never looks inside a batch, so only Pulsar's own client can vouch for ours."""

import json
import time
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

import dagwatch
from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.http import HttpClient
from tests.support.java import run_java
from tests.support.traffic import KEYS, segment_of
from tests.support.waiting import take

pytestmark = pytest.mark.pulsar


async def test_java_reads_every_compression_and_field_as_sent(standalone):
    moment = datetime(2024, 2, 29, 12, 0, 0, 123000, tzinfo=UTC)
    compressions = [None, "lz4", "zstd", "snappy", "zlib"]
    expected, started = [], time.time() * 1000
    async with (
        dagwatch.open_admin(standalone.admin_url) as admin,
        dagwatch.open_client(standalone.url) as client,
    ):
        topic = (await admin.create("to-java", 2)).topic
        for compression in compressions:
            async with client.open_producer(topic, compression=compression) as producer:
                for key in [*KEYS, "", "é🙂", None]:
                    text, properties = f"{compression} ü " * 100, {"by": str(compression), "é": ""}
                    await producer.enqueue(
                        text.encode(), key=key, properties=properties, event_time=moment
                    )
                    await producer.enqueue_many([None, b""], keys=[key, key])
                    expected += [(key, text, properties, 1709208000123)]
                    expected += [(key, None, {}, None), (key, "", {}, None)]
        async with client.open_producer(topic) as producer:
            due = datetime.now(UTC) + timedelta(seconds=10)
            await producer.send(b"delayed", deliver_at=due)
            expected.append((None, "delayed", {}, None))

    options = ["--mode", "queue", "--subscription", "java", "--count", len(expected), "--idle", 60]
    lines = (await run_java("consume", standalone.url, topic, *options)).lines
    read = [(line["key"], line["value"], line["properties"], line["event_time"]) for line in lines]
    canonical = partial(json.dumps, sort_keys=True)
    assert sorted(map(canonical, read)) == sorted(map(canonical, expected))
    assert all(started - 1 <= line["publish_time"] <= line["receive_time"] for line in lines)
    # The broker keeps delays to the second.
    (delayed,) = (line for line in lines if line["value"] == "delayed")
    assert delayed["receive_time"] >= (due.timestamp() - 1.1) * 1000


@pytest.mark.parametrize("kind", ["scalable", "classic"])
async def test_both_clients_put_each_key_in_the_same_segment(standalone, kind):
    topic = f"public/default/routing-{kind}"
    if kind == "classic":
        http = HttpClient(parse_admin_url(standalone.admin_url), 30, 30)
        await http.request("PUT", f"/admin/v2/persistent/{topic}/partitions", b"5")
    else:
        async with dagwatch.open_admin(standalone.admin_url) as admin:
            await admin.create(topic, 5)
    scheme = "persistent" if kind == "classic" else "topic"
    options = ["--count", 200, "--keys", 200, "--size", 6000, "--compression", "zlib"]
    await run_java("produce", standalone.url, f"{scheme}://{topic}", *options)

    async with dagwatch.open_client(standalone.url) as client:
        async with client.open_queue_consumer(topic, "python") as consumer:
            from_java = await take(consumer, 200)
        async with client.open_producer(topic) as producer:
            ours = [await producer.send(b"", key=message.key) for message in from_java]
    assert {(m.key, m.value) for m in from_java} == {
        (f"k{n}", (b"%d " % n).ljust(6000, b"x")) for n in range(200)
    }
    assert [segment_of(message.id) for message in from_java] == list(map(segment_of, ours))
    assert len(set(map(segment_of, ours))) == 5
