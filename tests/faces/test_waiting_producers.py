"""A producer that waits for its topic, under `aio` and `blocking`."""

import pytest

from broker_sim.blocking import open_simulator
from dagwatch import DagwatchError, ProducerFencedError, blocking
from tests.support.faces import awaited_aio, eventually


@pytest.mark.parametrize("fail_fast", [True, False])
@pytest.mark.parametrize("name", ["aio", "blocking"])
def test_a_wait_ends_at_its_timeout_and_leaves_nothing_behind(name, fail_fast):
    with open_simulator() as sim, awaited_aio() as aio:
        sim.create("orders")
        face = aio if name == "aio" else blocking
        with (
            face.open_client(sim.url, fail_fast=fail_fast) as client,
            client.open_producer("orders", access="wait") as holder,
        ):
            with pytest.raises(TimeoutError):
                client.open_producer("orders", access="wait", timeout=0.2)
            eventually(lambda: client.statistics().waiting_for is None)
            holder.send(b"still mine")
            with client.open_producer("orders", access="fence") as successor:
                successor.send(b"taken")
            with pytest.raises(DagwatchError, match="this producer has lost"):
                holder.send(b"late")
            with pytest.raises(ProducerFencedError):
                holder.flush()
        assert [message.value for message in sim.messages("orders")] == [b"still mine", b"taken"]
