"""`export` and `import` lose nothing, and say so where they cannot help it."""

import errno
import json
import os
import signal
import sys
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
import trio

import broker_sim
import dagwatch
from dagwatch._cli import reading, streams
from dagwatch._cli.exports import writer as export_writer
from dagwatch._produce.copies import Copy
from dagwatch.schemas import Avro, Int32, String
from tests.support.command_line import invoke
from tests.support.exports import AWKWARD, VECTOR, by_key, held_by, of_kind, store
from tests.support.keys import key_pair
from tests.support.processes import BIN, started
from tests.support.waiting import until

LIMIT = 8192


@dataclass
class First:
    amount: int


@dataclass
class Second(First):
    note: str | None = None


@dataclass
class Third(Second):
    tag: str | None = None


@pytest.fixture
async def sim(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with broker_sim.open_simulator(max_message_size=LIMIT) as sim:
        sim.create("t")
        yield sim


@pytest.fixture
async def client(sim):
    async with dagwatch.open_client(sim.url) as client:
        yield client


@pytest.fixture
def run(sim):
    async def run(command, status=0, stdin=None):
        return await invoke(command, status, stdin=stdin, DAGWATCH_URL=sim.pulsar_url)

    return run


@pytest.fixture
def file(tmp_path):
    return tmp_path / "t.jsonl"


@pytest.fixture
def partial(tmp_path):
    return tmp_path / "t.jsonl.partial"


def numbered(start, stop, schema=None):
    return [Copy(b"%d" % n, f"k{n % 7}", schema=schema) for n in range(start, stop)]


def values(text):
    return [record["value"] for record in of_kind(None, text)]


def stored(sim, topic):
    return sorted(int(message.value) for message in sim.messages(topic))


def export_of(count):
    lines = [{"kind": "dagwatch-export", "version": 1}]
    lines += [{"key": f"k{n % 7}", "value": str(n)} for n in range(count)]
    return [json.dumps(line) for line in [*lines, {"kind": "end", "messages": count}]]


async def test_a_copy_has_every_field_and_each_key_in_order(sim, client, run):
    large = Copy(bytes(range(256)) * 100, "k1", properties={"in": "chunks"})
    large = large._replace(raw_properties={b"c": b"\xfe"}, replicate_to=("west",), schema_id=b"7")
    parts = [AWKWARD + numbered(0, 30), [large, *numbered(30, 60)], numbered(60, 90) + AWKWARD]
    await store(client, "t", parts[0])
    sim.split("t", 0)
    await store(client, "t", parts[1])
    sim.merge("t", 1, 2)
    await store(client, "t", parts[2])
    everything = [copy for part in parts for copy in part]
    assert (await run("export t t.jsonl")).stdout == f"{len(everything)} exported\n"
    sim.create("wide", 3)
    sim.create_classic("classic", 2)
    for topic in ("wide", "classic"):
        done = await run(f"import {topic} t.jsonl")
        assert (done.stdout, done.stderr) == (f"{len(everything)} imported\n", "")
        assert await held_by(client, topic) == by_key(everything)


async def test_each_message_keeps_its_own_schema_and_an_unused_version_is_kept(sim, client, run):
    first, _, third = schemas = [Avro(model)._info for model in (First, Second, Third)]
    async with dagwatch.open_admin(sim.admin_url) as admin:
        for model in (First, Second, Third):
            await admin.add_schema("t", Avro(model))
        copies = [Copy(b"\x02", "k", schema=each) for each in (third, first, None, first, third)]
        await store(client, "t", copies)
        done = await run("export t --json")
        assert json.loads(done.stderr)["exported"] == 5
        await run("import copy --create", stdin=done.stdout)
        assert [each.definition.encode() for each in await admin.schemas("copy")] == [
            each.definition for each in schemas
        ]
        assert [m.schema_version for m in sim.messages("copy")] == [2, 0, None, 0, 2]
        # Where the numbers differ, it is the schema that stays.
        sim.create("other")
        await admin.add_schema("other", Avro(Third))
        await run("import other", stdin=done.stdout)
    assert [m.schema_version for m in sim.messages("other")] == [0, 1, None, 1, 0]


async def test_the_messages_of_one_schema_share_batches(client):
    await store(client, "t", numbered(0, 50, String()._info))
    async with client.open_checkpoint_consumer("t", stop_at_end=True) as consumer:
        assert len({message._info.entry async for message in consumer}) <= 4  # one a bucket


async def test_a_refused_schema_stops_the_import_before_any_message(sim, client, run):
    await store(client, "t", numbered(0, 3, String()._info))
    await run("export t t.jsonl")
    await store(client, "numbers", [Copy(b"0007", schema=Int32()._info)])
    done = await run("import numbers t.jsonl", 1)
    assert "Error: line 2 of t.jsonl: " in done.stderr
    assert "INT32" in done.stderr
    assert stored(sim, "numbers") == [7]
    with pytest.raises(dagwatch.SendError, match="INT32"):  # and none goes as bare bytes
        await store(client, "numbers", numbered(0, 1, String()._info))
    done = await run("import numbers", stdin="\n".join(export_of(2)))
    assert done.stderr.count("has a schema of type INT32, and the export has none") == 1


async def test_a_deleted_schema_is_named_by_both_commands(sim, client, run):
    await store(client, "t", numbered(0, 3, String()._info))
    async with dagwatch.open_admin(sim.admin_url) as admin:
        await admin.delete_schemas("t")
    assert "schema version 0 is deleted" in (await run("export t t.jsonl")).stderr
    done = await run("import copy t.jsonl --create")
    assert done.stderr.count("line 2: schema version 0 was deleted") == 1
    assert await held_by(client, "copy") == by_key(numbered(0, 3))


async def test_the_pinned_export_imports_and_is_written_alike(sim, client, run):
    def as_set_by_producers(text):
        assigned = ("id", "publish_time_ms", "producer_name", "sequence_id", "replicated_from")
        lines = [line for line in text.splitlines()[1:] if '"kind":"checkpoint"' not in line]
        lines = [line for line in lines if '"kind":"loss"' not in line]
        parsed = [json.loads(line) for line in lines]
        return sorted(
            json.dumps({k: each[k] for k in each if k not in assigned}) for each in parsed
        )

    sim.set_policies("public/default", schema_compatibility_strategy="ALWAYS_COMPATIBLE")
    await run(["import", "t", VECTOR])
    written = (await run("export t")).stdout
    assert written.isascii()
    assert written.splitlines()[0] == VECTOR.read_text().splitlines()[0]
    assert as_set_by_producers(written) == as_set_by_producers(VECTOR.read_text())


async def test_start_and_until_choose_by_publish_time(sim, run):
    for hours in (3, 2, 1):
        sim.append("t", 0, [b"%d" % hours], publish_time=datetime.now(UTC) - timedelta(hours=hours))
    assert values((await run("export t --start 150m --until 90m")).stdout) == ["2"]
    done = await run("export t --until 2999-01-01")
    assert values(done.stdout) == ["3", "2", "1"]
    assert "--until is still to come" in done.stderr


async def test_a_corrupt_entry_stops_an_export_which_spares_the_earlier_file(
    sim, run, file, partial
):
    for value in (b"0", b"1", b"2"):
        sim.append("t", 0, [value])
    sim.corrupt("t", 0, 1)
    file.write_text("the earlier export")
    file.chmod(0o600)
    done = await run("export t t.jsonl", 1)
    assert done.stdout == (
        "1 exported; stopped. They are in t.jsonl.partial; to go on, run it again with --resume\n"
    )
    assert "its checksum does not match; if it is damaged, --on-corrupt skip" in done.stderr
    assert file.read_text() == "the earlier export"
    assert "add --resume" in (await run("export t t.jsonl", 1)).stderr
    assert "is truncated" in (await run("import t t.jsonl.partial", 1)).stderr
    sim.create("another")
    await run("export another t.jsonl --resume", 1)

    done = await run("export t t.jsonl --resume --on-corrupt skip --json")
    facts = {"exported": 2, "losses": 1, "complete": True, "partial_file": None}
    assert (json.loads(done.stdout), partial.exists()) == (facts, False)
    assert "cannot be read: its checksum" in done.stderr
    assert (values(file.read_text()), file.stat().st_mode & 0o777) == (["0", "2"], 0o600)
    assert "not exported: entry" in (await run("import another t.jsonl")).stderr


async def test_a_gap_before_a_resume_stops_it_until_it_is_accepted(sim, run, file):
    for value in (b"0", b"1", b"2"):
        sim.append("t", 0, [value])
        sim.rollover("t", 0)
    sim.corrupt("t", 0, 1)
    await run("export t t.jsonl", 1)
    sim.trim("t", 0, keep=1)
    for _ in range(2):  # that it was reported once does not make it pass
        assert "--on-gap continue" in (await run("export t t.jsonl --resume", 1)).stderr
    done = await run("export t t.jsonl --resume --on-gap continue")
    assert done.stdout == "2 exported; gaps and entries left out: 1\n"
    assert values(file.read_text()) == ["0", "2"]
    assert "lost unread messages" in of_kind("loss", file.read_text())[0]["reason"]


async def test_an_encrypted_entry_is_never_skipped_and_needs_its_key(client, run, file, tmp_path):
    await store(client, "t", numbered(0, 1), encrypt={"ops": key_pair("p256").public})
    done = await run("export t t.jsonl --on-corrupt skip", 1)
    assert "encrypted for the key 'ops'" in done.stderr
    (tmp_path / "ops.key").write_text(key_pair("p256").private)
    done = await run("export t t.jsonl --resume --decrypt ops=ops.key")
    assert (done.stdout, file.stat().st_mode & 0o777) == ("1 exported\n", 0o600)
    assert "values are written decrypted, to a file that only you may read" in done.stderr
    assert (values(file.read_text()), of_kind("loss", file.read_text())) == (["0"], [])


async def test_decrypted_values_stay_private_whatever_file_they_replace(sim, client, run, file):
    await store(client, "t", numbered(0, 1), encrypt={"ops": key_pair("p256").public})
    sim.append("t", 0, [b"1"])
    sim.corrupt("t", 0, 1)
    file.with_name("ops.key").write_text(key_pair("p256").private)
    file.touch()
    file.chmod(0o644)
    await run("export t t.jsonl --decrypt ops=ops.key", 1)
    await run("export t t.jsonl --resume --on-corrupt skip")
    assert (values(file.read_text()), file.stat().st_mode & 0o777) == (["0"], 0o600)


async def test_a_resume_keeps_its_start_and_until(sim, run, file):
    def append(segment, value, hours):
        sim.append("t", segment, [value], publish_time=datetime.now(UTC) - timedelta(hours=hours))

    for value, hours in ((b"old", 5), (b"0", 3), (b"damaged", 3)):
        append(0, value, hours)
    sim.corrupt("t", 0, 2)
    sim.split("t", 0)
    append(1, b"1", 3)
    append(2, b"late", 1)
    await run("export t t.jsonl --start 4h --until 2h", 1)
    await run("export t t.jsonl --resume --on-corrupt skip")
    assert values(file.read_text()) == ["0", "1"]


@pytest.mark.parametrize("interval", [0, 999])
async def test_an_export_goes_on_after_a_full_disk_has_cut_a_line(
    interval, sim, client, run, file, monkeypatch
):
    await store(client, "t", copies := numbered(0, 250, String()._info))
    monkeypatch.setattr(reading, "_BATCH_MESSAGES", 100)
    write_all = streams._write_all

    def write_until_full(output, data):
        room = 30_000 - os.fstat(output.fileno()).st_size
        write_all(output, data[:room])
        if len(data) > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(streams, "_write_all", write_until_full)
        patch.setattr(export_writer, "_CHECKPOINT_INTERVAL_SECONDS", interval)
        done = await run("export t t.jsonl --json", 1)
    assert "cannot write t.jsonl.partial: No space left" in done.stderr
    assert (json.loads(done.stdout)["exported"] > 0) == (interval == 0)
    sim.split("t", 0)
    assert (await run("export t t.jsonl --resume")).stdout == "250 exported\n"
    assert len(of_kind("schema", file.read_text())) == 1
    await run("import copy t.jsonl --create")
    assert await held_by(client, "copy") == by_key(copies)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signal or lock")
async def test_a_signal_leaves_a_file_to_resume_that_no_other_export_may_touch(
    sim, client, run, file, partial
):
    await store(client, "t", numbered(0, 20))
    sim.split("t", 0)
    await store(client, "t", numbered(20, 40))
    sim.set_policies("public/default", dispatch_rate=(1, 3600))
    async with started(BIN / "dagwatch", "export", "t", file, "--url", sim.url) as process:
        await until(lambda: partial.exists() and b'"value"' in partial.read_bytes())
        assert "another export is writing" in (await run("export t t.jsonl --resume", 1)).stderr
        process.send_signal(signal.SIGTERM)
        assert await process.wait() == -signal.SIGTERM
        said = (await process.stdout.receive_some()).decode()
    assert said.startswith(f"{len(values(partial.read_text()))} exported; stopped")
    sim.set_policies("public/default", dispatch_rate=None)
    await run("export t t.jsonl --resume")
    assert sorted(map(int, values(file.read_text()))) == list(range(40))


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("export missing t.jsonl", 1, "has no topic"),
        ("export t no/such/folder.jsonl", 1, "cannot write no/such/folder.jsonl.partial"),
        ("export t t.jsonl --resume", 1, "there is no t.jsonl.partial"),
        ("export t --resume", 2, "--resume needs FILE"),
        ("export t t.jsonl --start latest", 2, "leaves nothing"),
        ("export t t.jsonl --start 1h --until 2h", 2, "nothing lies between"),
        ("import t missing.jsonl", 2, "No such file"),
    ],
)
async def test_a_mistake_is_named_and_leaves_no_file(command, status, words, run, tmp_path):
    assert words in (await run(command, status)).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("text", ["notes\n", "\n".join(export_of(2)[1:]), ""])
