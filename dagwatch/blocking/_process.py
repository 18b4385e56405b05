"""`process` for plain code: the workers are the caller's own thread, or a pool of threads.

A worker handles one message after another, and sleeps when there is none. The I/O thread wakes one
when there is work, and each worker that starts a handler wakes the next. So short handlers keep few
threads busy, and slow ones all of them.
"""

import inspect
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context

from .._consume.process.options import Handler, UnusableHandlerError, needs_awaiting
from .._session.lifecycle import YIELD_INTERVAL_SECONDS
from .._threads.future import Channel, Future
from .._threads.host import Gate, yield_to_greenlets
from .._threads.portal import Portal
from .._threads.process import ProcessBridge
from ._waiting import GRACE_SECONDS, CallTimeout

_LOCK_RETRY_SECONDS = 0.0001


def require_plain_handler(handler: Handler) -> None:
    if inspect.iscoroutinefunction(handler):
        raise TypeError("handler must be a plain function here; dagwatch.aio runs async ones")


def _acquire(lock: threading.Lock) -> None:
    """Take a lock that is only ever held for microseconds, without queueing for it.

    A thread that blocks on a lock is given it before it has the GIL. The running thread then blocks
    in turn, and from there on every message costs a switch of threads: eight times the CPU.
    """
    while not lock.acquire(False):
        time.sleep(_LOCK_RETRY_SECONDS)


class ThreadWorkers:
    """Runs the handler of one `process`. With a concurrency of 1 it starts no thread.

    A ThreadPoolExecutor would refuse jobs once the main thread has returned.
    """

    def __init__(self, portal: Portal, bridge: ProcessBridge, deadline: CallTimeout) -> None:
        self._portal, self._bridge, self._deadline = portal, bridge, deadline
        self._processing, self._scheduler = bridge.processing, bridge.processing.scheduler
        size = bridge.processing.options.concurrency
        self._threads = [
            threading.Thread(
                target=copy_context().run,
                args=(self._work_in_the_pool,),
                name="dagwatch-handler",
                daemon=True,
            )
            for _ in range(size if size > 1 else 0)
        ]
        # Only workers take it, and no signal handler runs on a pool's threads.
        self._lock = threading.Lock()
        self._idle: deque[Gate] = deque()
        self._is_help_coming = False  # a worker has been woken, and has not yet looked for work
        self._news: Channel[None] = Channel()  # for the calling thread
        self._interruption: BaseException | None = None

    def run(self) -> None:
        """Work until the end, and raise what has ended it."""
        bridge, future = self._bridge, self._bridge.future
        on_work = self._wake_one if self._threads else lambda: self._news.put(None)
        try:
            for thread in self._threads:
                thread.start()
            bridge.start(on_work, self._announce_end, self._deadline.left)
            if not self._threads:
                self._work(self._wait_for_news)
            while not self._scheduler.is_ending:
                self._wait_for_news()
            self._join()
            if self._interruption is not None:
                raise self._interruption
            bridge.note_end_of_workers()
            while not future.is_done:
                self._wait_for_news()
        except BaseException:
            # The handlers end first, since their messages may go to another consumer afterwards.
            try:
                self._scheduler.is_ending = True
                self._announce_end()
                self._join()
            finally:
                bridge.cancel()
            if not self._portal.is_inherited:
                future.wait(self._deadline.left + GRACE_SECONDS)
            raise
        if bridge.conclude():
            raise self._deadline.error()

    def _wait_for_news(self) -> None:
        """Wait for the I/O thread, which ends `process` on time, unless it does not answer at all.

        Past the deadline it may still wait for the receipt of a dead letter.
        """
        if not self._threads:
            self._bridge.ask_for_work()
        while not self._news.wait(self._deadline.left + GRACE_SECONDS):
            answer: Future[None] = Future()
            self._portal.call_soon(answer.finish)
            if not answer.wait(GRACE_SECONDS):
                raise self._deadline.error()
        self._news.get()

    def _work(self, wait: Callable[[], None]) -> None:
        scheduler, processing, lock = self._scheduler, self._processing, self._lock
        handler, let_others_run = processing.options.handler, yield_to_greenlets()
        worker, next_yield = scheduler.add_worker(), 0.0
        while not scheduler.is_ending:
            wait()
            _acquire(lock)
            try:
                message = scheduler.take(worker)
            finally:
                lock.release()
            while message is not None:
                if self._idle and not self._is_help_coming:
                    self._find_help()
                error = outcome = None
                worker.started = started = processing.clock()
                try:
                    outcome = handler(message)
                except Exception as raised:
                    error = raised
                if outcome is not None and needs_awaiting(outcome):
                    text = "the handler returned an awaitable; dagwatch.aio awaits those"
                    raise UnusableHandlerError(text)
                seconds = processing.clock() - started
                if seconds > processing.overdue_seconds or processing.observers:
                    processing.note_attempt(worker, seconds)
                if let_others_run and time.perf_counter() >= next_yield:
                    let_others_run()
                    next_yield = time.perf_counter() + YIELD_INTERVAL_SECONDS
                _acquire(lock)
                try:
                    scheduler.finish(worker, error, seconds)
                    message = scheduler.take(worker)
                finally:
                    lock.release()
            error = outcome = None  # so that an idle worker keeps nothing of the last message

    # The pool.

    def _work_in_the_pool(self) -> None:
        try:
            self._work(self._sleep)
        except BaseException as error:
            self._interruption = self._interruption or error
            self._scheduler.is_ending = True
            self._announce_end()

    def _sleep(self) -> None:
        self._idle.append(gate := Gate())
        if not self._scheduler.is_ending:
            self._bridge.ask_for_work()
            gate.wait(math.inf)
        self._is_help_coming = False

    def _find_help(self) -> None:
        if self._scheduler.has_work:
            self._wake_one()
        else:
            self._bridge.ask_for_work()

    def _wake_one(self) -> None:
        # If none is idle, each looks for work when its handler ends, and asks before it sleeps.
        with suppress(IndexError):
            gate = self._idle.pop()
            self._is_help_coming = True
            gate.open()

    def _announce_end(self) -> None:
        while self._idle:
            self._wake_one()
        self._news.put(None)

    def _join(self) -> None:
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
