"""The pytest plugin with the `simulator` fixture.

Every run of pytest imports this module, so it imports the simulator only when a test asks for it.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .blocking import Simulator


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "simulator(**options): options of broker_sim.open_simulator for the fixture"
    )


@pytest.fixture
def simulator(request: pytest.FixtureRequest) -> Iterator["Simulator"]:
    """A new simulated Pulsar cluster on loopback, for a plain, asyncio or trio test.

    Give it options with `@pytest.mark.simulator(brokers=3)`.
    """
    from .blocking import open_simulator

    options = {}
    # The marker closest to the test is applied last, so it wins.
    for marker in reversed(list(request.node.iter_markers("simulator"))):
        if marker.args:
            raise TypeError("the simulator marker takes only keywords, as in simulator(brokers=3)")
        options.update(marker.kwargs)
    with open_simulator(**options) as sim:
        yield sim
