"""A producer takes other paths for a busy caller. These reach them at any speed."""

import math
from contextlib import ExitStack, contextmanager
from unittest.mock import patch


@contextmanager
def always_busy(is_busy=True):
    with ExitStack() as patches:
        if is_busy:
            patches.enter_context(patch("dagwatch._produce.producer._BUSY_CALLS", 1))
            patches.enter_context(patch("dagwatch._produce.router._MESSAGES_WORTH_GROUPING", 0))
        yield


def begin_staging(producer):
    """Stage the next messages, as for a busy caller, however long the calls take."""
    producer._next_yield = math.inf
    producer._buffer.begin_staging()
