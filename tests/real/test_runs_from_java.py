"""A subscription takes the Java client's small entries in runs, and a reader one by one."""

import pytest
import trio

import dagwatch
from tests.conformance.conftest import admin, backend, topic
from tests.faults.consuming.test_runs import fields_of, in_runs
from tests.support.java import run_java
from tests.support.waiting import take

__all__ = ["admin", "backend", "in_runs", "topic"]
pytestmark = pytest.mark.pulsar

# No batches, batches of a few, no batches with properties, and compressed batches with properties.
WAYS = [
    ("produce", "--count", 300, "--no-batching"),
    ("produce", "--count", 200, "--window", 4),
    ("write", "--count", 200, "--chunk", 10_000),
    ("write", "--count", 8, "--compression", "lz4"),
]


@pytest.fixture
def backend_choice(standalone):
    return standalone


async def test_a_backlog_in_runs_has_the_fields_that_a_reader_sees(backend, admin, topic, in_runs):
    await admin.create(topic, segments=1)
    await admin.create_subscription(topic, "work", mode="stream")
    name, count = f"topic://public/default/{topic}", sum(way[2] for way in WAYS)
    async with trio.open_nursery() as nursery:
        for command, *options in WAYS:
            nursery.start_soon(run_java, command, backend.url, name, *options)
    async with dagwatch.open_client(backend.url) as client:
        async with client.open_checkpoint_consumer(topic, stop_at_end=True) as reader:
            alone = [message async for message in reader]
        assert not in_runs
        async with client.open_stream_consumer(topic, "work") as consumer:
            together = await take(consumer, count)
            await consumer.commit()
    assert list(map(fields_of, together)) == list(map(fields_of, alone))
    assert [each.id.to_java() for each in together] == [each.id.to_java() for each in alone]
    assert {bool(each.properties) for each in in_runs} == {False, True}
    assert any(each._index for each in in_runs)
    assert await admin.backlog(topic) == {"work": 0}
