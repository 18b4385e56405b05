"""Reads a run of MESSAGE or SEND_RECEIPT frames at once, which is how small entries come and go.

A call of protobuf costs ten times as much as parsing one short command. But serialised messages can
be joined, and a field that is declared as repeated then collects the values of them all. So one
call gives the ids of a whole run. A run with anything unusual is left to be read frame by frame.
"""

import struct
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from google.protobuf.message import DecodeError

from .frames import Frame
from .schema import Message, MessageIdData, RunEnvelope, RunIds, SendReceipt

# How a broker begins every such command: its type, and the tag of its body.
_MESSAGE_START, _RECEIPT_START = COMMAND_STARTS = b"\x08\x09\x4a", b"\x08\x07\x3a"

# The sizes of the frame and of the command, the command's start, and the size of its body.
_HEAD = struct.Struct(">II3sB")
_LARGEST_ONE_BYTE_SIZE = 0x7F
_SMALL_FRAME_BYTES = 80 * 1024  # beside a larger one, its command costs nothing
_MOST_FRAMES, _MOST_BYTES = 128, 256 * 1024
_LEAST_FRAMES = 3  # fewer are read sooner one by one
LEAST_BYTES_TO_FOLLOW = (_LEAST_FRAMES - 1) * _HEAD.size  # a frame that may begin a run


class MessageRun(NamedTuple):
    """MESSAGE frames in a row for one consumer, with no redelivery count and no ack set."""

    recipient_id: int
    entry_ids: list[tuple[int, int]]
    entries: list[bytes]

    def frames(self) -> Iterator[Frame]:
        for (ledger, number), entry in zip(self.entry_ids, self.entries, strict=True):
            message_id = MessageIdData(ledgerId=ledger, entryId=number)
            yield Frame(Message(consumer_id=self.recipient_id, message_id=message_id), entry)


class ReceiptRun(NamedTuple):
    """SEND_RECEIPT frames in a row for one producer, each with an entry's id."""

    recipient_id: int
    entry_ids: list[tuple[int, int]]
    sequence_ids: list[int]

    def frames(self) -> Iterator[Frame]:
        for (ledger, number), sequence_id in zip(self.entry_ids, self.sequence_ids, strict=True):
            receipt = SendReceipt(producer_id=self.recipient_id, sequence_id=sequence_id)
            receipt.message_id.ledgerId, receipt.message_id.entryId = ledger, number
            yield Frame(receipt)


FrameRun: TypeAlias = MessageRun | ReceiptRun


def read_runs(data: bytes, at: int, max_frame_bytes: int) -> tuple[list[FrameRun], int]:
    """Read the small frames that have the same command as the one at `at`, and say where they end.

    The list is empty if they are too few, or any is unusual. They must then be read one by one.
    """
    commands, entries, unpack = [], [], _HEAD.unpack_from
    first_start, most_bytes = data[at + 8 : at + 11], min(_SMALL_FRAME_BYTES, max_frame_bytes - 4)
    last_head = min(at + _MOST_BYTES, len(data) - _HEAD.size)
    for _ in range(_MOST_FRAMES):
        if at > last_head:
            break
        size, command_size, start, body_size = unpack(data, at)
        entry_at, end = at + 8 + command_size, at + 4 + size
        if (
            start != first_start
            or body_size != command_size - 4  # or a part of it would be read as the next one's
            or body_size > _LARGEST_ONE_BYTE_SIZE
            or size > most_bytes
            or not entry_at <= end <= len(data)
        ):
            break
        commands.append(data[at + 8 : entry_at])
        entries.append(data[entry_at:end])
        at = end
    return _parse(commands, entries) if len(commands) >= _LEAST_FRAMES else [], at


def _parse(commands: list[bytes], entries: list[bytes]) -> list[FrameRun]:
    try:
        envelope = RunEnvelope.FromString(b"".join(commands))
    except DecodeError:
        return []
    if commands[0].startswith(_MESSAGE_START):
        messages = envelope.message
        if messages.ack_set or any(messages.redelivery_count):
            return []
        return _divide(MessageRun, messages.consumer_id[:], messages.message_id, entries)
    receipts = envelope.send_receipt
    if len(receipts.sequence_id) != len(commands):
        return []
    return _divide(
        ReceiptRun, receipts.producer_id[:], receipts.message_id, receipts.sequence_id[:]
    )


def _divide(kind: Any, recipient_ids: list[int], ids: RunIds, items: list[Any]) -> list[FrameRun]:
    """A run for each recipient in turn, or none if a command lacks a field."""
    ledgers, numbers = ids.ledgerId[:], ids.entryId[:]
    if not len(recipient_ids) == len(ledgers) == len(numbers) == len(items):
        return []
    entry_ids, runs, start = list(zip(ledgers, numbers, strict=True)), [], 0
    for recipient_id, group in groupby(recipient_ids):
        stop = start + len(list(group))
        runs.append(kind(recipient_id, entry_ids[start:stop], items[start:stop]))
        start = stop
    return runs
