"""An `open_*` call that is used in the wrong way says what to type."""

import asyncio
import inspect
import pickle
import re
from collections.abc import AsyncIterable, Awaitable
from contextlib import AbstractContextManager, AsyncExitStack
from unittest.mock import create_autospec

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
            # Frameworks choose by these how to use what a factory returns.
            assert not isinstance(unopened, Awaitable | AbstractContextManager | AsyncIterable)
            async with AsyncExitStack() as stack:
                await stack.enter_async_context(unopened)


async def test_on_trio(sim):
    await misuse_every_opener(dagwatch, sim)


def test_on_asyncio(sim):
    asyncio.run(misuse_every_opener(dagwatch.aio, sim))


def test_nothing_of_the_blocking_face_passes_for_awaitable(sim):
    with dagwatch.blocking.open_client(sim.pulsar_url) as client:
        for _, opened in openers(dagwatch.blocking, client, sim):
            with opened:
                assert not inspect.isawaitable(opened)


@pytest.mark.parametrize("face", [dagwatch, dagwatch.aio])
def test_an_opener_is_still_an_ordinary_function(face):
    method = face.Client.open_producer
    assert pickle.loads(pickle.dumps(method)) is method
    assert ("topic" in inspect.signature(method).parameters, bool(method.__doc__)) == (True, True)
    with pytest.raises(TypeError, match="no_such_option"):
        create_autospec(face.Client, instance=True).open_producer("t", no_such_option=1)
