"""Pulsar's binary framing: the frame's length, the command's length, the command, the entry."""

import struct
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from .frames import DEFAULT_MAX_FRAME_BYTES, Frame, ProtocolError, unwrap, wrap
from .schema import Envelope

_LENGTH = struct.Struct(">I")
_BOTH_LENGTHS = struct.Struct(">II")


class PulsarCodec:
    def __init__(self) -> None:
        self.max_frame_bytes = DEFAULT_MAX_FRAME_BYTES
        self._buffer = bytearray()

    def encode(self, frame: Frame) -> bytes:
        command = wrap(frame.command).SerializeToString()
        rest = _LENGTH.size + len(command) + len(frame.entry)
        return b"".join((_BOTH_LENGTHS.pack(rest, len(command)), command, frame.entry))

    def feed(self, data: bytes) -> Iterator[Frame]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            size = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if size > self.max_frame_bytes:
                raise ProtocolError(
                    f"a frame claims {size:,} bytes, over the limit of {self.max_frame_bytes:,}"
                )
            if len(buffer) < size:
                return
            frame = _decode(buffer, size)
            del buffer[:size]  # moves no memory: a bytearray keeps an offset for this
            yield frame

    def finish(self) -> None:
        if self._buffer:
            raise ProtocolError(f"a frame is truncated after {len(self._buffer):,} bytes")


def _decode(buffer: bytearray, size: int) -> Frame:
    if size < _BOTH_LENGTHS.size:
        raise ProtocolError("a frame is too short to hold a command")
    command_end = _BOTH_LENGTHS.size + _BOTH_LENGTHS.unpack_from(buffer)[1]
    if command_end > size:
        raise ProtocolError("a command claims to be longer than its frame")
    try:
        envelope = Envelope.FromString(bytes(buffer[_BOTH_LENGTHS.size : command_end]))
    except DecodeError as error:
        raise ProtocolError(f"a command cannot be decoded: {error}") from None
    return Frame(unwrap(envelope), bytes(memoryview(buffer)[command_end:size]))