async def test_resume_refuses_a_file_that_is_no_export(text, run, partial):
    partial.write_text(text)
    assert "t.jsonl.partial cannot be resumed" in (await run("export t t.jsonl --resume", 1)).stderr
    assert not text or partial.read_text() == text


async def test_a_link_stays_a_link_and_a_device_a_device(sim, run, file, tmp_path):
    (link := tmp_path / "link").symlink_to(file)
    await run("export t link")
    assert link.is_symlink()
    assert of_kind("end", file.read_text()) == [{"kind": "end", "messages": 0}]
    os.mkfifo(fifo := tmp_path / "fifo")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)) as reading:  # noqa: ASYNC230
        await run("export t fifo")
        assert (reading.read(), fifo.is_fifo()) == (file.read_text(), True)


async def test_what_consume_prints_is_refused_by_name_and_creates_nothing(sim, run, file):
    sim.append("t", 0, [b"0"])
    file.write_text(printed := (await run("consume t --json --stop-at-end")).stdout)
    for source, stdin in (("t.jsonl", None), ("-", printed)):
        done = await run(f"import copy {source} --create", 1, stdin)
        assert "is not an export: it is the output of `dagwatch consume --json`" in done.stderr
    assert "has no topic" in (await run("export copy", 1)).stderr


async def test_nothing_is_sent_of_a_file_with_a_bad_line_or_without_an_end(
    sim, run, file, monkeypatch
):
    monkeypatch.setattr(streams, "_READ_BYTES", 1000)
    lines = export_of(100)  # more than one piece
    file.write_text("\n".join([*lines[:-2], '{"vaule": ""}', lines[-1]]))
    done = await run("import t t.jsonl", 1)
    assert "line 101 of t.jsonl: " in done.stderr
    file.write_text("\n".join(export_of(2)))
    assert "has 4 lines" in (await run("import t t.jsonl --from-line 5", 2)).stderr
    file.write_text("\n".join(lines)[:-40])
    assert "t.jsonl is truncated: line 101 is cut" in (await run("import t t.jsonl", 1)).stderr
    assert stored(sim, "t") == []
    done = await run("import t t.jsonl --allow-incomplete --from-line 92")
    assert done.stderr.count("is truncated") == 1
    assert done.stdout == "9 imported, and 90 before line 92 passed over\n"
    assert stored(sim, "t") == list(range(90, 99))


