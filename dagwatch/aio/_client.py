"""The client, for asyncio. The options are explained where the core has them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial, wraps
from typing import ParamSpec

from .. import _client as core
from .._checkpoint.start import Start, Until
from .._checkpoint.store import CheckpointStore
from .._consume.options import MAX_MESSAGE_BYTES, ClassicMode, End, OnCorrupt, OnGap
from .._model.dead_letter import DeadLetter
from .._model.generics import ValueT
from .._model.message import Message
from .._model.message_id import MessageId
from .._model.openers import opener
from .._model.sources import Topics
from .._model.statistics import Statistics
from .._produce.options import Access, ClassicHashing, CompressionName
from .._schemas.base import Schema
from .._session.lifecycle import status_of
from .._threads.handle import CoreT, FaceT, MakeFace, check_and_prepare
from .._threads.transaction import TransactionBridge
from ._callbacks import called_back_on_this_loop
from ._checkpoints import CheckpointConsumer, GroupConsumer
from ._consumers import QueueConsumer, StreamConsumer
from ._producer import Producer
from ._transaction import Transaction, run_transaction
from ._waiting import Closable, opened
from ._watches import NamespaceWatch, Watch

P = ParamSpec("P")


class Client(Closable[core.Client]):
    """Opens watches, producers and consumers, which share its connections and its I/O thread.

    Get one from `open_client`. Closing it closes all that it has opened.
    """

    @opener
    def open_watch(self, topic: str, *, create: bool = False) -> AbstractAsyncContextManager[Watch]:
        """Follow a topic's layout. Opening waits for the first one.

        `create=True` makes a scalable topic if there is none. Otherwise that is a
        TopicNotFoundError.

        The options and errors are those of `dagwatch.Client.open_watch`.
        Use the result in `async with`.
        """
        return self._open(Watch, partial(self._core.open_watch, topic, create=create))

    @opener
    def open_namespace_watch(
        self,
        namespace: str,
        *,
        properties: Mapping[str, str] | None = None,
    ) -> AbstractAsyncContextManager[NamespaceWatch]:
        """Follow the scalable topics of `tenant/namespace` that have all `properties`.

        The options and errors are those of `dagwatch.Client.open_namespace_watch`.
        Use the result in `async with`.
        """
        opener = partial(self._core.open_namespace_watch, namespace, properties=properties)
        return self._open(NamespaceWatch, opener)

    @opener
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
    ) -> AbstractAsyncContextManager[Producer[ValueT]]:
        """Open a producer, which sends to a topic through splits, merges and outages.

        The options and errors are those of `dagwatch.Client.open_producer`.
        Use the result in `async with`.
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
        return self._open(Producer, opener)

    @opener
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
    ) -> AbstractAsyncContextManager[QueueConsumer[ValueT]]:
        """Join a subscription whose consumers share its messages, in no order.

        `topic` may also be a list of names, or a `dagwatch.Namespace`.

        The options and errors are those of `dagwatch.Client.open_queue_consumer`.
        Use the result in `async with`.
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
        return self._open(QueueConsumer, opener)

    @opener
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
    ) -> AbstractAsyncContextManager[StreamConsumer[ValueT]]:
        """Join a subscription whose members share its keys, and get each key in order.

        `topic` may also be a list of names, or a `dagwatch.Namespace`.

        The options and errors are those of `dagwatch.Client.open_stream_consumer`.
        Use the result in `async with`.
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
        return self._open(StreamConsumer, opener)

    @opener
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
    ) -> AbstractAsyncContextManager[CheckpointConsumer[ValueT]]:
        """Read a whole topic, each key in order, from a position that the caller keeps.

        With `group`, the members share the topic. The `store` is called on this loop.

        The options and errors are those of `dagwatch.Client.open_checkpoint_consumer`.
        Use the result in `async with`.
        """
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
        return self._open(CheckpointConsumer if group is None else GroupConsumer, opener)

    @opener
    def open_transaction(self, *, lifetime: float = 60) -> AbstractAsyncContextManager[Transaction]:
        """Begin a transaction, which commits if its block is left without an exception.

        A cancellation aborts it, unless the commit is already on its way.

        The options and errors are those of `dagwatch.Client.open_transaction`.
        Use the result in `async with`.
        """
        status_of(self._core).check_open()
        block = self._core.open_transaction(lifetime=lifetime)
        return run_transaction(TransactionBridge(self._portal, block))

    async def fetch(
        self,
        topic: str,
        message_id: MessageId,
        *,
        schema: Schema[ValueT] | None = None,
        decrypt: Mapping[str, str | bytes] | None = None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
    ) -> Message[ValueT]:
        """Read one message by its id, or raise MessageNotFoundError.

        The options and errors are those of `dagwatch.Client.fetch`.
        """
        fetch = partial(
            self._core.fetch,
            topic,
            message_id,
            schema=schema,
            decrypt=decrypt,
            max_message_bytes=max_message_bytes,
        )
        return await self._run(fetch)

    async def skip(self, topic: str, subscription: str, message_id: MessageId) -> None:
        """Acknowledge one message for a subscription, and wait until the broker has confirmed it.

        The details and errors are those of `dagwatch.Client.skip`.
        """
        await self._run(partial(self._core.skip, topic, subscription, message_id))

    def statistics(self) -> Statistics:
        """Return a snapshot of the client's state: whether it is connected, and if not, why."""
        return self._portal.call(self._core.statistics)

    def _open(
        self,
        make_face: MakeFace[CoreT, FaceT],
        opener: Callable[[], AbstractAsyncContextManager[CoreT]],
    ) -> AbstractAsyncContextManager[FaceT]:
        status_of(self._core).check_open()
        return opened(self._portal.call(opener), make_face, self._portal)


def for_asyncio(
    function: Callable[P, AbstractAsyncContextManager[CoreT]], make_face: MakeFace[CoreT, FaceT]
) -> Callable[P, AbstractAsyncContextManager[FaceT]]:
    """Make the core's `open_client` or `open_admin` into that of this face."""

    def open_it(*arguments: P.args, **options: P.kwargs) -> AbstractAsyncContextManager[FaceT]:
        return opened(
            check_and_prepare(function, *arguments, **called_back_on_this_loop(options)), make_face
        )

    wraps(function)(open_it)
    return opener(open_it)


open_client = for_asyncio(core.open_client, Client)
"""Connect to `pulsar://a:6650,b:6650`, or to a simulator's `ws://` address.

Opening fails fast. After that the client reconnects for ever, and tells `on_event`. The options and
errors are those of `dagwatch.open_client`. `on_event` and an async `token` run on the current loop.

    async with dagwatch.aio.open_client("pulsar://localhost:6650") as client:
        async with client.open_producer("orders") as producer:
            await producer.send(b"hello")
"""
