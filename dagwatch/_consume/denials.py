"""Finds out why a controller has denied a join, which it does not say."""

from typing import NoReturn

from .._model.errors import AuthError, DagwatchError
from .._model.layout import Layout
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.codes import SubType
from .._session.session import Session
from .._topic.readers import LATEST, message_id


async def raise_true_cause(
    session: Session, connection: Connection, layout: Layout, subscription: str, denial: Exception
) -> NoReturn:
    """Under `subscriptionAuthMode=Prefix`, a join's denial reads like a fault that can pass.

    That of a reader with a like name tells the policy. Any broker gives it, since it checks the
    permission before it looks for the segment.
    """
    consumer_id = session.pool.new_id()
    probe = schema.Subscribe(
        topic=layout.active[0]._name,
        subscription=f"{subscription}-reader-{consumer_id}",
        subType=SubType.SHARED,
        consumer_id=consumer_id,
        durable=False,
        start_message_id=message_id(LATEST),
        force_topic_creation=False,
    )
    try:
        await connection.call(probe, session.about, schema.Success)
    except DagwatchError as error:
        if isinstance(error, AuthError):
            raise
    finally:
        session.send_close(connection, schema.CloseConsumer(consumer_id=consumer_id))
    raise denial
