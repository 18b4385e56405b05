"""Creates the subscription that keeps a topic's dead letters.

With Pulsar's default retention, a broker deletes whatever no subscription waits for. A cursor on
each active segment keeps that segment's entries, and a registration with the admin service keeps a
sealed segment from being pruned.
"""

from functools import partial

import trio

from .._admin.client import Admin
from .._model.errors import BrokerError, DagwatchError, RequestTimeoutError
from .._model.layout import Layout
from .._model.names import TopicName
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.codes import InitialPosition, SubType
from .._protocol.refusals import is_held_by_another, is_subscription_type_disabled
from .._session.lifecycle import Resource
from .._session.pool import ConnectionPool
from .._topic.dag_watch import DagWatch
from .._topic.segment import SegmentJobs, SegmentSession

# Shared comes first, so that workers that start together do not refuse each other.
_TYPES = (SubType.SHARED, SubType.FAILOVER, SubType.EXCLUSIVE, SubType.KEY_SHARED)


class SubscriptionCreator(Resource):
    """One attempt to create a subscription.

    It has a status of its own, which emits no event and logs no failure. So a refusal is only
    raised, and harms neither the consumer nor the producer of its dead letters.
    """

    _session: DagWatch

    def __init__(self, pool: ConnectionPool, topic: TopicName, admin: Admin | None) -> None:
        super().__init__(pool, "subscription", str(topic), on_event=lambda _: None)
        self._session = DagWatch(pool, self._status, topic, create=False, on_layout=lambda _: None)
        self._topic, self._admin = topic, admin

    async def create(self, name: str, *, unless_there_is_another: bool) -> None:
        """Create it at the earliest message. One that exists keeps its position."""
        settings = self._pool.settings
        try:
            with trio.move_on_after(settings.connect_timeout + settings.request_timeout):
                await self._open()
                layout = self._session.layout
                assert layout is not None
                if not (unless_there_is_another and await self._has_only_others(layout, name)):
                    await self._subscribe(layout, name)
                return
            obstacle = self._status.waiting_for or "the admin service does not answer"
            raise RequestTimeoutError(f"{name!r} was not created on {self._topic}: {obstacle}")
        finally:
            self.stop()

    def stop(self) -> None:
        self._stop(self._status.closed_error())

    async def _has_only_others(self, layout: Layout, name: str) -> bool:
        """Whether other subscriptions are known to keep the topic's messages already."""
        if self._admin is None:
            return False
        try:
            names = await self._admin._subscriptions(self._topic, classic=layout.classic)
        except DagwatchError:
            return False  # a subscription too many does less harm than a letter that is lost
        return bool(names) and name not in names

    async def _subscribe(self, layout: Layout, name: str) -> None:
        jobs = SegmentJobs(self._session, self._wait_for_sessions)
        await jobs.run_on_segments(layout.active, partial(_create_cursor, name))
        if self._admin is not None and not layout.classic:
            await self._admin.create_subscription(layout.topic, name)


async def _create_cursor(name: str, session: SegmentSession, connection: Connection) -> None:
    for sub_type in _TYPES:
        consumer_id = session.pool.new_id()
        command = schema.Subscribe(
            topic=session.locate(),
            subscription=name,
            subType=sub_type,
            consumer_id=consumer_id,
            metadata=session.metadata,
            initialPosition=InitialPosition.EARLIEST,
            force_topic_creation=session.creates_partition,
        )
        close = schema.CloseConsumer(consumer_id=consumer_id)
        session.listen(connection, consumer_id)
        try:
            await session.subscribe(connection, command)
        except BrokerError as error:
            if is_held_by_another(error):  # somebody is reading it, so it exists
                return
            if sub_type is _TYPES[-1] or not is_subscription_type_disabled(error):
                raise
        except BaseException:
            session.send_close(connection, close)
            raise
        else:
            await connection.call(close, session.about, schema.Success)
            return
        finally:
            connection.stop_listening(consumer_id)
