"""What the commands that read messages share: where to start and end, keys, and the batches."""

import math
import os
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
import trio

from .._consume.consumer import Consumer
from .._consume.options import End
from .._model.events import Corrupt, Disconnected, Event, Gap, Reconnected
from .._model.message import Message
from .input import parse_pairs, parse_time, read_text
from .output import warn
from .shutdown import Shutdown

_BATCH_MESSAGES = 1000
_EXPLAIN_AFTER_SECONDS = 10

start_option = click.option(
    "--start",
    metavar="X",
    help="earliest (the default), latest, an ISO time, or a while ago such as 10m.",
)
until_option = click.option(
    "--until", metavar="T", help="End before this publish time: an ISO time, or a while ago."
)


def _read_private_keys(
    _context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str] | None:
    form = "a key's name and the path of its PEM file, as in ops=ops.key"
    if any("-----" in pair for pair in pairs):  # the key itself, which no error may quote
        raise click.UsageError(f"--decrypt takes {form}")
    return {
        # A shell does not expand the ~ of NAME=~/key.
        name: read_text(Path(os.path.expanduser(path)), f"the file of --decrypt {name}")
        for name, path in parse_pairs("--decrypt", pairs, form).items()
    } or None


decrypt_option = click.option(
    "--decrypt",
    metavar="NAME=PEM",
    multiple=True,
    callback=_read_private_keys,
    help="Decrypt with the private key NAME, which is in the file PEM. Repeat it for more keys.",
)


def parse_start(text: str | None) -> End | datetime:
    """Parse `--start`, or any other place in a topic: earliest, latest or a time."""
    ends: dict[str, End] = {"earliest": "earliest", "latest": "latest"}
    return "earliest" if text is None else ends.get(text.strip().lower()) or parse_time(text)


def parse_range(start: str | None, until: str | None) -> tuple[End | datetime, datetime | None]:
    """Parse `--start` and `--until` into a checkpoint consumer's arguments, or raise ValueError."""
    first = parse_start(start)
    if until is None:
        return first, None
    try:
        end = parse_time(until)
    except ValueError:
        raise ValueError(
            f"--until must be a time such as 2026-01-31T09:30:00Z, or a while ago such as 10m, "
            f"not {until!r}"
        ) from None
    if first != "earliest" and (datetime.now(UTC) if first == "latest" else first) >= end:
        raise ValueError(f"--start {start} is not before --until {until}, so nothing lies between")
    return first, end


class Batches(AsyncIterator[list[Message[Any]]]):
    """A consumer's batches, until its end, a signal or `count` messages."""

    def __init__(
        self, consumer: Consumer[Any], shutdown: Shutdown, count: int | None = None
    ) -> None:
        self._consumer, self._left = consumer, math.inf if count is None else count
        shutdown.on_stop = consumer.stop

    async def __anext__(self) -> list[Message[Any]]:
        size = int(min(self._left, _BATCH_MESSAGES))
        if not (size and (batch := await self._receive(size))):
            raise StopAsyncIteration
        self._left -= len(batch)
        return batch

    async def _receive(self, size: int) -> list[Message[Any]]:
        """Wait for a batch, and say what holds it up if that takes long."""
        said = None
        while True:
            with trio.move_on_after(_EXPLAIN_AFTER_SECONDS):
                return await self._consumer.receive_batch(size)
            if (obstacle := self._consumer.statistics().waiting_for) and obstacle != said:
                warn(f"waiting: {obstacle}")
            said = obstacle


def report_event(event: Event) -> None:
    """Say on standard error what holds the reading up, or is missing from it."""
    match event:
        case Disconnected(cause=cause):
            warn(f"disconnected: {cause}")
        case Reconnected():
            warn("reconnected")
        case Gap() | Corrupt():
            warn(describe_loss(event))


def describe_loss(event: Gap | Corrupt) -> str:
    segment = f"segment {event.segment_id}"
    if isinstance(event, Gap):
        return f"{segment} {'has' if event.certain else 'may have'} lost unread messages"
    return f"entry {event.position} of {segment} cannot be read: {event.reason}"
