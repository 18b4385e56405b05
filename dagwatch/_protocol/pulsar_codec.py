"""Pulsar's binary framing, which `pulsar://` and `pulsar+ssl://` use.

    | size of the rest | size of the command | command  | entry, if any   |
    | 4 bytes          | 4 bytes             | protobuf | to the very end |

The sizes are big-endian. TCP delivers this in pieces of any length, so the decoder first completes
the frame that the last piece left unfinished, then yields each whole frame in the piece, and keeps
what is left over. A frame over the limit is refused by its first four bytes, before it is buffered.
"""

import struct
from collections.abc import Iterator
from typing import cast

from google.protobuf.message import DecodeError

from .frame_runs import COMMAND_STARTS, LEAST_BYTES_TO_FOLLOW, FrameRun, read_runs
from .frames import DEFAULT_MAX_FRAME_BYTES, Frame, ProtocolError, serialize, unwrap
from .schema import Envelope

_LENGTH = struct.Struct(">I")
_BOTH_LENGTHS = struct.Struct(">II")
_LENGTH_BYTES, _BOTH_LENGTHS_BYTES = _LENGTH.size, _BOTH_LENGTHS.size


class PulsarCodec:
    """The `Codec` of one connection that speaks Pulsar's binary protocol."""

    def __init__(self) -> None:
        self.max_frame_bytes = DEFAULT_MAX_FRAME_BYTES
        self._partial = bytearray()  # the start of a frame whose end has not arrived
        # The input after that, from an offset on, if the last feed was not run to its end.
        self._data, self._at = b"", 0

    def encode(self, frame: Frame) -> bytes:
        command, entry = serialize(frame.command), frame.entry
        rest = _LENGTH_BYTES + len(command) + len(entry)
        return b"".join((_BOTH_LENGTHS.pack(rest, len(command)), command, entry))

    def feed(self, data: bytes) -> Iterator[Frame]:
        """Yield the frames that `data` completes. Only one that spans pieces is buffered."""
        return cast("Iterator[Frame]", self.feed_with_runs(data, with_runs=False))

    def feed_with_runs(self, data: bytes, *, with_runs: bool = True) -> Iterator[Frame | FrameRun]:
        """Like `feed`, but frames in a row may come as one run; see frame_runs.py."""
        if self._at < len(self._data):
            data = self._data[self._at :] + data
        self._data, self._at = data, 0
        if self._partial:
            if (frame := self._complete_partial()) is None:
                return
            yield frame
        at, length, one_by_one_until = self._at, len(data), 0 if with_runs else len(data)
        while at < length:
            start, at = at, at + self._size_of(data, at)
            may_be_a_run = one_by_one_until <= start and length - at >= LEAST_BYTES_TO_FOLLOW
            if may_be_a_run and data.startswith(COMMAND_STARTS, start + _BOTH_LENGTHS_BYTES):
                runs, one_by_one_until = read_runs(data, start, self.max_frame_bytes)
                if runs:
                    at = self._at = one_by_one_until
                    yield from runs
                    continue
            if at > length:
                self._partial += memoryview(data)[start:]
                break
            self._at = at
            yield _decode(data, start, at)
        self._data, self._at = b"", 0

    def finish(self) -> None:
        if left := len(self._partial) + len(self._data) - self._at:
            raise ProtocolError(f"a frame is truncated after {left:,} bytes")

    def _complete_partial(self) -> Frame | None:
        """Add input to the unfinished frame, and return that if it is whole now."""
        partial, data = self._partial, memoryview(self._data)
        while missing := self._size_of(partial, 0) - len(partial):
            if self._at == len(data):
                self._data, self._at = b"", 0
                return None
            partial += data[self._at : self._at + missing]
            self._at = min(self._at + missing, len(data))
        self._partial = bytearray()
        return _decode(memoryview(partial), 0, len(partial))

    def _size_of(self, data: bytes | bytearray, at: int) -> int:
        """Return the size of the frame that begins there, or the 4 bytes that it takes to tell."""
        if len(data) - at < _LENGTH_BYTES:
            return _LENGTH_BYTES
        size: int = _LENGTH_BYTES + _LENGTH.unpack_from(data, at)[0]
        if size > self.max_frame_bytes:
            raise ProtocolError(
                f"a frame claims {size:,} bytes, over the limit of {self.max_frame_bytes:,}"
            )
        return size


def _decode(data: bytes | memoryview, start: int, end: int) -> Frame:
    command_start = start + _BOTH_LENGTHS_BYTES
    if command_start > end:
        raise ProtocolError("a frame is too short to hold a command")
    command_end = command_start + _BOTH_LENGTHS.unpack_from(data, start)[1]
    if command_end > end:
        raise ProtocolError("a command claims to be longer than its frame")
    try:
        envelope = Envelope.FromString(bytes(data[command_start:command_end]))
    except DecodeError as error:
        raise ProtocolError(f"a command cannot be decoded: {error}") from None
    return Frame(unwrap(envelope), bytes(data[command_end:end]))