async def test_a_pipe_of_which_nothing_is_sent_says_so(sim, run):
    lines = export_of(3)
    schema = '{"kind":"schema","version":0,"type":"STRING"}'  # for which the topic is dialled
    done = await run("import t --from-line 7", 2, "\n".join([lines[0], schema, *lines[1:]]))
    assert ("has 6 lines" in done.stderr, done.stdout) == (True, "")
    done = await run("import t", 1, "\n".join([*lines[:3], "{}", *lines[4:]]))
    assert "line 4 of standard input: " in done.stderr
    assert ("Nothing was sent" in done.stderr, stored(sim, "t")) == (True, [])


async def test_a_pipe_stops_at_a_bad_line_and_goes_on_from_it(sim, run, monkeypatch):
    monkeypatch.setattr(streams, "_READ_BYTES", 100)
    lines = export_of(20)
    done = await run("import t", 1, "\n".join([*lines[:11], "oops", *lines[12:]]))
    assert "line 12 of standard input: it is not JSON" in done.stderr
    assert (
        done.stdout
        == "10 imported; stopped. To go on, import the same export with --from-line 12\n"
    )
    await run("import t --from-line 12", stdin="\n".join(lines))
    assert stored(sim, "t") == list(range(20))


async def test_after_a_failed_send_going_on_loses_nothing_and_repeats_what_it_says(
    sim, run, file, monkeypatch
):
    monkeypatch.setattr(streams, "_READ_BYTES", 300)
    lines = export_of(40)
    lines[16] = json.dumps(json.loads(lines[16]) | {"deliver_at_ms": 2**42})
    file.write_text("\n".join(lines))
    sim.set_policies("public/default", max_delivery_delay_in_millis=1000)
    facts = json.loads((await run("import t t.jsonl --json", 1)).stdout)
    assert (facts["next_line"], facts["complete"]) == (17, False)
    assert facts["sent"] == len(stored(sim, "t")) == 15 + facts["may_repeat"] < 30
    sim.set_policies("public/default", max_delivery_delay_in_millis=None)
    await run("import t t.jsonl --from-line 17")
    assert set(stored(sim, "t")) == set(range(40))
    assert len(stored(sim, "t")) == 40 + facts["may_repeat"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"properties": {"p": "x" * LIMIT}}, "the message has"),
        ({"replicate_to": ["x" * LIMIT]}, "its schema id and clusters to replicate to take"),
    ],
)
async def test_a_line_that_no_broker_would_take_is_named(fields, words, sim, run):
    lines = export_of(3)
    lines[2] = json.dumps({"value": "1"} | fields)
    done = await run("import t --json", 1, "\n".join(lines))
    assert f"line 3 of standard input: {words}" in done.stderr
    assert (json.loads(done.stdout)["next_line"], stored(sim, "t")) == (3, [0])


