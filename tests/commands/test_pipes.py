"""The options of `produce` and `consume` that shape a message, and what they say of a mistake."""

import json
import os
import pty
from datetime import UTC, datetime

import pytest
import trio
from hypothesis import example, given, settings
from hypothesis import strategies as st

import broker_sim
import dagwatch
from dagwatch._cli.produce.json_lines import key_of
from dagwatch._cli.showing import as_text_line
from dagwatch.testing import make_message
from tests.support.command_line import invoke
from tests.support.keys import key_pair
from tests.support.processes import BIN, environment
from tests.support.waiting import until


@pytest.fixture
async def sim():
    async with broker_sim.open_simulator() as sim:
        sim.create("t")
        yield sim


@pytest.fixture
def run(sim):
    return lambda *words, **options: invoke(*words, **options, DAGWATCH_URL=sim.pulsar_url)


async def send(sim, *values, encrypt=None, **fields):
    async with (
        dagwatch.open_client(sim.url) as client,
        client.open_producer("t", encrypt=encrypt) as producer,
    ):
        return [await producer.send(value, **fields) for value in values]


async def test_every_line_gets_the_key_and_the_properties(sim, run):
    await run("produce t --key k --property a=b=c --property empty=", stdin="1\n2\n")
    stored = [(m.key, m.value, m.properties) for m in sim.messages("t")]
    assert stored == [("k", value, {"a": "b=c", "empty": ""}) for value in (b"1", b"2")]


def test_a_key_field_may_be_nested_and_a_name_with_dots_wins():
    assert key_of(b'{"a": {"b": {"c": 1}}}', "a.b.c") == "1"
    assert key_of(b'{"a": {"b": 1}, "a.b": 2}', "a.b") == "2"
    assert key_of(b'{"a": {"b.c": null}}', "a.b.c") is None
    for line in [b'{"a": null}', b'{"a": "b"}', b'{"a": ["b"]}', b'{"b": 1}', b'{"a": {}}']:
        with pytest.raises(ValueError, match=r"has no field 'a\.b'"):
            key_of(line, "a.b")


@pytest.mark.parametrize(
    "text",
    [
        '[\n{"id": 1},\n{"id": 2}\n]',
        '\n[{"id": 1},\n{"id": 2}\n]',
        '[{"id": 1}\n,\n{"id": 2}\n]',
        '{"id": 1},\n{"id": 2}',
        '{"orders": [\n{"id": 1},\n{"id": 2}\n]}',
        '{\n"customer":\n{"id": 1}\n}',
        '[{"id": 1}, {"id": 2}]',
        'HTTP/1.1 200 OK\n\n[\n{"id": 1},\n{"id": 2}\n]',
    ],
)
async def test_no_part_of_a_json_document_is_taken_for_a_line(sim, run, text):
    done = await run("produce t --key-field id", 1, stdin=text)
    assert (sim.messages("t"), "as `jq -c '.[]'` does for an array" in done.stderr) == ([], True)


@pytest.mark.parametrize("first", ["[INFO] starting", '{"id": 1', "[1]"])
async def test_a_first_line_that_is_merely_bad_stops_no_other(sim, run, first):
    done = await run("produce t --key-field id", 1, stdin=first + '\n{"id": 2}')
    assert done.stdout == "1 sent, 1 failed; lines not sent: 1\n"


async def test_an_array_after_good_lines_stops_the_command_and_those_are_counted(sim, run):
    done = await run("produce t --key-field id", 1, stdin='{"id": 0}\n[{"id": 1},\n{"id": 2}\n]')
    assert done.stdout == "1 sent, 0 failed; stopped, and sent nothing after line 1\n"
    assert ([m.key for m in sim.messages("t")], "line 2 begins" in done.stderr) == (["0"], True)


async def test_a_json_document_still_passes_as_plain_lines_with_a_warning(run):
    done = await run("produce t", stdin="[\n1\n]")
    assert (done.stdout, "spans several lines" in done.stderr) == ("3 sent, 0 failed\n", True)


async def test_printed_messages_pass_with_a_warning_and_an_export_is_refused(sim, run):
    await send(sim, b"paid")
    printed = (await run("consume t --stop-at-end --json")).stdout
    done = await run("produce t", stdin=printed * 2)
    assert (done.stdout, done.stderr.count("`dagwatch export`")) == ("2 sent, 0 failed\n", 1)
    exported = (await run("export t")).stdout
    assert "load it with `dagwatch import`" in (await run("produce t", 1, stdin=exported)).stderr
    assert len(sim.messages("t")) == 3
    done = await run("produce t", stdin=exported.partition("\n")[2])
    assert "looks like a part of an export" in done.stderr


JSON_VALUES = st.recursive(st.text(), lambda v: st.lists(v) | st.dictionaries(st.text(), v))


@settings(max_examples=40)
@given(JSON_VALUES, st.sampled_from([None, 1, "\t"]))
@example({"\xa0": ["\x7f\x9b\u2028\u202e\U000e0001"]}, None)
def test_json_is_printed_as_one_harmless_line_of_the_same_value(value, indent):
    line = as_text_line(make_message(json.dumps(value, ensure_ascii=False, indent=indent).encode()))
    assert (json.loads(line), line.replace("\t", "").isprintable()) == (value, True)


