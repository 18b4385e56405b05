"""`dagwatch watch`, `dagwatch topics` and `broker-sim`, over real sockets."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
import termios

import pytest

from dagwatch._cli.output import printable
from tests.support.command_line import call
from tests.support.processes import BIN, ROOT, dagwatch, environment, running, simulator
from tests.support.pulsar import free_ports


def topics(sim, *arguments):
    done = call(["topics", *arguments], DAGWATCH_ADMIN_URL=sim.admin_url)
    assert done.stderr == ""
    return done.stdout


def next_event(process, kind):
    return next(line for line in map(json.loads, process.stdout) if line["event"] == kind)


def test_topics_are_created_changed_listed_and_deleted(sim):
    assert topics(sim, "create", "orders") == "epoch 0: 0[0000-ffff]\n"
    assert topics(sim, "split", "orders", "0") == "epoch 1: 1[0000-7fff] 2[8000-ffff]\n"
    assert json.loads(topics(sim, "merge", "orders", "1", "2", "--json"))["epoch"] == 2
    assert (
        dagwatch("watch", "orders", "--once", "--url", sim.url).stdout == "epoch 2: 3[0000-ffff]\n"
    )
    assert topics(sim, "list") == "topic://public/default/orders\n"
    topics(sim, "delete", "orders")
    assert topics(sim, "list") == ""


def test_watch_prints_each_line_at_once_through_a_restart_and_ends_on_ctrl_c():
    port = str(free_ports(3))
    with simulator("--port", port) as first:
        command = [BIN / "dagwatch", "watch", "t", "--create", "--json", "--url", first.pulsar_url]
        with running(*command) as watch:
            assert next_event(watch, "layout")["segments"] == [
                {"id": 0, "start": 0, "end": 65535, "sealed": False, "parents": [], "children": []}
            ]
            first.terminate()
            assert first.wait() == 0
            assert first.pulsar_url in next_event(watch, "disconnected")["cause"]
            assert next_event(watch, "reconnecting")["attempt"] == 1
            with simulator("--port", port) as second:
                topics(second, "create", "t", "--segments", "2")
                next_event(watch, "reconnected")
                assert len(next_event(watch, "layout")["segments"]) == 2
                watch.send_signal(signal.SIGINT)
                assert (watch.wait(), watch.stderr.read()) == (130, "")


def test_watch_ends_quietly_when_its_pipe_is_closed(sim):
    with running(BIN / "dagwatch", "watch", "t", "--create", "--url", sim.url) as watch:
        watch.stdout.readline()
        watch.stdout.close()
        topics(sim, "split", "t", "0")
        watch.wait()
        assert watch.stderr.read() == ""


def test_watch_draws_live_in_a_terminal(sim):
    def read_until(text):
        seen = b""
        while text.encode() not in seen:
            seen += os.read(ours, 65536)
        return seen.decode(errors="replace")

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    command = [BIN / "dagwatch", "watch", "t", "--create", "--url", sim.url]
    variables = environment(TERM="xterm", NO_COLOR="1", PYTHONUTF8="1", COLUMNS="80", LINES="24")
    with subprocess.Popen(command, stdout=theirs, env=variables) as watch:
        try:
            os.close(theirs)
            assert "█████" in read_until("● connected")
            topics(sim, "split", "t", "0")
            read_until("2 8000-ffff 50%")
            sim.kill()
            read_until("reconnecting: attempt 3 ")
            read_until(" in 0.")  # this attempt's countdown, or a later one's
            watch.send_signal(signal.SIGINT)
            read_until("\x1b[?25h")  # the cursor is shown again
            assert watch.wait() == 130
        finally:
            watch.kill()
            os.close(ours)


@pytest.fixture
def refusing_address():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_a_mistake_gets_a_message_and_an_exit_status_but_no_traceback(sim, refusing_address):
    for arguments, status, words in [
        (
            f"watch t --url pulsar://{refusing_address}",
            1,
            f"{refusing_address}: Connection refused",
        ),
        (f"watch t --url {sim.url}", 1, "has no topic://public/default/t"),
        (f"watch a/b --url pulsar://{refusing_address}", 2, "tenant/namespace/name"),
        (f"watch t --url {sim.admin_url}", 2, "must start with pulsar://"),
        (f"topics split t 0 --admin-url {sim.admin_url}", 1, "not found"),
        (f"demo --url {sim.url}", 2, "--admin-url"),
    ]:
        done = call(arguments, status)
        assert done.stdout == "", arguments
        assert words in done.stderr


def test_a_brokers_words_cannot_drive_the_terminal():
    assert printable("é\x1b[2J\x07\n") == "é\\x1b[2J\\x07\n"


def test_the_simulator_serves_several_brokers_and_names_a_port_in_use():
    with simulator("--port", "0", "--brokers", "3") as sim:
        assert sim.url.count("127.0.0.1") == sim.pulsar_url.count("127.0.0.1") == 3
        port = sim.admin_url.rpartition(":")[2]
        with running(BIN / "broker-sim", "--port", port) as second:
            assert second.wait() == 1
            assert f"cannot listen on port {port}" in second.stderr.read()


def test_the_watch_example_follows_a_split(sim):
    with running(sys.executable, ROOT / "examples/watch_topic.py", sim.pulsar_url, "t") as example:
        assert example.stdout.readline().startswith("epoch 0")
        topics(sim, "split", "t", "0")
        assert example.stdout.readline().startswith("epoch 1: sealed [0], added [1, 2]; customer-7")
        sim.kill()
        assert example.stdout.readline().startswith("attempt 1")
