"""It takes a minute on each backend, so it is collected only with DAGWATCH_SLOW_TESTS=1."""

import pytest
import trio

from dagwatch._protocol import schema
from tests.support.raw import open_raw


async def test_a_mute_client_is_dropped_within_a_minute_and_one_that_answers_pings_is_not(backend):
    async with open_raw(backend.url, answer_pings=True) as polite, trio.open_nursery() as nursery:
        nursery.start_soon(polite.receive)
        began = trio.current_time()
        with pytest.RaisesGroup(ConnectionResetError, allow_unwrapped=True):
            async with open_raw(backend.url) as mute:
                await mute.receive()
        assert 59 < trio.current_time() - began < 75
        await polite.send(schema.Ping())  # its answer ends the task
