import json
import os
import pty
import signal
import subprocess
from itertools import pairwise

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

import broker_sim
from dagwatch._cli import input as lines
from tests.support.processes import BIN, environment
from tests.support.waiting import until

RECORDS = ['{"id": "é🙂", "n": NaN}', '{"id": 12345678901234567890.50}', '{"id": null}']
KEYS = ["é🙂", "12345678901234567890.50", None]


@pytest.fixture
async def sim():
    async with broker_sim.open_simulator() as sim:
        sim.create("t")
        yield sim


def command(sim, *arguments):
    return [BIN / "dagwatch", "produce", "t", "--url", sim.pulsar_url, *arguments]


async def produce(sim, *arguments, stdin=b"", **pipes):
    pipes = pipes or {"capture_stderr": True}
    return await trio.run_process(
        command(sim, *arguments),
        stdin=stdin,
        capture_stdout=True,
        check=False,
        env=environment(),
        **pipes,
    )


def stored(sim):
    return {(message.key, message.value) for message in sim.messages("t")}


def split(data, at=(), limit=lines.MAX_LINE_BYTES):
    splitter, edges = (
        lines.LineSplitter(limit),
        sorted({0, len(data), *(n for n in at if n < len(data))}),
    )
    pieces = [data[a:b] for a, b in pairwise(edges)]
    return [line for piece in [*pieces, b""] for line in splitter.feed(piece)]


@given(
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
    st.lists(st.integers(0, 200), max_size=30),
)
def test_lines_are_the_same_however_they_were_saved_and_read(encoding, mark, end, last_end, at):
    text = mark + end.join([RECORDS[0], "", " \t", *RECORDS[1:]]) + end * last_end
    expected = [
        lines.Line(n, record.encode()) for n, record in zip([1, 4, 5], RECORDS, strict=True)
    ]
    assert split(text.encode(encoding), at) == expected


def test_a_damaged_or_endless_line_spoils_no_other():
    data = "ok\n\ud800x\n".encode("utf-16", "surrogatepass") + "far too long\nok".encode(
        "utf-16-le"
    )
    assert [(line.text, bool(line.fault)) for line in split(data, range(99), 10)] == [
        (b"ok", False),
        (b"", True),
        (b"", True),
        (b"ok", False),
    ]


def test_a_short_first_line_from_a_pipe_is_not_kept_waiting():
    assert list(lines.LineSplitter().feed(b"a\n")) == [lines.Line(1, b"a")]


async def test_a_file_saved_on_windows_is_sent_with_its_keys(sim, tmp_path):
    (path := tmp_path / "orders.jsonl").write_bytes("\r\n\r\n".join(RECORDS).encode("utf-16"))
    done = await produce(sim, path, "--key-field", "id")
    assert (done.returncode, done.stdout, done.stderr) == (0, b"3 sent, 0 failed\n", b"")
    assert stored(sim) == set(zip(KEYS, map(str.encode, RECORDS), strict=True))


async def test_plain_lines_are_sent_byte_for_byte(sim):
    done = await produce(sim, "--compression", "zstd", stdin=b"caf\xe9\n  {not json \n")
    assert (done.returncode, stored(sim)) == (0, {(None, b"caf\xe9"), (None, b"  {not json ")})


async def test_each_bad_line_is_named_and_the_others_are_sent(sim):
    bad = {
        b"{": "not JSON",
        b"[1]": "not a JSON object",
        b"{}": "no field 'id'",
        b'{"id": true}': "must be text, a number or null",
        b'{"id": NaN}': "must be text",
        b'{"id": "\xe9"}': "not UTF-8",
        b'{"id": "\\ud800"}': "cannot be written as UTF-8",
        b"[" * 100_000: "nested too deeply",
        b'{"id": 1, "pad": "%b"}' % (b"x" * 6_000_000): "over the limit of 5,240,832",
    }
    stdin = b"\n".join([b'{"id": 1}', *bad, b"", b'{"id": 2}', b"?"])
    done = await produce(sim, "--key-field", "id", "--json", stdin=stdin)
    complaints = done.stderr.decode().splitlines()
    for number, (complaint, words) in enumerate(
        zip(complaints, bad.values(), strict=False), start=2
    ):
        assert complaint.startswith(f"line {number}: ")
        assert words in complaint
    assert (done.returncode, len(complaints), {key for key, _ in stored(sim)}) == (
        1,
        10,
        {"1", "2"},
    )
    assert json.loads(done.stdout) == {
        "sent": 2,
        "failed": 10,
        "not_sent": [[2, 10], [13, 13]],
        "maybe_sent": [],
        "last_line": 13,
        "complete": True,
    }


async def test_ctrl_c_says_how_far_it_got(sim):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    process = await trio.lowlevel.open_process(command(sim), env=environment(), **pipes)
    async with process.stdin, process.stdout, process.stderr:
        try:
            await process.stdin.send_all(b"one\ntwo\nunfinish")
            await until(lambda: len(stored(sim)) == 2)
            process.send_signal(signal.SIGINT)
            assert (await process.wait(), await process.stderr.receive_some()) == (130, b"")
            summary = await process.stdout.receive_some()
        finally:
            process.kill()
    assert summary == b"2 sent, 0 failed; stopped, and sent nothing after line 2\n"


async def test_a_missing_topic_or_file_sends_nothing_and_says_why(sim):
    sim.delete("t")
    for arguments, status, words in [([], 1, b"has no topic"), (["nowhere"], 2, b"No such file")]:
        done = await produce(sim, *arguments, stdin=b"v")
        assert (done.returncode, done.stdout) == (status, b"")
        assert words in done.stderr
    assert (await produce(sim, "--create", stdin=b"v")).returncode == 0


async def test_progress_shows_on_a_terminal(sim, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    (path := tmp_path / "lines").write_text("line\n" * 1500)
    ours, theirs = pty.openpty()
    done = await produce(sim, path, stderr=theirs)
    drawn = os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
    assert (b"100%" in drawn, b"1,500 sent" in drawn) == (True, True)
    assert done.stdout == b"1,500 sent, 0 failed\n"
