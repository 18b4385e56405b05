"""Pulsar's binary framing: the frame's length, the command's length, the command, the entry."""

import struct
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from .frames import DEFAULT_MAX_FRAME_BYTES, Frame, ProtocolError, unwrap, wrap
from .schema import Envelope

_LENGTH = struct.Struct(">I")
_BOTH_LENGTHS = struct.Struct(">II")
_NOTHING = memoryview(b"")


class PulsarCodec:
    def __init__(self) -> None:
        self.max_frame_bytes = DEFAULT_MAX_FRAME_BYTES
        self._begun = bytearray()  # the start of one frame
        self._rest = _NOTHING  # what follows that, if the last feed was not run to its end

    def encode(self, frame: Frame) -> bytes:
        command = wrap(frame.command).SerializeToString()
        rest = _LENGTH.size + len(command) + len(frame.entry)
        return b"".join((_BOTH_LENGTHS.pack(rest, len(command)), command, frame.entry))

    def feed(self, data: bytes) -> Iterator[Frame]:
        """Only a frame that spans two pieces is copied to be put together."""
        begun = self._begun
        self._rest = memoryview(bytes(self._rest) + data if self._rest else data)
        while begun:
            missing = self._size_of(begun) - len(begun)
            if not missing:
                frame, self._begun = _decode(memoryview(begun)), bytearray()
                yield frame
                break
            if not self._rest:
                return
            begun += self._rest[:missing]
            self._rest = self._rest[missing:]
        while len(rest := self._rest) >= (size := self._size_of(rest)):
            self._rest = rest[size:]
            yield _decode(rest[:size])
        self._begun += rest
        self._rest = _NOTHING

    def finish(self) -> None:
        if left := len(self._begun) + len(self._rest):
            raise ProtocolError(f"a frame is truncated after {left:,} bytes")

    def _size_of(self, start: bytearray | memoryview) -> int:
        """The least that a frame with this start can have."""
        if len(start) < _LENGTH.size:
            return _LENGTH.size
        size: int = _LENGTH.size + _LENGTH.unpack_from(start)[0]
        if size > self.max_frame_bytes:
            raise ProtocolError(
                f"a frame claims {size:,} bytes, over the limit of {self.max_frame_bytes:,}"
            )
        return size


def _decode(frame: memoryview) -> Frame:
    if len(frame) < _BOTH_LENGTHS.size:
        raise ProtocolError("a frame is too short to hold a command")
    command_end = _BOTH_LENGTHS.size + _BOTH_LENGTHS.unpack_from(frame)[1]
    if command_end > len(frame):
        raise ProtocolError("a command claims to be longer than its frame")
    try:
        envelope = Envelope.FromString(frame[_BOTH_LENGTHS.size : command_end].tobytes())
    except DecodeError as error:
        raise ProtocolError(f"a command cannot be decoded: {error}") from None
    return Frame(unwrap(envelope), frame[command_end:].tobytes())
