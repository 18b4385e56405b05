"""A host name that cannot be resolved just now costs one attempt, and says why."""

import socket

import pytest
import trio

import dagwatch
from dagwatch import Reconnecting
from dagwatch._model.addresses import parse_service_url
from dagwatch._net import dial as streams
from dagwatch._protocol import in_memory
from dagwatch.testing import force_close
from tests.support.waiting import epoch

NO_THREAD = RuntimeError("can't start new thread")


@pytest.fixture
def resolver_errors(url, monkeypatch):
    """Any host name leads to the simulator, unless this list holds an error to raise."""
    errors, (address,) = [], parse_service_url(url)

    async def open_tcp_stream(host, port):
        await trio.lowlevel.checkpoint()
        if errors:
            raise errors[0]
        return in_memory.listeners[address.host, address.port]()

    monkeypatch.setattr(streams.trio, "open_tcp_stream", open_tcp_stream)
    return errors


async def test_a_reconnect_outlasts_a_lack_of_threads(sim, wire, resolver_errors, events):
    async with (
        dagwatch.open_client(f"{wire}://broker.invalid", on_event=events) as client,
        client.open_watch("orders") as watch,
    ):
        resolver_errors.append(NO_THREAD)
        await force_close(watch)
        await trio.sleep(2)
        resolver_errors.clear()
        sim.split("orders", 0)
        await epoch(watch, 1)
    assert "can't start new thread" in str(events.of(Reconnecting)[-1].cause)


@pytest.mark.parametrize(
    "error", [NO_THREAD, socket.gaierror(8, "nodename nor servname provided, or not known")]
)
async def test_an_admin_call_fails_in_the_resolvers_own_words(resolver_errors, error):
    resolver_errors.append(error)
    async with dagwatch.open_admin("http://broker.invalid") as admin:
        with pytest.raises(dagwatch.ConnectError, match=error.args[-1]):
            await admin.layout("orders")
