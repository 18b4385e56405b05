"""The `dagwatch` command, run in the test's own process.

A process for each command would take most of these tests' time. A command has the process's
streams and environment to itself, so commands take turns. A test of signals, pipes, terminals,
or of commands that run at once, needs `tests.support.processes`.
"""

import shlex
import threading
from functools import partial

import trio
from click.testing import CliRunner

from dagwatch._cli import main

_turn = threading.Lock()


def call(command, status=0, *, stdin=None, **variables):
    """Returns click's result, which has `stdout`, `stderr` and `stdout_bytes`.

    The command is a line as a shell would take it, or a list of its words.
    """
    words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    with _turn:
        done = CliRunner().invoke(main, words, stdin, variables, catch_exceptions=False)
    assert done.exit_code == status, done.output
    assert "s3cret" not in done.output
    return done


async def invoke(command, status=0, **options):
    """As `call`, in a thread, for a test whose own event loop serves the simulator."""
    return await trio.to_thread.run_sync(partial(call, command, status, **options))


async def run(command, status=0, **options):
    """Returns what it prints: its data, or with another status than 0 its errors."""
    done = await invoke(command, status, **options)
    return done.stderr if status else done.stdout
