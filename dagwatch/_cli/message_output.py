"""Messages as lines on standard output."""

import base64
import json
import os
import sys
from typing import Any

import trio

from .._model.message import Message
from .common import printable


def as_json_line(message: Message) -> str:
    facts: dict[str, Any] = {
        "key": message.key,
        "value": None,
        "properties": dict(message.properties),
        "publish_time": message.publish_time.isoformat(timespec="milliseconds"),
        "id": str(message.id),
    }
    if message.value is not None:
        try:
            facts["value"] = message.value.decode()
        except UnicodeDecodeError:
            facts["value_base64"] = base64.b64encode(message.value).decode()
    return json.dumps(facts)


def as_text_line(message: Message) -> str:
    """One line, with nothing in it that could drive a terminal."""
    text = (message.value or b"").decode(errors="backslashreplace")
    return text if text.isprintable() else printable(text, keep="\t")


async def write_lines(lines: list[str]) -> None:
    """Returns once they are flushed. A slow reader must not stop the client's heartbeats."""
    data = "".join(f"{line}\n" for line in lines).encode()
    await trio.to_thread.run_sync(_write_all, sys.stdout.fileno(), data, abandon_on_cancel=True)


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]
