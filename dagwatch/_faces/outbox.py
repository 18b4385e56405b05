"""Takes messages to a producer on another thread, within its budget and in order.

The caller's own thread decides when a message is queued, and so a call that is cancelled or times
out has certainly queued nothing.
"""

import math
import threading
import time
from collections import deque
from functools import partial
from typing import Any, Generic, TypeVar

import trio

from .._model.message import time_to_ms
from .._produce.intake import MOST_OVERHEAD_BYTES, Part
from .._produce.producer import Producer
from .call import Call
from .portal import Portal
from .post import Post, Posted

PostedT = TypeVar("PostedT", bound=Posted)


class Outbox(Generic[PostedT]):
    def __init__(self, portal: Portal, producer: Producer, receipt_type: type[PostedT]) -> None:
        self.line: deque[Posting[PostedT]] = deque()
        # Among callers only. The portal's thread must run while a signal handler interrupts one.
        self.lock = threading.RLock()
        self._portal, self._producer, self._room = portal, producer, producer._room
        self._receipt_type = receipt_type
        # Each has one writer. What lies between them is in the mailbox.
        self._posted_bytes = self._admitted_bytes = 0
        self._last_post: Post | None = None

    def post(
        self,
        value: object,
        key: str | None,
        properties: object,
        event_time: object,
        deliver_at: object,
    ) -> "PostedT | Posting[PostedT]":
        """Queue it if there is room, or else return its place in the line."""
        producer = self._producer
        if producer._closing or producer._stopped or self._portal.is_inherited:
            self._check_open()
        draft = producer._intake.draft(value, key, properties, event_time)
        deliver_at_ms = None if deliver_at is None else time_to_ms("deliver_at", deliver_at)
        most_bytes = draft[4] + MOST_OVERHEAD_BYTES
        with self.lock:
            if not self.line and self._room.has(
                self._posted_bytes - self._admitted_bytes + most_bytes
            ):
                post = self._last_post
                if post is None or not post.takes_more or deliver_at_ms is not None:
                    return self._send(Post(producer, [draft], deliver_at_ms), most_bytes)
                post.drafts.append(draft)
                self._posted_bytes += most_bytes
                if not post.takes_more:  # it was admitted just then, perhaps without this one
                    self._portal.soon(self._admit, post)
                return self._receipt_type(self._portal, post, len(post.drafts) - 1)
        return Posting(self, [Part([draft], most_bytes)], deliver_at_ms, is_bulk=False)

    def post_many(self, values: Any, keys: Any) -> "Posting[PostedT]":
        self._check_open()
        intake = self._producer._intake
        drafts = intake.draft_all(values, keys)
        return Posting(self, list(intake.in_parts(drafts)) if drafts else [], None, is_bulk=True)

    def try_post(
        self, part: Part, deliver_at_ms: int | None, waited: float, is_bulk: bool
    ) -> PostedT | None:
        has_room = self._room.has(self._posted_bytes - self._admitted_bytes + part.most_bytes)
        if not has_room or self._is_too_late(waited):
            return None
        bulk_bytes = part.most_bytes if is_bulk else 0
        post = Post(self._producer, part.drafts, deliver_at_ms, waited, bulk_bytes)
        return self._send(post, part.most_bytes)

    def await_room(self, parts: deque[Part], waited: float, timeout: float) -> Call[None]:
        return self._portal.start(partial(self._wait_for_room, list(parts), waited), timeout)

    def _check_open(self) -> None:
        self._portal.refuse_if_inherited()
        self._producer._check_open()

    def _is_too_late(self, waited: float) -> bool:
        return self._producer._stopped or waited >= self._producer._outcomes.timeout

    def _send(self, post: Post, most_bytes: int) -> PostedT:
        # In this order, so that no message can join a post that Ctrl-C has kept from the mailbox.
        self._last_post = None
        self._portal.soon(self._admit, post)
        self._posted_bytes += most_bytes
        self._last_post = post
        return self._receipt_type(self._portal, post, 0)

    def _admit(self, post: Post) -> None:
        self._admitted_bytes += post.admit()

    async def _wait_for_room(self, parts: list[Part], waited: float) -> None:
        producer = self._producer

        def has_room() -> bool:
            producer._shared.hurry_all()
            return self._room.has(parts[0].most_bytes)

        if self._is_too_late(waited):
            producer._raise(producer._intake.turn_away(parts))
        with trio.move_on_after(producer._outcomes.timeout - waited):
            await self._room.wait_in_line(has_room)


class Posting(Generic[PostedT]):
    """A caller in line. In its `with` block, wait for each `next_wait()` until that is None."""

    posted: PostedT

    def __init__(
        self,
        outbox: Outbox[PostedT],
        parts: list[Part],
        deliver_at_ms: int | None,
        *,
        is_bulk: bool,
    ) -> None:
        self.turn: Call[None] | None = None
        self._outbox, self._parts = outbox, deque(parts)
        self._deliver_at_ms, self._is_bulk = deliver_at_ms, is_bulk
        self._called_at = time.monotonic()

    def __enter__(self) -> None:
        with self._outbox.lock:
            self._outbox.line.append(self)

    def __exit__(self, *_: object) -> None:
        line = self._outbox.line
        with self._outbox.lock:
            line.remove(self)
            if line and (turn := line[0].turn) and not turn.is_done:
                turn.finish()

    def next_wait(self, timeout: float = math.inf) -> Call[None] | None:
        outbox, parts = self._outbox, self._parts
        with outbox.lock:
            if outbox.line[0] is not self:
                self.turn = Call()
                return self.turn
            waited = time.monotonic() - self._called_at
            while parts and (
                posted := outbox.try_post(parts[0], self._deliver_at_ms, waited, self._is_bulk)
            ):
                self.posted = posted
                parts.popleft()
        return outbox.await_room(parts, waited, timeout) if parts else None
