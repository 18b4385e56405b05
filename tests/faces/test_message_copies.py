"""Messages of `aio` and `blocking` are copied on the caller's thread, as for a process pool."""

import copy
import pickle

import pytest


def test_only_a_shallow_copy_keeps_its_consumer(sim, client):
    sim.append("orders", 0, [b"paid"])
    with client.open_queue_consumer("orders", "work") as consumer:
        message = consumer.receive()
        for twin in (pickle.loads(pickle.dumps(message)), copy.deepcopy(message)):
            assert (twin.id, twin.value) == (message.id, b"paid")
            for call in (consumer.ack, consumer.nack):
                with pytest.raises(ValueError, match=r"pickled or deep copy.*the original"):
                    call(twin)
        consumer.ack(copy.copy(message))
        consumer.commit()
        assert consumer.statistics().unacked == 0
