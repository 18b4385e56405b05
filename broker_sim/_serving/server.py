"""What a broker and the proxy share: each serves three ports, and can crash and come back.

The ports speak Pulsar's binary protocol, dagwatch's WebSocket protocol and HTTP.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import trio

from .bandwidth import LimitedStream
from .connection import Connection
from .deployment import Deployment, log
from .http import Request, Response, serve_http

_TLS_HANDSHAKE_SECONDS = 30


class Server(ABC):
    """Accepts connections while it is up, and cuts them all when it goes down."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        # Dicts serve as ordered sets here, because the order of a set would spoil a replay.
        self.connections: dict[Connection, None] = {}
        self._outages = 0
        self._on_crash: dict[Callable[[], None], None] = {}

    @property
    def is_up(self) -> bool:
        return not self._outages

    @contextmanager
    def down(self) -> Iterator[None]:
        """Crash until the block ends. Connections end with no goodbye. Blocks can overlap."""
        self._outages += 1
        for cut in list(self._on_crash):
            cut()
        try:
            yield
        finally:
            self._outages -= 1

    @contextmanager
    def holding(self, connection: Connection) -> Iterator[None]:
        """Count a connection as this server's, so that it ends when the server goes down."""
        self.connections[connection] = None
        try:
            with self._cut_on_crash(connection.cut):
                yield
        finally:
            del self.connections[connection]

    @abstractmethod
    def respond(self, request: Request) -> Response:
        """Answer a request to the admin port."""

    @abstractmethod
    def _new_connection(self, scheme: str) -> Connection: ...

    async def serve(self, scheme: str, stream: trio.abc.Stream) -> None:
        """Serve an accepted stream until it ends. A failure is a violation, and is not raised."""
        try:
            limited = LimitedStream(stream, self._deployment.bandwidth)
            await self._serve(scheme, limited, _address_of_client(stream))
        except* Exception as errors:
            # The WebSocket library, for one, raises many kinds of error on garbage. None of them
            # may cost more than this connection.
            log.debug("a %s connection failed", scheme, exc_info=errors)
            self._deployment.report(
                f"the simulator could not serve a {scheme} connection: {errors!r}"
            )

    async def _serve(self, scheme: str, stream: trio.abc.Stream, address: str) -> None:
        if context := self._deployment.ssl_context:
            stream = trio.SSLStream(stream, context, server_side=True, https_compatible=True)
        async with stream:
            if self.is_up and isinstance(stream, trio.SSLStream) and not await _handshake(stream):
                return
            if not self.is_up:
                # A server that is down accepts and closes at once. Its port stays bound, so that
                # nothing else can take it.
                return
            if scheme == "http":
                with trio.CancelScope() as scope, self._cut_on_crash(scope.cancel):
                    await serve_http(stream, self.respond)
            else:
                connection = self._new_connection(scheme)
                with self.holding(connection):
                    await connection.serve(stream, scheme, address)

    @contextmanager
    def _cut_on_crash(self, cut: Callable[[], None]) -> Iterator[None]:
        self._on_crash[cut] = None
        try:
            yield
        finally:
            del self._on_crash[cut]


def _address_of_client(stream: trio.abc.Stream) -> str:
    """The address of a stream's other end, as Java prints it. One in memory has no port."""
    host, port = "127.0.0.1", 0
    if isinstance(stream, trio.SocketStream):
        with suppress(OSError):  # the client has left already
            host, port, *_ = stream.socket.getpeername()
    return f"/[{host}]:{port}" if ":" in host else f"/{host}:{port}"


async def _handshake(stream: trio.SSLStream[trio.abc.Stream]) -> bool:
    """Run the TLS handshake, and return whether it succeeded.

    A failure is no violation, because a client is right to leave if it does not trust the server.
    """
    with trio.move_on_after(_TLS_HANDSHAKE_SECONDS), suppress(trio.BrokenResourceError):
        await stream.do_handshake()
        return True
    return False
