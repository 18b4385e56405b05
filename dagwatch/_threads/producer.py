"""Takes messages to a producer on another thread, within its budget and in order.

The caller's own thread decides when a message is queued, and so a call that is cancelled or times
out has certainly queued nothing.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from .._model.message import time_to_ms
from .._produce.batch import BATCH_OVERHEAD_BYTES, OutgoingMessage
from .._produce.buffer import MOST_OVERHEAD_BYTES, Part
from .._produce.producer import Producer
from .._session.status import OPEN
from .future import Future
from .portal import Portal
from .staging import SET_ASIDE_BYTES, Post, Posted, deadline_after, fail_latecomers

PostedT = TypeVar("PostedT", bound=Posted)
T = TypeVar("T")


def _set_aside_for(part: Part) -> int:
    """It may begin a batch, which holds room back too."""
    return part.most_bytes + BATCH_OVERHEAD_BYTES


class ProducerBridge(Generic[PostedT]):
    def __init__(self, portal: Portal, producer: Producer, receipt_type: type[PostedT]) -> None:
        self.line: deque[Waiter[Any]] = deque()
        # Among callers only. The portal's thread must run while a signal handler interrupts one.
        self.lock = threading.RLock()
        self._portal, self._producer, self._memory = portal, producer, producer._memory
        self._receipt_type = receipt_type
        # Each has one writer. What lies between them is in the mailbox.
        self._posted_bytes = self._admitted_bytes = 0
        self._last_post: Post | None = None
        producer._has_more_coming = self._has_more_coming

    def post(
        self,
        value: object,
        key: str | None,
        properties: object,
        event_time: object,
        deliver_at: object,
    ) -> "PostedT | Waiter[PostedT]":
        """Queue it if there is room, or else return its place in the line."""
        producer = self._producer
        if producer._status.state is not OPEN or self._portal.is_inherited:
            self.check_open()
        draft = producer._buffer.draft(value, key, properties, event_time)
        deliver_at_ms = None if deliver_at is None else time_to_ms("deliver_at", deliver_at)
        most_bytes = draft[4] + MOST_OVERHEAD_BYTES
        with self.lock:
            if not self.line and self._memory.has(
                self._posted_bytes - self._admitted_bytes + most_bytes
            ):
                post = self._last_post
                if post is None or not post.takes_more or deliver_at_ms is not None:
                    self._send(post := Post(producer, draft, deliver_at_ms))
                else:
                    post.drafts.append(draft)
                    if not post.takes_more:  # it was admitted just then, perhaps without this one
                        self._portal.call_soon(self._admit, post)
                self._posted_bytes += draft[4] + SET_ASIDE_BYTES
                index = len(post.drafts) - 1
                # A close that has begun meanwhile may have missed it.
                if producer._status.is_closing and not self._portal.call(post.receipt, index):
                    raise post.refusal(index)
                return self._receipt_type(self._portal, post, index)
        return Waiter(self, [Part.of(draft)], partial(self._post_late, draft, deliver_at_ms))

    def post_many(self, values: Any, keys: Any) -> "Waiter[None]":
        self.check_open()
        buffer = self._producer._buffer
        return Waiter(self, buffer.in_parts(buffer.draft_all(values, keys)), self._post_part)

    def can_post(self, part: Part, waited: float) -> bool:
        has_memory = self._memory.has(self._posted_bytes - self._admitted_bytes + part.most_bytes)
        return has_memory and not self._is_too_late(waited)

    def note_departure(self) -> None:
        if self._producer._status.is_closing:
            self._portal.call_soon(self._wake_a_close)

    def await_memory(self, parts: deque[Part], waited: float, timeout: float) -> Future[None]:
        return self._portal.start(partial(self._wait_for_memory, list(parts), waited), timeout)

    def check_open(self) -> None:
        self._portal.refuse_if_inherited()
        self._producer._status.check_open()

    def _is_too_late(self, waited: float) -> bool:
        return self._producer._status.is_closed or waited >= self._producer._pending_sends.timeout

    def _post_late(
        self, draft: OutgoingMessage, deliver_at_ms: int | None, _: Part, waited: float
    ) -> PostedT:
        self._send(post := Post(self._producer, draft, deliver_at_ms, waited))
        self._posted_bytes += draft[4] + SET_ASIDE_BYTES
        return self._receipt_type(self._portal, post, 0)

    def _post_part(self, part: Part, waited: float) -> None:
        self._last_post = None
        self._portal.call_soon(self._admit_part, part, waited)
        self._posted_bytes += _set_aside_for(part)

    def _admit_part(self, part: Part, waited: float) -> None:
        producer = self._producer
        if producer._status.is_closed:
            fail_latecomers(producer, len(part.messages.sizes))
        else:
            producer._router.add_all(part.messages, deadline_after(producer, waited))
        self._admitted_bytes += _set_aside_for(part)
        self._wake_a_close()

    def _send(self, post: Post) -> None:
        # In this order, so that no message can join a post that Ctrl-C has kept from the mailbox.
        self._last_post = None
        self._portal.call_soon(self._admit, post)
        self._last_post = post

    def _admit(self, post: Post) -> None:
        self._admitted_bytes += post.admit()
        self._wake_a_close()

    def _has_more_coming(self) -> bool:
        return bool(self.line) or self._posted_bytes > self._admitted_bytes

    def _wake_a_close(self) -> None:
        if self._producer._status.is_closing and not self._producer._status.is_closed:
            self._producer._status.wake()

    async def _wait_for_memory(self, parts: list[Part], waited: float) -> None:
        producer = self._producer

        def has_memory() -> bool:
            producer._context.flush_all()
            return self._memory.has(parts[0].most_bytes)

        if self._is_too_late(waited):
            producer._raise(producer._buffer.turn_away(parts))
        await self._memory.wait_in_line(has_memory, deadline_after(producer, waited))


class Waiter(Generic[T]):
    """A caller in line. In its `with` block, wait for each `next_wait()` until that is None."""

    posted: T

    def __init__(
        self, outbox: ProducerBridge[Any], parts: list[Part], post: Callable[[Part, float], T]
    ) -> None:
        self.turn: Future[None] | None = None
        self._outbox, self._parts = outbox, deque(parts)
        self._post = post
        self._called_at, self._queued = time.monotonic(), 0

    def __enter__(self) -> None:
        with self._outbox.lock:
            self._outbox.line.append(self)
        try:
            self._outbox.check_open()  # again, now that a close would wait for it
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self._queued:
            error.add_note(f"its first {self._queued:,} messages stay queued")
        line = self._outbox.line
        with self._outbox.lock:
            line.remove(self)
            if line and (turn := line[0].turn) and not turn.is_done:
                turn.finish()
        self._outbox.note_departure()

    def next_wait(self, timeout: float = math.inf) -> Future[None] | None:
        outbox, parts = self._outbox, self._parts
        with outbox.lock:
            if outbox.line[0] is not self:
                self.turn = Future()
                return self.turn
            waited = time.monotonic() - self._called_at
            while parts and outbox.can_post(parts[0], waited):
                self.posted = self._post(parts[0], waited)
                self._queued += len(parts.popleft().messages.sizes)
        return outbox.await_memory(parts, waited, timeout) if parts else None
