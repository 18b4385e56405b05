"""Pulsar's binary framing, which `pulsar://` and `pulsar+ssl://` use.

    | size of the rest | size of the command | command  | entry, if any   |
    | 4 bytes          | 4 bytes             | protobuf | to the very end |

The sizes are big-endian. TCP delivers this in pieces of any length, so the decoder first completes
the frame that the last piece left unfinished, then yields each whole frame in the piece, and keeps
what is left over. A frame over the limit is refused by its first four bytes, before it is buffered.
"""

import struct
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from .frames import DEFAULT_MAX_FRAME_BYTES, Frame, ProtocolError, unwrap, wrap
from .schema import Envelope

_LENGTH = struct.Struct(">I")
_BOTH_LENGTHS = struct.Struct(">II")
_NOTHING = memoryview(b"")


class PulsarCodec:
    """The `Codec` of one connection that speaks Pulsar's binary protocol."""

    def __init__(self) -> None:
        self.max_frame_bytes = DEFAULT_MAX_FRAME_BYTES
        self._partial = bytearray()  # the start of a frame whose end has not arrived
        self._rest = _NOTHING  # the input after that, if the last feed was not run to its end

    def encode(self, frame: Frame) -> bytes:
        command = wrap(frame.command).SerializeToString()
        rest = _LENGTH.size + len(command) + len(frame.entry)
        return b"".join((_BOTH_LENGTHS.pack(rest, len(command)), command, frame.entry))

    def feed(self, data: bytes) -> Iterator[Frame]:
        """Yield the frames that `data` completes. Only one that spans pieces is buffered."""
        partial = self._partial
        self._rest = memoryview(bytes(self._rest) + data if self._rest else data)
        while partial:
            missing = self._size_of(partial) - len(partial)
            if not missing:
                frame, self._partial = _decode(memoryview(partial)), bytearray()
                yield frame
                break
            if not self._rest:
                return
            partial += self._rest[:missing]
            self._rest = self._rest[missing:]
        while len(rest := self._rest) >= (size := self._size_of(rest)):
            self._rest = rest[size:]
            yield _decode(rest[:size])
        self._partial += rest
        self._rest = _NOTHING

    def finish(self) -> None:
        if left := len(self._partial) + len(self._rest):
            raise ProtocolError(f"a frame is truncated after {left:,} bytes")

    def _size_of(self, start: bytearray | memoryview) -> int:
        """Return the size of the frame that begins so, or the 4 bytes that it takes to tell."""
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
