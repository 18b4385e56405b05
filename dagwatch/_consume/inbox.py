"""What a consumer has fetched and not yet handed out."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat, starmap
from typing import Protocol, cast

from .._model.errors import DagwatchError
from .._model.message import EntryInfo, Message


class Supplier(Protocol):
    """A feed, as the inbox sees it."""

    @property
    def has_entries(self) -> bool: ...

    def decode_next_entry(self) -> list[Message]: ...


@dataclass(slots=True, eq=False)
class Delivery(EntryInfo):
    """One arrival of an entry. After a reconnect or a nack, the same entry makes another."""

    supplier: Supplier


def supplier_of(message: Message) -> Supplier:
    return cast(Delivery, message._info).supplier


def _payload_bytes(messages: Iterable[Message]) -> int:
    return sum([len(payload) for message in messages if (payload := message._payload)])


class Inbox:
    """Cuts one entry of each segment in turn into messages, so that none starves.

    A message is handed out by `ready.popleft()` and nothing else. Every count and position is
    derived from what is left, which keeps that step cheap and safe from another thread.
    """

    def __init__(self, max_bytes: int, on_arrival: Callable[[], None]) -> None:
        self.ready: deque[Message] = deque()
        # Raised once `ready` is empty; nothing is cut until then.
        self.errors: deque[DagwatchError] = deque()
        self.on_withdrawal: Callable[[Supplier], None] | None = None
        self.max_bytes, self._on_arrival = max_bytes, on_arrival
        self._turns: dict[Supplier, None] = {}
        self.is_open = True  # False while the consumer is paused, stopped or closing
        self.last_taken: Message | None = None
        self._added = self._added_bytes = 0
        self._ready_bytes_at_most = 0

    # Any thread may call these three. They rely on `deque.popleft` being atomic.

    def pop(self) -> Message | None:
        """Hand out the next decoded message, if there is one, or raise the error that is next."""
        if not self.is_open:
            return None
        try:
            message = self.last_taken = self.ready.popleft()
        except IndexError:
            return next(iter(self.take(1)), None)
        return message

    def take(self, count: int) -> list[Message]:
        """Hand out up to `count` decoded messages, or else raise the error that is next."""
        batch: list[Message] = []
        # Asked first, since an error that comes later may have messages before it.
        has_error, pop = bool(self.errors), self.ready.popleft
        if self.is_open:
            with suppress(IndexError):  # another thread was quicker
                batch.extend(starmap(pop, repeat((), min(count, len(self.ready)))))
                if has_error and not batch:
                    raise self.errors.popleft()
        if batch:
            self.last_taken = batch[-1]
        return batch

    def take_if_full(self, count: int) -> list[Message]:
        """As `take`, but only if a whole batch is decoded already."""
        return self.take(count) if len(self.ready) >= count else []

    # The rest is for the I/O thread alone.

    def __bool__(self) -> bool:
        return bool(self.ready or self._turns or self.errors)

    @property
    def ready_bytes(self) -> int:
        return _payload_bytes(self.ready.copy())

    @property
    def taken(self) -> int:
        return self._added - len(self.ready)

    @property
    def taken_bytes(self) -> int:
        return self._added_bytes - self.ready_bytes

    def has_some_of(self, supplier: Supplier) -> bool:
        return supplier in self._turns or any(supplier_of(m) is supplier for m in self.ready.copy())

    def announce(self, supplier: Supplier) -> None:
        self._turns[supplier] = None
        self._on_arrival()

    def report(self, error: DagwatchError) -> None:
        self.errors.append(error)
        self._on_arrival()

    def fill(self, count: int, max_bytes: int | None = None) -> bool:
        """Cut entries until `count` messages are ready. Returns whether waiting could add more."""
        if not self.ready:
            self._ready_bytes_at_most = 0
        while len(self.ready) < count and not self.errors and not self._is_full(max_bytes):
            if not self._turns:
                return True
            supplier = next(iter(self._turns))
            if supplier.has_entries:  # not if `on_event` receives, from within that very cut
                self._add(supplier.decode_next_entry())
            self._turns.pop(supplier, None)
            if supplier.has_entries:
                self._turns[supplier] = None
        return False

    def offer_again(self, message: Message) -> None:
        self._add([message])
        self._on_arrival()

    def put_back(self, messages: list[Message]) -> None:
        """They were taken and not handled, and are the next to be taken."""
        self.ready.extendleft(reversed(messages))
        self._on_arrival()

    def withdraw(self, supplier: Supplier, take_back: Callable[[Message], None]) -> None:
        """Give a supplier's messages back to it."""
        self._turns.pop(supplier, None)
        if self.has_some_of(supplier):
            for message in reversed(self._empty_from_the_back()):
                if supplier_of(message) is not supplier:
                    self.ready.append(message)
                else:
                    self._added -= 1
                    self._added_bytes -= len(message._payload or b"")
                    take_back(message)
        if self.on_withdrawal:
            self.on_withdrawal(supplier)

    def _add(self, messages: list[Message]) -> None:
        size = _payload_bytes(messages)
        self._added += len(messages)
        self._added_bytes += size
        self._ready_bytes_at_most += size
        self.ready.extend(messages)

    def _is_full(self, max_bytes: int | None) -> bool:
        limit = max_bytes or self.max_bytes
        if self._ready_bytes_at_most >= limit:
            self._ready_bytes_at_most = self.ready_bytes
        return self._ready_bytes_at_most >= limit

    def _empty_from_the_back(self) -> list[Message]:
        # So that a thread that takes from the front meanwhile overtakes no message.
        removed = []
        try:
            while True:
                removed.append(self.ready.pop())
        except IndexError:
            return removed
