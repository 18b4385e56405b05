import pytest

from tests.released.values import make_samples


@pytest.fixture(scope="session")
def samples():
    """The public values as today's code makes them."""
    return make_samples()
