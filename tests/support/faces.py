"""Lets one plain test drive `dagwatch.aio` and `dagwatch.blocking` alike."""

import asyncio
import functools
import inspect
import threading
import time
from contextlib import AbstractAsyncContextManager, contextmanager

from dagwatch import aio, testing
from tests.support.waiting import PATIENCE


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the state never came"
        time.sleep(0.005)


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def on_asyncio(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), PATIENCE))

    return run


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("dagwatch")]


class Awaited:
    """Shows a part of `dagwatch.aio` as `dagwatch.blocking` would, by calling it on a loop."""

    def __init__(self, target, loop, block=None):
        self._target, self._loop, self._block = target, loop, block

    def __getattr__(self, name):
        value = getattr(self._target, "aclose" if name == "close" else name)
        return functools.partial(self._call, value) if inspect.isroutine(value) else value

    def __enter__(self):
        return self

    def __exit__(self, *error):
        return self._call(self._block.__aexit__, *error)

    def __iter__(self):
        values = aiter(self._target)
        while (value := self._call(anext, values, None)) is not None:
            yield value

    def _call(self, function, *arguments, timeout=None, **options):
        if isinstance(transaction := options.get("transaction"), Awaited):
            options["transaction"] = transaction._target

        async def call():
            async with asyncio.timeout(timeout):
                result = function(*arguments, **options)
                result = await result if inspect.isawaitable(result) else result
                if isinstance(result, AbstractAsyncContextManager):
                    return Awaited(await result.__aenter__(), self._loop, result)
            return Awaited(result, self._loop) if isinstance(result, aio.Receipt) else result

        if threading.current_thread().name == "the-loop":  # a handler, making a plain call
            return function(*arguments, **options)
        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()


def force_close(target):
    if isinstance(target, Awaited):
        return target._call(testing.force_close, target._target)
    return testing.force_close(target)


@contextmanager
def awaited_aio():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="the-loop", daemon=True)
    thread.start()
    try:
        yield Awaited(aio, loop)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
