"""Wakes the callers on other threads whose messages have got their outcome.

A trio task for each waiting caller would cost more than all the rest of its send. So a caller only
leaves one call in the mailbox, which puts it on a list for its message's batch. When the batch is
done, its whole list is woken in one go, with those of the other batches in the same read. Each
caller then reads its outcome from the batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from .._produce.batch import Batch
from .._produce.buffer import SendBuffer
from .._produce.staging import Queued
from .portal import Portal

CallerT = TypeVar("CallerT")


class OutcomeWaits(Generic[CallerT]):
    """The waiting callers of one producer, each as whatever `wake` needs to reach it.

    Any thread may `add` and `remove`. `wake` is called on the I/O thread, and must not raise.
    """

    def __init__(
        self, portal: Portal, buffer: SendBuffer, wake: Callable[[list[CallerT]], None]
    ) -> None:
        self._portal, self._buffer, self._wake = portal, buffer, wake
        self._callers: dict[Batch, dict[CallerT, int]] = {}  # each with its message's index
        self._to_wake: list[CallerT] = []

    def add(self, queued: Queued, caller: CallerT) -> None:
        """Send the message now if it still lingers, and wake the caller once it is done."""
        self._portal.call_soon(self._add, queued, caller)

    def remove(self, queued: Queued, caller: CallerT) -> None:
        """Forget a caller that has given up. It may be woken all the same."""
        if not self._portal.is_inherited:
            self._portal.call_soon(self._remove, queued, caller)

    def _add(self, queued: Queued, caller: CallerT) -> None:
        staged, number = queued
        if location := self._buffer.send_staged(staged, number):
            self._follow(*location, caller)
        else:
            staged.on_routed[caller] = partial(self._add, queued, caller)

    def _remove(self, queued: Queued, caller: CallerT) -> None:
        staged, number = queued
        staged.on_routed.pop(caller, None)
        if location := staged.locate(number):
            batch, _ = location[0].follow(location[1])
            self._callers.get(batch, {}).pop(caller, None)

    def _follow(self, batch: Batch, index: int, caller: CallerT) -> None:
        if batch.moved_to is not None:
            batch, index = batch.follow(index)
        if batch.done:
            self._wake([caller])
        elif (callers := self._callers.get(batch)) is not None:
            callers[caller] = index
        else:
            self._callers[batch] = {caller: index}
            batch.when_done(partial(self._on_done, batch))

    def _on_done(self, batch: Batch) -> None:
        callers = self._callers.pop(batch)
        if batch.moved_to is not None:
            for caller, index in callers.items():
                self._follow(batch, index, caller)
        elif callers:
            self._to_wake += callers
            self._portal.before_sleep.calls[self._wake_all] = None

    def _wake_all(self) -> None:
        callers, self._to_wake = self._to_wake, []
        self._wake(callers)
