"""No process outlives the run of tests or benchmarks that started it."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.processes import ROOT
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the reaper")

# Like a broker, the daemon has lost its parent and ignores Ctrl-C. It also has a session and an
# environment of its own. It and the forked child wait on the socket that is their stdout, so the
# test can see when both have ended, and they do end with the test if the reaper has failed.
RUN = """
import os, select, signal, subprocess
import {module}

subprocess.run(["/bin/sh", "-c", "read line <&1 &"], env={{}}, start_new_session=True, check=True)
signal.signal(signal.SIGINT, signal.SIG_IGN)
if os.fork() == 0:
    os.read(1, 1)
    os._exit(0)
signal.signal(signal.SIGINT, signal.default_int_handler)
# Only now, since Python drops a KeyboardInterrupt that is raised in the hooks of a fork.
os.write(1, b"started\\n")
# Python would not notice a signal that comes just before a call that blocks for ever.
while not select.select([0], [], [], 0.1)[0]:
    pass
"""


@contextmanager
def started_run(module="tests.support.pulsar"):
    """Yields the run, and a file that ends once all the run's processes have ended."""
    ours, theirs = socket.socketpair()
    ours.settimeout(PATIENCE)
    # Without the mark of the run that this test belongs to, it starts a reaper of its own.
    unmarked = ["bash", "-c", 'ulimit -S -x unlimited && exec "$@"', "bash"]
    command = [*unmarked, sys.executable, "-c", RUN.format(module=module)]
    with theirs:
        run = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=theirs, cwd=ROOT, start_new_session=True
        )
    with run, ours, ours.makefile("rb") as output:
        assert output.readline() == b"started\n"
        yield run, output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
def test_a_signal_to_the_process_group_leaves_no_process(number):
    with started_run() as (run, output):
        os.killpg(run.pid, number)
        assert output.read() == b""


def test_a_killed_test_run_leaves_no_process():
    with started_run("tests.conftest") as (run, output):
        run.kill()
        assert output.read() == b""


def test_a_run_that_exits_ends_its_own_processes_and_no_others():
    with started_run() as (run, output), started_run() as (other, _):
        run.stdin.close()
        assert output.read() == b""
        assert run.wait() == 0
        other.stdin.close()
        assert other.wait() == 0
