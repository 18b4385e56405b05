"""What a subscription needs before its segments are read: its start, and its registration.

`start="latest"` counts only for a new subscription, and only for the segments of that moment. A
segment consumer normally subscribes at the earliest message, so that a segment that appears later
loses nothing. So for "latest" the cursors are created beforehand, at the end; a broker ignores the
initial position of a cursor that exists.

A broker prunes a sealed segment once every *registered* subscription has read it, and subscribing
does not register. Only the admin service does that, so it takes an `admin_url`.
"""

from contextlib import suppress
from functools import partial
from typing import Literal, TypeAlias

import tenacity
import trio

from .._admin.client import Admin
from .._model.errors import BrokerError, DagwatchError
from .._model.layout import Layout
from .._model.log import log
from .._net.connection import Connection
from .._protocol import schema
from .._protocol.codes import InitialPosition
from .._protocol.refusals import (
    is_durable_cursor_in_the_way,
    is_forbidden,
    is_held_by_another,
    is_transient,
)
from .._session.reconnect import Delays
from .._topic.dag_watch import DagWatch
from .._topic.readers import LATEST, message_id
from .._topic.segment import SegmentJobs, SegmentSession
from .options import SubscriptionOptions
from .subscription_type import CLASSIC_TYPES, EXCLUSIVE, SHARED, SubscriptionType

Mode: TypeAlias = Literal["queue", "stream"]

# `dagwatch subscriptions peek` keeps a segment's consumers out for at most this long, and they
# outwait that before they take a refusal for an error.
MAX_PEEK_SECONDS = 5
OUTWAIT_PEEK_SECONDS = MAX_PEEK_SECONDS + 1

# Each is a connection of its own, and a namespace may have thousands of topics.
_MAX_REGISTRATIONS_AT_ONCE = 32


async def skip_history_if_new(
    jobs: SegmentJobs, layout: Layout, options: SubscriptionOptions, mode: Mode
) -> None:
    """Put the cursor at the end of every segment, unless the subscription exists already."""
    if mode == "queue":
        subscription_type = SHARED
    else:
        subscription_type = CLASSIC_TYPES[options.classic_mode] if layout.classic else EXCLUSIVE
    segments = layout.segments.values()
    # One cursor is enough: a subscription that was offline during a split has none on the children.
    found = await jobs.run_on_segments(segments, partial(has_cursor, options, subscription_type))
    if not any(found.values()):
        await jobs.run_on_segments(segments, partial(_create_cursor, options, subscription_type))


async def has_cursor(
    options: SubscriptionOptions,
    subscription_type: SubscriptionType,
    session: SegmentSession,
    connection: Connection,
) -> bool:
    """Whether the subscription has a cursor on this segment.

    It asks as a Shared consumer, so that two who start at once can both ask. Where a policy forbids
    that type, it asks with its own.
    """
    try:
        return await _refuses_a_reader(options, SHARED, session, connection)
    except BrokerError as error:
        if subscription_type == SHARED or not is_forbidden(error):
            raise
    try:
        return await _refuses_a_reader(options, subscription_type, session, connection)
    except BrokerError as error:
        # Another consumer is asking the same, and its reader could not attach beside a cursor.
        if is_held_by_another(error):
            return False
        raise


async def _refuses_a_reader(
    options: SubscriptionOptions,
    subscription_type: SubscriptionType,
    session: SegmentSession,
    connection: Connection,
) -> bool:
    """Whether the broker refuses a reader that has the subscription's name.

    That refusal is the only way in which a broker shows that a durable cursor exists.
    """
    probe = subscription_type.subscribe(
        session, session.pool.new_id(), options, InitialPosition.LATEST
    )
    probe.durable = False
    probe.start_message_id.CopyFrom(message_id(LATEST))
    try:
        await _subscribe_and_close(session, connection, probe)
    except BrokerError as error:
        if is_durable_cursor_in_the_way(error):
            return True
        raise
    return False


async def _create_cursor(
    options: SubscriptionOptions,
    subscription_type: SubscriptionType,
    session: SegmentSession,
    connection: Connection,
) -> None:
    command = subscription_type.subscribe(
        session, session.pool.new_id(), options, InitialPosition.LATEST
    )
    try:
        await _subscribe_and_close(session, connection, command)
    except BrokerError as error:
        if not is_held_by_another(error):  # or else another member has just created it
            raise


async def _subscribe_and_close(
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


class Registrar:
    """Registers one consumer's subscription with the admin service, on any of its topics."""

    def __init__(self, admin: Admin | None, subscription: str, mode: Mode) -> None:
        self.mode: Mode = mode
        self._admin, self._subscription = admin, subscription
        self._limiter = trio.CapacityLimiter(_MAX_REGISTRATIONS_AT_ONCE)
        self._has_asked_for_admin = False

    async def register(self, topic: str) -> None:
        """Make one attempt, or warn if there is no admin service."""
        if self._admin is not None:
            async with self._limiter:
                await self._admin.create_subscription(topic, self._subscription, mode=self.mode)
        elif not self._has_asked_for_admin:
            self._has_asked_for_admin = True
            self.warn(topic, "pass admin_url to open_client")

    def warn(self, topic: str, why: object) -> None:
        log.warning(
            "the subscription %r to %s is not registered, so the broker may delete a sealed "
            "segment that it has not read; %s",
            self._subscription,
            topic,
            why,
        )


class Registration:
    """The registration on one topic: as the topic opens, or else once it is migrated."""

    def __init__(self, watch: DagWatch, registrar: Registrar) -> None:
        self._pool, self._status, self._registrar = watch.pool, watch.status, registrar
        self._last_error: DagwatchError | None = None  # while it is trying again
        self._awaits_migration = False
        self._scope = trio.CancelScope()

    def explain(self) -> str | None:
        """A sentence for `waiting_for` while it is trying again."""
        if (error := self._last_error) is None:
            return None
        return f"the subscription waits for the admin service, for {self._status.topic}: {error}"

    async def open(self, layout: Layout) -> None:
        """Register as the consumer opens. An error that this raises fails the open.

        A classic topic has nothing to register with, so that waits until it is migrated.
        """
        self._awaits_migration = layout.classic
        if layout.classic:
            return
        if self._status.fails_fast:
            await self._registrar.register(layout.topic)
        else:
            await self._register_with_retries(layout.topic)

    def follow(self, layout: Layout) -> None:
        """Register in the background, if this layout shows that the topic has been migrated."""
        if self._awaits_migration and not layout.classic:
            self._awaits_migration = False
            self._pool.start_soon(lambda: self._register_in_the_background(layout.topic))

    def stop(self) -> None:
        self._scope.cancel()

    @trio.lowlevel.enable_ki_protection
    async def _register_in_the_background(self, topic: str) -> None:
        with self._scope, suppress(DagwatchError):  # it has been logged
            await self._register_with_retries(topic)

    async def _register_with_retries(self, topic: str) -> None:
        def should_retry(error: BaseException) -> bool:
            if not isinstance(error, DagwatchError):
                return False
            self._last_error = error
            self._registrar.warn(topic, error)
            return is_transient(error)

        delays = Delays(self._pool.settings.backoff)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(should_retry),
            wait=lambda _: delays.take(),
            sleep=trio.sleep,
        )
        await retrying(self._registrar.register, topic)
        self._last_error = None
