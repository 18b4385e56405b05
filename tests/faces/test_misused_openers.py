"""An `open_*` call that is used in the wrong way says what to type."""

import asyncio
import re

import pytest

import broker_sim.blocking
import dagwatch
import dagwatch.aio
import dagwatch.blocking


@pytest.fixture
def sim():
    with broker_sim.blocking.open_simulator() as sim:
        sim.create("t")
        yield sim


def openers(face, client, sim):
    arguments = {
        "open_namespace_watch": ["public/default"],
        "open_queue_consumer": ["t", "queue"],
        "open_stream_consumer": ["t", "stream"],
        "open_transaction": [],
    }
    yield "open_client", face.open_client(sim.pulsar_url)
    yield "open_admin", face.open_admin(sim.admin_url)
    for name in dir(client):
        if name.startswith("open_"):
            yield f"client.{name}", getattr(client, name)(*arguments.get(name, ["t"]))


async def misuse_every_opener(face, sim):
    async with face.open_client(sim.pulsar_url) as client:
        for name, unopened in openers(face, client, sim):
            usage = re.escape(f"write `async with {name}(...) as ")
            with pytest.raises(TypeError, match=usage):
                await unopened
            with pytest.raises(TypeError, match=usage), unopened:
                pass
            with pytest.raises(TypeError, match=usage):
                aiter(unopened)
            with pytest.raises(AttributeError, match=usage):
                unopened.statistics()


async def test_on_trio(sim):
    await misuse_every_opener(dagwatch, sim)


def test_on_asyncio(sim):
    asyncio.run(misuse_every_opener(dagwatch.aio, sim))


def test_on_the_blocking_face(sim):
    async def wait_for(opened):
        await opened

    with dagwatch.blocking.open_client(sim.pulsar_url) as client:
        for _, opened in openers(dagwatch.blocking, client, sim):
            with opened, pytest.raises(TypeError, match="leave out `await` and `async`"):
                wait_for(opened).send(None)
