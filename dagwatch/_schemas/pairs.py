"""The layout of key/value pairs, which Java's classic client and Pulsar's connectors write.

A pair's definition, and the payload of an INLINE pair, is two parts, each after its length. The
types and properties of the two schemas are in the pair's properties. A SEPARATED pair has only the
value in its payload, and the encoded key as the message's key.
"""

import json
import struct

from .._model.errors import DecodeError
from .._protocol.codes import SchemaType
from .base import SchemaInfo

_LENGTH = struct.Struct(">i")


def is_separated(pair: SchemaInfo) -> bool:
    return dict(pair.properties).get("kv.encoding.type") == "SEPARATED"


def split_pair(data: bytes, what: str) -> tuple[bytes | None, bytes | None]:
    """Return the key's part and the value's, or None for a null. `what` names `data` in errors."""
    parts: list[bytes | None] = []
    at = 0
    while len(parts) < 2 and at + _LENGTH.size <= len(data):
        (size,) = _LENGTH.unpack_from(data, at)
        start = at + _LENGTH.size
        at = start + max(size, 0)
        if size < -1:
            break
        parts.append(None if size == -1 else data[start:at])
    if len(parts) < 2 or at != len(data):
        raise DecodeError(f"{what} is no key/value pair: its lengths do not match its size")
    return parts[0], parts[1]


def join_pair(key: bytes | None, value: bytes | None) -> bytes:
    parts = (key, value)
    return b"".join(_LENGTH.pack(-1 if p is None else len(p)) + (p or b"") for p in parts)


def pair_schemas(pair: SchemaInfo) -> tuple[SchemaInfo, SchemaInfo]:
    """Return the key's schema and the value's, or raise DecodeError."""
    key, value = split_pair(pair.definition, "the definition of the writer's schema")
    properties = dict(pair.properties)
    return _part("key", key, properties), _part("value", value, properties)


def _part(part: str, definition: bytes | None, properties: dict[str, str]) -> SchemaInfo:
    name = properties.get(f"{part}.schema.type", "BYTES")
    kind = SchemaType.NONE if name == "BYTES" else SchemaType.__members__.get(name)
    if kind is None:
        raise DecodeError(f"the {part} of the writer's pairs has the unknown type {name[:80]!r}")
    try:
        own = json.loads(properties.get(f"{part}.schema.properties") or "{}")
        pairs = tuple((key, value) for key, value in own.items() if isinstance(value, str))
    except (ValueError, AttributeError, RecursionError):
        raise DecodeError(f"the writer's {part}.schema.properties is no JSON object") from None
    return SchemaInfo(kind, definition or b"", properties=pairs)
