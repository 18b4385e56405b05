"""The I/O thread and a caller's wait, in the form that suits the process that hosts them.

Usually they are a plain thread and a plain lock. In a process that gevent has monkey-patched they
come from `under_gevent`. A process that eventlet has patched is refused.
"""

import _socket
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import trio

if TYPE_CHECKING:
    from .under_gevent import NativeThread

_SIGNAL_CHECK_SECONDS = 0.5


def _is_patched_by_gevent() -> bool:
    # Asked anew each time, since Gunicorn's `--preload` imports dagwatch first and patches later.
    return "gevent.monkey" in sys.modules and sys.modules["gevent.monkey"].is_anything_patched()


def _refuse_eventlet() -> None:
    """eventlet's locks and its hub cannot be woken from another thread, as the I/O thread must."""
    patcher = sys.modules.get("eventlet.patcher")
    if patcher and any(map(patcher.is_monkey_patched, ("select", "socket", "thread"))):
        raise RuntimeError(
            "dagwatch cannot run in a process that eventlet has monkey-patched, since it needs "
            "real threads and sockets; use gevent or threads instead, as with "
            "`gunicorn -k gevent` or `celery worker -P gevent`"
        )


def is_interrupt(error: BaseException | None) -> bool:
    """Whether this is Ctrl-C, or gevent's way to time a greenlet out or to kill it."""
    if _is_patched_by_gevent():
        from . import under_gevent

        return isinstance(error, (KeyboardInterrupt, *under_gevent.INTERRUPTS))
    return isinstance(error, KeyboardInterrupt)


def can_other_threads_run() -> bool:
    """Whether a `threading.Thread` can run while this caller waits for it."""
    if _is_patched_by_gevent():
        from . import under_gevent

        return not under_gevent.is_blocking_all_threads()
    return True


def yield_to_greenlets() -> Callable[[], object] | None:
    """Under gevent, a function that lets the other greenlets run. Threads need none."""
    return sys.modules["gevent"].sleep if _is_patched_by_gevent() else None


def socketpair() -> tuple[_socket.socket, _socket.socket]:
    """Two connected sockets that any thread may use."""
    return _socket.socketpair() if _is_patched_by_gevent() else socket.socketpair()


class Gate:
    """Blocks the caller who made it until any thread opens it, once."""

    def __init__(self) -> None:
        if _is_patched_by_gevent():
            from . import under_gevent

            self._lock = under_gevent.held_lock()
        else:
            # A bare lock, since Ctrl-C can leave the lock inside a `threading.Event` held for good.
            self._lock = threading.Lock()
            self._lock.acquire()

    def open(self) -> None:
        self._lock.release()

    def wait(self, timeout: float) -> bool:
        """Returns whether it was opened in time."""
        # Python runs signal handlers on the main thread. But a signal does not wake that if it
        # comes just before the wait, or if the system gives it to another thread.
        is_main = threading.get_ident() == threading.main_thread().ident
        step = _SIGNAL_CHECK_SECONDS if is_main else threading.TIMEOUT_MAX
        deadline = time.monotonic() + timeout
        while not self._lock.acquire(timeout=min(timeout, step)):
            if (timeout := deadline - time.monotonic()) <= 0:
                return False
        return True


class IoThread:
    """A real thread that runs trio. `run` is called there, and must call `run_trio`.

    Raises:
        RuntimeError: The process is patched in a way under which it cannot work.
    """

    def __init__(self, run: Callable[[], None]) -> None:
        _refuse_eventlet()
        self._thread: threading.Thread | NativeThread
        self._get_ident: Callable[[], int]
        self._run_trio: Callable[[Callable[[], Awaitable[None]]], None]
        if _is_patched_by_gevent():
            from . import under_gevent

            self._thread = under_gevent.NativeThread(run)
            self._get_ident, self._run_trio = under_gevent.get_ident, under_gevent.trio_runner()
        else:
            # A daemon, so that a forgotten client cannot keep the interpreter from exiting.
            self._thread = threading.Thread(target=run, name="dagwatch-io", daemon=True)
            self._get_ident, self._run_trio = threading.get_ident, trio.run

    @property
    def has_started(self) -> bool:
        return self._thread.ident is not None

    @property
    def is_current(self) -> bool:
        return self._thread.ident == self._get_ident()

    def start(self) -> None:
        self._thread.start()

    def run_trio(self, main: Callable[[], Awaitable[None]]) -> None:
        self._run_trio(main)

    def join(self) -> None:
        """Wait for the last steps of a thread whose `run` is about to return."""
        self._thread.join()
