"""Finds out with a temporary reader whether the chunks that partial messages lack can still come.

Each function raises DagwatchError unless it has seen enough to be sure.
"""

from collections.abc import Callable, Collection

import trio

from .._model.errors import DagwatchError
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.codes import AckType, SubType
from .._protocol.frames import Frame
from .._protocol.refusals import is_subscription_type_disabled
from .._topic.readers import (
    EntryId,
    get_last_message_id,
    last_message_id_at,
    open_reader,
)
from .._topic.segment import SegmentSession
from .assembly import PartialMessage, Uuid, uuid_of
from .received_entry import ReceivedEntry

# Each permit may bring a large entry, which the subscription's own then wait behind.
_PERMITS = 8
_POLL_SECONDS, _MAX_SILENT_POLLS = 0.25, 20


async def is_next_after(
    session: SegmentSession, connection: Connection, mark: EntryId, entry_id: EntryId
) -> bool:
    """Whether no entry is stored between a subscription's mark-delete position and this one."""
    before = (await last_message_id_at(session, connection, entry_id)).mark
    return before <= mark or before[1] < 0


async def find_heads(
    session: SegmentSession,
    connection: Connection,
    tails: Collection[PartialMessage],
    mark: EntryId,
) -> set[PartialMessage]:
    """The tails whose chunk 0 is stored after a subscription's mark-delete position."""
    sought = {tail.uuid: tail for tail in tails}
    found: set[PartialMessage] = set()

    def examine(chunk: ReceivedEntry) -> bool:
        tail = sought.get(uuid_of(chunk.metadata))
        if tail and chunk.metadata.chunk_id == 0 and mark < chunk.entry_id < max(tail.ids):
            found.add(sought.pop(tail.uuid))
        return not sought

    await _read_chunks(session, connection, mark, max(max(tail.ids) for tail in tails), examine)
    return found


async def find_continued(
    session: SegmentSession,
    connection: Connection,
    heads: Collection[PartialMessage],
    seen_through: EntryId,
    end: EntryId,
) -> set[PartialMessage]:
    """Those of which a further chunk is stored, after `seen_through` and up to the entry `end`."""
    sought: dict[Uuid, list[PartialMessage]] = {}
    found: set[PartialMessage] = set()
    for head in heads:
        sought.setdefault(head.uuid, []).append(head)

    def examine(chunk: ReceivedEntry) -> bool:
        uuid, number = uuid_of(chunk.metadata), chunk.metadata.chunk_id
        for head in sought.pop(uuid, ()):
            is_later = chunk.entry_id > head.first_entry_id
            is_new_attempt = is_later and number == 0
            # A new attempt ends this one, unless some of the chunks here are really that one's.
            if (is_later and number not in head.numbers) or (
                is_new_attempt and chunk.entry_id < max(head.ids)
            ):
                found.add(head)
            elif not is_new_attempt:
                sought.setdefault(uuid, []).append(head)
        return not sought

    start = max(seen_through, min(map(_complete_through, heads)))
    await _read_chunks(session, connection, start, end, examine)
    return found


def _complete_through(head: PartialMessage) -> EntryId:
    """A chunk before which it lacks none."""
    has_a_hole = len(head.numbers) <= max(head.numbers)
    return head.first_entry_id if has_a_hole else max(head.ids)


async def _read_chunks(
    session: SegmentSession,
    connection: Connection,
    start: EntryId,
    end: EntryId,
    examine: Callable[[ReceivedEntry], bool],
) -> None:
    """Show `examine` each chunk after `start`, until it returns True or the entry `end` is read."""
    if end <= start:
        return
    try:
        await _read_as(SubType.EXCLUSIVE, session, connection, start, end, examine)
    except DagwatchError as error:
        if not is_subscription_type_disabled(error):
            raise
        # This is the second choice, since it cannot get past an entry that is not yet due.
        await _read_as(SubType.SHARED, session, connection, start, end, examine)


async def _read_as(
    sub_type: SubType,
    session: SegmentSession,
    connection: Connection,
    start: EntryId,
    end: EntryId,
    examine: Callable[[ReceivedEntry], bool],
) -> None:
    is_done, silent_polls, is_in_order = trio.Event(), 0, sub_type == SubType.EXCLUSIVE
    ack_type = AckType.CUMULATIVE if is_in_order else AckType.INDIVIDUAL

    def on_frame(frame: Frame) -> None:
        nonlocal silent_polls
        if not isinstance(command := frame.command, schema.Message) or is_done.is_set():
            return
        entry, reader = ReceivedEntry.of(command, frame.entry), command.consumer_id
        if entry.entry_id <= end:  # later ones could keep coming while an earlier one is withheld
            silent_polls = 0
        if (entry.is_chunk and examine(entry)) or (is_in_order and entry.entry_id >= end):
            is_done.set()
        else:
            ids = [command.message_id]
            connection.send(schema.Ack(consumer_id=reader, ack_type=ack_type, message_id=ids))
            connection.send(schema.Flow(consumer_id=reader, messagePermits=entry.permits))

    async with open_reader(session, connection, start, on_frame, subType=sub_type) as reader:
        connection.send(schema.Flow(consumer_id=reader, messagePermits=_PERMITS))
        while silent_polls < _MAX_SILENT_POLLS:
            with trio.move_on_after(_POLL_SECONDS):
                await is_done.wait()
                return
            silent_polls += 1
            # The broker passes the entries of an aborted transaction without sending them.
            if (await get_last_message_id(session, connection, reader)).mark >= end:
                return
    raise DagwatchError(f"a reader of {session.about} was not sent its last entries")
