"""Two of our members and a Java one join, leave and are killed while the layout changes.

The short form runs by default, and the full one with DAGWATCH_FULL_RUN=1.
"""

import json
import os
import subprocess
import time
from functools import partial
from random import Random

import pytest
import trio

import dagwatch
from tests.support.changes import change_layout
from tests.support.groups import Group, Handling
from tests.support.pulsar import SCRIPTS

pytestmark = [pytest.mark.pulsar, pytest.mark.timeout(1800)]

CHANGES = 30 if os.environ.get("DAGWATCH_FULL_RUN") else 4
FAULTS = ["cut", "kill java", "leave", "kill", "cut", "leave java"]


class JavaMember:
    """It prints each message before it acknowledges it, so a kill hides no delivery."""

    def __init__(self, nursery, group, *arguments):
        self.received = 0
        self._nursery, self._group, self._arguments = nursery, group, arguments

    async def join(self, count=0):
        """With a count, it leaves cleanly after that many messages."""
        self._process, self.gone = await self._nursery.start(self._run, count)

    async def kill(self):
        self._process.kill()
        await self.gone.wait()

    async def _run(self, count, task_status):
        options = ["--subscription", "work", "--name", "java", "--idle", "600", "--count", count]
        command = ["bash", SCRIPTS / "peer", "consume", *self._arguments, *map(str, options)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process, gone = await trio.lowlevel.open_process(command, **pipes), trio.Event()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._record, process.stdout)
                async for text in process.stderr:
                    if b"ready" in text:
                        task_status.started((process, gone))
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
        gone.set()

    async def _record(self, stdout):
        rest = b""
        async for data in stdout:
            *lines, rest = (rest + data).split(b"\n")
            for line in map(json.loads, lines):
                if "key" in line:
                    # Its clock has whole milliseconds, so take the end of that millisecond.
                    at = (line["receive_time"] + 1) / 1000
                    self._group.note(Handling(at, at, "java", line["key"], int(line["value"])))
                    self.received += 1


@pytest.mark.parametrize("kind", ["stream", "queue"])
async def test_nothing_is_lost_and_a_stream_keeps_each_key_with_one_member(standalone, kind):
    async def give_each_member_a_segment():
        # Java loses messages if it stops while it shares one: see docs/consuming.md.
        while len(active := (await admin.layout(topic)).active) < 3:
            await admin.split(topic, active[0].id)
        await group.flows()

    async def inject(fault):
        name = rng.choice("ab")
        if fault == "cut":
            group.cut(name)
        elif fault in ("leave", "kill"):
            await getattr(group, fault)(name)
            await group.join(name)
        else:
            await give_each_member_a_segment()
            await java.kill()
            await java.join(count=20 if fault == "leave java" else 0)
            if fault == "leave java":
                await java.gone.wait()
                await java.join()

    rng, url, admin_url = Random(5), standalone.url, standalone.admin_url
    async with (
        dagwatch.open_admin(admin_url) as admin,
        dagwatch.open_client(url) as client,
        client.open_producer(f"group-of-{kind}", create=True) as producer,
        trio.open_nursery() as nursery,
    ):
        topic = (await admin.layout(f"group-of-{kind}")).topic
        group = Group(nursery, url, admin_url, topic, producer, kind=kind, clock=time.time)
        java = JavaMember(nursery, group, url, topic, "--mode", kind)
        for join in (partial(group.join, "a"), java.join, partial(group.join, "b")):
            await join()
        for number in range(CHANGES):
            await group.flows()
            await change_layout(admin, topic, rng)
            await inject(FAULTS[number % len(FAULTS)])
        await group.flows()
        await group.finish()
        await java.kill()

    audit = group.audit()
    print(f"{kind}: {sum(group.sent.values())} sent, {java.received} to Java, {audit}")
    assert {handling.member for handling in group.handlings} == {"a", "b", "java"}
    assert audit["lost"] == 0
    if kind == "stream":
        assert (audit["out_of_order"], audit["overlaps"]) == (0, 0)
