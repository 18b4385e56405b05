"""The workers of `process` as tasks: the part that trio and asyncio share.

A worker handles one message after another. There is one at first, and another starts whenever all
are busy, up to `concurrency`. A worker that finds nothing to do waits, unless another is waiting
already, in which case it ends. So an arrival wakes one task only.

A task for each message would cost many times as much as a short handler. So the worker drives the
handler's coroutine itself, step by step, to give it the fresh context that a task would have.
"""

import time
import types
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Generator
from contextvars import Context, copy_context
from typing import Any

import trio

from ..._model.message import Message
from ..._session.lifecycle import YIELD_INTERVAL_SECONDS
from .key_scheduler import Worker
from .options import UnusableHandlerError, needs_awaiting
from .processing import Processing

_RETURNED: Any = object()  # in place of a request to the loop, from a handler that made none


class TaskWorkers(ABC):
    """The tasks that run the handler of one `process`."""

    # Awaited before each handler, where a cancellation would otherwise go unnoticed.
    _check_cancellation: Callable[[], Awaitable[None]] | None = None
    # Whether a task that a handler has suspended in may go on to run another handler.
    _reuses_tasks = True

    def __init__(self, processing: Processing) -> None:
        self._processing, self._scheduler = processing, processing.scheduler
        self._options = processing.options
        self._context = copy_context()
        self._tasks = self._busy_tasks = 0
        self._has_idle_task = False
        self._unused: list[Worker] = []
        self._next_yield = 0.0

    # What trio and asyncio each supply.

    @abstractmethod
    def _start_task(self) -> None:
        """Run `_work` in a new task, and count `_tasks` down when that has ended."""

    @abstractmethod
    async def _yield(self) -> None:
        """Let the loop's other tasks run."""

    @abstractmethod
    async def _idle(self) -> None:
        """Wait until there may be work, or `_wake_idle_task` is called."""

    @abstractmethod
    def _wake_idle_task(self) -> None: ...

    @abstractmethod
    async def _with_timeout(self, outcome: Awaitable[object], seconds: float) -> None:
        """Await a handler's outcome. After that long, cancel it and raise `_timeout_error`."""

    def _as_failure(self, error: BaseException) -> Exception:
        """The failed attempt that a handler's exception stands for. Otherwise this raises it."""
        if isinstance(error, UnusableHandlerError) or not isinstance(error, Exception):
            raise error
        return error

    # The common part.

    def _timeout_error(self) -> TimeoutError:
        seconds = self._options.handler_timeout
        return TimeoutError(f"the handler was cancelled after its handler_timeout of {seconds:g} s")

    def _find_help(self) -> None:
        """See to it that some task looks for the next message, if `concurrency` allows."""
        may_grow = self._tasks < self._options.concurrency and not self._scheduler.is_ending
        if self._has_idle_task:
            self._wake_idle_task()
        elif may_grow and self._tasks == self._busy_tasks:
            self._tasks += 1
            self._start_task()

    @trio.lowlevel.enable_ki_protection
    async def _work(self, is_cancelled: Callable[[], object] = bool) -> None:
        """Be a worker. `is_cancelled` tells whether a handler has cancelled this very task."""
        scheduler, processing, clock = self._scheduler, self._processing, self._processing.clock
        worker = self._unused.pop() if self._unused else scheduler.add_worker()
        while not (scheduler.is_ending or is_cancelled()):
            if time.perf_counter() >= self._next_yield:
                await self._yield()
                self._next_yield = time.perf_counter() + YIELD_INTERVAL_SECONDS
            elif self._check_cancellation:
                await self._check_cancellation()
            if (message := scheduler.take(worker)) is None:
                if self._has_idle_task or scheduler.is_ending:
                    break
                await self._idle()
                self._next_yield = time.perf_counter() + YIELD_INTERVAL_SECONDS
                continue
            self._busy_tasks += 1
            if self._has_idle_task or self._tasks == self._busy_tasks < self._options.concurrency:
                self._find_help()
            context, steps = self._context.copy(), self._handle(message).__await__()
            error, request = None, _RETURNED
            worker.started = started = clock()
            try:
                if (request := context.run(next, steps, _RETURNED)) is not _RETURNED:
                    await _resume(context, steps, request)
            except BaseException as raised:
                error = self._as_failure(raised)
            self._busy_tasks -= 1
            if (seconds := clock() - started) > processing.overdue_seconds or processing.observers:
                processing.note_attempt(worker, seconds)
            scheduler.finish(worker, error, seconds)
            error = None  # so that an idle worker keeps no traceback
            if request is not _RETURNED and not self._reuses_tasks:
                break
        self._unused.append(worker)

    @trio.lowlevel.disable_ki_protection
    async def _handle(self, message: Message) -> None:
        outcome: Any = self._options.handler(message)
        if type(outcome) is types.CoroutineType or needs_awaiting(outcome):
            seconds = self._options.handler_timeout
            await (outcome if seconds is None else self._with_timeout(outcome, seconds))


@types.coroutine
def _resume(context: Context, steps: Any, request: object) -> Generator[object, object, None]:
    """Go on with a coroutine that has yielded `request` to the loop, each step in `context`."""
    while True:
        try:
            step, value = steps.send, (yield request)
        except BaseException as error:
            step, value = steps.throw, error
        try:
            request = context.run(step, value)
        except StopIteration:
            return
