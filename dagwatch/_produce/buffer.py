"""Lets messages into a producer's buffer: checked, within its budget, and in order."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import repeat
from operator import add
from typing import Any, NamedTuple

import trio

from .._model.arguments import require_properties, require_utf8
from .._model.errors import SendError
from .._model.message import time_to_ms
from .._model.routing import hash_key
from .._net.timers import Timer
from .._protocol.batches import encode_extras
from .batch import (
    BATCH_OVERHEAD_BYTES,
    BATCH_ROOM_BYTES,
    ENTRY_HEADER_BYTES,
    ENTRY_KEY_BYTES,
    EXTRAS_OVERHEAD_BYTES,
    MESSAGE_HEADER_BYTES,
    MESSAGE_OVERHEAD_BYTES,
    Batch,
    Failure,
    OutgoingMessage,
)
from .batching import ProducerContext
from .burst import Burst
from .columns import Columns
from .router import Router

# The most that one message can add to the memory in use, beyond its size.
MOST_OVERHEAD_BYTES = MESSAGE_OVERHEAD_BYTES + EXTRAS_OVERHEAD_BYTES + BATCH_OVERHEAD_BYTES


class Part(NamedTuple):
    messages: Columns
    most_bytes: int

    @classmethod
    def of(cls, draft: OutgoingMessage) -> "Part":
        return cls(Columns.of([draft]), draft[4] + MOST_OVERHEAD_BYTES)


class SendBuffer:
    def __init__(self, context: ProducerContext, router: Router) -> None:
        self._context, self._router = context, router
        self._memory, self._pending_sends = context.memory, context.pending_sends
        self._broker_limit = self._size_limit = self._surely_fits = 0
        self._is_classic = False
        self._closed: Failure | None = None
        self._now = trio.lowlevel.current_clock().current_time  # cheaper than trio.current_time
        self.burst: Burst | None = None
        self._burst_timer = Timer()

    def learn_limit(self, max_message_bytes: int, *, classic: bool) -> None:
        # A broker closes the whole connection on an oversized frame.
        self._broker_limit = max_message_bytes - ENTRY_HEADER_BYTES
        self._context.sizes.learn_broker_limit(self._broker_limit)
        buffer_limit = self._memory.budget - MOST_OVERHEAD_BYTES - MESSAGE_HEADER_BYTES
        self._size_limit = min(self._broker_limit, buffer_limit)
        # An entry of a classic topic names its key a second time, which can double its size.
        self._is_classic = classic
        self._surely_fits = min(self._broker_limit // (2 if classic else 1), buffer_limit)

    def draft(
        self, value: object, key: str | None, properties: object = None, event_time: object = None
    ) -> OutgoingMessage:
        """Check a message at the call, so that a bad one harms no other and no connection."""
        if not (isinstance(value, bytes) or value is None):
            if not isinstance(value, bytearray | memoryview):
                raise TypeError(
                    f"value must be bytes or None, not {type(value).__name__}; encode it"
                )
            value = bytes(value)  # the caller may change its buffer afterwards
        size, extras = len(value or b""), b""
        encoded_key = key_hash = None
        if key is not None:
            try:
                encoded_key = str.encode(key)
            except (TypeError, UnicodeEncodeError):
                encoded_key = require_utf8("key", key)
            key_hash = hash_key(encoded_key)
            size += len(encoded_key)
        if properties is not None or event_time is not None:
            event_ms = None if event_time is None else time_to_ms("event_time", event_time)
            extras = encode_extras(require_properties(properties), event_ms)
            size += len(extras)
        if size > self._surely_fits:
            self._check_size(size, len(encoded_key or b""))
        return value, encoded_key, key_hash, extras, size + MESSAGE_HEADER_BYTES

    def draft_all(self, values: Iterable[object], keys: Iterable[str | None] | None) -> Columns:
        for name, items in (("values", values), ("keys", keys)):
            if isinstance(items, str | bytes | bytearray | memoryview):
                raise TypeError(f"{name} must be a list of them, not one {type(items).__name__}")
        values = list(values)
        keys = [None] * len(values) if keys is None else list(keys)
        if len(keys) != len(values):
            raise ValueError(f"there are {len(values):,} values but {len(keys):,} keys")
        if usual := self._draft_usual(values, keys):
            return usual
        drafts: list[OutgoingMessage] = []
        try:
            drafts.extend(map(self.draft, values, keys))
        except (TypeError, ValueError) as error:
            raise type(error)(f"at index {len(drafts)}: {error}") from None
        return Columns.of(drafts)

    def add_if_memory(self, draft: OutgoingMessage, deliver_at_ms: int | None) -> Batch | None:
        """Returns the batch that the message is now the last of."""
        if self.burst is not None:
            self.end_burst()
        if self._memory.line or not self._memory.has(draft[4] + MOST_OVERHEAD_BYTES):
            return None
        return self._router.add(draft, self._now() + self._pending_sends.timeout, deliver_at_ms)

    def begin_burst(self) -> None:
        if self.burst or self._memory.line or self._closed:
            return
        free = self._memory.free
        free -= self._most_batches(free) * BATCH_ROOM_BYTES
        deadline = self._now() + self._pending_sends.timeout
        self.burst = Burst(free, deadline, by_key=self._router.may_batch_by_key)
        if not self._burst_timer.pending:
            self._burst_timer = self._context.timers.call_later(0, self.end_burst)

    def end_burst(self) -> None:
        if burst := self.burst:
            self.burst = None
            drafts, burst.drafts = burst.drafts, []  # a receipt must not keep them alive
            burst.places.runs += self._router.add_drafts(drafts, burst.deadline)

    def place_in(self, burst: Burst, number: int) -> tuple[Batch, int]:
        if burst is self.burst:
            self.end_burst()
        place = burst.places.of(number)
        assert place is not None
        return place

    async def add(self, draft: OutgoingMessage, deliver_at_ms: int | None) -> tuple[Batch, int]:
        """Wait in line for room. Returns the message's place."""
        places = []

        def enter(_: Columns, deadline: float) -> None:
            batch = self._router.add(draft, deadline, deliver_at_ms)
            places.append((batch, len(batch.values) - 1))

        await self._enter_in_turn(deque([Part.of(draft)]), enter)
        return places[0]

    async def add_all(self, messages: Columns) -> None:
        await self._enter_in_turn(deque(self.in_parts(messages)), self._router.add_all)

    async def _enter_in_turn(
        self, parts: deque[Part], enter: Callable[[Columns, float], object]
    ) -> None:
        self.end_burst()
        deadline = self._now() + self._pending_sends.timeout

        def try_to_enter() -> bool:
            while parts and self._memory.has(parts[0].most_bytes):
                enter(parts.popleft().messages, deadline)
            if parts:
                self._context.flush_all()
            return not parts

        await self._memory.wait_in_line(try_to_enter, deadline)
        if parts:
            raise self.turn_away(parts)

    def _check_size(self, size: int, key_size: int) -> None:
        if size > self._size_limit:
            whose = "the broker" if self._size_limit == self._broker_limit else "max_buffer_bytes"
            raise ValueError(
                f"the message has {size:,} bytes with its key and properties, "
                f"over the limit of {self._size_limit:,} that {whose} allows"
            )
        # The allowance for an entry's header has room for a key of ordinary length.
        doubled = self._is_classic and key_size > ENTRY_KEY_BYTES
        if doubled and size + key_size > self._broker_limit:
            raise ValueError(
                f"the message has {size + key_size:,} bytes, since a classic topic stores its key "
                f"twice, over the limit of {self._broker_limit:,} that the broker allows"
            )

    def _most_batches(self, size: int) -> int:
        """Each bucket may need a new one, and a full one is followed by another."""
        return self._router.buckets + 2 * size // self._context.sizes.max_batch_bytes + 1

    def _draft_usual(self, values: list[Any], keys: list[Any]) -> Columns | None:
        """`draft` for all at once, if they are bytes that fit, with good keys or with none."""
        if set(map(type, values)) != {bytes}:
            return None
        sizes, hashes = map(add, map(len, values), repeat(MESSAGE_HEADER_BYTES)), keys
        if any(key is not None for key in keys):
            try:
                keys = list(map(str.encode, keys))
            except (TypeError, UnicodeEncodeError):
                return None
            sizes, hashes = map(add, sizes, map(len, keys)), list(map(hash_key, keys))
        messages = Columns(values, keys, hashes, list(sizes), list(range(len(values))))
        return messages if max(messages.sizes) - MESSAGE_HEADER_BYTES <= self._surely_fits else None

    def turn_away(self, parts: Iterable[Part]) -> SendError:
        left_out = [draft for part in parts for draft in part.messages.drafts()]
        failure = self._closed or self._pending_sends.timed_out("there was no room for it")
        return self._pending_sends.turn_away(left_out, failure)

    def close(self, failure: Failure) -> None:
        self.end_burst()
        self._closed = failure
        self._memory.dismiss()

    def in_parts(self, messages: Columns) -> list[Part]:
        """Halve them until each part is sure to fit an empty buffer."""
        if (count := len(messages.sizes)) <= 1:
            return list(map(Part.of, messages.drafts()))
        size = sum(messages.sizes) + count * MESSAGE_OVERHEAD_BYTES
        keys = len(set(messages.keys)) if self._router.may_batch_by_key else 0
        batches, budget = min(self._most_batches(size) + keys, count), self._memory.budget
        if size + batches * BATCH_OVERHEAD_BYTES <= budget:
            return [Part(messages, min(size + batches * BATCH_ROOM_BYTES, budget))]
        first, second = messages.cut(0, count // 2), messages.cut(count // 2, count)
        return self.in_parts(first) + self.in_parts(second)
