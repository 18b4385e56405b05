"""The lines of an export, which is a stored format that every later release must read.

An export is JSON Lines. A line with the field `kind` is about the export, and any other is a
message. docs/commands/export.md defines the fields, and tests/vectors/export-1.jsonl pins them.

    header      the first line, with the format's version
    schema      one version of the topic's schema, before the first message that names it
    loss        something that could not be exported
    checkpoint  where an export that stops later can go on
    end         the last line, without which the export is truncated

Lines are written in ASCII, which no editor or terminal takes for anything else. A time that a
double cannot hold is written as text, since `jq` and JavaScript would round it.
"""

import json
import re
from base64 import b64decode
from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypeAlias, TypeVar

from ..._checkpoint.checkpoint import Checkpoint
from ..._model.message import Message
from ..._produce.copies import Copy
from ..._protocol.codes import SchemaType
from ..._schemas.base import SchemaInfo, type_name
from ..json_values import base64_of

T = TypeVar("T")
Record: TypeAlias = dict[str, Any]  # a parsed line
Schemas: TypeAlias = Mapping[int, SchemaInfo | None]  # by version; None for a deleted one

HEADER, VERSION = "dagwatch-export", 1
# This holds the base64 of the largest value that a consumer reads, and its escaped properties.
MAX_LINE_BYTES = 128 * 1024 * 1024
# Escapes can make text six times as long, so a longer value is measured before it is written so.
_SHORT_TEXT_BYTES = 1024 * 1024
_LONGEST_TEXT_BYTES = 80 * 1024 * 1024
_MOST_EXACT_DOUBLE = 2**53
_DIGITS = re.compile(r"-?[0-9]{1,20}")

# An import ignores the last five, which a broker or a producer assigns anew.
_MESSAGE_FIELDS = frozenset(
    {"key", "key_base64", "value", "value_base64", "ordering_key", "ordering_key_base64"}
    | {"properties", "properties_base64", "event_time_ms", "deliver_at_ms", "schema_version"}
    | {"replicate_to", "schema_id_base64"}
    | {"id", "publish_time_ms", "producer_name", "sequence_id", "replicated_from"}
)
_SCHEMA_FIELDS = frozenset(
    {"kind", "version", "type", "name", "definition", "definition_base64", "properties"}
)
_USUAL_FIELDS = frozenset({"key", "value", "id", "publish_time_ms", "producer_name", "sequence_id"})
_TYPE_NAMES = {str: "text", int: "a whole number", dict: "an object", list: "an array"}

_as_line = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_parse_the_start = json.JSONDecoder().raw_decode  # a quarter cheaper than `json.loads`


# Writing.


def header_line(topic: str, start: datetime | None, until: datetime | None) -> str:
    times = {"start": start and start.isoformat(), "until": until and until.isoformat()}
    return _as_line({"kind": HEADER, "version": VERSION, "topic": topic, **times})


def schema_line(version: int, schema: SchemaInfo | None) -> str:
    record: Record = {"kind": "schema", "version": version, "type": None}
    if schema is not None:
        record |= {"type": type_name(schema.type), "name": schema.name}
        _put_bytes(record, "definition", schema.definition)
        record["properties"] = dict(schema.properties)
    return _as_line(record)


def message_line(message: Message[object]) -> str:
    copy = Copy.of(message)
    value, key, ordering_key, properties, event_ms, deliver_at_ms, _, raw, clusters, _ = copy
    record: Record = {"key_base64": base64_of(key)} if isinstance(key, bytes) else {"key": key}
    if value is None:
        record["value"] = None
    else:
        _put_bytes(record, "value", value)
    if ordering_key is not None:
        _put_bytes(record, "ordering_key", ordering_key)
    if properties:
        record["properties"] = properties
    if raw:
        record["properties_base64"] = {base64_of(name): base64_of(raw[name]) for name in raw}
    if event_ms is not None:
        record["event_time_ms"] = _exact(event_ms)
    if deliver_at_ms is not None:
        record["deliver_at_ms"] = _exact(deliver_at_ms)
    if clusters:
        record["replicate_to"] = clusters
    if copy.schema_id is not None:
        record["schema_id_base64"] = base64_of(copy.schema_id)
    info = message._info
    if info.schema_version and (version := message.schema_version) is not None:
        record["schema_version"] = version
    record["id"], record["publish_time_ms"] = str(message.id), info.publish_ms
    record["producer_name"], record["sequence_id"] = message.producer_name, message.sequence_id
    if info.replicated_from:
        record["replicated_from"] = message.replicated_from
    return _as_line(record)


def loss_line(reason: str) -> str:
    return _as_line({"kind": "loss", "reason": reason})


def checkpoint_line(messages: int, checkpoint: Checkpoint) -> str:
    position = base64_of(checkpoint.to_bytes())
    return _as_line({"kind": "checkpoint", "messages": messages, "position_base64": position})


def end_line(messages: int) -> str:
    return _as_line({"kind": "end", "messages": messages})


def _exact(number: int) -> int | str:
    return number if abs(number) <= _MOST_EXACT_DOUBLE else str(number)


def _put_bytes(record: Record, name: str, data: bytes) -> None:
    """Enter bytes as text if they are UTF-8, and otherwise as base64 under a name that says so."""
    try:
        text = data.decode()
    except UnicodeDecodeError:
        pass
    else:
        if len(data) <= _SHORT_TEXT_BYTES or len(_as_line(text)) <= _LONGEST_TEXT_BYTES:
            record[name] = text
            return
    record[f"{name}_base64"] = base64_of(data)


# Reading. Each function raises a ValueError that says what is wrong with the line.


class NotJsonError(ValueError):
    """A line is not JSON, as when it is cut short."""


