"""`dagwatch dead-letters list`: a letter as a few lines of text, and as a JSON object."""

import json
from contextlib import aclosing

from ..._cursors.entries import StoredMessage
from ..._dead_letters.properties import Origin
from ..attaching import abridge
from ..output import explain, one_line, warn
from ..showing import as_facts
from ..streams import write_lines
from .waiting import Letters

_MOST_CHARACTERS = 300


async def list_letters(letters: Letters, count: int | None, *, as_json: bool) -> None:
    shown, show = 0, _as_json if as_json else _as_text
    async with aclosing(letters.backlog.batches()) as batches:
        async for batch in batches:
            if not shown:
                await letters.require_letters(batch)
            wanted = batch if count is None else batch[: count - shown]
            await write_lines([show(each) for each in wanted])
            if (shown := shown + len(wanted)) == count:
                return
    if not shown:
        await letters.say_that_none_waits()
    elif not as_json:
        warn(f"{count_letters(shown)} in {letters.place}")


def count_letters(count: int) -> str:
    return "1 letter" if count == 1 else f"{count:,} letters"


def shorten(text: str) -> str:
    """Make one line of bounded length, of text that anybody may have written."""
    return one_line(text[:_MOST_CHARACTERS]) + ("..." if len(text) > _MOST_CHARACTERS else "")


def _as_json(letter: StoredMessage) -> str:
    if letter.message is None:
        return json.dumps({"id": str(letter.id), "unreadable": explain(letter.fault)})
    origin = Origin.of(letter.message.properties)
    about = {
        "origin_topic": origin.topic,
        "origin_subscription": origin.subscription,
        "origin_id": origin.message_id,
        "error": origin.error,
    }
    return json.dumps(as_facts(letter.message) | about)


def _as_text(letter: StoredMessage) -> str:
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
    return "\n".join([*lines, f"  value   {abridge(letter)}"])
