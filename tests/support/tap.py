"""A proxy on either wire that records commands and can withhold, replace or invent them.

A lone broker, real or simulated, tells its clients to reach segments through the service URL, so
every connection of a client crosses the tap.
"""

import itertools
import math
from contextlib import asynccontextmanager, contextmanager, suppress

import trio
import trio.testing
import trio_websocket

from dagwatch import ConnectError
from dagwatch._model.addresses import parse_service_url
from dagwatch._net.dial import dial
from dagwatch._protocol import in_memory, schema
from dagwatch._protocol.frames import Frame
from dagwatch._protocol.msgpack_codec import SUBPROTOCOL, MsgpackCodec
from dagwatch._protocol.pulsar_codec import PulsarCodec

_ENDED = (EOFError, ConnectError, trio.BrokenResourceError, trio_websocket.ConnectionClosed)
_HANG_UP = object()
_hosts = itertools.count()


class Line:
    """One connection through the tap."""

    def __init__(self, scheme):
        self.make_codec = MsgpackCodec if scheme == "ws" else PulsarCodec
        self.requests, self.replies = [], []
        self.silent = False
        self.scope = trio.CancelScope()
        self.client_socket = None
        self._to_client, self.for_client = trio.open_memory_channel(math.inf)
        self._to_broker, self.for_broker = trio.open_memory_channel(math.inf)

    @property
    def carries_data(self):
        return bool(self.requests and self.requests[0].proxy_to_broker_url)

    def to_client(self, what):
        """A command, a frame or raw bytes."""
        self._to_client.send_nowait(self._encode(what))

    def to_broker(self, what):
        self._to_broker.send_nowait(self._encode(what))

    def hang_up(self):
        """Close, once the client has been sent all that is queued for it."""
        self._to_client.send_nowait(_HANG_UP)

    def cut(self):
        self.scope.cancel()

    def _encode(self, what):
        if isinstance(what, bytes | str):
            return what
        return self.make_codec().encode(what if isinstance(what, Frame) else Frame(what))


class Tap:
    def __init__(self, target):
        self.url = None
        self.lines = []
        self.dial_times = []
        self._target, self._refusing = target, False
        self._request_hooks, self._reply_hooks = {}, {}

    @property
    def service(self):
        """The newest connection that carries watches and lookups."""
        return [line for line in self.lines if not line.carries_data][-1]

    @property
    def data(self):
        return [line for line in self.lines if line.carries_data][-1]

    def requests(self, kind):
        return [c for line in self.lines for c in line.requests if isinstance(c, kind)]

    def replies(self, kind):
        return [c for line in self.lines for c in line.replies if isinstance(c, kind)]

    def cut(self):
        for line in self.lines:
            line.cut()

    @contextmanager
    def refusing(self):
        """Close new connections at once."""
        self._refusing = True
        try:
            yield
        finally:
            self._refusing = False

    @contextmanager
    def outage(self):
        with self.refusing():
            self.cut()
            yield

    def on_request(self, kind, hook=None):
        """Give these to `hook(line, frame)` instead of the broker; with no hook, drop them."""
        return _hooked(self._request_hooks, kind, hook)

    def on_reply(self, kind, hook=None):
        return _hooked(self._reply_hooks, kind, hook)

    @contextmanager
    def holding(self, *kinds):
        """Delay these replies until the block ends. Yields them as they come."""
        held = []
        hooks = dict.fromkeys(kinds, lambda line, frame: held.append((line, frame)))
        self._reply_hooks.update(hooks)
        try:
            yield held
        finally:
            for kind in kinds:
                del self._reply_hooks[kind]
            for line, frame in held:
                line.to_client(frame)

    def answering_watches(self, **fields):
        def answer(line, frame):
            line.to_client(
                schema.ScalableTopicUpdate(session_id=frame.command.session_id, **fields)
            )

        return self.on_request(schema.ScalableTopicLookup, answer)

    def refusing_requests(self, kind, code, reason="refused by the test"):
        def refuse(line, frame):
            request_id = frame.command.request_id
            line.to_client(schema.Error(request_id=request_id, error=code, message=reason))

        return self.on_request(kind, refuse)

    async def serve(self, downstream):
        self.dial_times.append(trio.current_time())
        async with downstream:
            if self._refusing:
                return
            line = Line(self._target.scheme)
            self.lines.append(line)
            try:
                with line.scope:
                    async with await dial(self._target) as upstream, trio.open_nursery() as nursery:
                        await self._relay(line, downstream, upstream, nursery)
            except* _ENDED:
                pass

    async def _relay(self, line, downstream, upstream, nursery):
        client = downstream.receive_some, downstream.send_all
        broker = upstream.receive_some, upstream.send_all
        if self._target.scheme == "ws":
            options = {"max_message_size": 2**30, "receive_buffer_size": 2**18}
            request = await trio_websocket.wrap_server_stream(nursery, downstream, **options)
            with trio.move_on_after(5) as handshake:
                up = await trio_websocket.wrap_client_stream(
                    nursery, upstream, "tap", "/", subprotocols=[SUBPROTOCOL], **options
                )
            if handshake.cancelled_caught:
                raise EOFError
            down = line.client_socket = await request.accept(subprotocol=SUBPROTOCOL)
            client, broker = (
                (down.get_message, down.send_message),
                (up.get_message, up.send_message),
            )
        nursery.start_soon(_write, line.for_client, client[1])
        nursery.start_soon(_write, line.for_broker, broker[1])
        nursery.start_soon(
            _read, line, client[0], line.requests, self._request_hooks, line.to_broker
        )
        with suppress(*_ENDED):
            await _read(line, broker[0], line.replies, self._reply_hooks, line.to_client)
        if not line.silent:
            line.hang_up()


@contextmanager
def _hooked(hooks, kind, hook):
    hooks[kind] = hook or (lambda line, frame: None)
    try:
        yield
    finally:
        del hooks[kind]


async def _read(line, receive, record, hooks, forward):
    codec = line.make_codec()
    while data := await receive():
        for frame in codec.feed(bytes(data)):
            record.append(frame.command)
            if hook := hooks.get(type(frame.command)):
                hook(line, frame)
            elif not line.silent:
                forward(frame)
    raise EOFError


async def _write(queue, send):
    async for data in queue:
        if data is _HANG_UP:
            raise EOFError
        await send(data)


@asynccontextmanager
async def open_tap(url):
    (target,) = parse_service_url(url)
    tap = Tap(target)
    memory = target.host.endswith(in_memory.HOST_SUFFIX)
    async with open_listener(tap.serve, memory=memory) as authority:
        tap.url = f"{target.scheme}://{authority}"
        yield tap


@asynccontextmanager
async def open_listener(serve, *, memory):
    """Yields `host:port`, where each connection goes to `serve(stream)`."""

    def connect():
        ours, theirs = trio.testing.memory_stream_pair()
        nursery.start_soon(serve, ours)
        return theirs

    async with trio.open_nursery() as nursery:
        if memory:
            host = f"test{next(_hosts)}{in_memory.HOST_SUFFIX}"
            in_memory.listeners[host, 1] = connect
            yield f"{host}:1"
            del in_memory.listeners[host, 1]
        else:
            listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
            await nursery.start(trio.serve_listeners, serve, listeners)
            yield f"127.0.0.1:{listeners[0].socket.getsockname()[1]}"
        nursery.cancel_scope.cancel()
