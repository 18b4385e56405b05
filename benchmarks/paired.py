"""Rounds in which ours and the Java client take turns, so that both meet the same machine."""

import json
import os
import platform
import subprocess
from collections.abc import Awaitable, Callable
from statistics import median
from tempfile import TemporaryFile
from typing import Any

import trio

from tests.support.pulsar import SCRIPTS

# Given a name for a new topic, it returns milliseconds.
Measure = Callable[[str], Awaitable[float]]


def machine() -> str:
    return f"{os.cpu_count()} cores, Python {platform.python_version()}"


async def compare(rounds: int, ours: Measure, java: Measure) -> None:
    await ours("warms-the-broker")
    measures = {"dagwatch": ours, "java": java}
    results: dict[str, list[float]] = {name: [] for name in measures}
    for number in range(rounds):
        for name in sorted(measures, reverse=number % 2 == 1):
            results[name].append(await measures[name](f"{name}-{number}"))
        print(", ".join(f"{name} {each[-1]:.0f} ms" for name, each in results.items()), flush=True)
    mine, theirs = results.values()
    ratios = [a / b for a, b in zip(mine, theirs, strict=True)]
    print(
        f"median: dagwatch {median(mine):.0f} ms, java {median(theirs):.0f} ms; "
        f"median paired ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"{machine()}"
    )


async def run_java(arguments: list[str], ready: trio.Event) -> list[Any]:
    """Its lines of JSON, but for the summary. A file takes them, so that it never waits for us."""
    command = ["bash", str(SCRIPTS / "peer"), *arguments]
    with TemporaryFile("w+") as output:
        peer = await trio.lowlevel.open_process(command, stdout=output, stderr=subprocess.PIPE)
        assert peer.stderr is not None
        try:
            async for text in peer.stderr:
                if b"ready" in text:
                    ready.set()
        finally:
            peer.kill()
        output.seek(0)
        return list(map(json.loads, output))[:-1]
