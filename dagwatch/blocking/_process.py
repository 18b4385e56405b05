"""`process` for plain code: the core chooses the messages, and the caller's threads handle them."""

import inspect
import queue
import threading
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial
from typing import TypeVar

import trio

from .._consume.process_options import Handler
from .._threads.consumer import HandlerRun, SubscriptionBridge
from .._threads.future import Channel, Future
from .._threads.host import new_thread_queue
from .._threads.portal import Portal
from ._waiting import GRACE_SECONDS, CallTimeout

T = TypeVar("T")


def run_process(
    portal: Portal,
    bridge: SubscriptionBridge,
    handler: Handler,
    concurrency: int,
    attempts: int,
    deadline: CallTimeout,
) -> None:
    if inspect.iscoroutinefunction(handler):
        raise TypeError("handler must be a plain function here; dagwatch.aio runs async ones")
    news: Channel[HandlerRun | BaseException | None] = Channel()
    work = bridge.prepare_process(handler, concurrency, attempts, news.put)
    future: Future[bool] = Future()
    future.when_done(lambda: news.put(None))
    pool = _HandlerPool(concurrency)
    try:
        pool.start()
        portal.launch(future, partial(_run_for, deadline.left, work, bridge.access.end_process))
        while (item := _next_news(portal, news, deadline)) is not None:
            if isinstance(item, BaseException):
                raise item
            pool.run(partial(_handle, handler, item, news.put))
        pool.finish()
    except BaseException:
        # The handlers end first, since their messages may go to another consumer afterwards.
        try:
            pool.finish()
        finally:
            portal.cancel(future)
        if not portal.is_inherited:
            future.wait(deadline.left + GRACE_SECONDS)
        raise
    if not future.was_cancelled and future.result():
        raise deadline.error()


def _next_news(portal: Portal, news: Channel[T], deadline: CallTimeout) -> T:
    """Wait for the I/O thread, which ends `process` on time, unless it does not answer at all.

    Past the deadline it may still wait for handlers, or for the receipt of a dead letter.
    """
    while not news.wait(deadline.left + GRACE_SECONDS):
        answer: Future[None] = Future()
        portal.call_soon(answer.finish)
        if not answer.wait(GRACE_SECONDS):
            raise deadline.error()
    return news.get()


async def _run_for(
    seconds: float, work: Callable[[], Awaitable[None]], end: Callable[[], None]
) -> bool:
    """Returns whether time ran out. That ends it as `stop` does, so no handler's error is lost."""
    timed_out, failure = False, None

    async def end_in_time() -> None:
        nonlocal timed_out
        await trio.sleep(seconds)
        timed_out = True
        end()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(end_in_time)
        try:
            await work()
        except Exception as error:  # carried past the nursery, which would wrap it in a group
            failure = error
        nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure
    return timed_out


def _handle(
    handler: Handler, run: HandlerRun, end_process: Callable[[BaseException], None]
) -> None:
    try:
        outcome = handler(run.message)
    except Exception as error:
        run.report(error)
    except BaseException as error:
        end_process(error)
    else:
        if inspect.isawaitable(outcome):  # its work is not done, so it must not be acknowledged
            end_process(TypeError("the handler returned an awaitable; dagwatch.aio awaits those"))
        else:
            run.report(None)


class _HandlerPool:
    """The threads that run handlers. A pool of one has none, and uses its caller's.

    A ThreadPoolExecutor would refuse jobs once the main thread has returned.
    """

    def __init__(self, size: int) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = new_thread_queue()
        self._threads = [
            threading.Thread(
                target=copy_context().run, args=(self._work,), name="dagwatch-handler", daemon=True
            )
            for _ in range(size if size > 1 else 0)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def run(self, job: Callable[[], None]) -> None:
        if self._threads:
            self._jobs.put(job)
        else:
            job()

    def finish(self) -> None:
        """Wait for all jobs. It may be repeated."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            job()
