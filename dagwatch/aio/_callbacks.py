"""The options of an opener that are functions, called on the caller's loop."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import trio

from .._session.settings import is_plain_function
from .._threads.callbacks import EventQueue
from ._waiting import call_soon_on


def called_back_on_this_loop(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with `on_event` and `token` wrapped so that the I/O thread may call them."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError(
            "dagwatch.aio needs a running asyncio loop; use dagwatch itself under trio, "
            "and dagwatch.blocking in plain code"
        ) from None
    if is_plain_function(on_event := options.get("on_event")):
        options["on_event"] = EventQueue(on_event, partial(call_soon_on, loop))
    if callable(token := options.get("token")):
        options["token"] = _awaiting_on(loop, token)
    return options


def _awaiting_on(loop: asyncio.AbstractEventLoop, function: Callable[[], Any]) -> object:
    """A token function whose awaiting is done on `loop`. A plain one is called in a thread."""

    async def call_async() -> object:
        return await _await_from_trio(loop, function())

    def call_plain() -> object:
        answer = function()
        return _await_from_trio(loop, answer) if inspect.isawaitable(answer) else answer

    return call_async if inspect.iscoroutinefunction(function) else call_plain


async def _await_from_trio(loop: asyncio.AbstractEventLoop, work: Awaitable[object]) -> object:
    async def run() -> object:
        return await work

    def wake(_: object) -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    token, done = trio.lowlevel.current_trio_token(), trio.Event()
    future = asyncio.run_coroutine_threadsafe(run(), loop)
    future.add_done_callback(wake)
    try:
        await done.wait()
    finally:
        future.cancel()
    return future.result()
