"""A client takes other paths for a busy caller or connection. These reach them at any speed."""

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


@contextmanager
def always_in_runs(is_in_runs=True):
    """Read even a lone MESSAGE or SEND_RECEIPT as a run, and keep it so on a small budget."""
    with ExitStack() as patches:
        if is_in_runs:
            patches.enter_context(patch("dagwatch._protocol.frame_runs._LEAST_FRAMES", 1))
            patches.enter_context(patch("dagwatch._protocol.pulsar_codec.LEAST_BYTES_TO_FOLLOW", 0))
            patches.enter_context(patch("dagwatch._consume.flow._RUNS_PER_BUDGET", 1))
        yield


def begin_staging(producer):
    """Stage the next messages, as for a busy caller, however long the calls take."""
    producer._next_yield = math.inf
    producer._buffer.begin_staging()
