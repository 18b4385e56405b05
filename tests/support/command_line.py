"""The `dagwatch` command, for a test whose own event loop serves the simulator."""

import shlex
from functools import partial

import trio
from click.testing import CliRunner

from dagwatch._cli import main
from tests.support.processes import BIN, environment


async def run(command, status=0, **variables):
    """Returns what it prints: its data, or with another status than 0 its errors."""
    words = shlex.split(command)
    if words[0] == "consume" and status == 0:  # it writes to stdout's file descriptor
        done = await trio.run_process(
            [BIN / "dagwatch", *words],
            capture_stdout=True,
            capture_stderr=True,
            check=False,
            env=environment(**variables),
        )
        code, data, errors = done.returncode, done.stdout.decode(), done.stderr.decode()
    else:  # in a thread, since a process for each would take most of these tests' time
        invoke = partial(CliRunner().invoke, env=variables, catch_exceptions=False)
        done = await trio.to_thread.run_sync(invoke, main, words)
        code, data, errors = done.exit_code, done.stdout, done.stderr
    assert code == status, data + errors
    assert "s3cret" not in data + errors
    return errors if status else data
