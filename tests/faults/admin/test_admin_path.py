"""An admin service behind a gateway has a path, which every request and redirect keeps."""

from contextlib import asynccontextmanager

import pytest

import dagwatch
from dagwatch._model.addresses import parse_admin_url
from tests.support.tap import open_listener

LISTING = "/admin/v2/scalable/public/default"


@asynccontextmanager
async def open_gateway(*locations):
    """Redirects to each location in turn, then lists no topics. Yields its URL and the targets."""
    targets = []

    async def serve(stream):
        async with stream:
            targets.append((await stream.receive_some()).split()[1].decode())
            head = "200 OK"
            if len(targets) <= len(locations):
                head = f"307 Elsewhere\r\nLocation: {locations[len(targets) - 1].format(url=url)}"
            await stream.send_all(f"HTTP/1.1 {head}\r\nContent-Length: 2\r\n\r\n[]".encode())

    async with open_listener(serve, memory=True) as address:
        url = f"http://{address}"
        yield url, targets


async def list_topics(url):
    async with dagwatch.open_admin(url) as admin:
        assert await admin.topics("public/default") == []


@pytest.mark.parametrize("path", ["/broker-admin", "/Pulsar/EU%20West", "/admin"])
async def test_requests_go_under_the_path(path):
    async with open_gateway() as (url, targets):
        await list_topics(f"{url}{path}/")
    assert targets == [path + LISTING]


@pytest.mark.parametrize("location", ["{url}/gate" + LISTING, "{url}" + LISTING, LISTING])
async def test_a_redirect_to_the_same_gateway_has_the_path_once(location):
    async with open_gateway(location, location) as (url, targets):
        await list_topics(f"{url}/gate")
    assert targets == ["/gate" + LISTING] * 3


@pytest.mark.parametrize("is_listed", [False, True])
async def test_a_redirect_to_another_address_has_only_that_ones_own_path(is_listed):
    async with open_gateway() as (other, targets), open_gateway(other + LISTING) as (url, _):
        await list_topics(f"{url}/one,{other}/two" if is_listed else f"{url}/one")
    assert targets == ["/two" * is_listed + LISTING]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("HTTP://A,b:1/Gate", ["http://a:80/Gate", "http://b:1/Gate"]),
        ("http://a/gate,b/gate", ["http://a:80/gate", "http://b:80/gate"]),
        ("http://a,http://b/gate", ["http://a:80", "http://b:80/gate"]),
        ("http://a/one,http://b/two", ["http://a:80/one", "http://b:80/two"]),
    ],
)
def test_each_address_gets_its_path(url, expected):
    assert list(map(str, parse_admin_url(url))) == expected


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/a b", "percent-encoded"),
        ("/a\r\nX: y", "percent-encoded"),
        ("/caf\N{LATIN SMALL LETTER E WITH ACUTE}", "percent-encoded"),
        ("/100%", "percent-encoded"),
        ("//a", "empty part"),
        ("/a/../b", r"no \. or \.\."),
        ("/%2e%2E", r"no \. or \.\."),
        ("/a,b", "comma after a path"),
        ("/admin/v2", "each request adds"),
        ("/a?b", "query"),
    ],
)
def test_a_path_that_would_change_the_request_is_refused(path, words):
    with pytest.raises(ValueError, match=words):
        dagwatch.open_admin(f"http://host{path}")
