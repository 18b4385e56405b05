"""Every test here runs on the simulator's two wires and on a real broker."""

import os
import secrets
from contextlib import AsyncExitStack
from typing import NamedTuple

import pytest

import broker_sim
import dagwatch
from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.http import HttpClient
from tests.support.raw_consuming import first_segment, open_line
from tests.support.tap import open_tap

# These wait a minute for one of Pulsar's timers.
SLOW_TESTS = bool(os.environ.get("DAGWATCH_SLOW_TESTS"))
collect_ignore = [] if SLOW_TESTS else ["test_heartbeat.py"]

_NAMESPACE = pytest.StashKey()


class Backend(NamedTuple):
    url: str
    admin_url: str
    violations: list
    sim: broker_sim.Simulator | None = None
    namespace: str | None = None  # that of `topic`, in a test with the mark `unloads`

    async def rest(self, method, path, body=b""):
        http = HttpClient(parse_admin_url(self.admin_url), 30, 30)
        response = await http.request(method, f"/admin/v2/{path}", body)
        assert response.status < 300, response

    async def create_classic(self, topic, partitions):
        suffix, body = ("/partitions", b"%d" % partitions) if partitions else ("", b"")
        await self.rest("PUT", f"persistent/public/default/{topic}{suffix}", body)

    async def create_namespace(self, name):
        await self.rest("PUT", f"namespaces/{name}", b'{"bundles": {"numBundles": 1}}')

    async def unload(self, namespace=None):
        namespace = namespace or self.namespace
        assert namespace, "other tests are using public/default, so mark this one `unloads`"
        await self.rest("PUT", f"namespaces/{namespace}/unload")


def _namespace_to_unload(test):
    if test.get_closest_marker("unloads"):
        return test.stash.setdefault(_NAMESPACE, f"public/unloads-{secrets.token_hex(6)}")
    return None


@pytest.fixture(params=["sim-ws", "sim-pulsar", pytest.param("real", marks=pytest.mark.pulsar)])
def backend_choice(request):
    return request.getfixturevalue("standalone") if request.param == "real" else request.param


@pytest.fixture
async def backend(backend_choice, request):
    namespace = _namespace_to_unload(request.node)
    async with AsyncExitStack() as stack:
        if isinstance(backend_choice, str):
            sim = await stack.enter_async_context(broker_sim.open_simulator())
            url = sim.url if backend_choice == "sim-ws" else sim.pulsar_url
            backend = Backend(url, sim.admin_url, sim.violations, sim, namespace)
        else:
            backend = Backend(backend_choice.url, backend_choice.admin_url, [], None, namespace)
        if namespace:
            await backend.create_namespace(namespace)
        yield backend


@pytest.fixture
async def tap(backend):
    async with open_tap(backend.url) as tap:
        yield tap


@pytest.fixture
async def client(backend, tap, events):
    async with dagwatch.open_client(
        tap.url, admin_url=backend.admin_url, on_event=events
    ) as client:
        yield client


@pytest.fixture
async def admin(backend):
    async with dagwatch.open_admin(backend.admin_url) as admin:
        yield admin


@pytest.fixture
async def line(backend):
    async with open_line(backend.url) as line:
        yield line


@pytest.fixture
async def segment(admin, topic):
    await admin.create(topic)
    return first_segment(topic)


@pytest.fixture
def topic(request):
    namespace = _namespace_to_unload(request.node)
    return f"{namespace}/t" if namespace else f"topic-{secrets.token_hex(6)}"


@pytest.fixture
async def namespace(backend, topic):
    """One of the test's own, which it may unload or give policies."""
    await backend.create_namespace(f"public/{topic}")
    return f"public/{topic}"
