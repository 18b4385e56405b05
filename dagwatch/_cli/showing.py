"""A message as a line of text, and as a JSON object.

A message that names a schema version is decoded here, so it must come from a call that was given
`schema=Auto()`.
"""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

from .._model.errors import DecodeError
from .._model.message import Message
from .._model.times import time_from_ms
from .json_values import base64_of, to_json
from .output import explain, printable


def as_facts(message: Message[Any]) -> dict[str, Any]:
    """Return the object that `--json` prints for a message."""
    event_time = message.event_time
    facts: dict[str, Any] = {
        "key": message.key,
        "value": None,
        "properties": dict(message.properties),
        "publish_time": _time_as_text(message._info.publish_ms),
        "event_time": event_time and event_time.isoformat(timespec="milliseconds"),
        "id": str(message.id),
    }
    if (data := message.data) is not None:
        try:
            facts["value"] = data.decode()
        except UnicodeDecodeError:
            facts["value_base64"] = base64_of(data)
    # The rest is left out where it does not apply, as for most messages.
    if (key := message.key_bytes) is not None and key != (message.key or "").encode():
        facts["key_base64"] = base64_of(key)
    if message.ordering_key is not None:
        facts["ordering_key_base64"] = base64_of(message.ordering_key)
    if message.schema_version is not None:
        facts["schema_version"] = message.schema_version
        try:
            facts["decoded"] = to_json(message.value)
        except DecodeError as error:
            facts["decode_error"] = explain(error)
    return facts


@lru_cache(maxsize=1)  # the messages of a batch share their publish time
def _time_as_text(milliseconds: int) -> str:
    return time_from_ms(milliseconds).isoformat(timespec="milliseconds")


def as_json_line(message: Message[Any]) -> str:
    return json.dumps(as_facts(message))


def as_text_line(message: Message[Any]) -> str:
    """Return the stored value as one line, with nothing in it that could drive a terminal."""
    return _safe_line((message.data or b"").decode(errors="backslashreplace"))


def as_decoded_line(message: Message[Any]) -> str:
    """Like `as_text_line`, but a value that its schema decodes to anything but text is JSON."""
    if message.schema_version is not None:
        with suppress(DecodeError):
            if not isinstance(message.value, str):
                return _safe_line(json.dumps(to_json(message.value), ensure_ascii=False))
    return as_text_line(message)


def _safe_line(text: str) -> str:
    """Escape what is not printable: in JSON as JSON does, so that it keeps its value."""
    if text.isprintable():
        return text
    if not _is_json(text):
        return printable(text, keep="\t")
    # JSON has tabs and line breaks only between its tokens, and all else only inside its strings.
    text = text.strip().replace("\r", " ").replace("\n", " ")
    return "".join(c if c.isprintable() or c == "\t" else json.dumps(c)[1:-1] for c in text)


def _is_json(text: str) -> bool:
    """Whether it is a JSON object, array or string. Text such as "1\\n" is not meant as JSON."""
    try:
        json.loads(text, parse_int=str)  # as text, since int() refuses very long numbers
    except (ValueError, RecursionError):
        return False
    return text.lstrip()[0] in '{["'
