"""What the I/O thread takes from the process that hosts it: threads, waiting, fork and exit."""

import atexit
import os
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

_SIGNAL_CHECK_SECONDS = 0.5


class Gate:
    """Blocks one caller until any thread opens it, once."""

    def __init__(self) -> None:
        # A bare lock, since Ctrl-C can leave the lock inside a `threading.Event` held for good.
        self._lock = threading.Lock()
        self._lock.acquire()

    def open(self) -> None:
        self._lock.release()

    def wait(self, timeout: float) -> None:
        # Python runs signal handlers on the main thread. But a signal does not wake that if it
        # comes just before the wait, or if the system gives it to another thread.
        is_main = threading.get_ident() == threading.main_thread().ident
        step = _SIGNAL_CHECK_SECONDS if is_main else threading.TIMEOUT_MAX
        deadline = time.monotonic() + timeout
        while not self._lock.acquire(timeout=min(timeout, step)):
            if (timeout := deadline - time.monotonic()) <= 0:
                return


class IoThread:
    """A thread that runs trio. `run` is called there, and must call `run_trio`."""

    def __init__(self, run: Callable[[], None]) -> None:
        # A daemon, so that a forgotten client cannot keep the interpreter from exiting.
        self._thread = threading.Thread(target=run, name="dagwatch-io", daemon=True)

    @property
    def has_started(self) -> bool:
        return self._thread.ident is not None

    @property
    def is_current(self) -> bool:
        return self._thread.ident == threading.get_ident()

    def start(self) -> None:
        self._thread.start()

    def run_trio(self, main: Callable[[], Awaitable[None]]) -> None:
        trio.run(main)

    def join(self) -> None:
        """Wait for the last steps of a thread whose `run` is about to return."""
        self._thread.join()


class Hosted(Protocol):
    """A portal, as its process sees it."""

    is_inherited: bool

    def begin_exit(self) -> None: ...

    def finish_exit(self) -> None: ...


_running: set[Hosted] = set()
# A child process must never finalise what its parent's threads were using.
_inherited: list[Hosted] = []


def register(portal: Hosted) -> None:
    """Have a portal closed when the process exits, and marked as inherited in a forked child."""
    _running.add(portal)


def unregister(portal: Hosted) -> None:
    _running.discard(portal)


def _after_fork_in_child() -> None:
    for portal in _running:
        portal.is_inherited = True
    _inherited.extend(_running)
    _running.clear()


def _close_at_exit() -> None:
    portals = list(_running)
    for portal in portals:
        portal.begin_exit()
    for portal in portals:
        portal.finish_exit()


atexit.register(_close_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
