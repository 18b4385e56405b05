"""pulsar-client and the Java client read the dead letters of the largest messages."""

import pytest

import dagwatch
from dagwatch._protocol.frames import DEFAULT_MAX_MESSAGE_BYTES
from tests.support.classic_peer import in_thread, open_classic_peer
from tests.support.java import run_java
from tests.support.poison import POISONS, Poison, make_dead_letters, noise
from tests.support.raw_consuming import first_segment, open_line
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.pulsar


async def test_pulsar_client_reads_the_letters_of_its_own_largest_messages(standalone):
    topic, dead = "persistent://public/default/largest", dagwatch.DeadLetter("largest-dead")
    sent = [b"0123456789" * 600_000, b"0123456789" * 6_000_000]
    sent.append(noise(DEFAULT_MAX_MESSAGE_BYTES - 100))
    with open_classic_peer(standalone.url) as peer:
        for value, codec in zip(sent, ["LZ4", "ZSTD", "NONE"], strict=True):
            compression = getattr(peer.pulsar.CompressionType, codec)
            async with peer.producer(topic, compression_type=compression) as send:
                await send(value, ["k"])
        async with dagwatch.open_client(standalone.url) as client:
            failed = await make_dead_letters(client, topic, dead, count=len(sent))
        by_origin = {str(message.id): value for message, value in zip(failed, sent, strict=True)}
        async with peer.subscribed(dead.topic, "dead-letters", "Shared") as consumer:
            for _ in sent:
                letter = await in_thread(consumer.receive, timeout_millis=PATIENCE * 1000)
                is_same = letter.data() == by_origin.pop(letter.properties()["ORIGIN_MESSAGE_ID"])
                assert (is_same, letter.partition_key()) == (True, "k")


async def test_java_reads_each_form_of_a_letter(standalone):
    topic, dead = "for-java", dagwatch.DeadLetter("topic://public/default/for-java-dead")
    at_the_limit = Poison(noise(DEFAULT_MAX_MESSAGE_BYTES), "k")
    poisons = [at_the_limit, *(POISONS[name]() for name in ("6 MB", "compressed properties"))]
    poisons += [Poison(None, "", event_ms=5), Poison(b"small")]
    async with (
        dagwatch.open_admin(standalone.admin_url) as admin,
        dagwatch.open_client(standalone.url) as client,
        open_line(standalone.url) as line,
    ):
        await admin.create(topic)
        for poison in poisons:
            await poison.publish(line, first_segment(topic))
        failed = await make_dead_letters(client, topic, dead, count=len(poisons))
    options = ["--mode", "stream", "--subscription", "java", "--count", len(poisons), "--idle", 30]
    lines = (await run_java("consume", standalone.url, dead.topic, *options)).lines
    by_origin = {line["properties"]["ORIGIN_MESSAGE_ID"]: line for line in lines}
    for poison, message in zip(poisons, failed, strict=True):
        read = by_origin[str(message.id)]
        is_same = (read["key"], read["event_time"] or 0) == (poison.key, poison.event_ms)
        is_same &= poison.properties.items() <= read["properties"].items()
        if poison is not at_the_limit:  # the peer prints text
            is_same &= read["value"] == (None if poison.value is None else poison.value.decode())
        assert is_same, str(read)[:200]
