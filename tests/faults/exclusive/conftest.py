import time

import pytest


@pytest.fixture
def set_clock():
    """Moves the wall clock by some hours from the true one, as another host's may be."""

    def set_clock(hours):
        if not true_clock:
            true_clock.append(time.time_ns)
        time.time_ns = lambda: true_clock[0]() + hours * 3600 * 10**9

    true_clock = []
    return set_clock  # the replayable run puts the real function back
