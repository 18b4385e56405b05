"""Ends every process that a run of tests or benchmarks has started, however the run itself ends.

A `finally` cannot promise that. A second Ctrl-C cuts it short, xdist kills a worker that is slow to
stop, and SIGKILL runs nothing. Nor does Ctrl-C reach the brokers, since the scripts start them in
the background. So the job falls to another process, the reaper:

1. The run starts the reaper in a session of its own, where no signal for the run arrives.
2. The run marks itself with a random number, which all its descendants inherit.
3. The reaper reads a pipe from the run. The kernel closes that pipe when the run ends.
4. The reaper kills each process that has the mark, and exits.

The mark is the value of a resource limit that Linux no longer enforces. Unlike a parent, a process
group or an environment variable, it stays with a daemon, and with a child that is given its own
session or environment. On other systems, where no real broker is started, there is no reaper.
"""

import atexit
import os
import resource
import secrets
import signal
import subprocess
import sys
from contextlib import suppress

_RLIMIT_LOCKS = 10  # `ulimit -x`, for which the module `resource` has no name


def kill_descendants_at_exit():
    """Start a reaper for this process, unless it has one or belongs to a run that has one."""
    if sys.platform != "linux" or _mark_of(os.getpid()) != resource.RLIM_INFINITY:
        return
    mark = 2**62 + secrets.randbits(61)
    reaper = subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(mark)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))
    # A forked child would otherwise hold the pipe open after the run has ended.
    os.register_at_fork(after_in_child=reaper.stdin.close)
    # A run that can still exit in order waits until the reaper is done.
    atexit.register(reaper.wait)
    atexit.register(reaper.stdin.close)


def _mark_of(pid):
    """None if that process is gone or belongs to another user."""
    with suppress(ProcessLookupError, PermissionError):
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    return None


def _marked_with(mark):
    return {
        pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if _mark_of(pid) == mark
    }


def _reap(run_pid, mark):
    sys.stdin.buffer.read()
    done = {run_pid}
    # A process can start another just before it is killed, so look again until none is new.
    while pids := _marked_with(mark) - done:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        done |= pids


if __name__ == "__main__":
    _reap(*map(int, sys.argv[1:]))
