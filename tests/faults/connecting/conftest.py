import pytest


@pytest.fixture
def wire(each_wire):
    return each_wire
