from functools import partial

import pytest

from tests.support.checkpoint_groups import Store
from tests.support.interleaving import Interleaving
from tests.support.raw_consuming import first_segment, open_line


@pytest.fixture
async def log(sim):
    """For the first segment of "orders"."""
    async with open_line(sim.pulsar_url) as line:
        yield Interleaving(line, first_segment("orders"), partial(sim.rollover, "orders", 0))


@pytest.fixture
def store():
    return Store()
