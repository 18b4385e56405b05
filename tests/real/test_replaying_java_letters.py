"""The Java client's dead letters are replayed, and the Java client reads the replay."""

from collections import Counter

import pytest

import dagwatch
from tests.support.cases import fresh_name
from tests.support.command_line import run
from tests.support.dead_letters import stored
from tests.support.java import open_java, run_java
from tests.support.waiting import take

pytestmark = [pytest.mark.pulsar, pytest.mark.xdist_group("values")]


async def test_java_reads_its_letters_again_by_the_schemas_that_they_were_written_with(standalone):
    url = standalone.url
    async with (
        dagwatch.open_admin(standalone.admin_url) as admin,
        dagwatch.open_client(url) as client,
    ):
        topic = (await admin.create(fresh_name("rejected"), 2)).topic
        dead = (await admin.create(f"{topic}-DLQ")).topic
        await run_java("write", url, topic, "--schema", "avro", "--count", 4, "--null-every", 3)
        await run_java("write", url, topic, "--schema", "avro-next", "--count", 4, "--first", 4)
        next_order = ["--schema", "avro-next"]
        async with (
            open_java("reject", url, topic, *next_order),
            client.open_checkpoint_consumer(dead) as letters,
        ):
            missing = set(map(str, range(8)))  # it writes some letters twice
            while missing:
                missing.discard((await take(letters, 1, ack=False))[0].properties["index"])

        urls = "--url", url, "--admin-url", standalone.admin_url
        listed = await run(["dead-letters", "list", dead, *urls])
        assert "subscription java" in listed
        assert listed.count("  value   {") + listed.count("(null)") == listed.count("  origin  ")
        await run(["dead-letters", "replay", dead, *urls])
        messages = await stored(client, topic)
    versions = Counter((int(each.properties["index"]), each.schema_version) for each in messages)
    assert sorted(versions) == [(n, n // 4) for n in range(8)]
    assert min(versions.values()) >= 2

    options = "--count", len(messages), "--subscription", "after"
    lines = (await run_java("read", url, topic, *next_order, *options)).lines
    assert len({repr([line["key"], line["value"], line["properties"]]) for line in lines}) == 8