async def test_until_ends_before_a_time_and_json_has_the_event_time(sim, run):
    await send(sim, b"early", event_time=datetime(2024, 1, 2, tzinfo=UTC))
    first = json.loads((await run("consume t --count 1 --json")).stdout)
    assert first["event_time"] == "2024-01-02T00:00:00.000+00:00"
    await until(lambda: datetime.now(UTC).isoformat()[:23] > first["publish_time"][:23])
    await send(sim, b"late")
    late = json.loads((await run("consume t --count 2 --json")).stdout.splitlines()[1])
    assert late["event_time"] is None
    assert (await run(f"consume t --start 1h --until {late['publish_time']}")).stdout == "early\n"


async def test_ids_pick_messages_and_raw_writes_their_bytes(sim, run):
    first, _, last = await send(sim, b"\xff\n\x1b", None, b"c")
    assert (await run(f"consume t --id {last} --id {first}")).stdout == "c\n\\xff\\n\\x1b\n"
    assert (await run(f"consume t --id {first} --raw")).stdout_bytes == b"\xff\n\x1b"
    assert (await run("consume t --stop-at-end --raw")).stdout_bytes == b"\xff\n\x1b\n\nc\n"
    assert "has no message 0:" in (await run(f"consume t --id {last}9", 1)).stderr


async def test_raw_values_are_still_escaped_on_a_terminal(sim):
    await send(sim, b"\x1b[2J")
    reading, writing = pty.openpty()
    command = [BIN / "dagwatch", "consume", "t", "--raw", "--count", "1", "--url", sim.pulsar_url]
    await trio.run_process(command, stdout=writing, env=environment())
    async with trio.lowlevel.FdStream(reading) as screen:
        assert await screen.receive_some() == b"\\x1b[2J\r\n"
    os.close(writing)


async def test_every_way_of_reading_decrypts_and_a_wrong_key_is_named(sim, run, tmp_path):
    keys = key_pair("p256")
    (message_id,) = await send(sim, b"card", encrypt={"ops": keys.public})
    (tmp_path / "ops.key").write_text(keys.private, "utf-16")
    (tmp_path / "ops.pub").write_text(keys.public)
    for way in ["--count 1", f"--id {message_id}", "--mode queue --subscription s --count 1"]:
        done = await run(f"consume t {way} --decrypt ops=~/ops.key", HOME=str(tmp_path))
        assert done.stdout == "card\n"
    for option, status, words in [
        ("", 1, "for the key 'ops'; give its private key with --decrypt NAME=PEM"),
        (f"--decrypt other={tmp_path}/ops.key", 1, "and --decrypt has only the key 'other'"),
        (f"--decrypt ops={tmp_path}/ops.pub", 2, "the file of --decrypt ops is a public key"),
        (f"--decrypt ops={tmp_path}/none", 2, "cannot read the file of --decrypt ops"),
        ("--decrypt 'ops=-----BEGIN s3cret'", 2, "the path of its PEM file"),
    ]:
        assert words in (await run(f"consume t --stop-at-end {option}", status)).stderr


@pytest.mark.parametrize("mode", ["queue", "stream"])
async def test_joining_says_when_it_creates_a_subscription_and_points_to_peek_and_skip(
    sim, run, mode
):
    await send(sim, b"paid")
    command = f"consume t --mode {mode} --subscription 'bil ing' --count 1"
    created, looked, acked = [(await run(command + ack)).stderr for ack in ("", "", " --ack")]
    assert created.startswith("created the subscription 'bil ing', and ")
    assert created.endswith(": dagwatch subscriptions delete t 'bil ing'\n")
    assert looked.endswith(": dagwatch subscriptions peek t 'bil ing'\n")
    assert acked.endswith(": dagwatch subscriptions skip t 'bil ing' ID\n")
    assert "created" not in looked + acked


async def test_a_missing_topic_names_what_this_command_can_do_about_it(run):
    assert "or create it with --create" in (await run("produce none", 1)).stderr
    assert "or create it with `dagwatch topics create`" in (await run("consume none", 1)).stderr
    assert (await run("produce none --encode", 1)).stderr.endswith("none; check the name\n")
    joining = "consume none --mode queue --subscription s --count 1"
    assert (await run(joining, 1)).stderr.startswith("Error: ")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("produce t --key a --key-field b", "not both"),
        ("produce t --property a", "--property takes K=V"),
        ("produce t --property =a", "--property takes K=V"),
        ("produce t --property a=1 --property a=2", "names 'a' twice"),
        ("produce t --property a=\udcff", "--property cannot be written as UTF-8"),
        ("produce t --key \udcff", "--key cannot be written as UTF-8"),
        ("consume t --raw --json", "not both"),
        ("consume t --id 1:2", "is not a message id"),
        ("consume t --id 0:1:2:3 --count 0", "--id names the messages"),
        ("consume t --until latest", "--until must be a time"),
        ("consume t --start latest --until 2h", "is not before --until 2h"),
        ("consume t --start 1h --until 2h", "is not before --until 2h"),
        ("consume t --mode queue --subscription s --until 1h", "the broker keeps the position"),
    ],
)
async def test_wrong_usage_is_explained(run, command, words):
    assert words in (await run(command, 2)).stderr
