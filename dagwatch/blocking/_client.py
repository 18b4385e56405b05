"""The client, for plain code. The options are explained where the core has them."""

import ssl
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial

from .. import _client as core
from .._checkpoint.start import Start, Until
from .._checkpoint.store import CheckpointStore
from .._consume.options import MAX_MESSAGE_BYTES, ClassicMode, End, OnCorrupt, OnGap
from .._model.dead_letter import DeadLetter
from .._model.generics import ValueT
from .._model.message import Message
from .._model.message_id import MessageId
from .._model.sources import Topics
from .._model.statistics import Statistics
from .._net.auth.oauth2 import OAuth2
from .._produce.options import Access, ClassicHashing, CompressionName
from .._schemas.base import Schema
from .._session.lifecycle import settings_of, status_of
from .._session.reconnect import Backoff
from .._session.settings import EventHandler, is_plain_function
from .._threads.callbacks import EventThread, as_plain_function
from .._threads.handle import CoreT, FaceT, Handle, MakeFace, check_and_prepare
from .._threads.transaction import TransactionBridge
from ._checkpoints import CheckpointConsumer, GroupConsumer, require_plain_store
from ._consumers import QueueConsumer, StreamConsumer
from ._producer import Producer
from ._transaction import Transaction, begin_transaction
from ._waiting import Closable, open_face
from ._watches import NamespaceWatch, Watch


def open_client(
    url: str,
    *,
    admin_url: str | None = None,
    token: str | OAuth2 | Callable[[], str] | None = None,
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
    timeout: float | None = None,
) -> "Client":
    """Connect to `pulsar://a:6650,b:6650`, or to a simulator's `ws://` address.

    Opening fails fast. After that the client reconnects for ever, and tells `on_event`, which is
    called in order on a thread of its own. The options and errors are those of
    `dagwatch.open_client`, but a `token` function must be a plain one. It returns the open client,
    or raises TimeoutError after `timeout` seconds.

        with dagwatch.blocking.open_client("pulsar://localhost:6650") as client:
            client.open_producer("orders").send(b"hello")
    """
    events = EventThread(on_event) if is_plain_function(on_event) else None
    opening = check_and_prepare(
        core.open_client,
        url,
        admin_url=admin_url,
        token=as_plain_function(token),
        ssl_context=ssl_context,
        listener=listener,
        reader_prefix=reader_prefix,
        connect_timeout=connect_timeout,
        request_timeout=request_timeout,
        keepalive=keepalive,
        close_timeout=close_timeout,
        backoff=backoff,
        fail_fast=fail_fast,
        on_event=events.queue if events else on_event,
    )
    return open_face(lambda: opening, partial(Client, events=events), timeout)


