"""Java writes a topic across a split, and reads in the imported copy all that it wrote."""

from functools import partial

import pytest

import dagwatch
from tests.support.cases import fresh_name, side_by_side
from tests.support.command_line import run
from tests.support.exports import AWKWARD, by_key, held_by, store
from tests.support.java import run_java

pytestmark = [pytest.mark.pulsar, pytest.mark.xdist_group("values")]

# Java reads a message that has a schema id only with that schema's registry.
EXTERNALLY_TYPED = [copy for copy in AWKWARD if copy.schema_id]
OTHERS = [copy for copy in AWKWARD if not copy.schema_id]

# The options of each of Java's writers, with a split between them, and the schema of its reader.
# Each costs a JVM, and a copy's bytes are compared, so one type of schema stands for most others.
CASES = {
    "nulls and chunks": (["--null-every 2 --size 5500000 --chunk 2000000 --count 2"], "bytes"),
    "two versions": (["--schema avro", "--schema avro-next --compression lz4"], "auto"),
    "separated pairs": (["--schema pair-separated"], "pair-separated"),
}


async def test_a_copy_has_the_bytes_that_java_wrote_and_java_decodes_them(standalone, tmp_path):
    url = standalone.url

    async def copy_of(source):
        copy, file = fresh_name("copy"), tmp_path / fresh_name("export")
        await run(["export", source, file, "--url", url])
        await run(["import", copy, file, "--create", "--url", url])
        assert await admin.schemas(copy) == await admin.schemas(source)
        return copy

    async def written_by_java(writers, schema):
        source, sent = (await admin.create(fresh_name("source"))).topic, []
        for options in writers:
            if sent:
                await admin.split(source, 0)
            count = [] if "--count" in options else ["--count", 6]
            options = ["--first", len(sent), *options.split(), *count]
            sent += (await run_java("write", url, source, *options)).lines
        copy = await copy_of(source)
        assert await held_by(client, copy) == await held_by(client, source)
        options = ["--schema", schema, "--count", len(sent), "--mode", "queue"]
        read = (await run_java("read", url, copy, *options)).lines
        values = {int(each["properties"]["index"]): each["value"] for each in read}
        assert sorted(values) == [each["index"] for each in sent]
        assert len({repr(each) for each in values.values()}) == len(sent)

    async def with_a_schema_id():
        await store(client, source := fresh_name("source"), EXTERNALLY_TYPED)
        assert await held_by(client, await copy_of(source)) == by_key(EXTERNALLY_TYPED)

    async def what_java_cannot_write():
        await store(client, source := fresh_name("source"), OTHERS)
        await admin.split(source, 0)
        await store(client, source, OTHERS)
        await admin.merge(source, 1, 2)
        await store(client, source, OTHERS)
        copy = await copy_of(source)
        assert await held_by(client, copy) == by_key(OTHERS * 3)
        options = ["--mode", "checkpoint", "--subscription", "s", "--count", 3 * len(OTHERS)]
        lines = (await run_java("consume", url, copy, *options)).lines
        read = {each["value"]: (each["key"], each["event_time"]) for each in lines}
        assert read["event time"] == ("t", 1_767_225_600_123)
        assert read["binary key"] == ("/wA=", None)

    async with (
        dagwatch.open_client(url) as client,
        dagwatch.open_admin(standalone.admin_url) as admin,
    ):
        cases = {name: partial(written_by_java, *case) for name, case in CASES.items()}
        cases |= {"every field": what_java_cannot_write, "a schema id": with_a_schema_id}
        await side_by_side(cases)
