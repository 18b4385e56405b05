"""One client connection on either wire: its reader, its writer and its keep-alive.

The reader decodes frames and passes each to the handler. The writer sends what handlers have queued
on the `Peer`. Any of the connection's tasks ends it by raising EOFError.

A test can break a connection in two ways:

- `cut` closes it, and the broker releases its producers and consumers at once.
- `silence` models a network that drops every packet. Nothing passes either way, not even a close,
  so the broker keeps them for two keep-alive intervals.
"""

from collections.abc import Awaitable, Callable
from typing import Protocol

import trio
import trio_websocket
from wsproto.utilities import ProtocolError as WebSocketProtocolError

from dagwatch._protocol import schema
from dagwatch._protocol.frames import FRAME_PADDING_BYTES, Codec, Frame, ProtocolError, join_frames
from dagwatch._protocol.msgpack_codec import SUBPROTOCOL, WEBSOCKET_OPTIONS, MsgpackCodec
from dagwatch._protocol.pulsar_codec import PulsarCodec

from .._model.errors import ViolationError
from .auth import Authentication
from .peer import Peer
from .throttling import Throttle

_KEEPALIVE_SECONDS = 30
_READ_BYTES = 256 * 1024
_GONE = (
    EOFError,
    trio.BrokenResourceError,
    trio_websocket.ConnectionClosed,
    WebSocketProtocolError,
)


class CommandHandler(Protocol):
    """What a connection passes its commands to: a broker's handler, or the proxy's."""

    authentication: Authentication

    @property
    def connected(self) -> bool:
        """Whether the CONNECT handshake has succeeded."""

    def handle(self, frame: Frame) -> None: ...

    def release(self) -> None:
        """Close all that the client has opened on this connection. It may be called again."""


class Connection:
    """Serves one client until it leaves, falls silent, breaks the protocol or is cut off."""

    def __init__(self, peer: Peer, handler: CommandHandler) -> None:
        self._peer, self._handler = peer, handler
        self._throttle = Throttle(peer.deployment.publish_rates)
        # This deadline is for the handshake. After that, the keep-alive takes over.
        self._scope = trio.CancelScope(relative_deadline=_KEEPALIVE_SECONDS)
        self._heard = True

    @property
    def is_silent(self) -> bool:
        return self._peer.is_silent

    def silence(self) -> None:
        if not self.is_silent:
            self._peer.is_silent = True
            self._scope.deadline = trio.current_time() + 2 * _KEEPALIVE_SECONDS

    def cut(self) -> None:
        self._scope.cancel()
        self._handler.release()

    async def serve(self, stream: trio.abc.Stream, scheme: str, address: str) -> None:
        self._peer.address = address
        try:
            with self._scope:
                await self._serve_until_gone(stream, scheme)
                # On a silent connection the broker cannot know that the client has left.
                if self.is_silent:
                    await trio.sleep_forever()
        finally:
            self._handler.release()

    async def _serve_until_gone(self, stream: trio.abc.Stream, scheme: str) -> None:
        try:
            async with trio.open_nursery() as nursery:
                if self._peer.deployment.tokens.are_required:
                    nursery.start_soon(self._handler.authentication.watch_expiry)
                if scheme == "ws":
                    await self._serve_websocket(stream, nursery)
                else:
                    await self._serve_pulsar(stream, nursery)
        except* _GONE:
            pass

    async def _serve_pulsar(self, stream: trio.abc.Stream, nursery: trio.Nursery) -> None:
        codec = PulsarCodec()
        nursery.start_soon(self._write, codec, stream.send_all)
        nursery.start_soon(self._keep_alive)
        while data := await stream.receive_some(_READ_BYTES):
            await self._add_latency()
            self._handle(codec, bytes(data), whole=False)
            await self._throttle.wait_until_resumed()
        raise EOFError

    async def _serve_websocket(self, stream: trio.abc.Stream, nursery: trio.Nursery) -> None:
        request = await trio_websocket.wrap_server_stream(nursery, stream, **WEBSOCKET_OPTIONS)
        if SUBPROTOCOL not in request.proposed_subprotocols:
            await request.reject(400, body=f"broker_sim speaks {SUBPROTOCOL} only".encode())
            raise EOFError
        socket, codec = await request.accept(subprotocol=SUBPROTOCOL), MsgpackCodec()
        nursery.start_soon(self._write, codec, socket.send_message)
        nursery.start_soon(self._keep_alive)
        while True:
            message = await socket.get_message()
            await self._add_latency()
            self._handle(
                codec, message.encode() if isinstance(message, str) else message, whole=True
            )
            await self._throttle.wait_until_resumed()

    def _handle(self, codec: Codec, data: bytes, *, whole: bool) -> None:
        """Decode and handle received bytes. With `whole`, they must not end within a frame."""
        # Data can have been read in the very instant of a cut, and must not be acted on.
        if self.is_silent or self._scope.cancel_called:
            return
        codec.max_frame_bytes = self._peer.cluster.env.max_message_size + FRAME_PADDING_BYTES
        try:
            for frame in codec.feed(data):
                self._heard = True
                self._handler.handle(frame)
                self._throttle.note(frame.command)
                if self._scope.cancel_called:
                    return
            if whole:
                codec.finish()
        except (ProtocolError, ViolationError) as error:
            self._peer.deployment.report(str(error))
            self.cut()
        if self._handler.connected:
            self._scope.deadline = float("inf")

    async def _write(self, codec: Codec, send: Callable[[bytes], Awaitable[None]]) -> None:
        while True:
            for data in join_frames(codec, await self._peer.wait_for_output(), _READ_BYTES):
                await self._add_latency()
                if not self.is_silent:
                    await send(data)

    async def _add_latency(self) -> None:
        if latencies := self._peer.deployment.command_faults.latencies:
            await trio.sleep(self._peer.cluster.env.rng.uniform(0, max(latencies)))

    async def _keep_alive(self) -> None:
        # Like Pulsar, it pings at every interval, busy or not, and expects some frame before the
        # next.
        while True:
            await trio.sleep(_KEEPALIVE_SECONDS)
            # A broker that is not reading cannot expect to hear anything.
            if not (self._heard or self._throttle.is_paused):
                raise EOFError
            self._heard = False
            self._peer.send(schema.Ping())
