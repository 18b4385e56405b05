"""The client: the owner of all connections and tasks."""

import secrets
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TypeVar

import trio

from ._admin.client import Admin
from ._checkpoint.checkpoint import Checkpoint
from ._checkpoint.consumer import CheckpointConsumer
from ._checkpoint.start import Start, require_start
from ._consume.options import (
    ClassicMode,
    ConsumerOptions,
    End,
    OnCorrupt,
    OnGap,
    SubscriptionOptions,
)
from ._consume.subscription import Subscriber
from ._consume.subscription_consumers import QueueConsumer, StreamConsumer
from ._dead_letters import DeadLetters, producer_options
from ._model.addresses import parse_admin_url, parse_service_url
from ._model.arguments import require_bool, require_filters
from ._model.dead_letter import DeadLetter
from ._model.errors import DagwatchError, first_error
from ._model.events import Disconnected, Event, Failed
from ._model.log import log
from ._model.names import TopicName, parse_label, parse_namespace
from ._net.auth.security import Security, require_no_downgrade
from ._net.auth.tokens import TokenOption
from ._net.http import HttpClient
from ._produce.options import ClassicHashing, CompressionName, ProducerOptions
from ._produce.producer import Producer
from ._session.lifecycle import Resource, ResourceT, opened, require_trio
from ._session.pool import ConnectionPool
from ._session.presence import Presence
from ._session.reconnect import Backoff
from ._session.settings import EventHandler, Settings
from ._topic.watches import NamespaceWatch, Watch

SubscriberT = TypeVar("SubscriberT", bound=Subscriber)

BUFFER_BYTES = 32 * 1024 * 1024


def open_client(
    url: str,
    *,
    admin_url: str | None = None,
    token: TokenOption | None = None,
    ssl_context: ssl.SSLContext | None = None,
    listener: str | None = None,
    reader_prefix: str | None = None,
    connect_timeout: float = 10,
    request_timeout: float = 30,
    keepalive: float = 10,
    close_timeout: float = 10,
    backoff: Backoff = Backoff(),  # noqa: B008 (frozen)
    fail_fast: bool = True,
    on_event: EventHandler | None = None,
) -> AbstractAsyncContextManager["Client"]:
    """Connect to `pulsar://a:6650,b:6650`, or to a simulator's `ws://` address.

    Opening fails fast. After that the client reconnects for ever, and tells `on_event`.

    Args:
        admin_url: Lets consumers register their subscriptions, so that the broker keeps sealed
            segments until they are read.
        token: A string, an `OAuth2`, or a function that is asked for a token at each connect,
            each admin request and each expiry. A plain function runs in a thread, so it may block.
        ssl_context: For `pulsar+ssl://` and `wss://`, and for `admin_url` with them. By default
            the system's authorities are trusted. It may hold a client certificate.
        listener: The advertised listener to ask for in lookups, such as "external".
        reader_prefix: Begins the name of every temporary subscription. Under
            `subscriptionAuthMode=Prefix`, give your role.
        connect_timeout: For dialling and the handshake, shared among the addresses. A token
            function has as long again.
        request_timeout: For any one request.
        keepalive: Ping after this much silence, and drop the connection after as much again.
        close_timeout: For flushing sends and acks when a block is left.
        fail_fast: False retries a first attach like a reconnect, so that a service can start while
            the broker is down. Only a watch's block then waits to be entered.
    """
    require_trio("open_client")
    addresses = parse_service_url(url)
    security = Security(addresses[0], token, ssl_context)
    settings = Settings(
        addresses=addresses,
        security=security,
        listener=listener,
        reader_prefix=reader_prefix,
        connect_timeout=connect_timeout,
        request_timeout=request_timeout,
        keepalive=keepalive,
        close_timeout=close_timeout,
        backoff=backoff,
        fail_fast=fail_fast,
        on_event=on_event,
    )
    admin = None
    if admin_url is not None:
        admin_addresses = parse_admin_url(admin_url)
        require_no_downgrade(addresses[0], admin_addresses[0])
        admin = Admin(HttpClient(admin_addresses, connect_timeout, request_timeout, security))
    return _run_client(settings, admin)


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def _run_client(settings: Settings, admin: Admin | None) -> AsyncIterator["Client"]:
    pool = ConnectionPool(settings)
    client = Client(pool, admin)
    # Carried past the nursery by hand, which would otherwise wrap it in an ExceptionGroup.
    raised: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pool.run, client._crash)
            try:
                async with opened(client):
                    yield client
            except BaseException as error:
                raised = error
            finally:
                await pool.stop()
    except BaseExceptionGroup as group:
        # Ctrl-C in a background task, or sys.exit() in on_event, has cancelled the body.
        if (not_cancelled := group.split(trio.Cancelled)[1]) is not None:
            raised = first_error(not_cancelled)
        elif raised is None:
            raise
    if raised is not None:
        raise raised


