"""One worker as a run sees it: a process behind a relay, which is started again when it ends."""

import json
import signal
import subprocess
import sys
from collections import Counter
from functools import partial

import trio

from tests.support.processes import ROOT
from tests.support.pulsar import SCRIPTS

from .relay import open_relay

SUBSCRIPTION = "copy"
_COMMANDS = {
    "dagwatch": [sys.executable, "-m", f"{__package__}.copier"],
    "java": ["bash", SCRIPTS / "peer", "copy"],
}


class Worker:
    """It adds the messages that it receives to `taken`. `ends` counts how transactions ended."""

    def __init__(self, name, plan, rng, folder, taken):
        self.name, self.relay = name, None
        self.ends, self.crashes, self._taken = Counter(), 0, taken
        self._plan, self._rng, self._process = plan, rng, None
        self._log_file = folder / f"{plan.name}-{name}.log"

    async def run(self, cluster, source, sink, on_moment):
        async with open_relay(cluster.ports.values(), partial(on_moment, self)) as self.relay:
            with self._log_file.open("a", buffering=1) as log:
                while True:
                    await self._run_process(source, sink, log)

    async def kill(self):
        process = self._process
        process.kill()
        assert await process.wait() == -signal.SIGKILL

    async def _run_process(self, source, sink, log):
        plan = self._plan
        # A successor has the same name, so a stream gives it the segments without a grace period.
        options = {"to": sink, "mode": plan.mode, "subscription": SUBSCRIPTION, "name": self.name}
        options |= {"batch": plan.batch, "lifetime": plan.lifetime}
        options |= {"abort-one-in": plan.abort_one_in, "seed": self._rng.randrange(10**9)}
        command = [*_COMMANDS[plan.client], self.relay.url, source]
        command += [word for name, value in options.items() for word in (f"--{name}", str(value))]
        process = self._process = await trio.lowlevel.open_process(
            command, stdout=subprocess.PIPE, stderr=log, cwd=ROOT
        )
        try:
            rest = b""
            async for data in process.stdout:
                *lines, rest = (rest + data).split(b"\n")
                for news in map(json.loads, lines):
                    self._hear(news, log)
            self.crashes += await process.wait() != -signal.SIGKILL
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
                await process.stdout.aclose()

    def _hear(self, news, log):
        self._taken.update(news.get("took", ()))
        if "ended" in news:
            self.ends[news["ended"]] += 1
        print(json.dumps(news), file=log)
