"""The checkpoint consumer, alone and in a group, for plain code."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple

from .._checkpoint import consumer as checkpoints
from .._checkpoint.checkpoint import Checkpoint
from .._checkpoint.group_consumer import store_access
from .._checkpoint.store import (
    CheckpointStore,
    StoreCalls,
    is_async_store,
    make_plain_calls,
    not_in_a_group,
    require_store,
)
from .._model.errors import ClosedError
from .._model.generics import ValueT_co
from .._model.message import Message
from .._threads.handle import Handle
from ._consumers import BaseConsumer
from ._waiting import CallTimeout, wait_for

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class CheckpointConsumer(BaseConsumer[checkpoints.CheckpointConsumer[Any], ValueT_co]):
    """Reads a topic, each key in order, from positions that the application keeps.

    Get one from `Client.open_checkpoint_consumer`. In a group it reads its share of the segments.
    """

    def checkpoint(self) -> Checkpoint:
        """Return the position after every message returned so far, so take it after processing.

        Raises:
            RuntimeError: It is in a group, whose positions `save` stores.
        """
        return self._portal.call(self._core.checkpoint)

    def save(self, *, timeout: float | None = None) -> None:
        """Give the group's store the positions after every message returned so far.

        It calls `store.save` once, on this thread, unless nothing has changed. If you roll that
        back afterwards, close the consumer. An exception of the store comes out as itself.

        Raises:
            RuntimeError: It is in no group.
            ClosedError: The consumer is closed. After a fatal error, that is raised instead.
            TimeoutError: The client's thread did not answer within `timeout` seconds. No timeout
                can cut a call of the store short.
        """
        raise not_in_a_group()


class GroupConsumer(CheckpointConsumer[ValueT_co]):
    """A member of a group, whose receives also make the calls to the store that are due."""

    def __init__(self, handle: Handle[checkpoints.CheckpointConsumer[Any]]) -> None:
        super().__init__(handle)
        store = store_access(self._core)
        assert store is not None
        self._store, self._lock = store, threading.RLock()

    def __next__(self) -> Message[ValueT_co]:
        if self._store.is_due():
            with suppress(ClosedError):  # which ends the iteration, below
                self._before_waiting(CallTimeout(None, "no message came"))
        return super().__next__()

    def receive(self, *, timeout: float | None = None) -> Message[ValueT_co]:
        self._before_waiting(CallTimeout(timeout, "no message came"))
        return super().receive(timeout=timeout)

    def receive_batch(
        self, max_messages: int = 500, *, max_wait: float = 0, timeout: float | None = None
    ) -> list[Message[ValueT_co]]:
        self._before_waiting(CallTimeout(timeout, "no message came"))
        return super().receive_batch(max_messages, max_wait=max_wait, timeout=timeout)

    def receive_nowait(self) -> Message[ValueT_co] | None:
        self._before_waiting(CallTimeout(None, "no message came"))
        return super().receive_nowait()

    def save(self, *, timeout: float | None = None) -> None:
        self._call_store(self._store.begin_save, CallTimeout(timeout, "it was not saved"))

    def _before_waiting(self, deadline: CallTimeout) -> None:
        if self._store.is_due():
            self._call_store(self._store.begin_receive, deadline)

    def _call_store(self, begin: Callable[[], StoreCalls], deadline: CallTimeout) -> None:
        if self._lock._is_owned():  # type: ignore[attr-defined]  # noqa: SLF001
            # The outer call would go on afterwards, and store older positions over these.
            raise RuntimeError("a store or a signal handler cannot receive or save during a save")
        calls = self._ask(deadline, begin)
        with self._lock:
            if not make_plain_calls(lambda result: self._ask(deadline, calls.next, result)):
                raise _async_store_error()

    def _ask(
        self, deadline: CallTimeout, function: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        return wait_for(self._portal, self._portal.ask(function, *arguments), deadline)


def require_plain_store(store: CheckpointStore | None) -> None:
    if store is not None and is_async_store(require_store(store)):
        raise _async_store_error()


def _async_store_error() -> TypeError:
    return TypeError("store must have plain methods; use dagwatch.aio for async ones")
