import signal

import hypothesis
import pytest

from tests.support.pulsar import Standalone, skip_without_java
from tests.support.waiting import Events

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("pulsar"):
        skip_without_java()


@pytest.fixture(scope="session")
def standalone(tmp_path_factory):
    """One real broker for all the tests that leave it running."""
    with Standalone(tmp_path_factory.mktemp("standalone")) as broker:
        yield broker


@pytest.fixture
def events():
    return Events()
