"""Frames over a byte stream. Nothing above this knows which of the two wires it is on."""

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Protocol

import trio

from .._model.addresses import Address
from .._protocol.frames import Codec, Frame
from .._protocol.pulsar_codec import PulsarCodec
from .dial import EndOfInputError

_READ_BYTES = 512 * 1024


class Wire(Protocol):
    @property
    def codec(self) -> Codec: ...

    async def send(self, whole_frames: bytes) -> None: ...

    async def receive(self) -> Iterator[Frame]: ...


def open_wire(stream: trio.abc.Stream, address: Address) -> AbstractAsyncContextManager[Wire]:
    if address.plain_scheme == "ws":
        from .websocket import open_websocket_wire  # spares other users its import time

        return open_websocket_wire(stream, address)
    return nullcontext(_PulsarWire(stream))


class _PulsarWire:
    def __init__(self, stream: trio.abc.Stream) -> None:
        self.codec = PulsarCodec()
        self._stream = stream

    async def send(self, whole_frames: bytes) -> None:
        await self._stream.send_all(whole_frames)

    async def receive(self) -> Iterator[Frame]:
        try:
            return self.codec.feed(bytes(await self._stream.receive_some(_READ_BYTES)))
        except EndOfInputError:
            self.codec.finish()
            raise
