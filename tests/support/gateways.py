"""Bare requests to a proxy or a listener, and what any proxy must answer to them."""

from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import h11
import trio

from dagwatch import ConnectError
from dagwatch._model.addresses import parse_admin_url, parse_service_url
from dagwatch._net.dial import KeptAliveStream, dial
from dagwatch._net.wire import open_wire
from dagwatch._protocol import schema
from dagwatch._protocol.codes import PROTOCOL_VERSION, LookupResult, ServerError
from tests.support.raw import Raw
from tests.support.raw_consuming import first_segment


class _Stream(KeptAliveStream):
    """At its end it cancels `waiting`. An error would end the WebSocket's whole block."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.has_ended, self.waiting = False, trio.CancelScope()

    async def receive_some(self, max_bytes=None):
        with suppress(ConnectError):
            return await super().receive_some(max_bytes)
        self.has_ended = True
        self.waiting.cancel()
        return await trio.sleep_forever()


class Bare(Raw):
    """`greeting` is the answer to its CONNECT, or None if the connection was closed instead."""

    def __init__(self, wire, stream):
        super().__init__(wire, answer_pings=True)
        self.greeting, self._stream = None, stream

    async def receive_or_none(self):
        with trio.CancelScope() as self._stream.waiting:
            if not self._stream.has_ended:
                return await self.receive()
        return None

    async def ends(self):
        return await self.receive_or_none() is None


@asynccontextmanager
async def open_bare(url, *, bridge=None, token=None, ssl_context=None):
    """`bridge` is the CONNECT's `proxy_to_broker_url`."""
    (address,) = parse_service_url(url)
    stream = _Stream(await _dial(address, ssl_context), address)
    async with stream, open_wire(stream, address) as wire:
        bare = Bare(wire, stream)
        connect = schema.Connect(
            client_version="test",
            protocol_version=PROTOCOL_VERSION,
            proxy_to_broker_url=bridge,
            feature_flags=schema.FeatureFlags(supports_auth_refresh=True),
        )
        if token:
            connect.auth_method_name, connect.auth_data = "token", token.encode()
        await bare.send(connect)
        bare.greeting = await bare.receive_or_none()
        yield bare


class Answer(NamedTuple):
    status: int
    location: str
    body: bytes


async def request_once(admin_url, path):
    """A GET whose redirect is not followed."""
    (address,) = parse_admin_url(admin_url)
    http = h11.Connection(h11.CLIENT)
    headers = [("Host", authority_of(admin_url)), ("Connection", "close")]
    async with await _dial(address, None) as stream:
        await stream.send_all(http.send(h11.Request(method="GET", target=path, headers=headers)))
        http.receive_data(b"".join([data async for data in stream]))
    response, body = http.next_event(), b""
    while isinstance(event := http.next_event(), h11.Data):
        body += event.data
    return Answer(response.status_code, dict(response.headers).get(b"location", b"").decode(), body)


def authority_of(url):
    return url.partition("://")[2]


async def assert_behaves_as_a_proxy(url, topic):
    """`topic` has one segment, on a cluster of several brokers."""
    lookup = schema.Lookup(topic=first_segment(topic), request_id=1, advertised_listener_name="x")
    watch = schema.ScalableTopicLookup(session_id=1, topic=f"topic://public/default/{topic}")
    async with open_bare(url) as bare:
        assert not bare.greeting.HasField("max_message_size")
        assert not bare.greeting.feature_flags.supports_scalable_topics
        assert isinstance(await bare.ask(schema.Ping()), schema.Pong)
        partitions = await bare.ask(schema.PartitionedMetadata(topic="classic", request_id=2))
        assert (partitions.request_id, partitions.HasField("error")) == (2, False)
        found = await bare.ask(lookup)
        assert (found.response, found.authoritative) == (LookupResult.CONNECT, True)
        assert found.proxy_through_service_url
        assert found.brokerServiceUrl == found.brokerServiceUrlTls != url
        await bare.send(watch)
        assert await bare.ends()

    lookup.ClearField("advertised_listener_name")
    for bridge in ("", authority_of(found.brokerServiceUrl)):
        async with open_bare(url, bridge=bridge) as bare:
            assert bare.greeting.max_message_size > 0
            assert bare.greeting.feature_flags.supports_scalable_topics
            direct = await bare.ask(lookup)
            assert direct.brokerServiceUrl == found.brokerServiceUrl
            assert not direct.proxy_through_service_url
            assert len((await bare.ask(watch)).dag.segments) == 1

    async with open_bare(url, bridge="127.0.0.1:0") as bare:
        assert bare.greeting.error == ServerError.ServiceNotReady
        assert bare.greeting.message == "Target broker cannot be validated."
        assert await bare.ends()


async def _dial(address, ssl_context):
    try:
        return await dial(address, ssl_context)
    except ConnectError as error:
        raise ConnectionError(str(error)) from None
