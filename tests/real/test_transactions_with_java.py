"""Each client reads what the other has committed, and nothing of what it has aborted.

The last message of each key is a plain one, so whatever should not come would have come before it.
"""

import secrets

import pytest

import dagwatch
from tests.support.java import run_java
from tests.support.waiting import take

pytestmark = [pytest.mark.pulsar, pytest.mark.xdist_group("transactions")]

KEYS = [f"k{number}" for number in range(16)]  # as `peer produce` names them


@pytest.fixture
async def topic(transactional_standalone):
    async with dagwatch.open_admin(transactional_standalone.admin_url) as admin:
        return (await admin.create(f"t{secrets.token_hex(6)}", 2)).topic


def by_key(pairs):
    return {key: [value for its_key, value in pairs if its_key == key] for key in KEYS}


async def test_java_reads_our_committed_messages_and_never_our_aborted_ones(
    transactional_standalone, topic
):
    url = transactional_standalone.url
    async with dagwatch.open_client(url) as client, client.open_producer(topic) as producer:

        async def store(value, transaction=None):
            await producer.enqueue_many([value] * len(KEYS), keys=KEYS, transaction=transaction)
            await producer.flush()

        # They overlap, so that the entries of both lie among each other.
        async with client.open_transaction() as kept, client.open_transaction() as undone:
            await store(b"first", kept)
            await store(b"aborted", undone)
            await store(b"second", kept)
            undone.abort()
        await store(b"plain")

    options = "--mode", "stream", "--subscription", "java", "--count", 3 * len(KEYS), "--idle", 60
    lines = (await run_java("consume", url, topic, *options)).lines
    read = by_key([(line["key"], line["value"]) for line in lines])
    assert read == {key: ["first", "second", "plain"] for key in KEYS}


async def test_we_read_javas_committed_messages_and_never_its_aborted_ones(
    transactional_standalone, topic
):
    url = transactional_standalone.url
    for prefix, options in [
        ("first-", ["--txn", 5]),
        ("aborted-", ["--txn", 5, "--abort"]),
        ("second-", ["--txn", len(KEYS)]),
        ("plain-", []),
    ]:
        await run_java("produce", url, topic, "--count", len(KEYS), "--prefix", prefix, *options)

    async with dagwatch.open_client(url) as client:
        for opening in (
            client.open_queue_consumer(topic, "queue"),
            client.open_stream_consumer(topic, "stream"),
            client.open_checkpoint_consumer(topic, start="earliest"),
        ):
            async with opening as consumer:
                messages = await take(consumer, 3 * len(KEYS), ack=False)
            read = by_key([(message.key, message.value.split(b"-")[0]) for message in messages])
            assert read == {key: [b"first", b"second", b"plain"] for key in KEYS}
