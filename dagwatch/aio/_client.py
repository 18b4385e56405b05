"""The client, for asyncio. Each opener takes its signature from the core's, and so all options."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import wraps
from typing import Concatenate, ParamSpec

from .. import _client as core
from .._model.statistics import Statistics
from .._threads.handle import CoreT, FaceT, MakeFace, build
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
    def open_it(
        self: "Client", /, *arguments: P.args, **options: P.kwargs
    ) -> AbstractAsyncContextManager[FaceT]:
        self._core._status.check_open()
        opening = self._portal.call(lambda: method(self._core, *arguments, **options))
        return opened(opening, make_face, self._portal)

    wraps(method)(open_it)
    return open_it


class Client(Closable[core.Client]):
    """As `dagwatch.Client`."""

    open_watch = _opener(core.Client.open_watch, Watch)
    open_namespace_watch = _opener(core.Client.open_namespace_watch, NamespaceWatch)
    open_producer = _opener(core.Client.open_producer, Producer)
    open_queue_consumer = _opener(core.Client.open_queue_consumer, QueueConsumer)
    open_stream_consumer = _opener(core.Client.open_stream_consumer, StreamConsumer)
    open_checkpoint_consumer = _opener(core.Client.open_checkpoint_consumer, CheckpointConsumer)

    def statistics(self) -> Statistics:
        return self._portal.call(self._core.statistics)


def for_asyncio(
    function: Callable[P, AbstractAsyncContextManager[CoreT]], make_face: MakeFace[CoreT, FaceT]
) -> Callable[P, AbstractAsyncContextManager[FaceT]]:
    def open_it(*arguments: P.args, **options: P.kwargs) -> AbstractAsyncContextManager[FaceT]:
        return opened(build(function, *arguments, **called_back_on_this_loop(options)), make_face)

    wraps(function)(open_it)
    return open_it


open_client = for_asyncio(core.open_client, Client)
