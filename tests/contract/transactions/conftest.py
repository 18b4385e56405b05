"""These run on the simulator's binary wire, and on a real broker that has transactions on."""

import pytest

REAL = pytest.param("real", marks=[pytest.mark.pulsar, pytest.mark.xdist_group("transactions")])


@pytest.fixture(params=["sim-pulsar", REAL])
def backend_choice(request):
    is_real = request.param == "real"
    return request.getfixturevalue("transactional_standalone") if is_real else request.param
