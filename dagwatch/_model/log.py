"""The logger of dagwatch, which on an I/O thread leaves the handlers to another thread.

A logging handler is the application's code. It may wait for a lock that the application holds, or
even send through dagwatch, and an I/O thread that waited for it could never finish that send.
"""

import logging
import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# Set on an I/O thread only. It is given a function that emits a record, to be called elsewhere.
relay: ContextVar[Callable[[Callable[[], None]], None] | None] = ContextVar("relay", default=None)


class _Log(logging.LoggerAdapter[logging.Logger]):
    """A logger that, on an I/O thread, passes each record to the `relay` unhandled."""

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        logger = self.logger
        if (emit_elsewhere := relay.get()) is None:
            logger.log(level, msg, *args, **options, stacklevel=2)
            return
        # Not `isEnabledFor`: it takes the lock that `dictConfig` holds while it makes handlers.
        if level < logger.getEffectiveLevel():
            return
        now, (path, line, function, _) = time.time(), logger.findCaller(stacklevel=2)
        error = sys.exception() if options.get("exc_info") is True else options.get("exc_info")
        details = None if error is None else (type(error), error, error.__traceback__)

        def emit() -> None:
            if logger.isEnabledFor(level):
                name = logger.name
                record = logger.makeRecord(name, level, path, line, msg, args, details, function)
                record.created, record.msecs = now, int(now % 1 * 1000)
                logger.handle(record)

        emit_elsewhere(emit)


log = _Log(logging.getLogger("dagwatch"))


def relay_records_of(library: str) -> None:
    """Treat the records that a library logs on an I/O thread like our own."""

    def is_for_this_thread(record: logging.LogRecord) -> bool:
        if (emit_elsewhere := relay.get()) is not None:
            emit_elsewhere(lambda: logger.handle(record))
        return emit_elsewhere is None

    logger = logging.getLogger(library)
    logger.addFilter(is_for_this_thread)