@pytest.mark.parametrize("splits", [False, True])
async def test_lost_receipts_during_an_import_repeat_nothing(splits, sim, client, run, file):
    file.write_text("\n".join(export_of(30)))
    async with trio.open_nursery() as nursery:
        with sim.drop("send_receipts"):
            nursery.start_soon(run, "import t t.jsonl")
            await until(lambda: sim.messages("t"))
            sim.cut()
        if splits:
            sim.split("t", 0)
    assert await held_by(client, "t") == by_key(numbered(0, 30))


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signal")
async def test_a_signal_makes_an_import_say_where_it_stopped(sim, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with open(fifo, "r+b", buffering=0) as pipe:  # noqa: ASYNC230
        pipe.write("\n".join(export_of(9)).encode()[:-40])
        async with started(BIN / "dagwatch", "import", "t", fifo, "--url", sim.url) as process:
            await until(lambda: len(sim.messages("t")) == 8)
            process.send_signal(signal.SIGTERM)
            assert await process.wait() == -signal.SIGTERM
            assert (await process.stdout.receive_some()).endswith(b"--from-line 10\n")


async def test_both_work_through_a_proxy():
    async with broker_sim.open_simulator(brokers=2, proxy=True) as sim:
        async with dagwatch.open_client(sim.pulsar_url) as client:
            await store(client, "t", copies := numbered(0, 9, String()._info))
            exported = await invoke("export t", DAGWATCH_URL=sim.pulsar_url)
            await invoke("import copy --create", stdin=exported.stdout, DAGWATCH_URL=sim.pulsar_url)
            assert await held_by(client, "copy") == by_key(copies)
