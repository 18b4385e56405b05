"""A wire turns a byte stream into frames and back. The URL's scheme chooses between two:

    pulsar://   Pulsar's binary protocol, straight on the stream.
    ws://       The same commands as msgpack in WebSocket messages, for the simulator.

Nothing above this module knows which of them it is on.
"""

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Protocol

from .._model.addresses import Address
from .._protocol.frame_runs import FrameRun
from .._protocol.frames import Codec, Frame
from .._protocol.pulsar_codec import PulsarCodec
from .dial import EndOfInputError, KeptAliveStream

_READ_BYTES = 512 * 1024


class Wire(Protocol):
    """Sends bytes that `codec` has encoded, and receives the frames that a read completes."""

    @property
    def codec(self) -> Codec: ...

    async def send(self, whole_frames: bytes) -> None: ...

    def send_nowait(self, whole_frames: bytes) -> bytes:
        """Send what can go without waiting, which may be nothing. `send` must get the rest."""

    async def receive(self, *, with_runs: bool = False) -> Iterator[Frame | FrameRun]:
        """`with_runs` lets frames in a row come as one run; see frame_runs.py."""


def open_wire(stream: KeptAliveStream, address: Address) -> AbstractAsyncContextManager[Wire]:
    """Put the wire for the address's scheme on a stream. The caller still closes the stream."""
    if address.plain_scheme == "ws":
        from .websocket import open_websocket_wire  # spares other users its import time

        return open_websocket_wire(stream, address)
    return nullcontext(_PulsarWire(stream))


class _PulsarWire:
    """Pulsar's binary protocol."""

    def __init__(self, stream: KeptAliveStream) -> None:
        self.codec = PulsarCodec()
        self._stream = stream

    async def send(self, whole_frames: bytes) -> None:
        await self._stream.send_all(whole_frames)

    def send_nowait(self, whole_frames: bytes) -> bytes:
        return self._stream.send_nowait(whole_frames)

    async def receive(self, *, with_runs: bool = False) -> Iterator[Frame | FrameRun]:
        try:
            data = await self._stream.receive_some(_READ_BYTES)
        except EndOfInputError:
            self.codec.finish()  # raises ProtocolError if the input ended inside a frame
            raise
        return self.codec.feed_with_runs(data, with_runs=with_runs)
