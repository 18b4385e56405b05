"""`consume` and `produce` on topics with schemas, chunks, encryption and binary keys."""

import json
from functools import partial

import pytest

import broker_sim
import dagwatch
from dagwatch import schemas
from tests.support.cases import side_by_side
from tests.support.command_line import invoke
from tests.support.keys import key_pair

LIMIT = 4096


@pytest.fixture
async def sim():
    async with broker_sim.open_simulator(max_message_size=LIMIT) as sim:
        yield sim


async def run(sim, *arguments, stdin=b"", status=0):
    done = await invoke([*arguments, "--url", sim.pulsar_url], status, stdin=stdin)
    return done.stdout.splitlines(), done.stderr


async def send(sim, topic, value, options, **fields):
    async with (
        dagwatch.open_client(sim.url) as client,
        client.open_producer(topic, create=True, **options) as producer,
    ):
        for _ in range(2):
            await producer.send(value, **fields)


async def test_consume_says_what_it_does_not_decode_and_shows_all_that_a_message_has(sim):
    async def numbers():
        await send(sim, "numbers", 0x31323334, {"schema": schemas.Int32()})
        lines, errors = await run(sim, "consume", "numbers", "--stop-at-end")
        assert (lines, errors.count("\n")) == (["1234"] * 2, 1)
        assert "a schema of type INT32, but values are printed as the bytes" in errors

    async def chunked_text():
        options, text = {"schema": schemas.String(), "chunking": True}, "é" * LIMIT
        await send(sim, "text", text, options, key=b"\xff", ordering_key=b"abc")
        lines, errors = await run(sim, "consume", "text", "--stop-at-end", "--json")
        assert (len(lines), errors) == (2, "")
        expected = {"value": text, "key": "/w==", "key_base64": "/w==", "schema_version": 0}
        assert json.loads(lines[0]).items() >= (expected | {"ordering_key_base64": "YWJj"}).items()

    async def encrypted():
        await send(sim, "secret", b"", {"encrypt": {"ops": key_pair("p256").public}})
        lines, errors = await run(sim, "consume", "secret", "--on-corrupt", "raise", status=1)
        assert "for the key 'ops'; give its private key with --decrypt" in errors
        assert (lines, "decrypt=" in errors) == ([], False)

    await side_by_side({case.__name__: case for case in (numbers, chunked_text, encrypted)})


async def test_produce_warns_of_a_schema_and_suggests_nothing_that_it_cannot_do(sim):
    async def typed():
        await send(sim, "numbers", 1, {"schema": schemas.Int32()})
        lines, errors = await run(sim, "produce", "numbers", stdin=b"1234\n")
        assert lines == ["1 sent, 0 failed"]
        assert "a schema of type INT32, but lines are sent as they are" in errors

    async def too_large():
        await send(sim, "text", "", {"schema": schemas.String()})
        _, errors = await run(sim, "produce", "text", stdin=b"x" * 2 * LIMIT, status=1)
        assert errors.startswith("line 1: ")
        assert errors.endswith("; this command sends no chunks\n")

    async def refused(namespace, remedy, **policy):
        await send(sim, f"{namespace}/t", 1, {"schema": schemas.Int32()})
        sim.set_policies(namespace, **policy)
        _, errors = await run(sim, "produce", f"{namespace}/t", stdin=b"1\n", status=1)
        assert remedy in errors

    await side_by_side(
        {
            "typed": typed,
            "too large": too_large,
            "encryption": partial(refused, "a/b", "does not encrypt", encryption_required=True),
            "schemas": partial(
                refused, "a/c", "produce --encode", is_schema_validation_enforced=True
            ),
        }
    )
