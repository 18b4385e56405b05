"""Threads for the blocking work of getting a token: a token function, or a request to an issuer.

Usually they are trio's and Python's own. Under gevent those would be greenlets of the I/O thread,
which never lets one run, so that thread sets `custom_starter`.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import trio

T = TypeVar("T")

# Has a function called elsewhere, without waiting for it.
Starter = Callable[[Callable[[], None]], object]

custom_starter = trio.lowlevel.RunVar[Starter | None]("custom_starter", default=None)


def start(function: Callable[[], None], name: str) -> None:
    """Start a daemon thread. Raises RuntimeError if the process is at its limit of threads."""
    if starter := custom_starter.get():
        starter(function)
    else:
        threading.Thread(target=function, name=name, daemon=True).start()


async def run(function: Callable[[], T], limiter: trio.CapacityLimiter) -> T:
    """Call it in a thread. If cancelled, it runs on and keeps its place in `limiter` meanwhile."""
    if starter := custom_starter.get():
        return await run_with(starter, function, limiter)
    return await trio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=limiter)


async def run_with(starter: Starter, function: Callable[[], T], limiter: trio.CapacityLimiter) -> T:
    """As `run`, in a thread from `starter`."""
    loop, done = trio.lowlevel.current_trio_token(), trio.Event()
    results: list[T] = []
    errors: list[Exception] = []

    def work() -> None:
        try:
            results.append(function())
        except Exception as error:
            errors.append(error)
        except BaseException as error:  # such as `gevent.Timeout`, which would end all of trio
            errors.append(RuntimeError(f"{type(error).__name__}: {error}"))
        with suppress(trio.RunFinishedError):
            loop.run_sync_soon(finish)

    def finish() -> None:
        limiter.release_on_behalf_of(done)
        done.set()

    await limiter.acquire_on_behalf_of(done)
    try:
        starter(work)
    except BaseException:
        finish()
        raise
    await done.wait()
    if errors:
        raise errors.pop()
    return results[0]
