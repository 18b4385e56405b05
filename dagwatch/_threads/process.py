"""Runs the core's side of `process` on the I/O thread, for workers on the caller's side.

start -> `on_work` whenever a worker has asked and there is some -> `on_end`
      -> note_end_of_workers, or cancel -> `future` is done -> conclude
"""

import math
from collections.abc import Callable
from functools import partial

import trio

from .._consume.process import Processing
from .._consume.process.key_scheduler import CoreCalls
from .._consume.process.options import ProcessOptions
from .._consume.subscription import Subscriber
from .._model.message import Message
from .._session.lifecycle import status_of
from .future import Future, Wakeup
from .portal import Portal


class ProcessBridge:
    """One call of `process` under `aio` or `blocking`.

    Args:
        fill: Decodes messages into the inbox, on the I/O thread.
        ack: Queues the ack of a message, on the caller's side.
    """

    def __init__(
        self,
        portal: Portal,
        consumer: Subscriber,
        options: ProcessOptions,
        fill: Callable[[], None],
        ack: Callable[[Message], None],
    ) -> None:
        core = CoreCalls(portal.call_soon, ack, fill=lambda: False, fill_soon=self._fill_soon)
        self.processing = Processing(consumer, options, core)
        self.future: Future[bool] = Future()  # whether its time ran out
        self._portal, self._status, self._fill = portal, status_of(consumer), fill
        self._is_work_wanted = True
        self._wakeup = Wakeup(portal.call_soon, self._status.wake)
        self._have_workers_ended = False

    def start(
        self, on_work: Callable[[], object], on_end: Callable[[], object], seconds: float = math.inf
    ) -> None:
        """Begin. No worker may take a message before the first `on_work`.

        Both functions are called on the I/O thread, and `on_end` perhaps twice. After `seconds` it
        ends as at a `stop`, so that no handler's error is lost.
        """

        def end() -> None:
            self.processing.scheduler.is_ending = True
            on_end()

        self.future.when_done(end)
        self._portal.launch(self.future, partial(self._serve, on_work, end, seconds))

    def ask_for_work(self) -> None:
        """Have `on_work` called once, as soon as a worker could take a message."""
        self._is_work_wanted = True
        if not self._wakeup.pending:
            self._wakeup.request()

    def note_end_of_workers(self) -> None:
        self._have_workers_ended = True
        self._wakeup.request()

    def cancel(self) -> None:
        self._portal.cancel(self.future)

    def conclude(self) -> bool:
        """Raise what has ended it, or return whether its time ran out."""
        # A close ends it quietly, even that of the whole client.
        return not self.future.was_cancelled and self.future.result()

    def _fill_soon(self) -> None:
        self._portal.call_soon(self.processing.feed, self._fill)

    async def _serve(
        self, on_work: Callable[[], object], end: Callable[[], None], seconds: float
    ) -> bool:
        processing = self.processing
        with processing.claimed():
            with trio.move_on_after(seconds) as limit:
                while not processing.scheduler.is_ending:
                    is_wanted = self._is_work_wanted
                    if processing.feed(self._fill if is_wanted else None) and is_wanted:
                        self._is_work_wanted = False
                        on_work()
                    if not processing.scheduler.is_ending:
                        await self._status.wait_for_change()
            end()
            await self._status.wait_until(lambda: self._have_workers_ended)
            await processing.conclude()
        return limit.cancelled_caught