class Client(Resource):
    """Opens watches, producers and consumers, which share its connections.

    Get one from `open_client`. A topic is named `orders`, `tenant/namespace/orders`, `topic://...`
    or `persistent://...`, and each form means the topic that exists, scalable or classic.
    `create=True` makes a scalable topic if there is none, and never on a reconnect.
    """

    def __init__(self, pool: ConnectionPool, admin: Admin | None) -> None:
        super().__init__(pool, "client", None, self._emit_if_alone)
        self._objects: dict[Resource, None] = {}
        self._session = Presence(pool, self._status, is_alone=lambda: not self._objects)
        self._admin = admin
        self._reports_this_outage = True
        self._token = trio.lowlevel.current_trio_token()
        self._on_object_closed: list[Callable[[Resource], None]] = []

    def open_watch(self, topic: str, *, create: bool = False) -> AbstractAsyncContextManager[Watch]:
        """Follow a topic's layout. Opening waits for the first one."""
        return self._adopt(Watch(self._pool, _topic(topic, create), create=create))

    def open_namespace_watch(
        self, namespace: str, *, properties: Mapping[str, str] | None = None
    ) -> AbstractAsyncContextManager[NamespaceWatch]:
        """Follow the scalable topics of `tenant/namespace` that have all `properties`."""
        filters = require_filters(properties)
        return self._adopt(NamespaceWatch(self._pool, parse_namespace(namespace), filters))

    def open_producer(
        self,
        topic: str,
        *,
        create: bool = False,
        name: str | None = None,
        compression: CompressionName | None = None,
        linger: float = 0.01,
        max_buffer_bytes: int = BUFFER_BYTES,
        send_timeout: float | None = 30,
        classic_batch_by_key: bool = True,
        classic_hashing: ClassicHashing = "murmur3",
    ) -> AbstractAsyncContextManager[Producer]:
        """Send to a topic.

        Args:
            name: Must be unique among the topic's live producers, and is by default.
            linger: How long an enqueued message waits for others to share its batch.
            max_buffer_bytes: For messages without an outcome. When it is full, callers wait.
            send_timeout: Counts from each call; None waits for ever.
            classic_batch_by_key: On a classic topic, each entry holds one key and names it, as
                Key_Shared consumers need. False fills batches, which is faster with many keys.
            classic_hashing: How a key chooses a classic topic's partition. "java_string" is the
                classic Java client's default, and "boost" that of pulsar-client.
        """
        options = ProducerOptions(
            name=_given_or_unique(name),
            compression=compression,
            linger=linger,
            max_buffer_bytes=max_buffer_bytes,
            send_timeout=send_timeout,
            classic_batch_by_key=classic_batch_by_key,
            classic_hashing=classic_hashing,
        )
        return self._adopt(Producer(self._pool, _topic(topic, create), options, create=create))

    def open_queue_consumer(
        self,
        topic: str,
        subscription: str,
        *,
        create: bool = False,
        name: str | None = None,
        start: End = "earliest",
        max_buffer_bytes: int = BUFFER_BYTES,
        max_poll_interval: float | None = 300,
        dead_letter: DeadLetter | None = None,
        on_gap: OnGap = "continue",
        on_corrupt: OnCorrupt = "hold",
    ) -> AbstractAsyncContextManager[QueueConsumer]:
        """Join a subscription whose consumers share its messages, in no order.

        Args:
            name: Must be unique among the subscription's live consumers, and is by default.
            start: Counts only if the subscription is new.
            max_buffer_bytes: A target for what is fetched ahead.
            max_poll_interval: If messages wait this long and none is asked for, the consumer
                gives up what it holds until its next receive. None turns that off.
            dead_letter: Where `process` sends a message after its last attempt.
            on_gap: "raise" adds a GapError to the `Gap` event of a segment deleted unread.
            on_corrupt: "hold" leaves an unreadable entry unacknowledged, "raise" adds a
                CorruptError, and "skip" acknowledges it for the whole subscription.
        """
        options = SubscriptionOptions(
            subscription=subscription,
            name=_given_or_unique(name),
            start=start,
            max_buffer_bytes=max_buffer_bytes,
            max_poll_interval=max_poll_interval,
            on_gap=on_gap,
            on_corrupt=on_corrupt,
        )
        return self._subscribe(QueueConsumer, topic, create, options, dead_letter)

    def open_stream_consumer(
        self,
        topic: str,
        subscription: str,
        *,
        create: bool = False,
        name: str | None = None,
        start: End = "earliest",
        max_buffer_bytes: int = BUFFER_BYTES,
        max_poll_interval: float | None = 300,
        dead_letter: DeadLetter | None = None,
        on_gap: OnGap = "continue",
        on_corrupt: OnCorrupt = "hold",
        classic_mode: ClassicMode = "exclusive",
    ) -> AbstractAsyncContextManager[StreamConsumer]:
        """Join a subscription whose members share its keys, and get each key in order.

        The options are those of `open_queue_consumer`. `max_poll_interval` also limits how long
        a hand-over waits for an ack, and a held entry stops its segment and its descendants.

        Args:
            classic_mode: The subscription type on a classic topic. With "exclusive", one member
                reads each partition until it leaves. "failover" spreads the partitions, and
                "key_shared" the keys, among members that may be classic clients too.
        """
        options = SubscriptionOptions(
            subscription=subscription,
            name=_given_or_unique(name),
            start=start,
            max_buffer_bytes=max_buffer_bytes,
            max_poll_interval=max_poll_interval,
            on_gap=on_gap,
            on_corrupt=on_corrupt,
            classic_mode=classic_mode,
        )
        return self._subscribe(StreamConsumer, topic, create, options, dead_letter)

    def open_checkpoint_consumer(
        self,
        topic: str,
        *,
        create: bool = False,
        start: Start = "earliest",
        stop_at_end: bool = False,
        max_buffer_bytes: int = BUFFER_BYTES,
        on_gap: OnGap | None = None,
        on_corrupt: OnCorrupt = "hold",
    ) -> AbstractAsyncContextManager[CheckpointConsumer]:
        """Read a whole topic, each key in order, from a position that the caller keeps.

        Args:
            start: "earliest", "latest", a datetime, a Checkpoint or a BeforeNewest.
            stop_at_end: End at what the topic holds now; with CorruptError if an entry is held.
            on_gap: If retention has passed the position, "continue" emits `Gap` and "raise" adds
                a GapError. The default is "raise" when the start is a Checkpoint.
            on_corrupt: "hold" stops an unreadable entry's segment and its descendants, "raise"
                adds a CorruptError, and "skip" passes it.
        """
        require_start(start)
        if on_gap is None:
            on_gap = "raise" if isinstance(start, Checkpoint) else "continue"
        consumer = CheckpointConsumer(
            self._pool,
            _topic(topic, create),
            ConsumerOptions(
                max_buffer_bytes=max_buffer_bytes, on_gap=on_gap, on_corrupt=on_corrupt
            ),
            create=create,
            start=start,
            stop_at_end=require_bool("stop_at_end", stop_at_end),
        )
        return self._adopt(consumer)

    async def aclose(self) -> None:
        """Close every object of this client, and then its connections. It may be repeated."""
        try:
            await super().aclose()
        finally:
            await self._pool.stop()

    @asynccontextmanager
    async def _adopt(self, resource: ResourceT) -> AsyncIterator[ResourceT]:
        self._status.check_open()
        self._objects[resource] = None
        try:
            async with opened(resource):
                yield resource
        finally:
            del self._objects[resource]
            for on_closed in self._on_object_closed:
                on_closed(resource)

    def _subscribe(
        self,
        kind: type[SubscriberT],
        topic: str,
        create: bool,
        options: SubscriptionOptions,
        dead_letter: DeadLetter | None,
    ) -> AbstractAsyncContextManager[SubscriberT]:
        name = _topic(topic, create)
        consumer = kind(self._pool, name, options, create=create, admin=self._admin)
        if dead_letter is None:
            return self._adopt(consumer)
        if not isinstance(dead_letter, DeadLetter):
            raise TypeError(f"dead_letter must be a DeadLetter, not {type(dead_letter).__name__}")
        if TopicName.parse(dead_letter.topic) == name:
            raise ValueError(f"dead_letter must name another topic than {name}")
        return self._adopt_with_dead_letters(consumer, options.subscription, dead_letter)

    @asynccontextmanager
    async def _adopt_with_dead_letters(
        self, consumer: SubscriberT, subscription: str, target: DeadLetter
    ) -> AsyncIterator[SubscriberT]:
        name = TopicName.parse(target.topic)
        options = producer_options(_given_or_unique(None), BUFFER_BYTES)
        producer = Producer(self._pool, name, options, create=True)
        # The clients that have stayed on a classic topic could not read a scalable one's letters.
        producer._session.same_kind_as = consumer._session
        async with self._adopt(consumer), self._adopt(producer):
            dead_letters = DeadLetters(producer, subscription, target, self.open_queue_consumer)
            if self._pool.settings.fail_fast:
                await dead_letters.prepare()
            consumer._send_to_dead_letter = dead_letters.send_to_dead_letter
            yield consumer

    def _emit_if_alone(self, event: Event) -> None:
        # Otherwise each object reports the same outage under its own topic.
        if isinstance(event, Disconnected):
            self._reports_this_outage = not self._objects
        on_event = self._pool.settings.on_event
        if on_event is not None and (self._reports_this_outage or isinstance(event, Failed)):
            on_event(event)

    async def _flush(self) -> None:
        objects = list(self._objects)
        for resource in objects:
            resource._begin_close()
        for resource in objects:
            await resource._wind_down()

    def _release(self, cause: DagwatchError) -> None:
        for resource in list(self._objects):
            if self._status.error is not None and not resource._status.is_closed:
                resource._status.fail(cause)
            resource._stop(cause)
            resource._orphaned = True
            resource._status.wake()

    def _raise_unreported(self) -> None:
        for resource in self._objects:
            resource._raise_unreported()
        super()._raise_unreported()

    def _crash(self, bug: Exception) -> None:
        log.error("a bug in dagwatch has stopped the client", exc_info=bug)
        error = DagwatchError(
            f"a bug in dagwatch has stopped the client; please report it: {bug!r}"
        )
        error.__cause__ = bug
        self._status.fail(error)


def _topic(name: str, create: bool) -> TopicName:
    return TopicName.parse(name, create=require_bool("create", create))


def _given_or_unique(name: str | None) -> str:
    return f"dagwatch-{secrets.token_hex(8)}" if name is None else parse_label("name", name)
