"""`process` for trio: the workers are tasks on the client's own loop."""

import operator
from collections.abc import Awaitable
from functools import partial
from typing import TYPE_CHECKING

import trio

from ..._model.errors import first_error
from ..._model.handler_timeout import has_timed_out
from ..._model.message import Message
from ..ackable_delivery import delivery_of
from .key_scheduler import CoreCalls
from .options import ProcessOptions
from .processing import Processing
from .task_workers import TaskWorkers

if TYPE_CHECKING:
    from ..subscription import Subscriber


class TrioWorkers(TaskWorkers):
    """Workers on the client's own loop, which decode the messages for themselves."""

    _check_cancellation = staticmethod(trio.lowlevel.checkpoint_if_cancelled)

    def __init__(self, consumer: "Subscriber", options: ProcessOptions) -> None:
        core = CoreCalls(operator.call, _acknowledge, fill=self._fill, fill_soon=self._fill)
        super().__init__(Processing(consumer, options, core))
        self._status, self._decode = consumer._status, partial(consumer._fill, 1)

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        """Work until the end. An error comes out as itself, and never in an exception group."""
        with self._processing.claimed():
            try:
                async with trio.open_nursery() as self._nursery:
                    self._find_help()
            except BaseExceptionGroup as group:
                interruption = first_error(group.split(trio.Cancelled)[1] or group)
            else:
                return await self._processing.conclude()
            raise interruption

    def _fill(self) -> bool:
        return self._processing.feed(self._decode)

    def _start_task(self) -> None:
        self._nursery.start_soon(self._work_in_a_task)

    @trio.lowlevel.enable_ki_protection
    async def _work_in_a_task(self) -> None:
        await self._work()
        self._tasks -= 1

    async def _yield(self) -> None:
        await trio.lowlevel.checkpoint()

    async def _idle(self) -> None:
        self._processing.feed(None)
        if not self._scheduler.is_ending:
            self._has_idle_task = True
            await self._status.wait_for_change()
            self._has_idle_task = False

    def _wake_idle_task(self) -> None:
        self._status.wake()

    async def _with_timeout(self, outcome: Awaitable[object], seconds: float) -> None:
        cancellation = None
        with trio.move_on_after(seconds) as limit:
            has_timed_out.set(lambda: limit.cancel_called)
            try:
                await outcome
            except BaseException as error:
                cancellation = error  # its traceback shows where the handler was stuck
                raise
        if limit.cancelled_caught:
            raise self._timeout_error() from cancellation


def _acknowledge(message: Message) -> None:
    delivery = delivery_of(message)
    delivery.source.acknowledge(delivery.entry_acks, message._index)
