"""`start="latest"`, which counts only for a new subscription, and only for its first layout.

Every feed subscribes at the earliest message, so that a segment that appears later loses nothing.
A new subscription's cursors are put at the end beforehand.
"""

from functools import partial

from .._model.errors import BrokerError
from .._model.layout import Layout
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.codes import InitialPosition
from .._protocol.refusals import (
    is_durable_cursor_in_the_way,
    is_forbidden,
    is_held_by_another,
)
from .._topic.readers import LATEST, message_id
from .._topic.segment import SegmentJobs, SegmentSession
from .options import SubscriptionOptions
from .subscription_type import SHARED, SubscriptionType


async def skip_history_if_new(
    jobs: SegmentJobs, layout: Layout, options: SubscriptionOptions, claim: SubscriptionType
) -> None:
    # One cursor is enough: a subscription that was offline during a split has none on the children.
    found = await jobs.run(layout.segments.values(), partial(_has_cursor, options, claim))
    if not any(found.values()):
        await jobs.run(layout.segments.values(), partial(_create_cursor, options, claim))


async def _has_cursor(
    options: SubscriptionOptions,
    claim: SubscriptionType,
    session: SegmentSession,
    connection: Connection,
) -> bool:
    """Asks as a Shared consumer where it may, so that two who start at once can both ask."""
    try:
        return await _refuses_a_reader(options, SHARED, session, connection)
    except BrokerError as error:
        if claim == SHARED or not is_forbidden(error):
            raise
    try:
        return await _refuses_a_reader(options, claim, session, connection)
    except BrokerError as error:
        if is_held_by_another(error):  # by the other's reader, which a durable cursor would bar
            return False
        raise


async def _refuses_a_reader(
    options: SubscriptionOptions,
    claim: SubscriptionType,
    session: SegmentSession,
    connection: Connection,
) -> bool:
    """A broker tells of a durable cursor only in that it refuses a reader under its name."""
    probe = claim.subscribe(session, session.pool.new_id(), options, InitialPosition.LATEST)
    probe.durable = False
    probe.start_message_id.CopyFrom(message_id(LATEST))
    try:
        await _touch(session, connection, probe)
    except BrokerError as error:
        if is_durable_cursor_in_the_way(error):
            return True
        raise
    return False


async def _create_cursor(
    options: SubscriptionOptions,
    claim: SubscriptionType,
    session: SegmentSession,
    connection: Connection,
) -> None:
    command = claim.subscribe(session, session.pool.new_id(), options, InitialPosition.LATEST)
    try:
        await _touch(session, connection, command)
    except BrokerError as error:
        if not is_held_by_another(error):  # another member has made it
            raise


async def _touch(
    session: SegmentSession, connection: Connection, command: schema.Subscribe
) -> None:
    close = schema.CloseConsumer(consumer_id=command.consumer_id)
    session.listen(connection, command.consumer_id)
    try:
        await session.subscribe(connection, command)
    except BaseException:
        session.send_close(connection, close)
        raise
    finally:
        connection.stop_listening(command.consumer_id)
    await connection.call(close, session.about, schema.Success)
