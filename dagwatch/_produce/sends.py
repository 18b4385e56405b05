"""Every send from its call to its one outcome, whichever lane it is in meanwhile."""

import math
from collections import OrderedDict
from collections.abc import Callable

import trio

from .._link.health import Health
from .._link.timers import Timer, Timers
from .._model.errors import SendError
from .._model.events import SendFailed
from .._model.message import MessageId


class Send:
    __slots__ = (
        "copies",
        "deadline",
        "done",
        "error",
        "header",
        "key",
        "key_hash",
        "message_id",
        "size",
        "value",
        "waiter",
    )

    def __init__(
        self, value: bytes | None, key: str | None, key_hash: int | None, header: bytes
    ) -> None:
        self.value, self.key, self.key_hash, self.header = value, key, key_hash, header
        self.size = len(header) + len(value or b"")
        self.deadline = math.inf
        self.copies = 0  # how many were written and not rejected
        self.done = False
        self.message_id: MessageId | None = None
        self.error: SendError | None = None
        self.waiter: trio.Event | None = None


class Sends:
    """Keeps them in the order of their calls, so that one timer serves all their deadlines."""

    def __init__(
        self,
        health: Health,
        timers: Timers,
        timeout: float | None,
        on_expiry: Callable[[], None],
    ) -> None:
        self.sent = self.failed = self.pending_bytes = 0
        # The first failure that no caller has been told of.
        self.unheard: SendError | None = None
        self._health, self._timers, self._on_expiry = health, timers, on_expiry
        self._timeout = math.inf if timeout is None else timeout
        self._pending: OrderedDict[Send, None] = OrderedDict()
        self._timer = Timer()

    @property
    def all_done(self) -> bool:
        return not self._pending

    def add(self, send: Send) -> None:
        send.deadline = trio.current_time() + self._timeout
        self._pending[send] = None
        self.pending_bytes += send.size
        if not self._timer.pending:
            self._arm_timer()

    def confirm(self, send: Send, message_id: MessageId | None) -> None:
        if not send.done:
            send.message_id = message_id
            self.sent += 1
            self._finish(send)

    def fail(self, send: Send, why: object, *, retryable: bool) -> None:
        if send.done:
            return
        fate = "may have been stored" if send.copies else "was not stored"
        send.error = SendError(
            f"a message for {self._health.topic} {fate}: {why}",
            key=send.key,
            value=send.value,
            maybe_stored=send.copies > 0,
            retryable=retryable,
        )
        self.failed += 1
        if send.waiter is None:
            self.unheard = self.unheard or send.error
        self._finish(send)
        self._health.emit(SendFailed, error=send.error)

    def fail_all(self, why: object) -> SendError | None:
        """Returns the first of the failures."""
        self._timer.cancel()
        abandoned = list(self._pending)
        for send in abandoned:
            self.fail(send, why, retryable=False)
        return abandoned[0].error if abandoned else None

    def _finish(self, send: Send) -> None:
        send.done = True
        self.pending_bytes -= send.size
        if send.waiter is not None:
            send.waiter.set()
        del self._pending[send]
        if not self._pending:
            self._health.wake()

    def _arm_timer(self) -> None:
        if self._pending and self._timeout < math.inf:
            delay = next(iter(self._pending)).deadline - trio.current_time()
            self._timer = self._timers.call_later(delay, self._expire)

    def _expire(self) -> None:
        now = trio.current_time()
        obstacle = self._health.waiting_for or "the broker sent no receipt"
        why = f"it was not confirmed within {self._timeout:g} s; {obstacle}"
        while self._pending and (oldest := next(iter(self._pending))).deadline <= now:
            self.fail(oldest, why, retryable=True)
        self._on_expiry()
        self._arm_timer()
