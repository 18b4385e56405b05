"""The installed commands and the examples, run as a user would."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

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
