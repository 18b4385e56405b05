"""Messages with every field, and what a topic holds in a form that its copy must equal."""

import json
from collections import defaultdict

from dagwatch._cli.copying import open_copier
from dagwatch._produce.copies import Copy
from dagwatch._topic.writers import Writers
from tests.support.processes import ROOT

VECTOR = ROOT / "tests/vectors/export-1.jsonl"
NANOSECONDS = 1_767_225_600_123_456_789  # as an event time, beyond any datetime

AWKWARD = [
    Copy(b"plain", "customer-7"),
    Copy(None, "null"),
    Copy(b"", "empty"),
    Copy(b"\xff\x00\xfe", "binary"),
    Copy("é\u00a0\u2028\x1b[2J\r\n😀\ufeff".encode(), "é\n😀"),
    Copy(b"no key"),
    Copy(b"empty key", ""),
    Copy(b"binary key", b"\xff\x00"),
    Copy(b"binary key that could be text", b"abc"),
    Copy(b"empty binary key", b""),
    Copy(b"ordering keys", "a", b"\xfe"),
    Copy(None, None, b"only an ordering key"),
    Copy(b"empty ordering key", "a", b""),
    Copy(b"properties", "p", properties={"z": "1", "": "", "kind": "é\n"}),
    Copy(
        b"as C++ allows", "p", properties={"a": "b"}, raw_properties={b"\xff": b"1", b"c": b"\xfe"}
    ),
    Copy(b"event time", "t", event_ms=1_767_225_600_123),
    Copy(b"in nanoseconds", "t", event_ms=NANOSECONDS),
    Copy(b"delayed", "t", deliver_at_ms=1_000),
    Copy(b"replicated", "t", replicate_to=("__local__", "west")),
    Copy(b"externally typed", "t", schema_id=b"\x00\x00\x00\x00\x07"),
]


async def store(client, topic, copies, **options):
    async with open_copier(client, topic, create=True, **options) as copier:
        for copy in copies:
            copier.add(copy)


async def held_by(client, topic, **options):
    """Its messages, each with its schema, by the key that keeps them in order."""
    copies = []
    async with client.open_checkpoint_consumer(topic, stop_at_end=True, **options) as consumer:
        consumer._inbox.keeps_entry_fields = True
        writers = Writers(consumer._reader.watch)
        async for message in consumer:
            copies.append(Copy.of(message, await writers.schema_of(message)))
    return by_key(copies)


def by_key(copies):
    keys = defaultdict(list)
    for copy in copies:
        # A broker gives a schema its topic's name.
        schema = copy.schema and copy.schema._replace(name="")
        keys[copy.ordering_key, copy.key].append(copy._replace(schema=schema))
    keys[None, None].sort(key=repr)  # which are in no order
    return dict(keys)


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def of_kind(kind, text):
    return [record for record in records(text) if record.get("kind") == kind]
