"""Audit delivery on a real two-broker cluster that scales by itself, killing brokers in turn.

    python -m tests.evidence.soak --minutes 10

It fails if a message is lost or out of key order, or if the clients' memory or tasks grow.
"""

import argparse
import itertools
import json
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import trio

import broker_sim
from tests.support.pulsar import Cluster

from .plan import KINDS

_SCALING = {
    "AutoScaleEnabled": "true",
    "AutoScaleIntervalSeconds": 3,
    "LoadReportIntervalSeconds": 2,
    "MaxSegments": 4,
    "MaxDagDepth": 100,
    "SplitMsgRateInThreshold": 120,
    "MergeMsgRateInThreshold": 50,
    "SplitCooldownSeconds": 5,
    "MergeCooldownSeconds": 5,
    "MergeWindowSeconds": 5,
}
_SETTINGS = [
    "brokerDeduplicationEnabled=true",
    "statsUpdateFrequencyInSecs=3",
    "statsUpdateInitialDelayInSecs=3",
    *(f"scalableTopic{name}={value}" for name, value in _SCALING.items()),
]
_CALM_SECONDS, _DOWN_SECONDS, _PATIENCE_SECONDS = 45, 10, 180
# The last third of the run against the first. Sealed segments are kept, and each is remembered.
_MOST_GROWTH = 1.1


class Received(NamedTuple):
    key: str
    value: bytes


class Soak:
    def __init__(self):
        self.audits = {kind: broker_sim.Audit() for kind in KINDS}
        self.counts, self.samples, self.problems = Counter(), [], []
        self.started, self.flushed = trio.Event(), trio.Event()
        self._start = time.monotonic()

    def note(self, what):
        print(f"{time.monotonic() - self._start:6.1f} s  {what}", flush=True)
        for audit in self.audits.values():
            audit.note(what)

    async def run(self, cluster, seconds, log):
        module = f"{__package__}.soak_clients"
        command = [sys.executable, "-m", module, cluster.url, cluster.admin_url]
        clients = await trio.lowlevel.open_process(command, stdout=subprocess.PIPE, stderr=log)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._listen, clients)
                await self.started.wait()
                await self._kill_in_turn(cluster, trio.current_time() + seconds)
                clients.send_signal(signal.SIGUSR1)
                with trio.move_on_after(_PATIENCE_SECONDS):
                    await self.flushed.wait()
                    while any(audit.missing for audit in self.audits.values()):  # noqa: ASYNC110
                        await trio.sleep(1)
                clients.terminate()
        finally:
            clients.kill()

    async def _kill_in_turn(self, cluster, end):
        for broker in itertools.cycle((1, 2)):
            await trio.sleep_until(min(trio.current_time() + _CALM_SECONDS, end))
            if trio.current_time() >= end:
                return
            self.counts["kills"] += 1
            self.note(f"broker {broker} is killed")
            await trio.to_thread.run_sync(cluster.kill_broker, broker)
            await trio.sleep(_DOWN_SECONDS)
            await trio.to_thread.run_sync(cluster.start_broker, broker)
            self.note(f"broker {broker} serves again")

    async def _listen(self, clients):
        rest = b""
        async with clients.stdout:
            async for data in clients.stdout:
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    self._hear(json.loads(line))
        if status := await clients.wait():
            raise RuntimeError(f"the clients ended with status {status}; see clients.log")

    def _hear(self, news):
        match news:
            case ["sent", keys, number]:
                self.started.set()
                self.counts["sent"] += len(keys)
                for audit, key in itertools.product(self.audits.values(), keys):
                    audit.sent(b"%d" % number, key=key)
            case ["received", kind, messages]:
                self.counts[kind] += len(messages)
                for key, number in messages:
                    self.audits[kind].received(Received(key, b"%d" % number))
            case ["layout", epoch, active]:
                self.counts["epoch"] = epoch
                self.note(f"epoch {epoch} has the active segments {active}")
            case ["measured", *sample]:
                self.samples.append(sample)
            case ["flushed"]:
                self.flushed.set()
            case ["problem", problem]:
                self.problems.append(problem)

    def judge(self):
        counts, third = self.counts, max(len(self.samples) // 3, 1)
        print("{sent:,} messages, {kills} kills, {epoch} layout changes".format_map(counts))
        for kind, audit in self.audits.items():
            repeats = counts[kind] - (counts["sent"] - audit.missing)
            print(f"{kind}: {audit.missing:,} lost, {repeats:,} repeated")
            try:
                audit.assert_delivered(ordered=kind != "queue", exactly_once=kind == "checkpoint")
            except AssertionError as verdict:
                self.problems.append(f"{kind}: {verdict}")
        names = ("resident bytes", "Python objects", "tasks")
        for name, series in zip(names, zip(*self.samples, strict=True), strict=True):
            # Tasks come and go with connections, so only their peaks compare.
            level = max if name == "tasks" else statistics.median_high
            first, last = level(series[:third]), level(series[-third:])
            print(f"{name}: {first:,} in the first third, {last:,} in the last")
            if last > first * _MOST_GROWTH:
                self.problems.append(f"the {name} have grown: {series}")
        if not self.flushed.is_set():
            self.problems.append("the producer never finished its flush")
        if not counts["kills"]:
            self.problems.append("no broker was killed")
        if not counts["epoch"]:
            self.problems.append("the topic never scaled")
        print(*self.problems or ["passed"], sep="\n")
        return not self.problems


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10)
    seconds = parser.parse_args().minutes * 60
    folder, soak = Path(tempfile.mkdtemp(prefix="dagwatch-soak-")), Soak()
    print(f"The logs are in {folder}, which is kept if the soak fails.", flush=True)
    with Cluster(folder, *_SETTINGS) as cluster, (folder / "clients.log").open("w") as log:
        trio.run(soak.run, cluster, seconds, log)
    if passed := soak.judge():
        shutil.rmtree(folder)
    return passed


if __name__ == "__main__":
    sys.exit(not main())
