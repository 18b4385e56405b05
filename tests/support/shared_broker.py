"""One real broker for all the workers of a run, since even an idle one costs much CPU.

The first worker that needs it starts it. Each holds a shared lock for as long as it may use it, and
the first ends it once it can have that lock to itself.
"""

import fcntl
from contextlib import ExitStack, contextmanager

from tests.support.pulsar import Standalone, free_ports


@contextmanager
def shared_standalone(folder, *settings):
    folder.mkdir(exist_ok=True)
    port_file = folder / "port"
    with (folder / "users.lock").open("a") as users, ExitStack() as ownership:
        fcntl.flock(users, fcntl.LOCK_SH)
        with (folder / "start.lock").open("a") as starting:
            fcntl.flock(starting, fcntl.LOCK_EX)
            if not port_file.exists():
                port = free_ports(2)
                ownership.enter_context(Standalone(folder / str(port), *settings, port=port))
                port_file.write_text(str(port))
                ownership.callback(port_file.unlink)
                ownership.callback(fcntl.flock, users, fcntl.LOCK_EX)
        port = int(port_file.read_text())
        yield Standalone(folder / str(port), port=port)
