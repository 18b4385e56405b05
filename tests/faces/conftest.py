"""`dagwatch.aio` and `dagwatch.blocking`, on real threads, sockets and time."""

import logging

import pytest

import broker_sim
from dagwatch import blocking
from tests.support.faces import awaited_aio, our_threads


@pytest.fixture(autouse=True)
def _leaves_no_thread_and_reports_no_bug(caplog):
    before = our_threads()
    yield
    assert our_threads() == before
    errors = [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]
    assert [each for each in errors if "bug" in each.getMessage() or each.name != "dagwatch"] == []


@pytest.fixture
def sim():
    with broker_sim.blocking.open_simulator(drain_poll=0.05) as sim:
        sim.create("orders")
        yield sim


@pytest.fixture(params=["aio", "blocking"])
def face(request):
    if request.param == "blocking":
        yield blocking
    else:
        with awaited_aio() as face:
            yield face


@pytest.fixture
def client(face, sim):
    with face.open_client(sim.pulsar_url, admin_url=sim.admin_url) as client:
        yield client
