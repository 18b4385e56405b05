"""What becomes of the clients that are open when their process forks or ends.

A forked child has none of its parent's threads, so the portals that it inherits refuse all calls.
A process that ends closes its portals, which flushes them. Each kind of process ends differently:

    most processes, Gunicorn's workers too    `atexit`
    a forked child of `multiprocessing`       its finalizers, then `os._exit`
    a child of Celery's prefork pool          Celery's `worker_process_shutdown`, then `os._exit`

No signal handler is installed, so a process that a signal kills flushes nothing.
"""

import atexit
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

from .._model.log import log

if TYPE_CHECKING:
    from multiprocessing.util import Finalize

# Finalizers run from the highest priority down, and an application's own may still send.
_LAST_PRIORITY = -sys.maxsize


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
    if util := sys.modules.get("multiprocessing.util"):
        _add_finalizer()
        # A child of a fork server imports the main module, which may open a client, and only then
        # drops all finalizers and calls these functions.
        util.register_after_fork(portal, lambda _: _add_finalizer())
    if signals := sys.modules.get("celery.signals"):
        # Not at import, so that it comes after the application's receivers, which may still send.
        signals.worker_process_shutdown.connect(_close_all)


def unregister(portal: Hosted) -> None:
    _running.discard(portal)


def _after_fork_in_child() -> None:
    for portal in _running:
        portal.is_inherited = True
    _inherited.extend(_running)
    _running.clear()


def _close_all(**_: object) -> None:
    portals = list(_running)
    with _warnings_shown():
        for portal in portals:
            portal.begin_exit()
        for portal in portals:
            portal.finish_exit()


@contextmanager
def _warnings_shown() -> Iterator[None]:
    """Print our warnings to stderr meanwhile, if the application has set up no logging.

    A loss at exit has no caller to be raised to, and our `NullHandler` would hide its record.
    """
    handlers: list[logging.Handler] = []
    logger: logging.Logger | None = log.logger
    while logger is not None:
        handlers += logger.handlers
        logger = logger.parent if logger.propagate else None
    fallback, began_at = logging.StreamHandler(), time.time()
    fallback.addFilter(lambda record: record.created >= began_at)  # older ones may be on their way
    fallback.setLevel(logging.WARNING)
    fallback.setFormatter(logging.Formatter("%(name)s: %(message)s"))
    if all(isinstance(handler, logging.NullHandler) for handler in handlers):
        log.logger.addHandler(fallback)
    try:
        yield
    finally:
        log.logger.removeHandler(fallback)


_finalizer: "Finalize[None] | None" = None


def _add_finalizer() -> None:
    from multiprocessing.util import Finalize

    global _finalizer
    if _finalizer is not None:
        _finalizer.cancel()
    _finalizer = Finalize(None, _close_all_in_forked_child, exitpriority=_LAST_PRIORITY)


def _close_all_in_forked_child() -> None:
    import multiprocessing

    # These two go on to `atexit`, where the application's own functions may still send.
    is_main = multiprocessing.current_process().name == "MainProcess"
    if not _running or is_main or multiprocessing.get_start_method(allow_none=True) == "spawn":
        return
    # Python 3.11 waits for the child's other threads only after the finalizers, by this very call.
    threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001
    _close_all()


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
