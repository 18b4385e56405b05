"""`open_client` and `Client`: where the options are checked and the layers are put together.

`open_client` owns the nursery in which the connection pool runs; no other block has one. Each
opener checks its arguments at the call and builds a resource, which opens when its block is entered
(`_session/lifecycle.py`). The client keeps a list of what is open, so that it can close that first.
"""

import ssl
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar

import trio

from ._admin.client import Admin
from ._checkpoint.checkpoint import Checkpoint
from ._checkpoint.consumer import CheckpointConsumer
from ._checkpoint.fetch import Fetch
from ._checkpoint.group_consumer import GroupConsumer
from ._checkpoint.start import Start, Until, group_start_to_ms, require_start
from ._checkpoint.store import CheckpointStore, require_store
from ._consume.options import (
    MAX_MESSAGE_BYTES,
    ClassicMode,
    ConsumerOptions,
    End,
    OnCorrupt,
    OnGap,
    SubscriptionOptions,
)
from ._consume.subscription import Subscriber
from ._consume.subscription_consumers import QueueConsumer, StreamConsumer
from ._cursors.entries import options_for
from ._cursors.skip import Skip
from ._dead_letters.producer import DeadLetterProducer
from ._model.addresses import parse_admin_url, parse_service_url
from ._model.arguments import require_bool, require_filters
from ._model.dead_letter import DeadLetter
from ._model.errors import DagwatchError, first_error
from ._model.events import Disconnected, Event, Failed
from ._model.generics import ValueT
from ._model.log import log
from ._model.message import Message
from ._model.message_id import MessageId
from ._model.names import TopicName, parse_label, parse_namespace
from ._model.openers import opener
from ._model.sources import Topics, parse_sources, parse_topic
from ._net.auth.security import Security, require_no_downgrade
from ._net.auth.tokens import TokenOption
from ._net.connection import Connection
from ._net.http import HttpClient
from ._produce.exclusive.producer import ExclusiveProducer
from ._produce.options import Access, ClassicHashing, CompressionName, ProducerOptions
from ._produce.producer import Producer
from ._protocol.default_names import default_name
from ._schemas.base import Schema
from ._session.lifecycle import Resource, ResourceT, age_of_the_oldest, opened, require_trio
from ._session.pool import ConnectionPool
from ._session.reconnect import Backoff, lasting_connection_seconds
from ._session.session import Session
from ._session.settings import EventHandler, Settings
from ._session.status import EXPLAIN_AFTER_SECONDS, Status, Wait
from ._topic.watches import NamespaceWatch, Watch
from ._transactions.block import Transactions
from ._transactions.transaction import Transaction

SubscriberT = TypeVar("SubscriberT", bound=Subscriber)

BUFFER_BYTES = 32 * 1024 * 1024


