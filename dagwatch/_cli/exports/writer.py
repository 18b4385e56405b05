"""Writes an export from the batches of a checkpoint consumer.

Once a second, and when it stops, it writes a checkpoint line that covers exactly the messages
before it. Only an export that has read all that it was asked for gets an end line.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, BinaryIO

import trio

from ..._checkpoint.checkpoint import Checkpoint
from ..._checkpoint.consumer import CheckpointConsumer
from ..._model.entry_info import version_number
from ..._model.events import Corrupt, Gap
from ..._model.message import Message
from ..._topic.writers import Writers
from ..output import warn
from ..reading import describe_loss
from ..streams import write_lines
from .format import (
    checkpoint_line,
    end_line,
    header_line,
    loss_line,
    message_line,
    schema_line,
)

_CHECKPOINT_INTERVAL_SECONDS = 1.0
_LAST_WRITE_SECONDS = 1.0  # a pipe that nobody reads must not hold up the exit


@dataclass
class Contents:
    """What an export holds so far, and from where and to where it reads."""

    start: datetime | None = None
    until: datetime | None = None
    topic: str | None = None  # once it has its header
    checkpoint: Checkpoint | None = None  # that of its last checkpoint line
    resumable: int = 0  # how many messages come before that line
    messages: int = 0
    losses: int = 0
    schema_versions: set[int] = field(default_factory=set)


class ExportWriter:
    """Adds to an export, and keeps its `contents` up to date.

    Args:
        output: The file, or None for standard output.
        losses: Where its caller puts the losses that the user has accepted, as they happen.
    """

    def __init__(
        self,
        consumer: CheckpointConsumer[Any],
        output: BinaryIO | None,
        contents: Contents,
        losses: list[Gap | Corrupt],
    ) -> None:
        self._consumer, self._output = consumer, output
        consumer._inbox.keeps_entry_fields = True
        self._contents, self._losses = contents, losses
        self._writers = Writers(consumer._reader.watch)
        # The position after all that is written, or None if a write may have been cut short.
        self._position: Checkpoint | None = None
        self._checkpoint_due = trio.current_time() + _CHECKPOINT_INTERVAL_SECONDS

    async def begin(self, topic: str) -> None:
        """Write the header, and all schemas in order, so that a new topic numbers them alike."""
        contents = self._contents
        if contents.topic is None:
            await write_lines([header_line(topic, contents.start, contents.until)], self._output)
            contents.topic = topic
        latest = await self._writers.fetch(topic, None)
        newest = version_number(latest[1]) if latest else None
        lines = []
        for version in range(0 if newest is None else newest + 1):
            is_new = version not in contents.schema_versions
            if is_new and (found := await self._writers.fetch(topic, version)):
                contents.schema_versions.add(version)
                lines.append(schema_line(version, found[0]))
        await self._write(lines, 0, self._consumer.checkpoint())

    async def add(self, batch: list[Message[Any]]) -> None:
        """Write the batch that the consumer has just handed out."""
        position = self._consumer.checkpoint()
        lines = await self._new_schemas(batch)
        lines += map(message_line, batch)
        is_due = trio.current_time() >= self._checkpoint_due
        await self._write(lines, len(batch), position, with_checkpoint=is_due)

    async def end(self) -> None:
        await self._write([], 0, self._consumer.checkpoint())  # the last losses
        self._position = None
        await write_lines([end_line(self._contents.messages)], self._output)

    async def mark_the_stop(self) -> None:
        """Write a last checkpoint line if that is possible, even when cancelled."""
        if self._position is not None:
            with suppress(OSError), trio.move_on_after(_LAST_WRITE_SECONDS, shield=True):
                await self._write([], 0, self._position, with_checkpoint=True)

    async def _new_schemas(self, batch: list[Message[Any]]) -> list[str]:
        """The lines of the versions that were added since the export began, or are deleted."""
        lines, written = [], self._contents.schema_versions
        for message in {message._info.schema_version: message for message in batch}.values():
            if (version := message.schema_version) is not None and version not in written:
                if (schema := await self._writers.schema_of(message)) is None:
                    warn(f"schema version {version} is deleted, so its messages go without one")
                written.add(version)
                lines.append(schema_line(version, schema))
        return lines

    async def _write(
        self, lines: list[str], messages: int, position: Checkpoint, with_checkpoint: bool = False
    ) -> None:
        """Write lines, of which so many are messages, and after them the losses so far."""
        contents, losses = self._contents, self._take_losses()
        lines += map(loss_line, losses)
        if with_checkpoint:
            lines.append(checkpoint_line(contents.messages + messages, position))
        self._position = None
        await write_lines(lines, self._output)
        self._position = position
        contents.messages += messages
        contents.losses += len(losses)
        if with_checkpoint:
            contents.checkpoint, contents.resumable = position, contents.messages
            self._checkpoint_due = trio.current_time() + _CHECKPOINT_INTERVAL_SECONDS

    def _take_losses(self) -> list[str]:
        if not self._losses:
            return []
        # An entry that only lacks its key is held and not skipped, and fails the export in the end.
        readers = self._consumer._reader.segment_consumers.values()
        held = {(each.segment.id, each.held_at.position) for each in readers if each.held_at}
        losses = [
            describe_loss(event)
            for event in self._losses
            if isinstance(event, Gap) or (event.segment_id, event.position) not in held
        ]
        self._losses.clear()
        return losses
