"""The simulator's wire: msgpack frames in WebSocket messages. It is not Pulsar's WebSocket API.

It is a module of its own so that only the users of `ws://` import trio-websocket.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import cast

import trio
import trio_websocket
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import ProtocolError as WebSocketProtocolError

from .._model.addresses import Address
from .._model.errors import ConnectError, DagwatchError, ProtocolError, first_error
from .._protocol.frames import Frame
from .._protocol.msgpack_codec import SUBPROTOCOL, WEBSOCKET_OPTIONS, MsgpackCodec

_BAD_INPUT = (
    CloseReason.PROTOCOL_ERROR,
    CloseReason.INVALID_FRAME_PAYLOAD_DATA,
    CloseReason.MESSAGE_TOO_BIG,
)
_NOT_THE_SIMULATOR = "ws:// is for broker_sim; a real broker needs pulsar://"


@asynccontextmanager
async def open_websocket_wire(
    stream: trio.abc.Stream, address: Address
) -> AsyncIterator["_WebSocketWire"]:
    """Make the WebSocket handshake on a stream, and run the library's reader during the block."""
    # It ends by cancellation, with no closing handshake that a dead peer could hold up.
    # What the body raises is kept apart, so that it is not taken for a fault of the peer.
    raised_by_body: Exception | None = None
    try:
        async with trio.open_nursery() as nursery:
            socket = await trio_websocket.wrap_client_stream(
                nursery,
                cast(trio.SocketStream, stream),  # any stream will do
                address.authority,
                "/",
                subprotocols=[SUBPROTOCOL],
                **WEBSOCKET_OPTIONS,
            )
            if socket.subprotocol != SUBPROTOCOL:
                raise ProtocolError(f"it does not speak {SUBPROTOCOL}; {_NOT_THE_SIMULATOR}")
            try:
                yield _WebSocketWire(socket, address)
            except Exception as error:
                raised_by_body = error
            nursery.cancel_scope.cancel()
    except* DagwatchError:
        raise
    except* Exception as errors:
        # The library's reader lets many kinds out on bad input, h11's and UnicodeError among them.
        kind = type(first_error(errors)).__name__
        raise ProtocolError(f"it is no WebSocket peer ({kind}); {_NOT_THE_SIMULATOR}") from None
    if raised_by_body is not None:
        raise raised_by_body


class _WebSocketWire:
    """A `Wire` on an open WebSocket. Each of its messages holds whole frames."""

    def __init__(self, socket: trio_websocket.WebSocketConnection, address: Address) -> None:
        self.codec = MsgpackCodec()
        self._socket, self._address = socket, address

    async def send(self, whole_frames: bytes) -> None:
        try:
            await self._socket.send_message(whole_frames)
        except (trio_websocket.ConnectionClosed, WebSocketProtocolError):
            raise self._closed() from None

    def send_nowait(self, whole_frames: bytes) -> bytes:
        return whole_frames

    async def receive(self, *, with_runs: bool = False) -> Iterator[Frame]:
        try:
            message = await self._socket.get_message()
        except trio_websocket.ConnectionClosed:
            raise self._closed() from None
        if isinstance(message, str):
            raise ProtocolError("a WebSocket message is text, where msgpack belongs")
        return self._frames_of(message)

    def _frames_of(self, message: bytes) -> Iterator[Frame]:
        yield from self.codec.feed(message)
        self.codec.finish()

    def _closed(self) -> DagwatchError:
        closed = self._socket.closed
        if closed and closed.code in _BAD_INPUT:
            return ProtocolError(f"a WebSocket message was refused: {closed.reason or closed.name}")
        return ConnectError(f"{self._address} closed the connection")
