"""The client, for asyncio. Each opener takes its signature from the core's, and so all options."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec

from .. import _client as core
from .._faces.building import build
from .._faces.events import deliver
from .._faces.holding import CoreT, FaceT, MakeFace
from .._link.settings import is_plain_function
from .._model.events import Event
from .._model.statistics import Statistics
from ._consumers import CheckpointConsumer, QueueConsumer, StreamConsumer
from ._producer import Producer
from ._waiting import Closing, opened
from ._watches import NamespaceWatch, Watch

P = ParamSpec("P")


def _opener(
    method: Callable[Concatenate[core.Client, P], AbstractAsyncContextManager[CoreT]],
    make_face: MakeFace[CoreT, FaceT],
) -> Callable[Concatenate["Client", P], AbstractAsyncContextManager[FaceT]]:
    def open_it(
        self: "Client", /, *arguments: P.args, **options: P.kwargs
    ) -> AbstractAsyncContextManager[FaceT]:
        self._core._check_open()
        opening = self._portal.ask(lambda: method(self._core, *arguments, **options))
        return opened(opening, make_face, self._portal)

    wraps(method)(open_it)
    return open_it


class Client(Closing[core.Client]):
    """As `dagwatch.Client`."""

    open_watch = _opener(core.Client.open_watch, Watch)
    open_namespace_watch = _opener(core.Client.open_namespace_watch, NamespaceWatch)
    open_producer = _opener(core.Client.open_producer, Producer)
    open_queue_consumer = _opener(core.Client.open_queue_consumer, QueueConsumer)
    open_stream_consumer = _opener(core.Client.open_stream_consumer, StreamConsumer)
    open_checkpoint_consumer = _opener(core.Client.open_checkpoint_consumer, CheckpointConsumer)

    def statistics(self) -> Statistics:
        return self._portal.ask(self._core.statistics)


def for_asyncio(
    function: Callable[P, AbstractAsyncContextManager[CoreT]], make_face: MakeFace[CoreT, FaceT]
) -> Callable[P, AbstractAsyncContextManager[FaceT]]:
    def open_it(*arguments: P.args, **options: P.kwargs) -> AbstractAsyncContextManager[FaceT]:
        return opened(build(function, *arguments, **_called_back_on_this_loop(options)), make_face)

    wraps(function)(open_it)
    return open_it


def _called_back_on_this_loop(options: dict[str, Any]) -> dict[str, Any]:
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError(
            "dagwatch.aio needs a running asyncio loop; use dagwatch itself under trio, "
            "and dagwatch.blocking in plain code"
        ) from None

    def tell(on_event: Callable[[Event], object], event: Event) -> None:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(deliver, on_event, event)

    if is_plain_function(on_event := options.get("on_event")):
        options["on_event"] = partial(tell, on_event)
    if inspect.iscoroutinefunction(token := options.get("token")):
        options["token"] = lambda: asyncio.run_coroutine_threadsafe(token(), loop).result()
    return options


open_client = for_asyncio(core.open_client, Client)
