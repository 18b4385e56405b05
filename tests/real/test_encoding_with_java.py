"""`consume --json` decodes what Java writes, and Java reads what `produce --encode` makes of it."""

import json
from functools import partial

import pytest

import dagwatch
from tests.support.cases import fresh_name, side_by_side
from tests.support.command_line import run
from tests.support.java import run_java

pytestmark = [pytest.mark.pulsar, pytest.mark.xdist_group("values")]

# The kinds of Samples.java whose stored schemas differ in a way that a broker could mind.
KINDS = ["json-rich", "avro-rich", "protobuf-nested", "protobuf-native", "pair-separated"]


async def test_a_decoded_value_is_encoded_to_what_java_reads_as_the_original(standalone):
    async def there_and_back(kind):
        topic = (await admin.create(fresh_name("encode"))).topic
        await run_java("write", standalone.url, topic, "--schema", kind)
        consume = f"consume {topic} --url {standalone.url} --stop-at-end --json"
        line = json.dumps(json.loads(await run(consume))["decoded"])
        await run(f"produce {topic} --url {standalone.url} --encode", stdin=line)
        java = await run_java("read", standalone.url, topic, "--schema", kind, "--count", 2)
        first, again = java.lines
        assert again["value"] == first["value"]
        assert len(await admin.schemas(topic)) == 1

    async with dagwatch.open_admin(standalone.admin_url) as admin:
        await side_by_side({kind: partial(there_and_back, kind) for kind in KINDS})
