"""Standard streams that are closed, full or short of characters."""

import os
import subprocess

import pytest

import broker_sim.blocking
from tests.support.processes import BIN, environment


@pytest.fixture
def run():
    with broker_sim.blocking.open_simulator() as sim:
        sim.create("t")
        sim.append("t", 0, [b"paid"])
        urls = {"DAGWATCH_URL": sim.pulsar_url, "DAGWATCH_ADMIN_URL": sim.admin_url}

        def run(line, stdout=subprocess.PIPE, **variables):
            done = subprocess.run(
                ["sh", "-c", f'exec "$0"/{line}', BIN],
                input="",
                stdout=stdout,
                stderr=subprocess.PIPE,
                text=True,
                env=environment(**urls, **variables, PYTHONUNBUFFERED=""),
            )
            return done.returncode, done.stdout, done.stderr

        yield run


def test_a_closed_pipe_ends_every_command_quietly(run):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed:
        for line in [
            "dagwatch demo",
            "dagwatch topics list",
            "dagwatch subscriptions create t s",
            "dagwatch lag t",
            "dagwatch watch t",
            "dagwatch produce t",
            "broker-sim --port 0",
        ]:
            assert run(line, closed) == (1, None, ""), line
        assert run("dagwatch consume t", closed) == (0, None, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
@pytest.mark.parametrize("command", ["topics list", "consume t"])
def test_a_full_disk_is_a_failure_in_one_line(run, command):
    status, _, said = run(f"dagwatch {command} >/dev/full")
    assert (status, said) == (1, "Error: [Errno 28] No space left on device\n")


@pytest.mark.parametrize("command", ["watch t --once >&-", "produce t <&-"])
def test_a_stream_that_the_shell_closed_counts_as_empty(run, command):
    status, _, said = run(f"dagwatch {command}")
    assert (status, said) == (0, "")


def test_a_name_that_the_locale_lacks_is_escaped(run):
    status, shown, _ = run("dagwatch subscriptions create t 請", PYTHONIOENCODING="latin-1")
    assert (status, shown) == (0, "registered \\u8acb as a queue subscription\n")
