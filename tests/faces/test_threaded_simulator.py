import socket

import pytest

import broker_sim
import dagwatch
from broker_sim.blocking import open_simulator


def test_a_wrong_option_or_a_taken_port_is_raised_by_the_open():
    with pytest.raises(ValueError, match="brokers"):
        open_simulator(brokers=0)
    with pytest.raises(ValueError, match="in_memory"):
        open_simulator(in_memory=True)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="in use"):
        open_simulator(port=taken.getsockname()[1])


def test_an_operations_error_reaches_its_caller_and_the_data_outlives_the_close():
    with open_simulator() as sim:
        sim.create("t")
        with pytest.raises(ValueError, match="7"):
            sim.split("t", 7)
        sim.append("t", 0, [b"kept"])
    sim.close()
    with pytest.raises(ValueError, match="closed"):
        sim.cut()
    assert sim.messages("t") == [broker_sim.StoredMessage(None, b"kept", {}, 0)]
    with pytest.raises(dagwatch.ConnectError):
        dagwatch.blocking.open_client(sim.url)


def test_a_broken_rule_is_raised_by_the_close_or_noted_on_the_bodys_error():
    def leave(error):
        with open_simulator() as sim:
            sim.violations.append("the rule")
            if error:
                raise error

    with pytest.raises(AssertionError, match="the rule"):
        leave(None)
    with pytest.raises(KeyError, match="the rule"):
        leave(KeyError())
