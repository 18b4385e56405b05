"""The framing of `ws://` and `wss://`, which is the simulator's and not Pulsar's WebSocket API.

Each frame is a msgpack array of the envelope and the entry's bytes. The envelope is a map with the
field names of pulsar.proto, so both wires carry the same commands:

    [{"type": 11, "flow": {"consumer_id": 1, ...}}, b""]

A WebSocket message holds one or more whole frames. msgpack has no length in front, so the decoder
measures a frame by counting the bytes that it has been fed since the last one ended.
"""

from collections.abc import Iterator
from typing import Any

import msgpack
from google.protobuf.message import Message

from .frames import DEFAULT_MAX_FRAME_BYTES, Frame, ProtocolError, unwrap, wrap
from .schema import Envelope

SUBPROTOCOL = "dagwatch.v1"

# Both ends use these. By default trio-websocket refuses over 1 MiB, and reads 4 KiB at a time.
WEBSOCKET_OPTIONS: dict[str, Any] = {
    "max_message_size": DEFAULT_MAX_FRAME_BYTES,
    "receive_buffer_size": 256 * 1024,
    # With a queue, the last messages would be dropped when the connection ends.
    "message_queue_size": 0,
}

# Lengths are limited because msgpack allocates a list as soon as it reads the claimed length.
_MAX_LIST_LENGTH = 2**18
_MAX_FIELDS = 256


class MsgpackCodec:
    """The `Codec` of one WebSocket connection."""

    def __init__(self) -> None:
        self.max_frame_bytes = DEFAULT_MAX_FRAME_BYTES
        self._unpacker = msgpack.Unpacker(
            max_buffer_size=0, max_array_len=_MAX_LIST_LENGTH, max_map_len=_MAX_FIELDS
        )
        self._fed = 0
        self._frame_start = 0

    def encode(self, frame: Frame) -> bytes:
        packed: bytes = msgpack.packb([_to_plain(wrap(frame.command)), frame.entry])
        return packed

    def feed(self, data: bytes) -> Iterator[Frame]:
        self._unpacker.feed(data)
        self._fed += len(data)
        while True:
            try:
                plain = self._unpacker.unpack()
            except msgpack.OutOfData:
                self._check_size(self._fed)
                return
            except (msgpack.UnpackException, ValueError) as error:
                cause = str(error) or type(error).__name__
                raise ProtocolError(f"a frame is not valid msgpack: {cause}") from None
            self._check_size(self._unpacker.tell())
            self._frame_start = self._unpacker.tell()
            yield _decode(plain)

    def finish(self) -> None:
        if self._fed > self._frame_start:
            raise ProtocolError(
                f"a frame is truncated after {self._fed - self._frame_start:,} bytes"
            )

    def _check_size(self, frame_end: int) -> None:
        if frame_end - self._frame_start > self.max_frame_bytes:
            raise ProtocolError(f"a frame is over the limit of {self.max_frame_bytes:,} bytes")


def _to_plain(value: Any) -> Any:
    """Convert a protobuf value to the dicts, lists and scalars that msgpack can pack."""
    if isinstance(value, int | str | bytes):
        return value
    if isinstance(value, Message):
        return {field.name: _to_plain(item) for field, item in value.ListFields()}
    return [_to_plain(item) for item in value]


def _decode(plain: object) -> Frame:
    match plain:
        case [dict() as fields, bytes() as entry]:
            try:
                envelope = Envelope(**_known_fields(fields, Envelope.DESCRIPTOR))
            except (TypeError, ValueError, OverflowError) as error:
                raise ProtocolError(f"a command cannot be decoded: {error}") from None
            return Frame(unwrap(envelope), entry)
    raise ProtocolError("a frame is not a pair of a command and an entry")


def _known_fields(fields: object, descriptor: Any) -> dict[str, Any]:
    """Drop what a newer peer has added, as protobuf does on the other wire."""
    if not isinstance(fields, dict):
        raise TypeError(f"{descriptor.name} must be a map")
    known = {}
    for name, value in fields.items():
        field = descriptor.fields_by_name.get(name) if isinstance(name, str) else None
        if field is None:
            continue
        if field.message_type is None:
            known[name] = value
        elif isinstance(value, list):
            known[name] = [_known_fields(item, field.message_type) for item in value]
        else:
            known[name] = _known_fields(value, field.message_type)
    return known
