"""Java writes a topic across a split, and reads in the imported copy all that it wrote."""

from functools import partial

import pytest

import dagwatch
from tests.support.cases import fresh_name, side_by_side
from tests.support.command_line import run
from tests.support.exports import AWKWARD, by_key, held_by, store
from tests.support.java import run_java

pytestmark = [pytest.mark.pulsar, pytest.mark.xdist_group("values")]

# The options of Java's writer before the split and after it, and the schema of its reader.
CASES = {
    "nulls and chunks": ("--null-every 3", "--size 5500000 --chunk 2000000 --count 1", "bytes"),
    "two versions": ("--schema avro", "--schema avro-next --compression lz4", "auto"),
    "protobuf": ("--schema protobuf-native", "--schema protobuf-native", "auto"),
    "pairs": ("--schema pair", "--schema pair", "pair"),
    "separated pairs": ("--schema pair-separated", "--schema pair-separated", "pair-separated"),
}


async def test_java_reads_in_a_copy_what_it_reads_in_the_source(standalone, tmp_path):
    url = standalone.url

    async def copy_of(source):
        copy, file = fresh_name("copy"), tmp_path / fresh_name("export")
        await run(["export", source, file, "--url", url])
        await run(["import", copy, file, "--create", "--url", url])
        assert await admin.schemas(copy) == await admin.schemas(source)
        return copy

    async def as_java_reads(topic, schema, count):
        options = ["--schema", schema, "--count", count, "--mode", "queue"]
        lines = (await run_java("read", url, topic, *options)).lines
        return {each["properties"]["index"]: (each["key"], each["value"]) for each in lines}

    async def written_by_java(before, after, schema):
        source = (await admin.create(fresh_name("source"))).topic
        sent = (await run_java("write", url, source, "--count", 6, *before.split())).lines
        await admin.split(source, 0)
        options = ["--first", 6, *after.split(), *([] if "--count" in after else ["--count", 6])]
        sent += (await run_java("write", url, source, *options)).lines
        copy = await copy_of(source)
        assert await held_by(client, copy) == await held_by(client, source)
        read = await as_java_reads(copy, schema, len(sent))
        assert len(read) == len(sent)
        assert read == await as_java_reads(source, schema, len(sent))

    async def what_java_cannot_write():
        await store(client, source := fresh_name("source"), AWKWARD)
        await admin.split(source, 0)
        await store(client, source, AWKWARD)
        await admin.merge(source, 1, 2)
        await store(client, source, AWKWARD)
        copy = await copy_of(source)
        assert await held_by(client, copy) == by_key(AWKWARD * 3)
        options = ["--mode", "checkpoint", "--subscription", "s", "--count", 3 * len(AWKWARD)]
        lines = (await run_java("consume", url, copy, *options)).lines
        read = {each["value"]: (each["key"], each["event_time"]) for each in lines}
        assert read["event time"] == ("t", 1_767_225_600_123)
        assert read["binary key"] == ("/wA=", None)

    async with (
        dagwatch.open_client(url) as client,
        dagwatch.open_admin(standalone.admin_url) as admin,
    ):
        cases = {name: partial(written_by_java, *case) for name, case in CASES.items()}
        await side_by_side(cases | {"every field": what_java_cannot_write})
