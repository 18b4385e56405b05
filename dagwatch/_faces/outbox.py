"""Takes messages to a producer on another thread, within its budget and in order.

The caller's own thread decides when a message is queued, and so a call that is cancelled or times
out has certainly queued nothing.
"""

import logging
import math
import threading
import time
from collections import deque
from functools import partial
from typing import Any

import trio

from .._model.errors import SendError
from .._model.message import MessageId, time_to_ms
from .._produce.batch import Draft
from .._produce.intake import MOST_OVERHEAD_BYTES, Part
from .._produce.producer import Producer, Receipt
from .call import Call
from .portal import Portal

log = logging.getLogger("dagwatch")


class Posted:
    """The last message of a post, whose receipt the portal's thread fills in."""

    __slots__ = ("receipt",)

    def __init__(self) -> None:
        self.receipt: Receipt | SendError | None = None

    @property
    def is_stored(self) -> bool:
        return isinstance(self.receipt, Receipt) and self.receipt._is_stored

    def outcome(self, portal: Portal) -> MessageId | None:
        # A failure is counted as raised, which only the portal's thread may do.
        return self._outcome() if self.is_stored else portal.ask(self._outcome)

    def _outcome(self) -> MessageId | None:
        if isinstance(self.receipt, SendError):
            raise self.receipt
        assert self.receipt is not None
        return self.receipt._outcome()

    async def wait(self) -> None:
        if isinstance(self.receipt, Receipt):
            await self.receipt._await_outcome()


class Outbox:
    def __init__(self, portal: Portal, producer: Producer) -> None:
        self.line: deque[Posting] = deque()
        self.lock = threading.RLock()
        self._portal, self._producer, self._room = portal, producer, producer._room
        # Each has one writer. What lies between them is in the mailbox.
        self._posted_bytes = self._admitted_bytes = 0

    def post(
        self,
        value: object,
        key: str | None,
        properties: object,
        event_time: object,
        deliver_at: object,
    ) -> "Posted | Posting":
        """Queue it if there is room, or else return its place in the line."""
        self._check_open()
        draft = self._producer._intake.draft(value, key, properties, event_time)
        deliver_at_ms = None if deliver_at is None else time_to_ms("deliver_at", deliver_at)
        most_bytes = draft[4] + MOST_OVERHEAD_BYTES
        with self.lock:
            if not self.line and (posted := self.try_post([draft], most_bytes, deliver_at_ms, 0)):
                return posted
        return Posting(self, [Part([draft], most_bytes)], deliver_at_ms)

    def post_many(self, values: Any, keys: Any) -> "Posting":
        self._check_open()
        intake = self._producer._intake
        drafts = intake.draft_all(values, keys)
        return Posting(self, list(intake.in_parts(drafts)) if drafts else [], None)

    def try_post(
        self, drafts: list[Draft], most_bytes: int, deliver_at_ms: int | None, waited: float
    ) -> Posted | None:
        has_room = self._room.has(self._posted_bytes - self._admitted_bytes + most_bytes)
        if not has_room or self._is_too_late(waited):
            return None
        posted = Posted()
        self._portal.soon(self._admit, drafts, most_bytes, deliver_at_ms, waited, posted)
        self._posted_bytes += most_bytes
        return posted

    def await_room(self, parts: deque[Part], waited: float, timeout: float) -> Call[None]:
        return self._portal.start(partial(self._wait_for_room, list(parts), waited), timeout)

    def _check_open(self) -> None:
        self._portal.refuse_if_inherited()
        self._producer._check_open()

    def _is_too_late(self, waited: float) -> bool:
        return self._producer._stopped or waited >= self._producer._outcomes.timeout

    def _admit(
        self,
        drafts: list[Draft],
        most_bytes: int,
        deliver_at_ms: int | None,
        waited: float,
        posted: Posted,
    ) -> None:
        producer = self._producer
        if producer._stopped:  # just after the call had found it open
            text = f"{len(drafts):,} messages were not stored: {producer._health.name} has stopped"
            log.warning("%s", text)
            value, key = drafts[-1][:2]
            producer._outcomes.failed += len(drafts)
            posted.receipt = SendError(
                text, key=key, value=value, maybe_stored=False, retryable=False
            )
        else:
            deadline = trio.current_time() + producer._outcomes.timeout - waited
            for draft in drafts:
                batch = producer._router.add(draft, deadline, deliver_at_ms)
            posted.receipt = Receipt(producer, batch, len(batch.values) - 1)
        self._admitted_bytes += most_bytes

    async def _wait_for_room(self, parts: list[Part], waited: float) -> None:
        producer = self._producer

        def has_room() -> bool:
            producer._shared.hurry_all()
            return self._room.has(parts[0].most_bytes)

        if self._is_too_late(waited):
            producer._raise(producer._intake.turn_away(parts))
        with trio.move_on_after(producer._outcomes.timeout - waited):
            await self._room.wait_in_line(has_room)


class Posting:
    """A caller in line. In its `with` block, wait for each `next_wait()` until that is None."""

    def __init__(self, outbox: Outbox, parts: list[Part], deliver_at_ms: int | None) -> None:
        self.posted = Posted()
        self._outbox, self._parts, self._deliver_at_ms = outbox, deque(parts), deliver_at_ms
        self._called_at = time.monotonic()
        self.turn: Call[None] | None = None

    def __enter__(self) -> "Posting":
        with self._outbox.lock:
            self._outbox.line.append(self)
        return self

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
            while parts and (posted := outbox.try_post(*parts[0], self._deliver_at_ms, waited)):
                self.posted = posted
                parts.popleft()
        return outbox.await_room(parts, waited, timeout) if parts else None
