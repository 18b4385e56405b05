"""Temporary readers, for looking into a segment without touching any durable subscription.

A reader is a consumer on a non-durable subscription with a random name. Opening one at a position
and asking for its last message id is how the client finds a segment's end, or the entry before a
position. All of these run within an attempt of the session that is passed to them.
"""

import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, Self, TypeAlias

from .._model.errors import DagwatchError
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.codes import AckType, InitialPosition
from .._protocol.frames import Frame
from .._protocol.refusals import is_forbidden, is_unexplained
from .segment import SegmentSession

# Where an entry is stored: the id of its ledger, and its number in that ledger.
EntryId: TypeAlias = tuple[int, int]

EARLIEST: EntryId = -1, -1
LATEST: EntryId = 2**63 - 1, 2**63 - 1


def message_id(entry_id: EntryId) -> schema.MessageIdData:
    return schema.MessageIdData(ledgerId=entry_id[0], entryId=entry_id[1])


def reader_name(session: SegmentSession) -> str:
    """A new subscription name for a reader.

    It has a prefix because under `subscriptionAuthMode=Prefix` a broker takes only names that begin
    with the client's role.
    """
    prefix = session.pool.settings.reader_prefix or session.default_reader_prefix
    return f"{prefix}-reader-{secrets.token_hex(8)}"


def reader_command(session: SegmentSession, consumer_id: int, start: EntryId) -> schema.Subscribe:
    """The SUBSCRIBE of a reader whose first entry is `start`.

    Each call makes a new name, since the cursor of an earlier reader may outlive that reader.
    """
    return schema.Subscribe(
        topic=session.locate(),
        subscription=reader_name(session),
        subType=session.reader_type,
        consumer_id=consumer_id,
        durable=False,
        # A broker refuses (-1, -1) on an empty sealed segment that it has loaded anew.
        start_message_id=message_id((0, 0) if start == EARLIEST else start),
        # This counts for a start beyond the end, which would otherwise replay the segment.
        initialPosition=InitialPosition.LATEST,
        metadata=session.metadata,
        force_topic_creation=session.creates_partition,
    )


def acknowledge_through(consumer_id: int, entry_id: EntryId) -> schema.Ack:
    """A cumulative ack of an entry and all before it."""
    return schema.Ack(
        consumer_id=consumer_id, ack_type=AckType.CUMULATIVE, message_id=[message_id(entry_id)]
    )


@asynccontextmanager
async def open_reader(
    session: SegmentSession,
    connection: Connection,
    start: EntryId,
    on_frame: Callable[[Frame], None] = lambda _: None,
    **overrides: Any,
) -> AsyncIterator[int]:
    """Keep a reader open during a block, and yield its consumer id.

    It has no permits yet. `overrides` are fields of its SUBSCRIBE.
    """
    consumer_id = session.pool.new_id()
    command = reader_command(session, consumer_id, start)
    command.MergeFrom(schema.Subscribe(**overrides))
    session.listen(connection, consumer_id, on_frame)
    try:
        await session.subscribe(connection, command)
        yield consumer_id
    finally:
        connection.stop_listening(consumer_id)
        session.send_close(connection, schema.CloseConsumer(consumer_id=consumer_id))


class LastMessageId(NamedTuple):
    """A broker's answer to GET_LAST_MESSAGE_ID."""

    # The reader's mark-delete position, which is the last entry that it has passed. At first that
    # is the stored entry before its start. If there is none, the entry's number is -1.
    mark: EntryId
    # The last entry that could be delivered.
    # A broker can name too early an entry here, or none, so this is never more than a hint.
    last_deliverable: EntryId

    @classmethod
    def from_reply(cls, reply: schema.GetLastMessageIdResponse) -> Self:
        mark, last = reply.consumer_mark_delete_position, reply.last_message_id
        return cls((mark.ledgerId, mark.entryId), (last.ledgerId, last.entryId))


async def get_last_message_id(
    session: SegmentSession, connection: Connection, consumer_id: int
) -> LastMessageId:
    question = schema.GetLastMessageId(consumer_id=consumer_id)
    reply = await connection.call(question, session.about, schema.GetLastMessageIdResponse)
    return LastMessageId.from_reply(reply)


async def count_backlog(session: SegmentSession, connection: Connection, consumer_id: int) -> int:
    """How many entries that consumer's subscription has to acknowledge on its segment."""
    question = schema.ConsumerStats(consumer_id=consumer_id)
    reply = await connection.call(question, session.about, schema.ConsumerStatsResponse)
    return reply.msgBacklog


async def has_backlog(session: SegmentSession, connection: Connection, consumer_id: int) -> bool:
    return await count_backlog(session, connection, consumer_id) != 0


async def last_message_id_at(
    session: SegmentSession, connection: Connection, start: EntryId
) -> LastMessageId:
    """Ask for the last message id with a reader at `start`, which is opened just for that."""
    async with open_reader(session, connection, start) as consumer_id:
        return await get_last_message_id(session, connection, consumer_id)


async def find_end(session: SegmentSession, connection: Connection) -> LastMessageId:
    """Find a segment's end. The result's `mark` is the last stored entry."""
    end = await last_message_id_at(session, connection, LATEST)
    # That may name a newer ledger that is empty. A reader opened there has the true end as mark.
    if end.mark[1] < 0:
        return await last_message_id_at(session, connection, end.mark)
    return end


async def lacks_a_beginning(session: SegmentSession, connection: Connection) -> bool:
    """Whether this is an empty sealed segment that its broker has loaded anew.

    Pulsar 5.0.1 cannot open one at its earliest position. It answers UnknownError with no text, and
    from then on never answers for that subscription's name, so the question goes under another.
    If a policy or a permission forbids asking, the answer is the usual one: False.
    """
    try:
        async with open_reader(
            session, connection, EARLIEST, start_message_id=message_id(EARLIEST)
        ):
            return False
    except DagwatchError as error:
        if is_forbidden(error):
            return False
        # Other failures look the same, so the segment must also prove to be empty.
        if is_unexplained(error) and (await find_end(session, connection)).mark[1] < 0:
            return True
        raise
