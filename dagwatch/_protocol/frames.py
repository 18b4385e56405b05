"""The frame, which is the unit that a connection sends and receives, on either wire.

A frame is one command and, after SEND and MESSAGE, the bytes of an entry. On the wire the command
sits in an `Envelope`, Pulsar's `BaseCommand`, whose `type` says which one of its fields is set.
The rest of the client sees only the command inside, and tells commands apart by their class.

A codec turns frames into bytes and back: `PulsarCodec` for `pulsar://`, and `MsgpackCodec` for
`ws://`. Both check each command with `unwrap`, so whoever gets a frame can rely on its required
fields being there and on its text being `str`. Neither looks inside the entry.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeAlias

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from .._model.errors import ProtocolError as ProtocolError
from . import schema
from .schema import Envelope
from .varints import varint_of

Command: TypeAlias = Message

# This is Pulsar's default. A broker announces its own limit in the handshake.
DEFAULT_MAX_MESSAGE_BYTES = 5 * 1024 * 1024
# A frame may be this much larger than that, to hold its command and headers.
FRAME_PADDING_BYTES = 10 * 1024
DEFAULT_MAX_FRAME_BYTES = DEFAULT_MAX_MESSAGE_BYTES + FRAME_PADDING_BYTES


class Frame(NamedTuple):
    """A command, and the entry that follows it. Most commands have none."""

    command: Command
    entry: bytes = b""


class Codec(Protocol):
    """One connection's encoder and decoder. After a ProtocolError it is of no further use."""

    max_frame_bytes: int

    def encode(self, frame: Frame) -> bytes: ...

    def feed(self, data: bytes) -> Iterator[Frame]:
        """Take any piece of the input, and yield the frames that it completes."""

    def finish(self) -> None:
        """Raise ProtocolError if the input so far stops inside a frame."""


def join_frames(codec: Codec, frames: Iterable[Frame], max_bytes: int) -> Iterator[bytes]:
    """Encode frames, and join whole ones into writes of up to `max_bytes`.

    A frame that is larger than that is a write by itself.
    """
    parts: list[bytes] = []
    size = 0
    for encoded in map(codec.encode, frames):
        if parts and size + len(encoded) > max_bytes:
            joined, parts, size = b"".join(parts), [], 0
            yield joined
        parts.append(encoded)
        size += len(encoded)
    if parts:
        joined, parts = b"".join(parts), []
        yield joined


_FIELD_OF: dict[Any, Any] = {
    f.message_type: f for f in Envelope.DESCRIPTOR.fields if f.message_type
}
_BODY_NAMES = {field.number: field.name for field in _FIELD_OF.values()}
_LENGTH_DELIMITED = 2  # protobuf's wire type of a nested message
# By a command's class: its type, and the tag of its body.
_ENVELOPE_STARTS = {
    getattr(schema, kind.name): Envelope(type=field.number).SerializeToString()
    + varint_of(field.number << 3 | _LENGTH_DELIMITED)
    for kind, field in _FIELD_OF.items()
}


def wrap(command: Command) -> Envelope:
    """Put a command into the envelope that names its type."""
    field = _FIELD_OF[command.DESCRIPTOR]
    body: dict[str, Any] = {field.name: command}
    return Envelope(type=field.number, **body)


def serialize(command: Command) -> bytes:
    """The bytes of `wrap(command)`, without the copy that an envelope would make."""
    body = command.SerializeToString()
    return _ENVELOPE_STARTS[type(command)] + varint_of(len(body)) + body


def unwrap(envelope: Envelope) -> Command:
    """Return the checked command in an envelope, or raise ProtocolError.

    If the type is one that this client does not know, the envelope itself is returned.
    """
    if not envelope.IsInitialized():
        raise ProtocolError(f"a command lacks the required field {_first_missing(envelope)}")
    name = _BODY_NAMES.get(envelope.type)
    if name is None:
        return envelope
    if not envelope.HasField(name):
        raise ProtocolError(f"a {name} command has no body")
    command: Command = getattr(envelope, name)
    if _text_fields(command.DESCRIPTOR):
        _check_text(command)
    return command


def _first_missing(message: Any) -> str:
    """Return the dotted path of one required field that is missing."""
    # Protobuf can list all missing fields, but for one frame that can take half a gigabyte.
    for field, value in message.ListFields():
        if field.message_type:
            for item in (value,) if isinstance(value, Message) else value:
                if not item.IsInitialized():
                    return f"{field.name}.{_first_missing(item)}"
    return str(message.FindInitializationErrors()[0])


def _check_text(message: Message) -> None:
    # proto2 does not validate strings: it hands out bytes where they are not UTF-8.
    for field in _text_fields(message.DESCRIPTOR):
        value = getattr(message, field.name)
        for item in (value,) if isinstance(value, str | bytes | Message) else value:
            if isinstance(item, Message):
                _check_text(item)
            elif isinstance(item, bytes):
                raise ProtocolError(f"the text in {field.full_name} is not UTF-8")


@cache
def _text_fields(descriptor: Any) -> list[Any]:
    """Return the fields of a message type that hold text, directly or in a nested message."""
    return [
        field
        for field in descriptor.fields
        if field.type == FieldDescriptor.TYPE_STRING
        or (field.message_type and _text_fields(field.message_type))
    ]
