"""Puts the client's log into a run's trace. Some faults show nowhere else."""

import logging
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def listening(run, level):
    class Listener(logging.Handler):
        def emit(self, record):
            text = self.format(record)
            run.trace("log:", text)
            # The run's handlers fail on purpose, which may end a `process`.
            if record.levelno >= logging.ERROR and "so process() ends" not in text:
                run.problems.append(f"failure: {text}")
            run.note_log(text)

    log, listener = logging.getLogger("dagwatch"), Listener()
    before = log.level
    log.setLevel(level)
    log.addHandler(listener)
    try:
        # pytest would keep each record, and with its traceback what a check looks for as a leak.
        with patch.object(log, "propagate", False):
            yield
    finally:
        log.removeHandler(listener)
        log.setLevel(before)
