"""Finds out which unconfirmed batches an active segment did store, before they are sent again.

A broker that does not deduplicate stores a resend a second time. So a producer that must avoid
duplicates first reads what the segment has stored since its last receipt. It does so once it is
attached again, when the broker takes nothing more from its earlier attachment.

This is to a reconnect what seal_recovery.py is to a seal. It too needs the permission to consume.
"""

from collections.abc import Callable

import trio

from .._model.errors import DagwatchError
from .._model.log import log
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.entries import UnreadableEntryError, open_entry
from .._protocol.frames import Frame
from .._protocol.refusals import is_outage
from .._topic.readers import EARLIEST, EntryId, find_end, open_reader
from .._topic.segment import SegmentSession

_PERMITS = 100

# Is told the metadata of each entry that is read, and where it is stored.
OnEntry = Callable[[schema.MessageMetadata, EntryId], None]


async def read_since(
    session: SegmentSession, connection: Connection, known: EntryId | None, on_entry: OnEntry
) -> None:
    """Read from a known entry, or else the earliest, to the segment's present end.

    An outage is raised, which ends the session's attempt. For any other obstacle it logs a warning
    and returns, since a duplicate does less harm than a send that waits for ever.
    """
    timeout = session.pool.settings.request_timeout / 2  # the rest is for attaching
    why: object = f"its end was not reached in {timeout:g} s"
    with trio.move_on_after(timeout):
        try:
            await _read(session, connection, known or EARLIEST, on_entry)
        except DagwatchError as error:
            if is_outage(error):
                raise
            why = error
        else:
            return
    log.warning("sends to %s may be stored twice, since it cannot be read: %s", session.about, why)


async def _read(
    session: SegmentSession, connection: Connection, start: EntryId, on_entry: OnEntry
) -> None:
    end, at_the_end = (await find_end(session, connection)).mark, trio.Event()
    if end[1] < 0 or end <= start:
        return

    def on_frame(frame: Frame) -> None:
        if not isinstance(command := frame.command, schema.Message):
            return
        entry_id, permits = (command.message_id.ledgerId, command.message_id.entryId), 1
        try:
            metadata, _ = open_entry(frame.entry)
        except UnreadableEntryError:
            pass  # nobody could read it as one of ours either
        else:
            permits = max(metadata.num_messages_in_batch, 1)
            on_entry(metadata, entry_id)
        if entry_id >= end:
            at_the_end.set()
        else:
            connection.send(schema.Flow(consumer_id=command.consumer_id, messagePermits=permits))

    async with open_reader(session, connection, start, on_frame) as consumer_id:
        connection.send(schema.Flow(consumer_id=consumer_id, messagePermits=_PERMITS))
        await at_the_end.wait()
