"""The `dagwatch` command, for a test whose own event loop serves the simulator.

It runs in a thread, since a process for each command would take most of these tests' time. It has
the process's streams and environment to itself meanwhile, so commands take turns. A test of
signals, pipes, terminals, or of commands that run at once, needs `tests.support.processes`.
"""

import shlex
import threading

import trio
from click.testing import CliRunner

from dagwatch._cli import main

_turn = threading.Lock()


async def invoke(command, status=0, *, stdin=None, **variables):
    """Returns click's result, which has `stdout`, `stderr` and `stdout_bytes`.

    The command is a line as a shell would take it, or a list of its words.
    """
    words = shlex.split(command) if isinstance(command, str) else list(map(str, command))

    def in_turn():
        with _turn:
            return CliRunner().invoke(main, words, stdin, variables, catch_exceptions=False)

    done = await trio.to_thread.run_sync(in_turn)
    assert done.exit_code == status, done.output
    assert "s3cret" not in done.output
    return done


async def run(command, status=0, **options):
    """Returns what it prints: its data, or with another status than 0 its errors."""
    done = await invoke(command, status, **options)
    return done.stderr if status else done.stdout