class Client(Closable[core.Client]):
    """Opens watches, producers and consumers, which share its connections and its I/O thread.

    Get one from `open_client`. It is safe in any thread, but not across a fork. Closing it closes
    all that it has opened, and so does the normal end of the process.
    """

    def __init__(self, handle: Handle[core.Client], events: EventThread | None) -> None:
        super().__init__(handle)
        self._events = events
        if events is not None:
            handle.closed.when_done(events.end)
            events.start()

    def open_watch(
        self, topic: str, *, create: bool = False, timeout: float | None = None
    ) -> Watch:
        """Follow a topic's layout. Opening waits for the first one.

        `create=True` makes a scalable topic if there is none. Otherwise that is a
        TopicNotFoundError.

        The options and errors are those of `dagwatch.Client.open_watch`. It returns the open
        object, or raises TimeoutError after `timeout` seconds.
        """
        return self._open(Watch, timeout, partial(self._core.open_watch, topic, create=create))

    def open_namespace_watch(
        self,
        namespace: str,
        *,
        properties: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> NamespaceWatch:
        """Follow the scalable topics of `tenant/namespace` that have all `properties`.

        The options and errors are those of `dagwatch.Client.open_namespace_watch`. It returns
        the open object, or raises TimeoutError after `timeout` seconds.
        """
        opener = partial(self._core.open_namespace_watch, namespace, properties=properties)
        return self._open(NamespaceWatch, timeout, opener)

    def open_producer(
        self,
        topic: str,
        *,
        create: bool = False,
        name: str | None = None,
        compression: CompressionName | None = None,
        linger: float = 0.01,
        max_buffer_bytes: int = core.BUFFER_BYTES,
        send_timeout: float | None = 30,
        classic_batch_by_key: bool = True,
        classic_hashing: ClassicHashing = "murmur3",
        schema: Schema[ValueT] | None = None,
        chunking: bool = False,
        encrypt: Mapping[str, str | bytes] | None = None,
        access: Access = "shared",
        sequence_ids: bool = False,
        timeout: float | None = None,
    ) -> Producer[ValueT]:
        """Open a producer, which sends to a topic through splits, merges and outages.

        The options and errors are those of `dagwatch.Client.open_producer`. It returns the open
        object, or raises TimeoutError after `timeout` seconds.
        """
        opener = partial(
            self._core.open_producer,
            topic,
            create=create,
            name=name,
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
        return self._open(Producer, timeout, opener)

    def open_queue_consumer(
        self,
        topic: Topics,
        subscription: str,
        *,
        create: bool = False,
        name: str | None = None,
        start: End = "earliest",
        max_buffer_bytes: int = core.BUFFER_BYTES,
        max_prefetch: int | None = None,
        max_poll_interval: float | None = 300,
        dead_letter: DeadLetter | None = None,
        on_gap: OnGap = "continue",
        on_corrupt: OnCorrupt = "hold",
        schema: Schema[ValueT] | None = None,
        decrypt: Mapping[str, str | bytes] | None = None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        timeout: float | None = None,
    ) -> QueueConsumer[ValueT]:
        """Join a subscription whose consumers share its messages, in no order.

        `topic` may also be a list of names, or a `dagwatch.Namespace`.

        The options and errors are those of `dagwatch.Client.open_queue_consumer`. It returns the
        open object, or raises TimeoutError after `timeout` seconds.
        """
        opener = partial(
            self._core.open_queue_consumer,
            topic,
            subscription,
            create=create,
            name=name,
            start=start,
            max_buffer_bytes=max_buffer_bytes,
            max_prefetch=max_prefetch,
            max_poll_interval=max_poll_interval,
            dead_letter=dead_letter,
            on_gap=on_gap,
            on_corrupt=on_corrupt,
            schema=schema,
            decrypt=decrypt,
            max_message_bytes=max_message_bytes,
        )
        return self._open(QueueConsumer, timeout, opener)

    def open_stream_consumer(
        self,
        topic: Topics,
        subscription: str,
        *,
        create: bool = False,
        name: str | None = None,
        start: End = "earliest",
        max_buffer_bytes: int = core.BUFFER_BYTES,
        max_prefetch: int | None = None,
        max_poll_interval: float | None = 300,
        dead_letter: DeadLetter | None = None,
        on_gap: OnGap = "continue",
        on_corrupt: OnCorrupt = "hold",
        classic_mode: ClassicMode = "exclusive",
        schema: Schema[ValueT] | None = None,
        decrypt: Mapping[str, str | bytes] | None = None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        timeout: float | None = None,
    ) -> StreamConsumer[ValueT]:
        """Join a subscription whose members share its keys, and get each key in order.

        `topic` may also be a list of names, or a `dagwatch.Namespace`.

        The options and errors are those of `dagwatch.Client.open_stream_consumer`. It returns
        the open object, or raises TimeoutError after `timeout` seconds.
        """
        opener = partial(
            self._core.open_stream_consumer,
            topic,
            subscription,
            create=create,
            name=name,
            start=start,
            max_buffer_bytes=max_buffer_bytes,
            max_prefetch=max_prefetch,
            max_poll_interval=max_poll_interval,
            dead_letter=dead_letter,
            on_gap=on_gap,
            on_corrupt=on_corrupt,
            schema=schema,
            decrypt=decrypt,
            max_message_bytes=max_message_bytes,
            classic_mode=classic_mode,
        )
        return self._open(StreamConsumer, timeout, opener)

    def open_checkpoint_consumer(
        self,
        topic: str,
        *,
        create: bool = False,
        start: Start = "earliest",
        stop_at_end: bool = False,
        max_buffer_bytes: int = core.BUFFER_BYTES,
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
        timeout: float | None = None,
    ) -> CheckpointConsumer[ValueT]:
        """Read a whole topic, each key in order, from a position that the caller keeps.

        With `group`, the members share the topic. The `store` must have plain methods, which are
        called on the thread that receives or saves.

        The options and errors are those of `dagwatch.Client.open_checkpoint_consumer`. It
        returns the open object, or raises TimeoutError after `timeout` seconds.
        """
        require_plain_store(store)
        opener = partial(
            self._core.open_checkpoint_consumer,
            topic,
            create=create,
            start=start,
            stop_at_end=stop_at_end,
            until=until,
            max_buffer_bytes=max_buffer_bytes,
            on_gap=on_gap,
            on_corrupt=on_corrupt,
            schema=schema,
            decrypt=decrypt,
            max_message_bytes=max_message_bytes,
            group=group,
            store=store,
            name=name,
            max_poll_interval=max_poll_interval,
        )
        return self._open(CheckpointConsumer if group is None else GroupConsumer, timeout, opener)

    def open_transaction(
        self, *, lifetime: float = 60, timeout: float | None = None
    ) -> Transaction:
        """Begin a transaction, which commits if its `with` block is left without an exception.

        Ctrl-C aborts it, unless the commit is already on its way.

        The options and errors are those of `dagwatch.Client.open_transaction`. It raises
        TimeoutError if the transaction has not begun after `timeout` seconds.
        """
        status_of(self._core).check_open()
        block = self._core.open_transaction(lifetime=lifetime)
        return begin_transaction(TransactionBridge(self._portal, block), timeout)

    def fetch(
        self,
        topic: str,
        message_id: MessageId,
        *,
        schema: Schema[ValueT] | None = None,
        decrypt: Mapping[str, str | bytes] | None = None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        timeout: float | None = None,
    ) -> Message[ValueT]:
        """Read one message by its id, or raise MessageNotFoundError.

        The options and errors are those of `dagwatch.Client.fetch`. It raises TimeoutError after
        `timeout` seconds.
        """
        fetch = partial(
            self._core.fetch,
            topic,
            message_id,
            schema=schema,
            decrypt=decrypt,
            max_message_bytes=max_message_bytes,
        )
        return self._run(fetch, timeout, "the message did not come")

    def skip(
        self, topic: str, subscription: str, message_id: MessageId, *, timeout: float | None = None
    ) -> None:
        """Acknowledge one message for a subscription, and wait until the broker has confirmed it.

        The details and errors are those of `dagwatch.Client.skip`. It raises TimeoutError after
        `timeout` seconds, and the message may then be acknowledged all the same.
        """
        skip = partial(self._core.skip, topic, subscription, message_id)
        self._run(skip, timeout, "the skip was not confirmed")

    def statistics(self) -> Statistics:
        """Return a snapshot of the client's state: whether it is connected, and if not, why."""
        return self._portal.call(self._core.statistics)

    def _open(
        self,
        make_face: MakeFace[CoreT, FaceT],
        timeout: float | None,
        opener: Callable[[], AbstractAsyncContextManager[CoreT]],
    ) -> FaceT:
        status_of(self._core).check_open()
        return open_face(opener, make_face, timeout, self._portal)

    def _after_close(self, timeout: float) -> None:
        if self._events is not None:
            self._events.join(min(timeout, settings_of(self._core).close_timeout))
