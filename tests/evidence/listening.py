"""Puts the client's log into a run's trace. Some faults show nowhere else."""

import logging
from contextlib import contextmanager


@contextmanager
def listening(run, level):
    class Listener(logging.Handler):
        def emit(self, record):
            text = self.format(record)
            run.trace("log:", text)
            # The run's handlers fail on purpose, which may end a `process`.
            if record.levelno >= logging.ERROR and "so process() ends" not in text:
                run.problems.append(f"failure: {text}")
            run.books.has_warned_of_duplicates |= "may be stored twice" in text

    log, listener = logging.getLogger("dagwatch"), Listener()
    before = log.level
    log.setLevel(level)
    log.addHandler(listener)
    try:
        yield
    finally:
        log.removeHandler(listener)
        log.setLevel(before)
