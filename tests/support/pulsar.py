"""Real Apache Pulsar and its Java client, through the scripts in tests/pulsar."""

import functools
import json
import os
import random
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tests.support.reaper import kill_descendants_at_exit

# The tests, the benchmarks and the soak all import this module before they start any process.
kill_descendants_at_exit()

SCRIPTS = Path(__file__).parent.parent / "pulsar"
# The settings of a transaction coordinator that aborts an overdue transaction within a second.
TRANSACTIONS = (
    "transactionCoordinatorEnabled=true",
    "transactionCoordinatorScalableTopicsTimeoutSweepIntervalSeconds=1",
)
# Parallel workers draw different ports, since a broker binds its own some time after the draw.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 8


@functools.cache
def _what_is_missing():
    if sys.platform != "linux":
        return "Linux"
    for program in ("bash", "curl", "mvn"):
        if not shutil.which(program):
            return program
    found = subprocess.run(["bash", SCRIPTS / "find-jdk"], capture_output=True)
    return "a JDK 21+ (set JAVA_HOME)" if found.returncode else None


def skip_without_java():
    if missing := _what_is_missing():
        stop = pytest.fail if os.environ.get("DAGWATCH_REQUIRE_PULSAR") else pytest.skip
        stop(f"tests against real Pulsar need {missing}")


def free_ports(count):
    """The first of a run, below the range from which the system takes ports for connections."""
    for first in random.SystemRandom().sample(range(20000 + 16 * _WORKER, 32000, 16 * 8), 90):
        try:
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first
    raise RuntimeError("found no free ports")


def _script(name, *arguments, **variables):
    command = ["bash", SCRIPTS / name, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Standalone:
    def __init__(self, folder, *settings, port=None, admin_token=""):
        self._folder, self._settings, self._port = folder, settings, port or free_ports(2)
        self._admin_token = admin_token
        self.url = f"pulsar://127.0.0.1:{self._port}"
        self.admin_url = f"http://127.0.0.1:{self._port + 1}"

    def start(self):
        arguments = self._folder, self._port, self._port + 1, *self._settings
        _script("standalone", "start", *arguments, ADMIN_TOKEN=self._admin_token)

    def kill(self):
        _script("standalone", "kill", self._folder)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


class Cluster:
    """Two brokers, numbered 1 and 2."""

    def __init__(self, folder, *settings, port=None):
        self._folder, self._settings, self._base = folder, settings, port or free_ports(6)
        self.ports = {n: self._base + 2 * n for n in (1, 2)}
        self.url = "pulsar://" + ",".join(f"127.0.0.1:{port}" for port in self.ports.values())
        self.admin_url = "http://" + ",".join(f"127.0.0.1:{p + 1}" for p in self.ports.values())

    def kill_broker(self, number):
        _script("cluster", "kill-broker", self._folder, number)

    def start_broker(self, number):
        _script("cluster", "start-broker", self._folder, number)

    def deadlocked(self):
        """The numbers of the brokers in which the JVM finds a deadlock."""
        return [
            n for n in self.ports if "deadlock" in _script("cluster", "threads", self._folder, n)
        ]

    def __enter__(self):
        _script("cluster", "start", self._folder, self._base, len(self.ports), *self._settings)
        return self

    def __exit__(self, *_):
        _script("cluster", "stop", self._folder)


async def java_peer(*arguments):
    """Run the official client to its end, and return its lines of JSON."""
    command = ["bash", SCRIPTS / "peer", *map(str, arguments)]
    done = await trio.run_process(command, capture_stdout=True, capture_stderr=True, check=False)
    assert done.returncode == 0, (done.stdout[-2000:], done.stderr[-2000:])
    return [json.loads(line) for line in done.stdout.splitlines()]
