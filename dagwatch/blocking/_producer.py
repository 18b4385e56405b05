"""The producer, for plain code."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from .._model.errors import ClosedError, SendError
from .._model.message import MessageId
from .._model.statistics import ProducerStatistics
from .._produce import producer
from .._threads.handle import Handle
from .._threads.producer import ProducerBridge, Waiter
from .._threads.staging import Posted
from ._waiting import Closable, Deadline, await_done, unless_idle, wait_for

_NO_ROOM = "there was no room in the buffer"


class Receipt(Posted):
    """The outcome of an `enqueue`. Waiting for it is optional."""

    __slots__ = ()

    def wait(self, *, timeout: float | None = None) -> MessageId | None:
        """Return or raise as `Producer.send` would have. It may be repeated, after a close too."""
        return self._wait(Deadline(timeout, "the message had no outcome"))

    def _wait(self, deadline: Deadline) -> MessageId | None:
        if not self._is_stored:
            with suppress(ClosedError):  # a close gives every message its outcome
                wait_for(
                    self._portal, self._portal.start(self._await_outcome, deadline.left), deadline
                )
        return self._outcome()


class Producer(Closable[producer.Producer]):
    """As `dagwatch.Producer`."""

    def __init__(self, handle: Handle[producer.Producer]) -> None:
        super().__init__(handle)
        self._outbox = ProducerBridge(self._portal, self._core, Receipt)

    def send(
        self,
        value: bytes | None,
        *,
        key: str | None = None,
        properties: Mapping[str, str] | None = None,
        event_time: datetime | None = None,
        deliver_at: datetime | None = None,
        timeout: float | None = None,
    ) -> MessageId | None:
        """Return once the message is stored. After `timeout` too, the error is a SendError."""
        deadline = Deadline(timeout, "it was not confirmed")
        posted = self._outbox.post(value, key, properties, event_time, deliver_at)
        try:
            if isinstance(posted, Waiter):
                self._wait_in_line(posted, deadline)
                posted = posted.posted
            return posted._wait(deadline)
        except TimeoutError as error:
            is_queued = isinstance(posted, Posted)
            fate = "may yet be stored" if is_queued else "was not stored"
            text = f"a message for {self._core._status.topic} {fate}: {error}"
            raise SendError(
                text, key=key, value=value, maybe_stored=is_queued, retryable=True
            ) from None

    def enqueue(
        self,
        value: bytes | None,
        *,
        key: str | None = None,
        properties: Mapping[str, str] | None = None,
        event_time: datetime | None = None,
        deliver_at: datetime | None = None,
        timeout: float | None = None,
    ) -> Receipt:
        """Like `send`, but wait only for room in the buffer. If it times out, it queued nothing."""
        deadline = None if timeout is None else Deadline(timeout, _NO_ROOM)
        posted = self._outbox.post(value, key, properties, event_time, deliver_at)
        if isinstance(posted, Waiter):
            self._wait_in_line(posted, deadline or Deadline(None, _NO_ROOM))
            posted = posted.posted
        return posted

    def enqueue_many(
        self,
        values: Iterable[bytes | None],
        *,
        keys: Iterable[str | None] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Queue many messages, which is the cheapest way. `flush` reports their failures."""
        deadline = Deadline(timeout, _NO_ROOM)
        self._wait_in_line(self._outbox.post_many(values, keys), deadline)

    def flush(self, *, timeout: float | None = None) -> None:
        """Wait for every earlier send, and raise the first failure that nothing else has."""
        deadline = Deadline(timeout, "earlier sends had no outcome")
        self._wait_in_line(self._outbox.post_many([], None), deadline)
        core = self._core
        flush = partial(unless_idle, lambda: not core._memory.used, core.flush)
        wait_for(self._portal, self._portal.start(flush, deadline.left), deadline)

    def statistics(self) -> ProducerStatistics:
        return self._portal.call(self._core.statistics)

    def _wait_in_line(self, posting: Waiter[Any], deadline: Deadline) -> None:
        with posting:
            while call := posting.next_wait(deadline.left):
                if call is posting.turn:
                    await_done(call, deadline)
                else:
                    wait_for(self._portal, call, deadline)
