"""`dagwatch dead-letters list`: a letter as a few lines of text, and as a JSON object."""

import json
from contextlib import aclosing
from typing import Any

from ..._cursors.entries import StoredMessage
from ..._dead_letters.properties import Origin
from ..._model.errors import DagwatchError, DecodeError
from ..._model.message import Message
from ..._schemas.auto import Auto
from ..attaching import abridge
from ..json_values import to_json
from ..output import explain, one_line, warn
from ..showing import as_facts
from ..streams import write_lines
from .waiting import Letters
from .writers import LetterSchemas, UnknownSchemaError

_MOST_CHARACTERS = 300


async def list_letters(
    letters: Letters, count: int | None, *, as_json: bool, schema_version: int | None = None
) -> None:
    shown, show = 0, _as_json if as_json else _as_text
    values = _Values(LetterSchemas(letters, schema_version))
    async with aclosing(letters.backlog.batches()) as batches:
        async for batch in batches:
            if not shown:
                await letters.require_letters(batch)
            wanted = batch if count is None else batch[: count - shown]
            await write_lines([show(each, await values.decode(each.message)) for each in wanted])
            if (shown := shown + len(wanted)) == count:
                return
    if not shown:
        await letters.say_that_none_waits()
    elif not as_json:
        warn(f"{count_letters(shown)} in {letters.place}")


class _Values:
    """Decodes the letters that name no schema, as Java's, by the one that a replay would give."""

    def __init__(self, schemas: LetterSchemas) -> None:
        self._schemas, self._has_failed = schemas, False

    async def decode(self, letter: Message[Any] | None) -> dict[str, Any]:
        """The field `decoded` or `decode_error`, if either applies."""
        if letter is None or letter.schema_version is not None or self._has_failed:
            return {}
        try:
            if schema := await self._schemas.find(letter, Origin.of(letter.properties)):
                return {"decoded": to_json(Auto()._decoder(schema)(letter))}
        except (UnknownSchemaError, DecodeError) as error:
            return {"decode_error": explain(error)}
        except DagwatchError as error:  # each further letter could take as long to fail
            self._has_failed = True
            warn(f"letters that name no schema are shown as they are stored: {explain(error)}")
        return {}


def count_letters(count: int) -> str:
    return "1 letter" if count == 1 else f"{count:,} letters"


def shorten(text: str) -> str:
    """Make one line of bounded length, of text that anybody may have written."""
    return one_line(text[:_MOST_CHARACTERS]) + ("..." if len(text) > _MOST_CHARACTERS else "")


def _as_json(letter: StoredMessage, decoding: dict[str, Any]) -> str:
    if letter.message is None:
        return json.dumps({"id": str(letter.id), "unreadable": explain(letter.fault)})
    origin = Origin.of(letter.message.properties)
    about = {
        "origin_topic": origin.topic,
        "origin_subscription": origin.subscription,
        "origin_id": origin.message_id,
        "error": origin.error,
    }
    return json.dumps(as_facts(letter.message) | decoding | about)


def _as_text(letter: StoredMessage, decoding: dict[str, Any]) -> str:
    if (message := letter.message) is None:
        return f"{letter.id}  {abridge(letter)}"
    origin = Origin.of(message.properties)
    source = "(none)" if origin.topic is None else shorten(origin.topic)
    if origin.subscription is not None:
        source += f", subscription {shorten(origin.subscription)}"
    lines = [
        f"{letter.id}  {message.publish_time.isoformat(timespec='seconds')}",
        f"  origin  {source}",
        f"  error   {'(not recorded)' if origin.error is None else shorten(origin.error)}",
    ]
    if message.key is not None:
        lines.append(f"  key     {shorten(message.key)}")
    value = decoding.get("decoded")
    is_plain = value is None or isinstance(value, str)
    text = abridge(letter) if is_plain else shorten(json.dumps(value, ensure_ascii=False))
    lines.append(f"  value   {text}")
    if "decode_error" in decoding:
        lines.append(f"          (not decoded: {shorten(decoding['decode_error'])})")
    return "\n".join(lines)