def parse_line(line: bytes) -> Record:
    try:
        record, end = _parse_the_start(text := line.decode().strip())
    except UnicodeDecodeError:
        raise NotJsonError("it is not UTF-8; save the file as UTF-8 or UTF-16") from None
    except json.JSONDecodeError as error:
        raise NotJsonError(f"it is not JSON ({error.msg}: column {error.colno})") from None
    except (RecursionError, ValueError):
        raise ValueError("it is nested too deeply, or has too long a number") from None
    if end < len(text):
        raise ValueError(f"something follows its JSON value, at column {end + 1}")
    if type(record) is not dict:
        raise ValueError("it is not a JSON object")
    return record


def check_header(record: Record) -> None:
    """Refuse a header whose version this release cannot read."""
    if (version := required(record, "version", int)) > VERSION:
        raise ValueError(
            f"the export is of the newer version {version}, and this dagwatch reads up to "
            f"version {VERSION}; upgrade dagwatch"
        )
    if version < 1:
        raise ValueError(f"there is no version {version} of the format")


def schema_in(record: Record) -> SchemaInfo | None:
    """The schema of a schema line, or None if the topic no longer had it."""
    _refuse_unknown_fields(record, _SCHEMA_FIELDS, "a schema")
    if "type" in record and record["type"] is None:
        return None
    name = required(record, "type", str)
    # A type that is newer than this release is written as its number.
    kind = int(name) if name.isdecimal() and len(name) < 10 else SchemaType.__members__.get(name)
    if not kind:
        raise ValueError(f"there is no type of schema called {name[:80]!r}")
    definition, properties = _bytes_in(record, "definition"), _properties_in(record, "properties")
    return SchemaInfo(
        kind, definition or b"", _text_in(record, "name") or "", tuple(properties.items())
    )


def checkpoint_in(record: Record) -> Checkpoint:
    return Checkpoint.from_bytes(_bytes_in(record, "position") or b"")


def copy_in(record: Record, schemas: Schemas) -> Copy:
    """The message of a line that has no `kind`."""
    if type(value := record.get("value")) is str and _USUAL_FIELDS.issuperset(record):
        key = record.get("key")
        if key is None or (type(key) is str and key.isascii()):  # the usual message needs no more
            return Copy(_encode("value", value), key)
    if "value" not in record and "value_base64" not in record:
        raise ValueError('it has no field "value"; a null message has "value": null')
    _refuse_unknown_fields(record, _MESSAGE_FIELDS, "a message")
    version = _optional(record, "schema_version", int)
    if version is not None and version not in schemas:
        raise ValueError(f"it names schema version {version}, which no line before it defines")
    raw = _properties_in(record, "properties_base64")
    return Copy(
        _bytes_in(record, "value"),
        _text_in(record, "key") if record.get("key_base64") is None else _bytes_in(record, "key"),
        _bytes_in(record, "ordering_key"),
        _properties_in(record, "properties"),
        _number_in(record, "event_time_ms", range(2**64)),
        _number_in(record, "deliver_at_ms", range(-(2**63), 2**63)),
        None if version is None else schemas[version],
        {_unbase("properties", name): _unbase("properties", raw[name]) for name in raw},
        _texts_in(record, "replicate_to"),
        _bytes_in(record, "schema_id"),
    )


def required(record: Record, name: str, kind: type[T]) -> T:
    if (value := _optional(record, name, kind)) is None:
        raise ValueError(f'it has no field "{name}"')
    return value


def _optional(record: Record, name: str, kind: type[T]) -> T | None:
    if (value := record.get(name)) is None or type(value) is kind:
        return value
    raise ValueError(f'its field "{name}" must be {_TYPE_NAMES[kind]}')


def _refuse_unknown_fields(record: Record, known: frozenset[str], of: str) -> None:
    if unknown := record.keys() - known:  # a misspelt field would be lost in silence
        raise ValueError(f"{of} has no field {min(unknown)[:80]!r}")


def _number_in(record: Record, name: str, allowed: range) -> int | None:
    is_text = type(text := record.get(name)) is str and _DIGITS.fullmatch(text)
    number = int(record[name]) if is_text else _optional(record, name, int)
    if number is not None and number not in allowed:
        raise ValueError(f'its field "{name}" must be from {allowed[0]} to {allowed[-1]}')
    return number or None


def _text_in(record: Record, name: str) -> str | None:
    if (text := _optional(record, name, str)) and not text.isascii():
        _encode(name, text)
    return text


def _texts_in(record: Record, name: str) -> tuple[str, ...]:
    if not (texts := _optional(record, name, list)):
        return ()
    _require_texts(name, texts)
    return tuple(texts)


def _bytes_in(record: Record, name: str) -> bytes | None:
    text = _optional(record, name, str)
    if (encoded := _optional(record, f"{name}_base64", str)) is None:
        return None if text is None else _encode(name, text)
    if text is not None:
        raise ValueError(f'it has both "{name}" and "{name}_base64"')
    return _unbase(name, encoded)


def _properties_in(record: Record, name: str) -> Record:
    if not (properties := _optional(record, name, dict)):
        return {}
    _require_texts(name, [*properties, *properties.values()])
    return properties


def _require_texts(name: str, values: list[Any]) -> None:
    try:
        _encode(name, "".join(values))
    except TypeError:
        raise ValueError(f'each value in its field "{name}" must be text') from None


def _encode(name: str, text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ValueError(f'its field "{name}" has half of a surrogate pair') from None


def _unbase(name: str, text: str) -> bytes:
    try:
        return b64decode(text, validate=True)
    except ValueError:
        raise ValueError(f'its field "{name}_base64" is not base64') from None