@opener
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
    """Connect to a Pulsar cluster, for the length of a block.

    Opening fails fast. After that the client reconnects for ever, and tells `on_event`. All
    durations are in seconds.

    Args:
        url: The service URL of brokers or of a proxy, such as `pulsar://a:6650,b:6650`. Use
            `pulsar+ssl://` for TLS. `ws://` and `wss://` are for the simulator only.
        admin_url: The admin service, such as `http://a:8080`. It lets consumers register their
            subscriptions, so that the broker keeps sealed segments until they are read.
        token: A string, an `OAuth2`, or a function that is asked for a token at each connect,
            each admin request and each expiry. A plain function runs in a thread, so it may block.
        ssl_context: For `pulsar+ssl://` and `wss://`, and for `admin_url` with them. By default
            the system's authorities are trusted. It may hold a client certificate.
        listener: The advertised listener to ask for in lookups, such as "external".
        reader_prefix: How the name of every temporary subscription begins. Under
            `subscriptionAuthMode=Prefix`, give your role.
        connect_timeout: The limit for dialling and the handshake, shared among the URL's
            addresses. A token function has as long again.
        request_timeout: The limit for any one request.
        keepalive: Ping after this much silence, and drop the connection after as much again.
        close_timeout: How long leaving a block waits for sends and acks that are under way.
        backoff: The delays between attempts to reconnect; by default from 0.1 to 30 seconds.
        fail_fast: False retries a first attempt like a reconnect, so that a service can start while
            the broker is down. Blocks are then entered at once, except that a watch waits for its
            first value, and a fatal error is raised by a later call.
        on_event: A function that is given each `Event` of the client and of all that it opens. If
            it raises, that is logged. It must not be async. Under trio and asyncio it runs on the
            event loop, so it must not block either.

    Returns:
        A context manager that yields the `Client`. Leaving it closes all that the client has open.

    Raises:
        ValueError, TypeError: An argument is wrong. The rest come on entering the block.
        ConnectError: No address can be reached, or a certificate is not trusted.
        ProtocolError: What answers at the address is not a Pulsar broker.
        AuthError: The broker wants credentials, or rejects them.
        UnsupportedBrokerError: The broker offers no scalable topics.

    Example:
        With `dagwatch.blocking`, leave out `async` and `await`::

            async with dagwatch.open_client("pulsar://localhost:6650") as client:
                async with client.open_producer("orders", create=True) as producer:
                    await producer.send(b"paid", key="customer-7")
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
    """Run the connection pool in a nursery, and keep a client open on it during the block."""
    pool = ConnectionPool(settings)
    client = Client(pool, admin)
    # The body's exception is raised outside the nursery, which would wrap it in an ExceptionGroup.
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

    Get one from `open_client`. Each `open_*` method checks its arguments at once, and returns a
    context manager that does the opening. With `fail_fast=False`, the errors that they list for
    entering the block are retried if they can pass, and otherwise may come from a later call.

    A topic is named `orders`, `tenant/namespace/orders`, `topic://...` or `persistent://...`, and
    each form means the topic that exists, scalable or classic. `create=True` makes a scalable topic
    of one segment if there is none of either kind, and never does so on a reconnect.

    Example:
        With `dagwatch.blocking`, leave out `async` and `await`::

            async with (
                dagwatch.open_client("pulsar://localhost:6650") as client,
                client.open_producer("orders") as producer,
                client.open_queue_consumer("orders", "billing") as consumer,
            ):
                await producer.send(b"paid")
                consumer.ack(await consumer.receive())
    """

    def __init__(self, pool: ConnectionPool, admin: Admin | None) -> None:
        super().__init__(pool, "client", None, self._emit_if_alone)
        self._objects: dict[Resource, None] = {}  # those that are open, as an ordered set
        self._session = _ClientSession(pool, self._status, is_alone=lambda: not self._objects)
        self._admin = admin
        self._transactions = Transactions(pool, self._status)
        self._reports_this_outage = True
        # For the metrics, which read the objects from other threads and keep their last counts.
        self._token = trio.lowlevel.current_trio_token()
        self._on_object_closed: list[Callable[[Resource], None]] = []

    @opener
    def open_watch(self, topic: str, *, create: bool = False) -> AbstractAsyncContextManager[Watch]:
        """Follow a topic's layout: its segments, and how they are split and merged.

        Args:
            topic: A name such as `orders` or `tenant/namespace/orders`, of a scalable or a classic
                topic.
            create: Whether to create a scalable topic if there is none of either kind.

        Returns:
            A context manager that yields a `Watch`, once the first layout has come.

        Raises:
            ValueError, TypeError: An argument is wrong. The rest come on entering the block.
            TopicNotFoundError: The topic does not exist, and `create` is false.
            ConnectError, RequestTimeoutError: A broker cannot be reached, or does not answer.
            AuthError, BrokerError: A broker denies or refuses the request.
            ClosedError: The client is closed.

        Example:
            With `dagwatch.blocking`, leave out `async` and `await`::

                async with client.open_watch("orders") as watch:
                    async for layout in watch:
                        print(len(layout.active), "active segments")
        """
        return self._adopt(Watch(self._pool, parse_topic(topic, create=create), create=create))

    @opener
    def open_namespace_watch(
        self, namespace: str, *, properties: Mapping[str, str] | None = None
    ) -> AbstractAsyncContextManager[NamespaceWatch]:
        """Follow which scalable topics a namespace holds.

        Args:
            namespace: Its name, as `tenant/namespace`.
            properties: If given, only the topics that have all these properties and values count.

        Returns:
            A context manager that yields a `NamespaceWatch`, once the first set of names has come.

        Raises:
            ValueError, TypeError: An argument is wrong. The rest come on entering the block.
            ConnectError, RequestTimeoutError: A broker cannot be reached, or does not answer.
            AuthError, BrokerError: A broker denies or refuses the request.
            ClosedError: The client is closed.

        Example:
            With `dagwatch.blocking`, leave out `async` and `await`::

                async with client.open_namespace_watch("public/default") as watch:
                    print(sorted(watch.names))
        """
        filters = require_filters(properties)
        return self._adopt(NamespaceWatch(self._pool, parse_namespace(namespace), filters))

    @opener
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
        schema: Schema[ValueT] | None = None,
        chunking: bool = False,
        encrypt: Mapping[str, str | bytes] | None = None,
        access: Access = "shared",
        sequence_ids: bool = False,
    ) -> AbstractAsyncContextManager[Producer[ValueT]]:
        """Open a producer, which keeps each key's messages in order through splits and outages.

        Args:
            topic: A name such as `orders` or `tenant/namespace/orders`, of a scalable or a classic
                topic.
            create: Whether to create a scalable topic if there is none of either kind.
            name: The producer's name, which must be unique among the topic's live producers. The
                default is `<host>-<pid>-<random>`.
            compression: "lz4", "zstd", "snappy", "zlib" or None. It applies to whole batches.
            linger: How many seconds an enqueued message waits for others to share its batch.
            max_buffer_bytes: The memory for messages that are not confirmed yet; at least 4,096.
                When it is full, callers wait.
            send_timeout: The seconds from each call until its message fails with `SendError`. It
                must be longer than `linger`. None waits for ever.
            classic_batch_by_key: On a classic topic, each entry holds one key and names it, as
                Key_Shared consumers need. False fills batches, which is faster with many keys.
            classic_hashing: How a key chooses a classic topic's partition: "murmur3", "java_string"
                (the classic Java client's default) or "boost" (that of pulsar-client).
            schema: One from `dagwatch.schemas`, which encodes each value. The broker checks it
                against the topic's, and adds it if it is new. Without it a value is bytes or None.
            chunking: Whether to send a value that is over the broker's limit in chunks. It must
                still fit `max_buffer_bytes`.
            encrypt: The recipients' public keys by name, each as PEM. It needs the extra
                `encryption`.
            access: "shared", or a way to have the topic to itself. "exclusive" fails if it has
                another producer, "wait" waits until it has none, whatever `fail_fast` is, and
                "fence" evicts them. This is no lock: at a layout change, another producer may write
                for a moment. One that loses the topic stops with `ProducerFencedError`.
            sequence_ids: Whether every message has a `sequence_id=` of your own, by which a broker
                that deduplicates drops a replay. It needs `name`, and excludes chunking and
                transactions.

        Returns:
            A context manager that yields a `Producer`. Leaving it waits for what was enqueued, and
            raises `SendError` if any of that is not confirmed.

        Raises:
            ValueError, TypeError: An argument is wrong. The rest come on entering the block.
            TopicNotFoundError: The topic does not exist, and `create` is false.
            ConnectError, RequestTimeoutError: A broker cannot be reached, or does not answer.
            SchemaError: The topic's schemas do not allow this one.
            ProducerFencedError: `access` is "exclusive", and the topic has another producer.
            AuthError, BrokerError: A broker denies or refuses the request.
            ClosedError: The client is closed.

        Example:
            With `dagwatch.blocking`, leave out `async` and `await`::

                async with client.open_producer("orders", create=True) as producer:
                    await producer.send(b"paid", key="customer-7")
        """
        if sequence_ids is True and name is None:
            raise ValueError("sequence_ids=True needs name=, since a broker keeps ids by that name")
        options = ProducerOptions(
            name=_given_or_unique(name),
            compression=compression,
            linger=linger,
            max_buffer_bytes=max_buffer_bytes,
            send_timeout=send_timeout,
            classic_batch_by_key=classic_batch_by_key,
            classic_hashing=classic_hashing,
            schema=schema,
            chunking=chunking,
            encrypt=encrypt,
            access=access,
            sequence_ids=sequence_ids,
        )
        kind = Producer if access == "shared" else ExclusiveProducer
        return self._adopt(
            kind(self._pool, parse_topic(topic, create=create), options, create=create)
        )

    @opener
    def open_queue_consumer(
        self,
        topic: Topics,
        subscription: str,
        *,
        create: bool = False,
        name: str | None = None,
        start: End = "earliest",
        max_buffer_bytes: int = BUFFER_BYTES,
        max_prefetch: int | None = None,
        max_poll_interval: float | None = 300,
        dead_letter: DeadLetter | None = None,
        on_gap: OnGap = "continue",
        on_corrupt: OnCorrupt = "hold",
        schema: Schema[ValueT] | None = None,
        decrypt: Mapping[str, str | bytes] | None = None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
    ) -> AbstractAsyncContextManager[QueueConsumer[ValueT]]:
        """Join a subscription whose consumers share its messages, in no order.

        Delivery is at least once: what is not acknowledged comes again.

        Args:
            topic: A name such as `orders` or `tenant/namespace/orders`, of a scalable or a classic
                topic. It may also be a list of names, or a `Namespace`, which then share the
                consumer's options, its budget and its `process`.
            subscription: The subscription's name. The broker keeps its position, and creates it if
                it is new.
            create: Whether to create a scalable topic if there is none of either kind.
            name: The consumer's name, which must be unique among the subscription's live consumers.
                The default is `<host>-<pid>-<random>`.
            start: Where a new subscription starts: "earliest" or "latest". One that exists goes on
                from its position.
            max_buffer_bytes: The budget for what is fetched ahead of the application. The consumer
                keeps at most twice that, one entry for each segment, and chunks that are under way.
            max_prefetch: At most about this many messages are fetched ahead, so that consumers
                share slow jobs. By default only `max_buffer_bytes` limits that.
            max_poll_interval: If messages wait this many seconds and none is asked for, the
                consumer gives up what it holds until its next receive. None turns that off.
            dead_letter: Where `process` sends a message whose last attempt has failed.
            on_gap: What to do about a segment that was deleted before it was read. "continue" emits
                a `Gap` event, and "raise" also raises one `GapError` from a receive.
            on_corrupt: What to do about an entry that cannot be read. "hold" leaves it
                unacknowledged, "raise" also raises one `CorruptError`, and "skip" acknowledges it
                for the whole subscription.
            schema: One from `dagwatch.schemas`, which decodes each value by its writer's schema.
                Without it a value is bytes or None.
            decrypt: Private keys by name, each as PEM. What cannot be decrypted is held.
            max_message_bytes: The largest message to put together from chunks. A larger one is
                held, whatever `on_corrupt` is.

        Returns:
            A context manager that yields a `QueueConsumer`. Leaving it waits for the acks that were
            made, and raises `CommitError` if any is not confirmed.

        Raises:
            ValueError, TypeError: An argument is wrong. The rest come on entering the block.
            TopicNotFoundError: The topic does not exist, and `create` is false.
            AdminError: The admin service refuses to register the subscription.
            ConnectError, RequestTimeoutError: A broker cannot be reached, or does not answer.
            SchemaError: The topic's schemas do not allow this one.
            AuthError, BrokerError: A broker denies or refuses the request.
            ClosedError: The client is closed.

        Example:
            With `dagwatch.blocking`, leave out `async` and `await`::

                async with client.open_queue_consumer("jobs", "workers") as consumer:
                    async for message in consumer:
                        print(message.value)
                        consumer.ack(message)
        """
        options = SubscriptionOptions(
            subscription=subscription,
            name=_given_or_unique(name),
            start=start,
            max_buffer_bytes=max_buffer_bytes,
            max_prefetch=max_prefetch,
            max_poll_interval=max_poll_interval,
            on_gap=on_gap,
            on_corrupt=on_corrupt,
            schema=schema,
            decrypt=decrypt,
            max_message_bytes=max_message_bytes,
        )
        return self._subscribe(QueueConsumer, topic, create, options, dead_letter)

    @opener
    def open_stream_consumer(
        self,
        topic: Topics,
        subscription: str,
        *,
        create: bool = False,
        name: str | None = None,
        start: End = "earliest",
        max_buffer_bytes: int = BUFFER_BYTES,
        max_prefetch: int | None = None,
        max_poll_interval: float | None = 300,
        dead_letter: DeadLetter | None = None,
        on_gap: OnGap = "continue",
        on_corrupt: OnCorrupt = "hold",
        classic_mode: ClassicMode = "exclusive",
        schema: Schema[ValueT] | None = None,
        decrypt: Mapping[str, str | bytes] | None = None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
    ) -> AbstractAsyncContextManager[StreamConsumer[ValueT]]:
        """Join a subscription whose members share its keys, and get each key's messages in order.

        The order holds across splits and merges. Delivery is at least once: what is not
        acknowledged comes again.

        Args:
            topic: A name such as `orders` or `tenant/namespace/orders`, of a scalable or a classic
                topic. It may also be a list of names, or a `Namespace`, which then share the
                consumer's options, its budget and its `process`.
            subscription: The subscription's name. The broker keeps its position, and creates it if
                it is new.
            create: Whether to create a scalable topic if there is none of either kind.
            name: The consumer's name, which must be unique among the subscription's live consumers.
                The default is `<host>-<pid>-<random>`.
            start: Where a new subscription starts: "earliest" or "latest". One that exists goes on
                from its position.
            max_buffer_bytes: The budget for what is fetched ahead of the application. The consumer
                keeps at most twice that, one entry for each segment, and chunks that are under way.
            max_prefetch: At most about this many messages are fetched ahead, so that consumers
                share slow jobs. By default only `max_buffer_bytes` limits that.
            max_poll_interval: If messages wait this many seconds and none is asked for, or another
                member or a segment's children wait that long for an ack, the consumer gives up
                what it holds until its next receive. None turns that off.
            dead_letter: Where `process` sends a message whose last attempt has failed.
            on_gap: What to do about a segment that was deleted before it was read. "continue" emits
                a `Gap` event, and "raise" also raises one `GapError` from a receive.
            on_corrupt: What to do about an entry that cannot be read. "hold" stops its segment and
                that segment's descendants, "raise" also raises one `CorruptError`, and "skip"
                acknowledges it for the whole subscription.
            classic_mode: The subscription type on a classic topic. With "exclusive", one member
                reads each partition until it leaves. "failover" spreads the partitions, and
                "key_shared" the keys, among members that may be classic clients too.
            schema: One from `dagwatch.schemas`, which decodes each value by its writer's schema.
                Without it a value is bytes or None.
            decrypt: Private keys by name, each as PEM. What cannot be decrypted is held.
            max_message_bytes: The largest message to put together from chunks. A larger one is
                held, whatever `on_corrupt` is.

        Returns:
            A context manager that yields a `StreamConsumer`. Leaving it waits for the acks that
            were made, and raises `CommitError` if any is not confirmed.

        Raises:
            ValueError, TypeError: An argument is wrong. The rest come on entering the block.
            TopicNotFoundError: The topic does not exist, and `create` is false.
            AdminError: The admin service refuses to register the subscription.
            ConnectError, RequestTimeoutError: A broker cannot be reached, or does not answer.
            SchemaError: The topic's schemas do not allow this one.
            AuthError, BrokerError: A broker denies or refuses the request.
            ClosedError: The client is closed.

        Example:
            With `dagwatch.blocking`, leave out `async` and `await`::

                async with client.open_stream_consumer("orders", "billing") as consumer:
                    async for message in consumer:
                        print(message.key, message.value)
                        consumer.ack(message)
        """
        options = SubscriptionOptions(
            subscription=subscription,
            name=_given_or_unique(name),
            start=start,
            max_buffer_bytes=max_buffer_bytes,
            max_prefetch=max_prefetch,
            max_poll_interval=max_poll_interval,
            on_gap=on_gap,
            on_corrupt=on_corrupt,
            schema=schema,
            decrypt=decrypt,
            max_message_bytes=max_message_bytes,
            classic_mode=classic_mode,
        )
        return self._subscribe(StreamConsumer, topic, create, options, dead_letter)

    @opener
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
        until: Until | None = None,
        schema: Schema[ValueT] | None = None,
        decrypt: Mapping[str, str | bytes] | None = None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        group: str | None = None,
        store: CheckpointStore | None = None,
        name: str | None = None,
        max_poll_interval: float | None = 300,
    ) -> AbstractAsyncContextManager[CheckpointConsumer[ValueT]]:
        """Read a whole topic, each key in order, from a position that the application keeps.

        It needs no subscription and no acks. Save `consumer.checkpoint()`, and pass it as `start`
        to go on from there. Or give it a `group` and a `store`, to share the topic with other
        processes, and call `consumer.save()`.

        Args:
            topic: A name such as `orders` or `tenant/namespace/orders`, of a scalable or a classic
                topic.
            create: Whether to create a scalable topic if there is none of either kind.
            start: "earliest", "latest", a publish time, a `Checkpoint` or a `BeforeNewest`. A time
                is an aware datetime, or a timedelta for that long ago. In a group it is "earliest"
                or a time, and counts only where the store has no record to go on from.
            stop_at_end: Whether to end at what the topic holds when the consumer opens. If an
                unreadable entry is held, it ends with `CorruptError`.
            max_buffer_bytes: The budget for what is fetched ahead of the application. The consumer
                keeps at most twice that, one entry for each segment, and chunks that are under way.
            on_gap: What to do if messages were deleted before they were read. "continue" emits a
                `Gap` event, and "raise" also raises one `GapError` from a receive. The default is
                "raise" if `start` is a Checkpoint or there is a `group`, and otherwise "continue".
            on_corrupt: What to do about an entry that cannot be read. "hold" stops its segment and
                that segment's descendants, "raise" also raises one `CorruptError`, and "skip"
                passes over it.
            until: A time at which to end. Each segment ends before its first batch that was
                published then or later, or at its end once that time has passed.
            schema: One from `dagwatch.schemas`, which decodes each value by its writer's schema.
                Without it a value is bytes or None.
            decrypt: Private keys by name, each as PEM. What cannot be decrypted is held.
            max_message_bytes: The largest message to put together from chunks. A larger one is
                held, whatever `on_corrupt` is.
            group: The name under which members share the topic's segments, each message at least
                once. No subscription may have it. A group has no `stop_at_end` and no `until`.
            store: The `CheckpointStore` through which the members hand their positions over.
            name: This member's name, which no other may have. The default is unique. A member that
                crashes keeps its share for a minute, unless it comes back under the same name.
            max_poll_interval: A member that leaves messages or a hand-over waiting for this many
                seconds gives up its segments, until its next receive. None means never.

        Returns:
            A context manager that yields a `CheckpointConsumer`.

        Raises:
            ValueError, TypeError: An argument is wrong. The rest come on entering the block.
            TopicNotFoundError: The topic does not exist, and `create` is false.
            CheckpointError: `start` is a checkpoint of another topic.
            ConnectError, RequestTimeoutError: A broker cannot be reached, or does not answer.
            SchemaError: The topic's schemas do not allow this one.
            AuthError, BrokerError: A broker denies or refuses the request.
            ClosedError: The client is closed.

        Example:
            With `dagwatch.blocking`, leave out `async` and `await`::

                async with client.open_checkpoint_consumer("orders", stop_at_end=True) as consumer:
                    async for message in consumer:
                        print(message.value)
                    saved = consumer.checkpoint().to_bytes()
        """
        require_start(start)
        if on_gap is None:
            on_gap = "raise" if isinstance(start, Checkpoint) or group else "continue"
        common: dict[str, Any] = {
            "max_buffer_bytes": max_buffer_bytes,
            "on_gap": on_gap,
            "on_corrupt": on_corrupt,
            "schema": schema,
            "decrypt": decrypt,
            "max_message_bytes": max_message_bytes,
        }
        topic_name = parse_topic(topic, create=create)
        require_bool("stop_at_end", stop_at_end)
        if group is not None:
            if stop_at_end or until is not None:
                raise ValueError("with group=, there is no stop_at_end and no until; use stop()")
            options = SubscriptionOptions(
                **common,
                subscription=parse_label("group", group),
                name=_given_or_unique(name),
                start="earliest",
                max_poll_interval=max_poll_interval,
            )
            member: CheckpointConsumer[ValueT] = GroupConsumer(
                self._pool,
                topic_name,
                options,
                require_store(store),
                create=create,
                start_ms=group_start_to_ms(start),
            )
            return self._adopt(member)
        if store is not None or name is not None or max_poll_interval != 300:
            raise ValueError(
                "store, name and max_poll_interval are for a group, so pass group= too"
            )
        consumer: CheckpointConsumer[ValueT] = CheckpointConsumer(
            self._pool,
            topic_name,
            ConsumerOptions(**common),
            create=create,
            start=start,
            stop_at_end=stop_at_end,
            until=until,
        )
        return self._adopt(consumer)

    @opener
    def open_transaction(self, *, lifetime: float = 60) -> AbstractAsyncContextManager[Transaction]:
        """Begin a transaction, whose sends and acks take effect together or not at all.

        Leaving the block without an exception waits for every send, and commits. An exception,
        `abort()`, any doubt about a send or an ack, and the end of `lifetime` abort. The messages
        that it has acknowledged then come again. Entering the block waits through any outage.

        Args:
            lifetime: The seconds within which it must commit; at most a day. If the process dies,
                the segments that it has sent to deliver nothing more until a broker aborts it,
                which is up to a minute after that.

        Returns:
            A context manager that yields a `Transaction`, to pass as `transaction=`.

        Raises:
            ValueError, TypeError: `lifetime` is wrong. The rest come from the block.
            TransactionAbortedError: Nothing has taken effect. Any lost connection can cause it.
            TransactionUnknownError: The commit went unanswered for `request_timeout`.
            UnsupportedBrokerError: The brokers have transactions turned off.
            ClosedError: The client is closed.

        Example:
            With `dagwatch.blocking`, leave out `async` and `await`::

                async with client.open_transaction() as transaction:
                    consumer.ack(message, transaction=transaction)
                    await producer.enqueue(message.value.upper(), transaction=transaction)
        """
        return self._transactions.open(lifetime)

    async def fetch(
        self,
        topic: str,
        message_id: MessageId,
        *,
        schema: Schema[ValueT] | None = None,
        decrypt: Mapping[str, str | bytes] | None = None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
    ) -> Message[ValueT]:
        """Read one message by its id. It leaves no subscription, and always fails fast.

        Args:
            topic: A name such as `orders` or `tenant/namespace/orders`, of a scalable or a classic
                topic.
            message_id: What a send returned, or a received message's `id`.
            schema, decrypt, max_message_bytes: As for a consumer.

        Returns:
            The message, which has no consumer and so cannot be acknowledged.

        Raises:
            ValueError, TypeError: An argument is wrong.
            MessageNotFoundError: The topic has no such message, or no longer does.
            TopicNotFoundError: The topic does not exist.
            CorruptError: Its entry is damaged, cannot be decrypted or is too large.
            ConnectError, RequestTimeoutError: A broker cannot be reached, or does not answer.
            AuthError, BrokerError: A broker denies or refuses the request.
            ClosedError: The client is closed.

        Example:
            With `dagwatch.blocking`, leave out `await`::

                message = await client.fetch("orders", dagwatch.MessageId.parse("3:209:17:0"))
        """
        options = ConsumerOptions(
            max_buffer_bytes=1,
            on_gap="continue",
            on_corrupt="hold",
            schema=schema,
            decrypt=decrypt,
            max_message_bytes=max_message_bytes,
        )
        name = parse_topic(topic, create=False)
        fetch = Fetch[ValueT](self._pool, "fetch", name, message_id, options)
        async with self._adopt(fetch):
            return fetch.message

    async def skip(self, topic: str, subscription: str, message_id: MessageId) -> None:
        """Acknowledge one message for a subscription, and wait until the broker has confirmed it.

        The other messages of its batch stay as they are. It needs no key for an encrypted message,
        and takes the id of any chunk for a whole chunked one. A corrupt entry goes as a whole. It
        creates no subscription, may be repeated, and always fails fast.

        Queue consumers can stay attached, but one that has received the message keeps its copy.

        Args:
            topic: A name such as `orders` or `tenant/namespace/orders`, of a scalable or a classic
                topic.
            subscription: The subscription that is to do without the message.
            message_id: What a send returned, or a received message's `id`.

        Raises:
            ValueError, TypeError: An argument is wrong.
            MessageNotFoundError: The topic has no such message, or no longer does.
            TopicNotFoundError: The topic does not exist.
            BrokerError: Its `code` is "SubscriptionNotFound" if there is no such subscription, and
                "ConsumerBusy" while a stream member holds the message's segment.
            CommitError: The message is in a batch, and the broker keeps only the acks of whole
                ones. Nothing is acknowledged.
            ConnectError, RequestTimeoutError: A broker cannot be reached, or does not answer. The
                message may be acknowledged all the same.
            AuthError: A broker denies the request.
            ClosedError: The client is closed.

        Example:
            With `dagwatch.blocking`, leave out `await`::

                await client.skip("orders", "billing", dagwatch.MessageId.parse("3:209:17:0"))
        """
        name, options = parse_topic(topic, create=False), options_for(subscription, "dagwatch-skip")
        async with self._adopt(Skip(self._pool, name, message_id, options)) as skip:
            await skip.acknowledge()

    async def aclose(self) -> None:
        """Close all that this client has open, and then its connections, as leaving its block does.

        It first waits up to `close_timeout` in all for sends and acks that are under way, or less
        than a second if it is cancelled. It may be repeated, and called from any task. Afterwards
        the client's objects and openers raise `ClosedError`.

        Raises:
            SendError: A producer's message was not confirmed, and no call has said so.
            CommitError: A consumer's acknowledgements were not confirmed.
            DagwatchError: The fatal error of the client or of an object, if no call has raised it.

        Example:
            Shut down from a task other than the one that holds the block::

                await client.aclose()
        """
        try:
            await super().aclose()
        finally:
            await self._pool.stop()

    @asynccontextmanager
    async def _adopt(self, resource: ResourceT) -> AsyncIterator[ResourceT]:
        """Keep a resource open during a block, listed among those to close with the client."""
        self._status.check_open()
        self._objects[resource] = None
        try:
            async with opened(resource):
                yield resource
        finally:
            del self._objects[resource]
            self._status.dropped_events += resource._status.dropped_events
            for on_closed in self._on_object_closed:
                on_closed(resource)

    def _subscribe(
        self,
        kind: type[SubscriberT],
        topic: Topics,
        create: bool,
        options: SubscriptionOptions,
        dead_letter: DeadLetter | None,
    ) -> AbstractAsyncContextManager[SubscriberT]:
        if not isinstance(dead_letter, DeadLetter | None):
            raise TypeError(f"dead_letter must be a DeadLetter, not {type(dead_letter).__name__}")
        if dead_letter and options.decryptor and dead_letter.encrypt is None:
            raise ValueError(
                "with decrypt=, dead letters must be encrypted too, or they would give the values "
                "away; pass DeadLetter(topic, encrypt=...)"
            )
        consumer = kind(
            self._pool,
            parse_sources(topic, create=create),
            options,
            create=create,
            admin=self._admin,
            dead_letter_topic=TopicName.parse(dead_letter.topic) if dead_letter else None,
        )
        if dead_letter is None:
            return self._adopt(consumer)
        letters = DeadLetterProducer(
            self._pool,
            dead_letter,
            name=_given_or_unique(None),
            source_subscription=options.subscription,
            admin=self._admin,
        )
        return self._adopt_with_dead_letters(consumer, letters)

    @asynccontextmanager
    async def _adopt_with_dead_letters(
        self, consumer: SubscriberT, letters: DeadLetterProducer
    ) -> AsyncIterator[SubscriberT]:
        """Open a consumer together with the producer of its dead letters."""
        # Classic topics get a classic dead-letter topic, so that classic clients can read all.
        letters._session.same_kind_as = [topic.watch for topic in consumer._topics]
        consumer._send_to_dead_letter = letters.send_to_dead_letter
        consumer._explain_dead_letters = letters.explain
        async with self._adopt(consumer), self._adopt(letters):
            yield consumer

    def _basic_statistics(self) -> dict[str, Any]:
        basics = super()._basic_statistics()
        basics["dropped_events"] += sum(each._status.dropped_events for each in list(self._objects))
        ages = {} if self._status.is_closed else {each: _age_of(each) for each in self._objects}
        if oldest := max(ages, key=ages.__getitem__, default=None):
            basics["stalled_for"] = max(basics["stalled_for"], ages[oldest])
            if ages[oldest] >= EXPLAIN_AFTER_SECONDS:
                basics["waiting_for"] = basics["waiting_for"] or _explain(oldest)
        if basics["waiting_for"] is None and not self._status.is_closed:
            wait = next(self._transactions.waits(), None)
            if wait and age_of_the_oldest([wait]) >= EXPLAIN_AFTER_SECONDS:
                basics["waiting_for"] = wait.what
            elif standby := next((each for each in ages if each._is_standing_by), None):
                basics["waiting_for"] = _explain(standby)
        return basics

    def _waits(self) -> Iterator[Wait]:
        yield from super()._waits()
        yield from self._transactions.waits()

    def _emit_if_alone(self, event: Event) -> None:
        """Pass on the client's own events, but an outage's only if it began with nothing open.

        Otherwise each open object reports the same outage under its own topic.
        """
        if isinstance(event, Disconnected):
            self._reports_this_outage = not self._objects
        on_event = self._pool.settings.on_event
        if on_event is not None and (self._reports_this_outage or isinstance(event, Failed)):
            on_event(event)

    def _begin_close(self) -> None:
        super()._begin_close()
        self._transactions.abort_all(self._status.error)

    async def _flush(self) -> None:
        # Dead letters go first, since their messages are acknowledged only once they are stored.
        objects = sorted(self._objects, key=lambda each: not isinstance(each, DeadLetterProducer))
        for resource in objects:
            resource._begin_close()
        await self._transactions.wait_for_all()  # their ends need the producers and consumers
        for resource in objects:
            await resource._flush_and_stop()

    def _release(self, cause: DagwatchError) -> None:
        self._transactions.abandon_all(self._status.error)
        for resource in list(self._objects):
            if self._status.error is not None and not resource._status.is_closed:
                resource._status.fail(cause)
            resource._stop(cause)
            resource._client_is_closed = True
            resource._status.wake()

    def _raise_unreported(self) -> None:
        for resource in self._objects:
            resource._raise_unreported()
        super()._raise_unreported()

    def _crash(self, bug: Exception) -> None:
        """Fail the client and all its objects, after an exception in one of the pool's tasks."""
        log.error("a bug in dagwatch has stopped the client", exc_info=bug)
        error = DagwatchError(
            f"a bug in dagwatch has stopped the client; please report it: {bug!r}"
        )
        error.__cause__ = bug
        self._status.fail(error)


