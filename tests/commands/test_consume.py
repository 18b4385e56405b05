import base64
import json
import signal
from datetime import UTC, datetime, timedelta

import pytest

import broker_sim
import dagwatch
from dagwatch._cli.input import parse_duration, parse_time
from tests.support.command_line import call, invoke
from tests.support.processes import BIN, started
from tests.support.waiting import until


@pytest.fixture
async def sim():
    async with broker_sim.open_simulator() as sim:
        sim.create("t")
        yield sim


def command(sim, *arguments):
    urls = ["--url", sim.pulsar_url, "--admin-url", sim.admin_url]
    return [BIN / "dagwatch", "consume", "t", *urls, *map(str, arguments)]


async def consume(sim, *arguments, status=0):
    done = await invoke(command(sim, *arguments)[1:], status)
    return done.stdout.splitlines(), done.stderr


async def test_text_cannot_drive_the_terminal_and_json_keeps_every_byte(sim):
    values = [b"plain \xc3\xa9", b"\x1b[2J\nsecond", b"\xff\x00", None]
    sim.append("t", 0, values, keys=["\x1b"] * 4)
    lines, _ = await consume(sim, "--stop-at-end")
    assert lines == ["plain é", r"\x1b[2J\nsecond", r"\xff\x00", ""]
    lines, _ = await consume(sim, "--stop-at-end", "--json")
    first, second, binary, null = map(json.loads, lines)
    assert set(first) == {"key", "value", "properties", "publish_time", "event_time", "id"}
    assert (second["key"], second["value"], null["value"]) == ("\x1b", "\x1b[2J\nsecond", None)
    assert base64.b64decode(binary["value_base64"]) == b"\xff\x00"
    async with dagwatch.open_admin(sim.admin_url) as admin:
        assert await admin.backlog("t") == {}


async def test_a_start_may_be_a_time_a_while_ago_or_a_window(sim):
    now = datetime.now(UTC)
    for minutes in (60, 30, 25):
        sim.append("t", 0, [b"%d" % minutes], publish_time=now - timedelta(minutes=minutes))
    for options, expected in (
        (["--start", "27m"], ["25"]),
        (["--start", (now - timedelta(minutes=31)).isoformat()], ["30", "25"]),
        (["--start", "latest"], []),
        (["--window", "10m"], ["30", "25"]),
    ):
        assert (await consume(sim, "--stop-at-end", *options))[0] == expected


async def test_a_checkpoint_file_resumes_inside_a_batch_and_stops_at_a_gap(sim, tmp_path):
    file = tmp_path / "position"
    sim.append("t", 0, [b"a", b"b", b"c", b"d"])
    assert (await consume(sim, "--checkpoint", file, "--count", 1))[0] == ["a"]
    assert (await consume(sim, "--checkpoint", file, "--count", 2, "--start", "latest"))[0] == [
        *"bc"
    ]
    sim.trim("t", 0)
    sim.append("t", 0, [b"e"])
    options = "--checkpoint", file, "--stop-at-end"
    for _ in range(2):
        lines, errors = await consume(sim, *options, status=1)
        assert (lines, "--on-gap continue" in errors) == ([], True)
    assert (await consume(sim, *options, "--on-gap", "continue"))[0] == ["e"]
    assert await consume(sim, *options) == ([], "")
    assert [path.name for path in tmp_path.iterdir()] == ["position"]


async def test_a_bad_checkpoint_file_is_named_and_left_alone(sim, tmp_path):
    sim.append("t", 0, [b"a"])
    (tmp_path / "bad").write_bytes(b"DWCP torn")
    lines, errors = await consume(sim, "--checkpoint", tmp_path / "bad", status=1)
    assert (lines, "bad: the checkpoint is damaged" in errors) == ([], True)
    assert (tmp_path / "bad").read_bytes() == b"DWCP torn"
    lines, errors = await consume(sim, "--checkpoint", tmp_path / "no/folder", status=1)
    assert (lines, "cannot write" in errors) == ([], True)


async def test_a_closed_pipe_ends_quietly_and_saves_nothing_that_was_not_written(sim, tmp_path):
    options = "--checkpoint", tmp_path / "position"
    async with started(*command(sim, *options)) as process:
        await until((tmp_path / "position").exists)
        await process.stdout.aclose()
        sim.append("t", 0, [b"unseen"])
        assert (await process.wait(), await process.stderr.receive_some()) == (0, b"")
    assert (await consume(sim, *options, "--stop-at-end"))[0] == ["unseen"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
async def test_the_checkpoint_is_saved_while_idle_and_at_a_signal(sim, tmp_path, number, status):
    file = tmp_path / "position"
    async with started(*command(sim, "--checkpoint", file)) as process:
        await until(file.exists)
        first = file.read_bytes()
        sim.append("t", 0, [b"a"])
        await until(lambda: file.read_bytes() != first)
        process.send_signal(number)
        assert await process.wait() == status
    assert (await consume(sim, "--checkpoint", file, "--stop-at-end"))[0] == []


@pytest.mark.parametrize("mode", ["queue", "stream"])
async def test_a_subscription_is_acknowledged_only_with_ack_and_only_as_printed(sim, mode):
    sim.append("t", 0, [b"a", b"b", b"c"])
    options = "--mode", mode, "--subscription", "s", "--count", 2
    assert (
        (await consume(sim, *options))[0] == (await consume(sim, *options, "--ack"))[0] == [*"ab"]
    )
    assert sim.backlog("t", "s") == 1


async def test_a_held_entry_fails_a_read_to_the_end(sim):
    for value in (b"a", b"bad", b"c"):
        sim.append("t", 0, [value])
    sim.corrupt("t", 0, 1)
    lines, errors = await consume(sim, "--stop-at-end", status=1)
    assert (lines, "checksum" in errors) == (["a"], True)
    assert (await consume(sim, "--stop-at-end", "--on-corrupt", "skip"))[0] == ["a", "c"]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ("--ack", "--ack needs"),
        ("--mode queue", "both --mode and --subscription"),
        ("--mode queue --subscription s --start 5m", "only be earliest or latest"),
        ("--start 5m --window 5m", "not both"),
        ("--start yesterday", "is not earliest, latest, a time"),
        ("--window soon", "is not a duration"),
    ],
)
def test_wrong_usage_is_explained_before_anything_is_dialled(options, text):
    assert text in call(f"consume t --url pulsar://127.0.0.1:1 {options}", 2).stderr


def test_times_are_read_as_people_type_them():
    durations = ["90", "90s", "1.5m", " 1M 30S ", "1m30000ms"]
    assert {parse_duration(text) for text in durations} == {90}
    times = ["2026-01-31T09:30:00Z", "2026-01-31 09:30z", "2026-01-31t10:30:00.000+01:00 "]
    assert {parse_time(text) for text in times} == {datetime(2026, 1, 31, 9, 30, tzinfo=UTC)}
    assert parse_time("2026-01-31") == datetime(2026, 1, 31).astimezone()
    with pytest.raises(ValueError, match="is not earliest"):
        parse_time("99999999999999d")


async def test_a_checkpoint_file_that_links_to_itself_is_named(sim, tmp_path):
    (loop := tmp_path / "loop").symlink_to(loop)
    _, said = await consume(sim, "--checkpoint", loop, status=1)
    assert f"cannot read {loop}" in said
