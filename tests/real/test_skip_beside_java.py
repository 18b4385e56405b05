"""Skipping and seeking what the Java client has written, and then reads."""

import secrets

import pytest
import trio

import dagwatch
from tests.support.command_line import run
from tests.support.java import open_java, run_java
from tests.support.peeking import peek
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.pulsar


MODES = "queue", "stream"


async def test_java_gets_all_but_the_skipped_messages_and_a_seek_brings_them_back(standalone):
    url = standalone.url
    urls = {"DAGWATCH_URL": url, "DAGWATCH_ADMIN_URL": standalone.admin_url}
    async with (
        dagwatch.open_admin(standalone.admin_url) as admin,
        dagwatch.open_client(url) as client,
    ):
        topic = (await admin.create(f"skip-{secrets.token_hex(6)}")).topic
        for mode in MODES:
            await admin.create_subscription(topic, mode, mode=mode)
        await run_java("produce", url, topic, "--count", 100, "--keys", 1, "--size", 10)
        await run_java("write", url, topic, "--size", 3000, "--chunk", 1000)
        [seen] = await peek(client, topic, "queue", count=200)
        *batched, chunked = seen.messages
        assert (len(batched), len(chunked.message.value)) == (100, 3000)
        in_a_batch = next(each for each in batched if not str(each.id).endswith(":0"))
        sent = [each.message.value for each in batched]
        for mode in MODES:
            for each in in_a_batch, chunked:
                await client.skip(topic, mode, each.id)
            consume = "consume", url, topic, "--mode", mode, "--subscription", mode
            seek = f"subscriptions seek {topic} {mode} --to earliest --force"
            async with open_java(*consume, "--name", "java-1") as java:
                await java.wait_until(lambda: len(java.lines) >= 99)
                said = await run(f"subscriptions peek {topic} {mode}", MODES.index(mode), **urls)
                assert ("held by java-1" in said) == (mode == "stream")
                assert java.values == [m.message.value for m in batched if m != in_a_batch]
                with trio.fail_after(PATIENCE):  # an ack that came after the seek would count
                    while (await admin.backlog(topic))[mode]:  # noqa: ASYNC110
                        await trio.sleep(0.02)
                await run(seek, **urls)
                await java.wait_until(lambda: len(java.lines) > 99 and len(java.values[-1]) > 10)
            # A running stream member drops all up to its last ack, which is why it takes --force.
            assert java.values[99:-1] == (sent if mode == "queue" else [])
        await run(seek, **urls)
        restarted = await run_java(*consume, "--name", "java-1", "--count", 101)
        assert restarted.values[:100] == sent
