"""The client, for asyncio. Each opener takes its signature from the core's, and so all options."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import wraps
from typing import Concatenate, ParamSpec

from .. import _client as core
from .._model.statistics import Statistics
from .._session.lifecycle import status_of
from .._threads.handle import CoreT, FaceT, MakeFace, check_and_prepare
from ._callbacks import called_back_on_this_loop
from ._consumers import CheckpointConsumer, QueueConsumer, StreamConsumer
from ._producer import Producer
from ._waiting import Closable, opened
from ._watches import NamespaceWatch, Watch

P = ParamSpec("P")


def _opener(
    method: Callable[Concatenate[core.Client, P], AbstractAsyncContextManager[CoreT]],
    make_face: MakeFace[CoreT, FaceT],
) -> Callable[Concatenate["Client", P], AbstractAsyncContextManager[FaceT]]:
    """Make an opener of the core's client into that of this face."""

    def open_it(
        self: "Client", /, *arguments: P.args, **options: P.kwargs
    ) -> AbstractAsyncContextManager[FaceT]:
        status_of(self._core).check_open()
        opening = self._portal.call(lambda: method(self._core, *arguments, **options))
        return opened(opening, make_face, self._portal)

    wraps(method)(open_it)
    return open_it


class Client(Closable[core.Client]):
    """Opens watches, producers and consumers, which share its connections and its I/O thread.

    Get one from `open_client`. Closing it closes all that it has opened.
    """

    open_watch = _opener(core.Client.open_watch, Watch)
    """Follow a topic's layout. Opening waits for the first one.

    `create=True` makes a scalable topic if there is none. Otherwise that is a
    TopicNotFoundError.

    The options and errors are those of `dagwatch.Client.open_watch`. Use the result in `async
    with`.
    """

    open_namespace_watch = _opener(core.Client.open_namespace_watch, NamespaceWatch)
    """Follow the scalable topics of `tenant/namespace` that have all `properties`.

    The options and errors are those of `dagwatch.Client.open_namespace_watch`. Use the result in
    `async with`.
    """

    open_producer = _opener(core.Client.open_producer, Producer)
    """Open a producer, which sends to a topic through splits, merges and outages.

    The options and errors are those of `dagwatch.Client.open_producer`. Use the result in `async
    with`.
    """

    open_queue_consumer = _opener(core.Client.open_queue_consumer, QueueConsumer)
    """Join a subscription whose consumers share its messages, in no order.

    `topic` may also be a list of names, or a `dagwatch.Namespace`.

    The options and errors are those of `dagwatch.Client.open_queue_consumer`. Use the result in
    `async with`.
    """

    open_stream_consumer = _opener(core.Client.open_stream_consumer, StreamConsumer)
    """Join a subscription whose members share its keys, and get each key in order.

    `topic` may also be a list of names, or a `dagwatch.Namespace`.

    The options and errors are those of `dagwatch.Client.open_stream_consumer`. Use the result in
    `async with`.
    """

    open_checkpoint_consumer = _opener(core.Client.open_checkpoint_consumer, CheckpointConsumer)
    """Read a whole topic, each key in order, from a position that the caller keeps.

    The options and errors are those of `dagwatch.Client.open_checkpoint_consumer`. Use the
    result in `async with`.
    """

    def statistics(self) -> Statistics:
        """Return a snapshot of the client's state: whether it is connected, and if not, why."""
        return self._portal.call(self._core.statistics)


def for_asyncio(
    function: Callable[P, AbstractAsyncContextManager[CoreT]], make_face: MakeFace[CoreT, FaceT]
) -> Callable[P, AbstractAsyncContextManager[FaceT]]:
    """Make the core's `open_client` or `open_admin` into that of this face."""

    def open_it(*arguments: P.args, **options: P.kwargs) -> AbstractAsyncContextManager[FaceT]:
        return opened(
            check_and_prepare(function, *arguments, **called_back_on_this_loop(options)), make_face
        )

    wraps(function)(open_it)
    return open_it


open_client = for_asyncio(core.open_client, Client)
"""Connect to `pulsar://a:6650,b:6650`, or to a simulator's `ws://` address.

Opening fails fast. After that the client reconnects for ever, and tells `on_event`. The options and
errors are those of `dagwatch.open_client`. `on_event` and an async `token` run on the current loop.

    async with dagwatch.aio.open_client("pulsar://localhost:6650") as client:
        async with client.open_producer("orders") as producer:
            await producer.send(b"hello")
"""
