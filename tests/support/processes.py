"""The installed commands and the examples, run as a user would."""

import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import trio

from tests.support.waiting import PATIENCE

ROOT = Path(__file__).parent.parent.parent
BIN = Path(sys.executable).parent


def environment(**more):
    return {k: v for k, v in os.environ.items() if not k.startswith("DAGWATCH_")} | more


def dagwatch(*arguments, **variables):
    return subprocess.run(
        [BIN / "dagwatch", *arguments], capture_output=True, text=True, env=environment(**variables)
    )


@contextmanager
def running(*command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=environment(), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def simulator(*options):
    """Yields the process, with its URLs as attributes."""
    with running(BIN / "broker-sim", *options) as process:
        vars(process).update(json.loads(process.stdout.readline()))
        yield process


@asynccontextmanager
async def started(*command):
    """`running`, for a test whose own event loop serves the simulator."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = await trio.lowlevel.open_process(list(map(str, command)), env=environment(), **pipes)
    try:
        with trio.fail_after(PATIENCE):
            yield process
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdout.aclose()
            await process.stderr.aclose()


async def read_line(stream):
    """Without its end; at the end of the stream, None."""
    line = b""
    while (byte := await stream.receive_some(1)) != b"\n":
        if not byte:
            return None
        line += byte
    return line.decode()
