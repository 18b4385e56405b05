"""The Java client is the judge of the message ids that pass between the two."""

import re
from itertools import chain

import pytest
import trio

import dagwatch
from dagwatch import MessageId
from tests.conformance.conftest import admin, backend, topic
from tests.support.java import run_java

__all__ = ["admin", "backend", "topic"]
pytestmark = pytest.mark.pulsar


@pytest.fixture
def backend_choice(standalone):
    return standalone


async def test_both_clients_have_equal_ids_for_batched_chunked_and_migrated_messages(
    backend, admin, topic
):
    async def java_writes(number, options):
        lines = (await run_java("write", backend.url, name, *options)).lines
        written[number] = [MessageId.from_java(bytes.fromhex(line["id_hex"])) for line in lines]

    name = f"topic://public/default/{topic}"
    await backend.create_classic(topic, 2)
    async with dagwatch.open_client(backend.url) as client:
        async with client.open_producer(topic, chunking=True) as producer:
            sent = [await producer.send(b"ours", key=key) for key in "abcd"]
            await admin.migrate(topic)
            sent += [await producer.send(value) for value in (b"ours", bytes(6_000_000))]
        # Batches, a message in two chunks, and one that is neither batched nor chunked.
        ways = ["--count", 8], ["--size", 300, "--chunk", 200], ["--chunk", 10_000]
        written = {}
        async with trio.open_nursery() as nursery:
            for number, options in enumerate(ways):
                nursery.start_soon(java_writes, number, options)
        sent += chain(*written.values())
        async with client.open_checkpoint_consumer(topic, stop_at_end=True) as consumer:
            ours = sorted([message.id async for message in consumer])
        fetched = await client.fetch(topic, written[1][0])
    assert (len(fetched.value), fetched.id) == (300, written[1][0])

    read = (await run_java("read", backend.url, name, "--count", len(sent))).lines
    javas = [line["id_hex"] for line in read]
    assert (
        sorted(MessageId.from_java(bytes.fromhex(each)) for each in javas) == ours == sorted(sent)
    )
    in_javas_order = await as_java_compares(javas)
    for ids in (ours, sent):
        assert await as_java_compares([each.to_java().hex() for each in ids]) == in_javas_order
    assert [each._form for each in ours] == [each._form for each in sorted(sent)]


async def as_java_compares(ids):
    """Each id's segment, ledger, entry, partition and any index, sorted by Java."""
    lines = (await run_java("ids", *ids)).lines
    return [re.sub(r"[-\d:]+;|, positions=\d+", "", line["id"]) for line in lines]
