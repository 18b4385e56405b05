"""Every test here runs on a mock clock, against the in-memory simulator."""

import inspect

import pytest

import broker_sim
import dagwatch
from tests.support.replay import SEED, run_replayably
from tests.support.tap import open_tap


def pytest_itemcollected(item):
    if inspect.iscoroutinefunction(item.obj):
        item.add_marker(pytest.mark.trio(run=lambda main, **_: run_replayably(main)), append=False)


@pytest.fixture
async def sim():
    async with broker_sim.open_simulator(in_memory=True, seed=SEED) as sim:
        sim.create("orders")
        yield sim


@pytest.fixture
def wire():
    """The wires differ only in framing, so only tests of connections ask for `each_wire`."""
    return "pulsar"


@pytest.fixture(params=["ws", "pulsar"])
def each_wire(request):
    return request.param


@pytest.fixture
def url(sim, wire):
    return sim.url if wire == "ws" else sim.pulsar_url


@pytest.fixture
async def tap(url):
    async with open_tap(url) as tap:
        yield tap


@pytest.fixture
async def client(sim, tap, events):
    async with dagwatch.open_client(tap.url, admin_url=sim.admin_url, on_event=events) as client:
        yield client


@pytest.fixture
async def watch(client):
    async with client.open_watch("orders") as watch:
        yield watch


@pytest.fixture
async def producer(client):
    async with client.open_producer("orders") as producer:
        yield producer


@pytest.fixture
async def consumer(client):
    async with client.open_queue_consumer("orders", "work") as consumer:
        yield consumer
