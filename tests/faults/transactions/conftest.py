import pytest


@pytest.fixture
def wire():
    """Nothing here depends on the framing."""
    return "pulsar"
