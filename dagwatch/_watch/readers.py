"""Short-lived readers, for looking into a segment without touching any subscription."""

import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from .._link.connection import Connection
from .._model.errors import BrokerError
from .._protocol import schema
from .._protocol.codes import InitialPosition, ServerError, SubType
from .._protocol.frames import Frame
from .._protocol.refusals import has_code
from .segment_session import SegmentSession

EARLIEST = schema.MessageIdData(ledgerId=-1, entryId=-1)
LATEST = schema.MessageIdData(ledgerId=2**63 - 1, entryId=2**63 - 1)


@asynccontextmanager
async def open_reader(
    session: SegmentSession,
    connection: Connection,
    start: schema.MessageIdData,
    on_frame: Callable[[Frame], None] = lambda _: None,
) -> AsyncIterator[int]:
    """Yields the reader's consumer id."""
    consumer_id = session.supervisor.new_id()
    command = schema.Subscribe(
        topic=session.locate(),
        subscription=f"dagwatch-reader-{secrets.token_hex(8)}",
        subType=SubType.EXCLUSIVE,
        consumer_id=consumer_id,
        durable=False,
        start_message_id=start,
        initialPosition=InitialPosition.LATEST if start is LATEST else InitialPosition.EARLIEST,
        metadata=session.metadata,
        force_topic_creation=False,
    )
    connection.listen(consumer_id, on_frame)
    try:
        await connection.call(command, session.about, schema.Success)
        yield consumer_id
    finally:
        connection.stop_listening(consumer_id)
        session.say_farewell(connection, schema.CloseConsumer(consumer_id=consumer_id))


async def lacks_a_beginning(session: SegmentSession, connection: Connection) -> bool:
    """Whether this is an empty sealed segment that its broker has loaded anew.

    Pulsar 5.0.1 cannot open one at its earliest position. It answers UnknownError with no text, and
    from then on never answers for that subscription's name, so the question goes under another.
    """
    try:
        async with open_reader(session, connection, EARLIEST):
            return False
    except BrokerError as error:
        # Other failures look the same, so the segment must also prove to be empty.
        if has_code(error, ServerError.UnknownError) and await _is_empty(session, connection):
            return True
        raise


async def _is_empty(session: SegmentSession, connection: Connection) -> bool:
    # A reader's mark is the entry before its start. At the end it may name a newer ledger that is
    # empty; the mark of a second reader, opened there, is then the true last entry.
    position = LATEST
    for _ in range(2):
        async with open_reader(session, connection, position) as consumer_id:
            question = schema.GetLastMessageId(consumer_id=consumer_id)
            answer = await connection.call(question, session.about, schema.GetLastMessageIdResponse)
        position = answer.consumer_mark_delete_position
        if position.entryId >= 0:
            return False
    return True