class _ClientSession(Session):
    """The client's own session, which keeps the service connection up while nothing else needs it.

    It sends nothing, so all that it can show is that the connection lasts. That counts as served
    only while the client has nothing open; otherwise the watches decide (`_session/reconnect.py`).
    """

    def __init__(self, pool: ConnectionPool, status: Status, is_alone: Callable[[], bool]) -> None:
        super().__init__(pool, status, "the client")
        self._is_alone = is_alone

    def attach(self, connection: Connection) -> None:
        self.attached()
        self.served_after(lasting_connection_seconds(self.pool.settings.backoff))

    def detach(self, connection: Connection) -> None:
        """Do nothing, since the broker keeps nothing for this session."""

    def served(self) -> None:
        if self._is_alone():
            super().served()


def _age_of(resource: Resource) -> float:
    """How long an object has stalled its client. One that has failed does so until it is closed."""
    if resource._failed_at is not None:
        return trio.current_time() - resource._failed_at
    return 0.0 if resource._status.is_closed else age_of_the_oldest(resource._waits())


def _explain(resource: Resource) -> str:
    name, now = resource._status.name, resource.statistics()
    return f"{name} has failed: {now.error}" if now.error else f"for {name}, {now.waiting_for}"


def _given_or_unique(name: str | None) -> str:
    return default_name() if name is None else parse_label("name", name)
