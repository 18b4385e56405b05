"""What a consumer has fetched and not yet handed out, and the budget for it."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from .._model.message import Message
from .delivery import Arrival

# For each segment. More would keep work from the other consumers of the subscription.
_MAX_PREFETCH_MESSAGES = 1000
# Until an entry has come, its size is taken to be this.
_FIRST_GUESS_BYTES = 1024 * 1024


class Prefetch:
    """One segment's share. It mirrors the broker's balance of permits, which can be negative."""

    def __init__(self) -> None:
        self.bytes = 0
        self._arrivals: deque[Arrival] = deque()
        self._messages = 0
        self._balance = 0
        self._largest_recent = 0

    def __bool__(self) -> bool:
        return bool(self._arrivals)

    def charge(self, permits: int) -> None:
        self._balance -= permits

    def add(self, arrival: Arrival) -> None:
        self.charge(arrival.permits)
        self._arrivals.append(arrival)
        self._messages += arrival.permits
        self.bytes += arrival.size
        self._largest_recent = max(arrival.size, self._largest_recent * 99 // 100)

    def pop(self) -> Arrival:
        arrival = self._arrivals.popleft()
        self._messages -= arrival.permits
        self.bytes -= arrival.size
        return arrival

    def permits_to_grant(self, budget: int) -> int:
        # There are no permits for bytes, and each permit can bring a whole entry.
        entries_that_fit = (budget - self.bytes) // (self._largest_recent or _FIRST_GUESS_BYTES)
        wanted = min(entries_that_fit, _MAX_PREFETCH_MESSAGES - self._messages)
        if not self._arrivals:
            wanted = max(wanted, 1)
        if wanted <= 0 or self._balance > wanted // 2:
            return 0
        granted = wanted - self._balance
        self._balance = wanted
        return granted


class Supplier(Protocol):
    """A feed, as the inbox sees it."""

    @property
    def prefetch(self) -> Prefetch: ...

    def cut_next_entry(self) -> list[Message]: ...


class Inbox:
    """Hands out one entry of each segment in turn, so that none starves."""

    def __init__(self, on_arrival: Callable[[], None]) -> None:
        self._on_arrival = on_arrival
        self._turns: dict[Supplier, None] = {}
        self._cut: deque[Message] = deque()
        self._cut_from: Supplier | None = None

    def __bool__(self) -> bool:
        return bool(self._cut or self._turns)

    @property
    def cut_bytes(self) -> int:
        return sum(len(message.value or b"") for message in self._cut)

    def announce(self, supplier: Supplier) -> None:
        self._turns[supplier] = None
        self._on_arrival()

    def withdraw(self, supplier: Supplier) -> None:
        self._turns.pop(supplier, None)
        if supplier is self._cut_from:
            self._cut.clear()

    def take(self) -> Message | None:
        while not self._cut:
            if not self._turns:
                return None
            supplier = self._cut_from = next(iter(self._turns))
            del self._turns[supplier]
            self._cut.extend(supplier.cut_next_entry())
            if supplier.prefetch:
                self._turns[supplier] = None
        return self._cut.popleft()
