import pytest

from tests.support.processes import simulator


@pytest.fixture
def sim():
    with simulator("--port", "0") as process:
        yield process
