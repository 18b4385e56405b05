"""The logger of dagwatch, which on an I/O thread leaves the handlers to another thread.

A logging handler is the application's code. It may wait for a lock that the application holds, or
even send through dagwatch, and an I/O thread that waited for it could never finish that send.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from .errors import DagwatchError


@dataclass(slots=True)
class DeferredRecord:
    """What is needed to log a record later, on another thread."""

    logger: logging.Logger
    level: int
    text: object
    args: Any
    error: BaseException | None
    source: tuple[str, int, str]  # the path, line and function that logged it
    created: float = field(default_factory=time.time)

    def shrink(self) -> None:
        """Keep only text, since an argument or a traceback can hold any amount of memory."""
        if isinstance(self.args, tuple) and self.args:
            self.text, self.args = str(self.text) % tuple(map(_without_foreign_code, self.args)), ()
        if self.error is not None:
            self.text, self.error = f"{self.text} ({type(self.error).__name__})", None

    def emit(self) -> None:
        logger, error, (path, line, function) = self.logger, self.error, self.source
        if logger.isEnabledFor(self.level):
            details = None if error is None else (type(error), error, error.__traceback__)
            record = logger.makeRecord(
                logger.name, self.level, path, line, self.text, self.args, details, function
            )
            record.created, record.msecs = self.created, int(self.created % 1 * 1000)
            logger.handle(record)


def _without_foreign_code(argument: object) -> object:
    """The text of an application's exception comes from its own code, so only its class is told."""
    is_foreign = isinstance(argument, BaseException) and not isinstance(argument, DagwatchError)
    return type(argument).__name__ if is_foreign else argument


# A context is copied to the callbacks and threads that it starts, so the thread is kept with it.
_relay: ContextVar[tuple[int, Callable[[DeferredRecord], None]]] = ContextVar("relay")


def relay_records_to(defer: Callable[[DeferredRecord], None]) -> None:
    """From now on, pass the records of this thread to `defer`, and call no handler here."""
    _relay.set((threading.get_ident(), defer))


def _current_relay() -> Callable[[DeferredRecord], None] | None:
    thread, defer = _relay.get((None, None))
    return defer if thread == threading.get_ident() else None


class _Log(logging.LoggerAdapter[logging.Logger]):
    """A logger that, on an I/O thread, passes each record on unhandled."""

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        logger = self.logger
        if (defer := _current_relay()) is None:
            logger.log(level, msg, *args, **options, stacklevel=2)
        # Not `isEnabledFor`: it takes the lock that `dictConfig` holds while it makes handlers.
        elif level >= logger.getEffectiveLevel():
            error = sys.exception() if options.get("exc_info") is True else options.get("exc_info")
            source = logger.findCaller(stacklevel=2)[:3]
            defer(DeferredRecord(logger, level, msg, args, error, source))


log = _Log(logging.getLogger("dagwatch"))


def relay_records_of(library: str) -> None:
    """Treat the records that a library logs on an I/O thread like our own."""

    def is_for_this_thread(record: logging.LogRecord) -> bool:
        if (defer := _current_relay()) is not None:
            error = record.exc_info[1] if record.exc_info else None
            source = record.pathname, record.lineno, record.funcName
            defer(DeferredRecord(logger, record.levelno, record.msg, record.args, error, source))
        return defer is None

    logger = logging.getLogger(library)
    logger.addFilter(is_for_this_thread)
