"""Reads a run of MESSAGE frames at once, which is how a broker sends a backlog of small entries.

A call of protobuf costs ten times as much as parsing one short command. But serialised messages can
be joined, and a field that is declared as repeated then collects the values of them all. So one
call gives the ids of a whole run. A run with anything unusual is left to be read frame by frame.
"""

import struct
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from google.protobuf.message import DecodeError

from .frames import Frame
from .schema import Message, MessageIdData, MessageRunEnvelope

# How a broker begins every such command: the type MESSAGE, and the tag of its body.
COMMAND_START = b"\x08\x09\x4a"

# The sizes of the frame and of the command, the command's start, and the size of its body.
_HEAD = struct.Struct(">II3sB")
_LARGEST_ONE_BYTE_SIZE = 0x7F
_SMALL_FRAME_BYTES = 16 * 1024
# The messages of a longer run would outgrow the CPU's caches, and start garbage collections.
_MOST_FRAMES, _MOST_BYTES = 128, 32 * 1024
_LEAST_FRAMES = 3  # fewer are read sooner one by one


class MessageRun(NamedTuple):
    """MESSAGE frames in a row for one consumer, with no redelivery count and no ack set."""

    consumer_id: int
    entry_ids: list[tuple[int, int]]
    entries: list[bytes]

    def frames(self) -> Iterator[Frame]:
        for (ledger, number), entry in zip(self.entry_ids, self.entries, strict=True):
            message_id = MessageIdData(ledgerId=ledger, entryId=number)
            yield Frame(Message(consumer_id=self.consumer_id, message_id=message_id), entry)


def read_runs(data: bytes, at: int, max_frame_bytes: int) -> tuple[list[MessageRun], int]:
    """Read the small MESSAGE frames that begin at an offset, and return where they end.

    The list is empty if they are too few, or any is unusual. They must then be read one by one.
    """
    commands, entries, unpack = [], [], _HEAD.unpack_from
    most_bytes = min(_SMALL_FRAME_BYTES, max_frame_bytes - 4)
    last_head = min(at + _MOST_BYTES, len(data) - _HEAD.size)
    for _ in range(_MOST_FRAMES):
        if at > last_head:
            break
        size, command_size, start, body_size = unpack(data, at)
        entry_at, end = at + 8 + command_size, at + 4 + size
        if (
            start != COMMAND_START
            or body_size != command_size - 4  # or a part of it would be read as the next one's
            or body_size > _LARGEST_ONE_BYTE_SIZE
            or size > most_bytes
            or not entry_at <= end <= len(data)
        ):
            break
        commands.append(data[at + 8 : entry_at])
        entries.append(data[entry_at:end])
        at = end
    return _runs_of(commands, entries) if len(entries) >= _LEAST_FRAMES else [], at


def _runs_of(commands: list[bytes], entries: list[bytes]) -> list[MessageRun]:
    try:
        fields = MessageRunEnvelope.FromString(b"".join(commands)).message
    except DecodeError:
        return []
    consumer_ids, ids = fields.consumer_id[:], fields.message_id
    ledgers, numbers = ids.ledgerId[:], ids.entryId[:]
    is_complete = len(consumer_ids) == len(ledgers) == len(numbers) == len(entries)
    if not is_complete or fields.ack_set or any(fields.redelivery_count):
        return []
    entry_ids, runs, start = list(zip(ledgers, numbers, strict=True)), [], 0
    for consumer_id, group in groupby(consumer_ids):
        stop = start + len(list(group))
        runs.append(MessageRun(consumer_id, entry_ids[start:stop], entries[start:stop]))
        start = stop
    return runs
